"""The innermost loops of the products, written as LLVM IR so that their sums stay in registers."""

from collections.abc import Iterable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .simd import (
    FLOATS,
    INDEX,
    INTEGERS,
    LANES,
    REGISTERS,
    SIZE,
    SIZES,
    VECTOR,
    broadcast,
    call,
    operation,
    read,
    shuffle,
    write,
)

SHORT_TILE, TILE_VECTORS = 4, 3
STRIP_VECTORS = 9 if LANES == 16 else 14  # more would not fit the registers, or keep `b` in the first cache
MOST_ROWS = 512
"""Of `a` in one block. Its marks lie word by word, each with a place for this many rows."""
WORD = 64
"""Columns of `a` whose nonzeros one integer marks. Walking its bits spares the load that a list of them would cost."""


def _cell(builder: Any, pointer: Any, row: Any, stride: Any, column: int = 0) -> Any:
    row = INDEX(row) if isinstance(row, int) else row
    return builder.gep(builder.gep(pointer, [builder.mul(row, stride)]), [INDEX(column)])


def _index_at(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.sext(builder.load(builder.gep(pointer, [index])), INDEX)


def _cases(builder: Any, value: Any, choices: Iterable[int]) -> Iterator[int]:
    """Emit the caller's loop body once for each choice, to run when `value` equals it."""
    for choice in choices:
        with builder.if_then(builder.icmp_signed("==", value, INDEX(choice))):
            yield choice


class _Sums:
    """The rows from `top` of `c = max(floor, start + a @ b)`, held in registers from the first term to the last."""

    def __init__(self, builder: Any, top: Any, height: int, vectors: int, operands: Any) -> None:
        self.builder, self.columns = builder, range(0, vectors * LANES, LANES)
        self.b, self.b_stride, c, self.c_stride, start, start_stride, scales, scale_stride, self.floor = operands
        self.c, start = _cell(builder, c, top, self.c_stride), _cell(builder, start, top, start_stride)
        scales, self.sums = _cell(builder, scales, top, scale_stride), {}
        for row in range(height):
            scale = broadcast(builder, builder.load(_cell(builder, scales, row, scale_stride)))
            for column in self.columns:
                first = builder.fmul(scale, read(builder, _cell(builder, start, row, start_stride, column)))
                self.sums[row, column] = cgutils.alloca_once_value(builder, first)

    def add(self, factors: list[Any], b: Any, depth: Any) -> None:
        """Add row `depth` of `b` to each row of the block, times the float that its factor points to."""
        builder = self.builder
        right = [read(builder, _cell(builder, b, depth, self.b_stride, column)) for column in self.columns]
        for row, factor in enumerate(factors):
            left = broadcast(builder, builder.load(factor))
            for column, vector in zip(self.columns, right, strict=True):
                total = self.sums[row, column]
                builder.store(call(builder, "fmuladd", left, vector, builder.load(total)), total)

    def store(self) -> None:
        builder, floor = self.builder, broadcast(self.builder, self.floor)
        for (row, column), total in self.sums.items():
            value = builder.load(total)
            value = builder.select(builder.fcmp_ordered("<", value, floor), floor, value)  # a NaN stays one
            write(builder, value, _cell(builder, self.c, row, self.c_stride, column))


def _tiles(builder: Any, rows: Any, vectors: Any, a: Any, a_row: Any, a_step: Any, depth: Any, *operands: Any) -> None:
    """Multiply a panel of `vectors` in tiles of several rows. The last tile may run past `rows`."""
    for width in _cases(builder, vectors, range(1, TILE_VECTORS + 1)):
        tall = min(8, REGISTERS * 3 // 4 // width)  # a quarter of the registers are left for operands
        tall_rows = builder.sub(rows, builder.urem(rows, INDEX(tall))) if tall > SHORT_TILE else INDEX(0)
        for height, run in {tall: (INDEX(0), tall_rows), SHORT_TILE: (tall_rows, rows)}.items():
            with cgutils.for_range_slice(builder, *run, INDEX(height)) as (top, _):
                sums = _Sums(builder, top, height, width, operands)
                a_rows = [_cell(builder, _cell(builder, a, top, a_row), row, a_row) for row in range(height)]
                with cgutils.for_range(builder, depth) as loop:
                    sums.add([_cell(builder, row, loop.index, a_step) for row in a_rows], sums.b, loop.index)
                sums.store()


def _strips(builder: Any, rows: Any, vectors: Any, operands: Any) -> Iterator[tuple[Any, _Sums]]:
    """Emit the caller's loop body for each row of a panel of `vectors`, to add that row's terms."""
    for width in _cases(builder, vectors, range(1, STRIP_VECTORS + 1)):
        with cgutils.for_range(builder, rows) as row:
            yield row.index, (sums := _Sums(builder, row.index, 1, width, operands))
            sums.store()


def _csr_strips(
    builder: Any, rows: Any, vectors: Any, values: Any, places: Any, firsts: Any, ends: Any, *operands: Any
) -> None:
    """Multiply where a row of `a` is `values[firsts[row] : ends[row]]`, in the columns that `places` lists."""
    for row, sums in _strips(builder, rows, vectors, operands):
        first, end = (_index_at(builder, pointer, row) for pointer in (firsts, ends))
        with cgutils.for_range_slice(builder, first, end, INDEX(1)) as (entry, _):
            sums.add([builder.gep(values, [entry])], sums.b, _index_at(builder, places, entry))


def _marked_strips(
    builder: Any, rows: Any, vectors: Any, a: Any, a_row: Any, a_step: Any, marks: Any, words: Any, *operands: Any
) -> None:
    """Multiply from the columns of `a` that are set in each row's `words` of `marks`."""
    left = cgutils.alloca_once(builder, INDEX)
    for row, sums in _strips(builder, rows, vectors, operands):
        with cgutils.for_range(builder, words) as word:
            builder.store(builder.load(builder.gep(_cell(builder, marks, word.index, INDEX(MOST_ROWS)), [row])), left)
            first = builder.mul(word.index, INDEX(WORD))
            factors = _cell(builder, _cell(builder, a, row, a_row), first, a_step)
            b = _cell(builder, sums.b, first, sums.b_stride)
            for bit in _set_bits(builder, left):
                sums.add([_cell(builder, factors, bit, a_step)], b, bit)


def _set_bits(builder: Any, left: Any) -> Iterator[Any]:
    """Emit the caller's loop body for each bit of the integer at `left`, from the lowest up."""
    test, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    bits = builder.load(left)
    builder.cbranch(builder.icmp_unsigned("!=", bits, INDEX(0)), body, end)
    builder.position_at_end(body)
    builder.store(builder.and_(bits, builder.sub(bits, INDEX(1))), left)
    yield builder.cttz(bits, cgutils.true_bit)
    builder.branch(test)
    builder.position_at_end(end)


def _nonzero_bits(builder: Any, a: Any) -> Any:
    """Return a bit for each of the `WORD` floats at `a` that is not zero."""
    floats = ir.VectorType(ir.FloatType(), WORD)
    return builder.bitcast(builder.fcmp_unordered("!=", read(builder, a, floats), floats(None)), INDEX)


def _mark_columns(builder: Any, a: Any, stride: Any, rows: Any, marks: Any) -> None:
    """For each of LANES columns, write a word with a bit for each of the `rows` in which it is not zero."""
    words = ir.VectorType(INDEX, LANES)
    bits, bit = (cgutils.alloca_once_value(builder, words([first] * LANES)) for first in (0, 1))
    with cgutils.for_range(builder, rows) as row:
        nonzero = builder.fcmp_unordered("!=", read(builder, _cell(builder, a, row.index, stride)), VECTOR(None))
        so_far, own = builder.load(bits), builder.load(bit)
        builder.store(builder.or_(so_far, builder.select(nonzero, own, words(None))), bits)
        builder.store(builder.add(own, own), bit)
    write(builder, builder.load(bits), marks)


def _transpose(builder: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> None:
    """Transpose a square of LANES floats a side: first the groups of four, and then the floats within each."""
    rows = [read(builder, _cell(builder, source, row, source_stride)) for row in range(LANES)]

    def exchange(apart: int, low: list[int], high: list[int]) -> None:
        for row in (row for row in range(LANES) if not row & apart):
            first, second = rows[row], rows[row + apart]
            rows[row], rows[row + apart] = (shuffle(builder, first, second, lanes) for lanes in (low, high))

    for apart in (apart for apart in (4, 8) if apart < LANES):
        exchange(apart, *([lane for lane in range(2 * LANES) if lane // 4 % 2 == odd] for odd in (0, 1)))
    zipped = [lane - lane % 4 + lane % 4 // 2 + lane % 2 * LANES for lane in range(LANES)]
    for apart in (2, 1):
        exchange(apart, zipped, [lane + 2 for lane in zipped])
    for row, vector in enumerate(rows):
        write(builder, vector, _cell(builder, target, row, target_stride))


_OPERANDS = (FLOATS, SIZE, FLOATS, SIZE, FLOATS, SIZE, FLOATS, SIZE, types.float32)

tiles = operation(types.void(SIZE, SIZE, FLOATS, SIZE, SIZE, SIZE, *_OPERANDS), _tiles)
csr_strips = operation(types.void(SIZE, SIZE, FLOATS, INTEGERS, INTEGERS, INTEGERS, *_OPERANDS), _csr_strips)
marked_strips = operation(types.void(SIZE, SIZE, FLOATS, SIZE, SIZE, SIZES, SIZE, *_OPERANDS), _marked_strips)
mark_columns = operation(types.void(FLOATS, SIZE, SIZE, SIZES), _mark_columns)
nonzero_bits = operation(SIZE(FLOATS), _nonzero_bits)
count_bits = operation(SIZE(SIZE), lambda builder, bits: builder.ctpop(bits))
transpose_square = operation(types.void(FLOATS, SIZE, FLOATS, SIZE), _transpose)
