"""The innermost loops of the products, written as LLVM IR so that their sums stay in registers."""

from collections.abc import Iterable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .simd import FLOATS, INDEX, INTEGERS, LANES, REGISTERS, SIZE, broadcast, call, operation, read, shuffle, write

SHORT_TILE, TILE_VECTORS = 4, 3
STRIP_VECTORS = 9 if LANES == 16 else 14  # more would not fit the registers, or keep `b` in the first cache

_INTEGER = ir.IntType(32)
_SET_BITS = b"".join(bytes(bit for bit in range(8) if byte >> bit & 1).ljust(8, b"\0") for byte in range(256))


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

    def add(self, factors: list[Any], depth: Any) -> None:
        """Add row `depth` of `b` to each row of the block, times the float that its factor points to."""
        builder = self.builder
        right = [read(builder, _cell(builder, self.b, depth, self.b_stride, column)) for column in self.columns]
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
                    sums.add([_cell(builder, row, loop.index, a_step) for row in a_rows], loop.index)
                sums.store()


def _strips(
    builder: Any, rows: Any, vectors: Any, a: Any, a_row: Any, places: Any, firsts: Any, ends: Any, *operands: Any
) -> None:
    """Multiply a panel of `vectors` row by row, from the columns of `a` listed in `places[firsts[row] : ends[row]]`.

    With an `a_row` of zero, `a` holds only the listed entries, as a CSR matrix does.
    """
    packed = builder.icmp_signed("==", a_row, INDEX(0))
    for width in _cases(builder, vectors, range(1, STRIP_VECTORS + 1)):
        with cgutils.for_range(builder, rows) as row:
            sums, factors = _Sums(builder, row.index, 1, width, operands), _cell(builder, a, row.index, a_row)
            first, end = (_index_at(builder, pointer, row.index) for pointer in (firsts, ends))
            with cgutils.for_range_slice(builder, first, end, INDEX(1)) as (entry, _):
                place = _index_at(builder, places, entry)
                sums.add([builder.gep(factors, [builder.select(packed, entry, place)])], place)
            sums.store()


def _list_eight(builder: Any, a: Any, first: Any, wanted: Any, places: Any) -> Any:
    """List the nonzeros among the eight floats from `a[first]` whose bit is `wanted`, and count them. No branch."""
    floats, byte = ir.VectorType(ir.FloatType(), 8), ir.IntType(8)
    nonzero = builder.fcmp_unordered("!=", read(builder, builder.gep(a, [first]), floats), floats(None))
    bits = builder.and_(builder.zext(builder.bitcast(nonzero, byte), INDEX), wanted)
    table = builder.module.globals.get("set_bits")
    if table is None:
        table = cgutils.global_constant(builder, "set_bits", cgutils.make_bytearray(_SET_BITS))
        table.align = 8
    listed = read(builder, builder.gep(table, [INDEX(0), builder.mul(bits, INDEX(8))]), ir.VectorType(byte, 8))
    offset = broadcast(builder, builder.trunc(first, _INTEGER), 8)
    write(builder, builder.add(builder.zext(listed, offset.type), offset), places)
    return builder.ctpop(bits)


def _transpose(builder: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> None:
    """Transpose a square of LANES floats a side. Loads move the groups of four, as shuffles across them are slow."""
    quad = ir.VectorType(ir.FloatType(), 4)

    def within_quads(first: Any, second: Any, picks: tuple[int, ...]) -> Any:
        lanes = [group + pick % 4 + pick // 4 * LANES for group in range(0, LANES, 4) for pick in picks]
        return shuffle(builder, first, second, lanes)

    for column in range(0, LANES, 4):
        rows = [read(builder, _cell(builder, source, row, source_stride, column), quad) for row in range(LANES)]
        while len(rows) > 4:
            joined = list(range(2 * rows[0].type.count))
            rows = [shuffle(builder, rows[row], rows[row + 4], joined) for row in range(len(rows)) if row % 8 < 4]
        for _ in range(2):
            rows = [
                within_quads(rows[row], rows[row + 2], picks)
                for row in (0, 1)
                for picks in ((0, 4, 1, 5), (2, 6, 3, 7))
            ]
        for row, vector in enumerate(rows):
            write(builder, vector, _cell(builder, target, column + row, target_stride))


_OPERANDS = (FLOATS, SIZE, FLOATS, SIZE, FLOATS, SIZE, FLOATS, SIZE, types.float32)

tiles = operation(types.void(SIZE, SIZE, FLOATS, SIZE, SIZE, SIZE, *_OPERANDS), _tiles)
strips = operation(types.void(SIZE, SIZE, FLOATS, SIZE, INTEGERS, INTEGERS, INTEGERS, *_OPERANDS), _strips)
list_eight = operation(SIZE(FLOATS, SIZE, SIZE, INTEGERS), _list_eight)
transpose_square = operation(types.void(FLOATS, SIZE, FLOATS, SIZE), _transpose)
