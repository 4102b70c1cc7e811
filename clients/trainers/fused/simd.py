"""Vector building blocks that numba cannot express, written as LLVM IR for whichever processor numba targets."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic


def _vector_unit() -> tuple[int, int]:
    """Return the floats in a vector register and the number of such registers."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    enabled = features.split(",")
    if "+avx512f" in enabled:
        return 16, 32
    if "+avx" in enabled:
        return 8, 16
    return 4, 32 if triple.startswith(("aarch64", "arm64")) else 16


LANES, _REGISTERS = _vector_unit()
SHORT_TILE = 4
TALL_TILE = _REGISTERS // 4
TILE_VECTORS = 3  # a tall tile then leaves a quarter of the registers for operands
STRIP_DEPTH = 64  # one bit of a word for each term
STRIP_VECTORS = range(5, 10)  # fewer leave the multipliers waiting; more would not keep `b` in the first cache
KEEP, RELU, GATE = range(3)

_INDEX = ir.IntType(64)
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_FLOATS = types.CPointer(types.float32)


def _element(builder: Any, pointer: Any, row: Any, stride: Any, column: int = 0) -> Any:
    row = _INDEX(row) if isinstance(row, int) else row
    return builder.gep(pointer, [builder.add(builder.mul(row, stride), _INDEX(column))])


def _load(builder: Any, pointer: Any) -> Any:
    return builder.load(builder.bitcast(pointer, _VECTOR.as_pointer()), align=4)


def _store(builder: Any, vector: Any, pointer: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, _VECTOR.as_pointer()), align=4)


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), LANES)(lanes))


def _broadcast(builder: Any, pointer: Any) -> Any:
    seeded = builder.insert_element(_VECTOR(None), builder.load(pointer), _INDEX(0))
    return _shuffle(builder, seeded, seeded, [0] * LANES)


