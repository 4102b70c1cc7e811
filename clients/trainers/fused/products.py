"""Matrix products `c = finish(start + a @ b)`, blocked for the caches.

`start` is one row, `shape` is (rows, columns, depth), and `b`, `c` and `gate` share one row stride. Terms are added
in order of depth, so a row's result does not depend on the rows beside it.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numba import njit

from .simd import (
    KEEP,
    LANES,
    SHORT_TILE,
    STRIP_DEPTH,
    STRIP_VECTORS,
    TALL_TILE,
    TILE_VECTORS,
    at,
    dense_tile,
    listed_strip,
    sparse_strip,
    transpose_block,
)

OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}, "_nrt": False, "no_cfunc_wrapper": True}

# These keep a panel of b in the first cache, and a block of a in the second.
_ROWS_AT_ONCE = 144
_DEPTH_AT_ONCE = 160
_DENSE_ABOVE = 0.68  # a term costs a strip about half as much again as it costs a tile
_NARROWEST_STRIP, _WIDEST_STRIP = STRIP_VECTORS[0], STRIP_VECTORS[-1]

Function = TypeVar("Function", bound=Callable[..., Any])


def inner(function: Function) -> Function:
    """Compile a function that only compiled code calls."""
    return cast(Function, njit(no_cpython_wrapper=True, **OPTIONS)(function))


@inner
def dense_product(
    a: Any, a_row: Any, a_step: Any, b: Any, c: Any, stride: int, shape: Any, start: Any, finish: Any, gate: Any
) -> None:
    """Multiply in register tiles. `a` has a stride for each axis, so it may be read transposed."""
    rows, columns, depth = shape
    for top in range(0, rows, _ROWS_AT_ONCE):
        bottom = min(rows, top + _ROWS_AT_ONCE)
        for front in range(0, depth, _DEPTH_AT_ONCE):
            span = min(depth - front, _DEPTH_AT_ONCE)
            mode = finish if front + span == depth else KEEP
            column = 0
            while column < columns:
                left = (columns - column + LANES - 1) // LANES
                vectors = 2 if left == TILE_VECTORS + 1 else min(left, TILE_VECTORS)
                panel, row = at(b, front * stride + column), top
                while row < bottom:
                    height = TALL_TILE if bottom - row >= TALL_TILE else SHORT_TILE
                    cell = row * stride + column
                    begin, begin_stride = (at(c, cell), stride) if front else (at(start, column), 0)
                    dense_tile(
                        height, vectors, at(a, row * a_row + front * a_step), a_row, a_step, span,
                        panel, at(c, cell), stride, begin, begin_stride, mode, at(gate, cell),
                    )  # fmt: skip
                    row += height
                column += vectors * LANES


@inner
def worth_skipping_zeros(columns: int) -> bool:
    return columns > (_NARROWEST_STRIP - 1) * LANES


@inner
def nonzero_share(a: Any, a_row: int, rows: int, columns: int) -> float:
    """Estimate it from a few rows."""
    count, step = 0, rows // 4 + 1
    for row in range(0, rows, step):
        cells = at(a, row * a_row)
        for column in range(columns):
            count += cells[column] != 0
    return count / (columns * len(range(0, rows, step)))


@inner
def relu_product(
    a: Any, a_row: int, b: Any, c: Any, stride: int, shape: Any, start: Any, finish: Any, gate: Any
) -> None:
    """Multiply where `a` has passed a ReLU. About half its entries are then exactly zero, and add nothing."""
    rows, columns, depth = shape
    if not worth_skipping_zeros(columns) or nonzero_share(a, a_row, rows, depth) > _DENSE_ABOVE:
        dense_product(a, a_row, np.int64(1), b, c, stride, shape, start, finish, gate)
        return
    width = (columns + LANES - 1) // LANES
    panels, slices = (width + _WIDEST_STRIP - 1) // _WIDEST_STRIP, (depth + STRIP_DEPTH - 1) // STRIP_DEPTH
    for top in range(0, rows, _ROWS_AT_ONCE):
        for panel in range(panels):
            first = panel * width // panels
            vectors, column = (panel + 1) * width // panels - first, first * LANES
            for part in range(slices):
                front, back = part * depth // slices, (part + 1) * depth // slices
                mode = finish if back == depth else KEEP
                for row in range(top, min(rows, top + _ROWS_AT_ONCE)):
                    cell = row * stride + column
                    sparse_strip(
                        vectors, at(a, row * a_row + front), back - front, at(b, front * stride + column),
                        at(c, cell), stride, at(c, cell) if front else at(start, column), 0, mode, at(gate, cell),
                    )  # fmt: skip


@inner
def csr_product(x: Any, batch: Any, b: Any, c: Any, stride: int, columns: int, start: Any, finish: Any) -> None:
    """Multiply the rows `batch` of a CSR matrix, each by adding up the few rows of `b` that it names."""
    values, places, starts = x
    for column in range(0, columns, _WIDEST_STRIP * LANES):
        vectors = min(_WIDEST_STRIP, (columns - column + LANES - 1) // LANES)
        for row in range(len(batch)):
            first, last = starts[batch[row]], starts[batch[row] + 1]
            listed_strip(
                vectors, at(values, first), at(places, first), last - first,
                at(b, column), at(c, row * stride + column), stride, at(start, column), 0, finish, c,
            )  # fmt: skip


@inner
def transpose(source: Any, source_stride: int, target: Any, target_stride: int, rows: int, columns: int) -> None:
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            block = at(source, row * source_stride + column)
            transpose_block(block, source_stride, at(target, column * target_stride + row), target_stride)
