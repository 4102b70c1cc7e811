"""Matrix products `c = max(floor, start + a @ b)`, blocked for the caches.

Whole vectors of `c` are written, and up to three rows past its end. Terms are added in order of depth on every path,
so a row's result does not depend on the rows beside it.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

from .blocks import (
    MOST_ROWS,
    STRIP_VECTORS,
    TILE_VECTORS,
    WORD,
    count_bits,
    csr_strips,
    mark_columns,
    marked_strips,
    nonzero_bits,
    tiles,
    transpose_square,
)
from .compiling import inner
from .simd import LANES, Floats, Sizes, at, keep_loops_rolled


def _first_cache_kibibytes() -> int:
    try:
        return int(Path("/sys/devices/system/cpu/cpu0/cache/index0/size").read_text().strip().removesuffix("K"))
    except (OSError, ValueError):
        return 32


NO_FLOOR = -math.inf
# These keep a block of `b` in the first cache. Its size changes no result.
BLOCK_ROOM, MOST_DEPTH = 9600, 192
_STRIP_BLOCK = BLOCK_ROOM if _first_cache_kibibytes() >= 48 else 6400
# In a tile's multiplications of vectors: what one costs in a strip, and what it costs to walk a word of marks. Below
# `_BUSY_STRIP` vectors a strip gets no quicker, since each sum waits for its last term.
_STRIP_COST, _WORD_COST, _BUSY_STRIP = (1.3, 44, 4) if LANES == 16 else (1.6, 24, 8)
_TOO_SPARSE_TO_BLOCK = 0.12


class Matrix(NamedTuple):
    """Cell (row, column) is `cells[row * down + column * across]`."""

    cells: Floats
    down: int
    across: int


class FirstTerm(NamedTuple):
    """Row `row` of a product starts from the row at `cells[row * down]`, times `scales[row * scales_down]`."""

    cells: Floats
    down: int
    scales: Floats
    scales_down: int


class Scratch(NamedTuple):
    ones: Floats
    block: Floats
    marks: Sizes


@inner
def product(
    a: Matrix, b: Matrix, c: Matrix, start: FirstTerm, shape: Any, floor: float, nonzero: float, scratch: Scratch
) -> None:
    """Multiply for a `shape` of (rows, columns, depth). `a` and `b` may be transposed.

    `nonzero` is about the share of `a` that is not zero. The rest is skipped if that pays.
    """
    keep_loops_rolled()
    rows, columns, depth = shape
    width, skips = whole_vectors(columns), worth_skipping(nonzero, columns, depth)
    widest = _even_piece(width, STRIP_VECTORS * LANES) if skips else TILE_VECTORS * LANES
    deepest = MOST_DEPTH
    if skips and (nonzero > _TOO_SPARSE_TO_BLOCK or b.across != 1):
        deepest = min(deepest, _STRIP_BLOCK // widest // LANES * LANES)
    for top in range(0, rows, MOST_ROWS):
        height, front = min(MOST_ROWS, rows - top), 0
        while front < depth:
            span, left, column = _piece(depth - front, deepest), at(a.cells, top * a.down + front * a.across), 0
            lowest = floor if front + span == depth else NO_FLOOR
            sums = FirstTerm(c.cells, c.down, scratch.ones, 0) if front else start
            scales = (at(sums.scales, top * sums.scales_down), sums.scales_down)
            words = _mark_nonzeros(Matrix(left, a.down, a.across), height, span, scratch.marks) if skips else 0
            while column < width:
                panel = _piece(width - column, widest)
                right, stride = at(b.cells, front * b.down + column * b.across), b.down
                if b.across != 1:  # a block at a time, so that the copy never leaves the first cache
                    transpose(right, b.across, scratch.block, panel, panel, whole_vectors(span))
                    right, stride = scratch.block, panel
                into, begin = at(c.cells, top * c.down + column), at(sums.cells, top * sums.down + column)
                operands = (right, stride, into, c.down, begin, sums.down, *scales, lowest)
                if skips:
                    _marked_strips(height, panel // LANES, left, a.down, a.across, scratch.marks, words, operands)
                else:
                    _tiles(height, panel // LANES, left, a.down, a.across, span, operands)
                column += panel
            front += span


@inner
def csr_product(values: Floats, lists: Any, b: Matrix, c: Matrix, start: FirstTerm, shape: Any, floor: float) -> None:
    """Multiply where `a` is its stored `values` and `lists` of (their columns, each row's first, each row's end)."""
    rows, width, column = shape[0], whole_vectors(shape[1]), 0
    while column < width:
        panel = _piece(width - column, STRIP_VECTORS * LANES)
        right, into, begin = at(b.cells, column), at(c.cells, column), at(start.cells, column)
        _csr_strips(rows, panel // LANES, values, lists, (right, b.down, into, c.down, begin, *start[1:], floor))
        column += panel


@inner
def worth_skipping(nonzero: float, columns: int, depth: int) -> bool:
    vectors, words = whole_vectors(columns) // LANES, (depth + WORD - 1) // WORD
    return nonzero * depth * _STRIP_COST * max(vectors, _BUSY_STRIP) + words * _WORD_COST < depth * vectors


@inner
def nonzero_share(a: Matrix, rows: int, columns: int, scratch: Scratch) -> float:
    """Estimate it from a few rows."""
    sampled, span = min(rows, 4), min(columns, MOST_DEPTH)
    count = 0
    for word in range(_mark_nonzeros(Matrix(a.cells, rows // sampled * a.down, 1), sampled, span, scratch.marks)):
        for row in range(sampled):
            count += count_bits(scratch.marks[word * MOST_ROWS + row])
    return count / (sampled * span)


@inner
def transpose(source: Floats, source_stride: int, target: Floats, target_stride: int, rows: int, columns: int) -> None:
    keep_loops_rolled()
    if min(rows, columns) < LANES:
        for row in range(rows):
            for column in range(columns):
                target[column * target_stride + row] = source[row * source_stride + column]
        return
    for down in range(0, rows, LANES):
        for across in range(0, columns, LANES):
            row, column = min(down, rows - LANES), min(across, columns - LANES)  # the last squares overlap
            square = at(source, row * source_stride + column)
            transpose_square(square, source_stride, at(target, column * target_stride + row), target_stride)


@inner
def whole_vectors(floats: int) -> int:
    return floats + -floats % LANES


@inner
def _piece(left: int, most: int) -> int:
    """Return how much to take next, so that the last two pieces are about equal."""
    return left if left <= most else min(most, whole_vectors((left + 1) // 2))


@inner
def _even_piece(whole: int, most: int) -> int:
    """Return the size of the fewest equal pieces that cover `whole`."""
    pieces = (whole + most - 1) // most
    return whole_vectors((whole + pieces - 1) // pieces)


@inner
def _mark_nonzeros(a: Matrix, rows: int, columns: int, marks: Sizes) -> int:
    """Return the words that each row takes. `a` may be transposed. This reads up to a word's floats past its edge."""
    keep_loops_rolled()
    words = (columns + WORD - 1) // WORD
    for word in range(words):
        count, own = min(WORD, columns - word * WORD), at(marks, word * MOST_ROWS)
        cells = at(a.cells, word * WORD * a.across)
        if a.across == 1:
            wanted = -1 if count == WORD else (1 << count) - 1
            for row in range(rows):
                own[row] = nonzero_bits(at(cells, row * a.down)) & wanted
        else:
            for row in range(0, rows, LANES):
                mark_columns(at(cells, row), a.across, count, at(own, row))
    return words


@inner
def _csr_strips(rows: int, vectors: int, values: Floats, lists: Any, operands: Any) -> None:
    keep_loops_rolled()
    csr_strips(rows, vectors, values, *(lists + operands))


@inner
def _marked_strips(
    rows: int, vectors: int, a: Floats, a_row: int, a_step: int, marks: Sizes, words: int, operands: Any
) -> None:
    keep_loops_rolled()
    marked_strips(rows, vectors, a, a_row, a_step, marks, words, *operands)


@inner
def _tiles(rows: int, vectors: int, a: Floats, a_row: int, a_step: int, depth: int, operands: Any) -> None:
    keep_loops_rolled()
    tiles(rows, vectors, a, a_row, a_step, depth, *operands)