def _gated(builder: Any, value: Any, judge: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<=", judge, _VECTOR(None)), _VECTOR(None), value)


def _multiply_add(builder: Any, *operands: Any) -> Any:
    signature = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
    return builder.call(
        cgutils.get_or_insert_function(builder.module, signature, f"llvm.fmuladd.v{LANES}f32"), operands
    )


def _operation(signature: Any, emit: Callable[..., Any]) -> Any:
    """Make `emit(builder, *arguments)` callable from compiled code."""

    def typer(_context: Any, *arguments: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, packed: Any) -> Any:
            # Without this hint LLVM splits 512-bit vectors in two on Intel processors.
            set.add(builder.function.attributes, f'"min-legal-vector-width"="{LANES * 32}"')
            given = zip(cgutils.unpack_tuple(builder, packed[0]), arguments, signature.args, strict=True)
            return emit(builder, *(context.cast(builder, *conversion) for conversion in given))

        return signature.return_type(types.StarArgTuple.from_types(arguments)), generate

    return intrinsic(typer)


def _address(_context: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return context.make_array(array)(context, builder, arguments[0]).data

    return types.CPointer(array.dtype)(array), generate


def _at(_context: Any, pointer: Any, offset: Any) -> Any:
    return pointer(pointer, types.int64), lambda _context, builder, _signature, given: builder.gep(given[0], given[1:])


def _transpose(builder: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> None:
    rows = [_load(builder, _element(builder, source, row, source_stride)) for row in range(LANES)]
    half = LANES // 2
    zips = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, half)]
    for _ in range(LANES.bit_length() - 1):
        rows = [_shuffle(builder, rows[row], rows[row + half], lanes) for row in range(half) for lanes in zips]
    for row, vector in enumerate(rows):
        _store(builder, vector, _element(builder, target, row, target_stride))


class _Sums:
    """A block of `c = finish(start + a @ b)` that stays in registers from the first term to the last.

    `b`, `c` and `gate` share one row stride. `finish` is KEEP, RELU, or GATE, which zeroes the result wherever
    `gate` is not positive.
    """

    def __init__(self, builder: Any, height: int, vectors: int, operands: Any) -> None:
        self.builder, self.height, self.columns = builder, height, range(0, vectors * LANES, LANES)
        self.b, self.c, self.stride, start, start_stride, self.finish, self.gate = operands
        self.sums = {
            (row, column): cgutils.alloca_once_value(
                builder, _load(builder, _element(builder, start, row, start_stride, column))
            )
            for row in range(height)
            for column in self.columns
        }

    def add(self, factors: list[Any], depth: Any) -> None:
        """Add row `depth` of `b` to each row of the block, times the float that its factor points to."""
        builder = self.builder
        right = [_load(builder, _element(builder, self.b, depth, self.stride, column)) for column in self.columns]
        for row, factor in enumerate(factors):
            left = _broadcast(builder, factor)
            for column, vector in zip(self.columns, right, strict=True):
                total = self.sums[row, column]
                builder.store(_multiply_add(builder, left, vector, builder.load(total)), total)

    def store(self) -> None:
        builder = self.builder
        for mode in (KEEP, RELU, GATE):
            with builder.if_then(builder.icmp_signed("==", self.finish, _INDEX(mode))):
                for (row, column), total in self.sums.items():
                    judge = value = builder.load(total)
                    if mode == GATE:
                        judge = _load(builder, _element(builder, self.gate, row, self.stride, column))
                    if mode != KEEP:
                        value = _gated(builder, value, judge)
                    _store(builder, value, _element(builder, self.c, row, self.stride, column))


def _cases(builder: Any, value: Any, choices: Iterable[int]) -> Iterator[int]:
    """Emit the caller's loop body once for each choice, to run when `value` equals it."""
    for choice in choices:
        with builder.if_then(builder.icmp_signed("==", value, _INDEX(choice))):
            yield choice


def _dense_tile(
    builder: Any, height: Any, vectors: Any, a: Any, a_row: Any, a_step: Any, depth: Any, *rest: Any
) -> None:
    for rows in _cases(builder, height, {SHORT_TILE, TALL_TILE}):
        for width in _cases(builder, vectors, range(1, TILE_VECTORS + 1)):
            sums = _Sums(builder, rows, width, rest)
            a_rows = [_element(builder, a, row, a_row) for row in range(rows)]
            with cgutils.for_range(builder, depth) as loop:
                sums.add([_element(builder, row, loop.index, a_step) for row in a_rows], loop.index)
            sums.store()


def _nonzero_bits(builder: Any, a: Any, depth: Any) -> Any:
    bits = _INDEX(0)
    for first in range(0, STRIP_DEPTH, LANES):
        nonzero = builder.fcmp_unordered("!=", _load(builder, builder.gep(a, [_INDEX(first)])), _VECTOR(None))
        packed = builder.zext(builder.bitcast(nonzero, ir.IntType(LANES)), _INDEX)
        bits = builder.or_(bits, builder.shl(packed, _INDEX(first)))
    return builder.and_(bits, builder.lshr(_INDEX(-1), builder.sub(_INDEX(STRIP_DEPTH), depth)))


def _sparse_strip(builder: Any, vectors: Any, a: Any, depth: Any, *rest: Any) -> None:
    """One row of a product, from the nonzero entries of `a` alone."""
    bits = cgutils.alloca_once_value(builder, _nonzero_bits(builder, a, depth))
    for width in _cases(builder, vectors, STRIP_VECTORS):
        sums = _Sums(builder, 1, width, rest)
        with cgutils.for_range(builder, builder.ctpop(builder.load(bits))):
            left = builder.load(bits)
            index = builder.cttz(left, cgutils.true_bit)
            builder.store(builder.and_(left, builder.sub(left, _INDEX(1))), bits)
            sums.add([builder.gep(a, [index])], index)
        sums.store()


def _listed_strip(builder: Any, vectors: Any, values: Any, places: Any, count: Any, *rest: Any) -> None:
    """One row of a product, from a row of `a` that is given as values and their places."""
    for width in _cases(builder, vectors, range(1, STRIP_VECTORS.stop)):
        sums = _Sums(builder, 1, width, rest)
        with cgutils.for_range(builder, count) as loop:
            sums.add(
                [builder.gep(values, [loop.index])],
                builder.sext(builder.load(builder.gep(places, [loop.index])), _INDEX),
            )
        sums.store()


def _add_scaled(builder: Any, target: Any, source: Any, scale: Any, count: Any) -> None:
    factor = _broadcast(builder, scale)
    with cgutils.for_range_slice(builder, _INDEX(0), count, _INDEX(LANES)) as (index, _):
        into, term = builder.gep(target, [index]), _load(builder, builder.gep(source, [index]))
        _store(builder, _multiply_add(builder, factor, term, _load(builder, into)), into)


def _gate_scaled(builder: Any, target: Any, source: Any, scale: Any, gate: Any, count: Any) -> None:
    factor = _broadcast(builder, scale)
    with cgutils.for_range_slice(builder, _INDEX(0), count, _INDEX(LANES)) as (index, _):
        term, judge = (_load(builder, builder.gep(pointer, [index])) for pointer in (source, gate))
        _store(builder, _gated(builder, builder.fmul(factor, term), judge), builder.gep(target, [index]))


def _dot(builder: Any, first: Any, second: Any, count: Any) -> Any:
    total = cgutils.alloca_once_value(builder, _VECTOR(None))
    with cgutils.for_range_slice(builder, _INDEX(0), count, _INDEX(LANES)) as (index, _):
        terms = (_load(builder, builder.gep(pointer, [index])) for pointer in (first, second))
        builder.store(_multiply_add(builder, *terms, builder.load(total)), total)
    sums = builder.load(total)
    for step in reversed(range(LANES.bit_length() - 1)):
        sums = builder.fadd(sums, _shuffle(builder, sums, sums, [lane ^ (1 << step) for lane in range(LANES)]))
    return builder.extract_element(sums, _INDEX(0))


_SIZE = types.int64
_OPERANDS = (_FLOATS, _FLOATS, _SIZE, _FLOATS, _SIZE, _SIZE, _FLOATS)

# Raw pointers carry no reference counts or sign checks, which would keep LLVM from vectorising the loops over them.
address: Any = intrinsic(_address)
at: Any = intrinsic(_at)
add_scaled = _operation(types.void(_FLOATS, _FLOATS, _FLOATS, _SIZE), _add_scaled)
gate_scaled = _operation(types.void(_FLOATS, _FLOATS, _FLOATS, _FLOATS, _SIZE), _gate_scaled)
dot = _operation(types.float32(_FLOATS, _FLOATS, _SIZE), _dot)
transpose_block = _operation(types.void(_FLOATS, _SIZE, _FLOATS, _SIZE), _transpose)
dense_tile = _operation(types.void(_SIZE, _SIZE, _FLOATS, _SIZE, _SIZE, _SIZE, *_OPERANDS), _dense_tile)
sparse_strip = _operation(types.void(_SIZE, _FLOATS, _SIZE, *_OPERANDS), _sparse_strip)
listed_strip = _operation(types.void(_SIZE, _FLOATS, types.CPointer(types.int32), _SIZE, *_OPERANDS), _listed_strip)
