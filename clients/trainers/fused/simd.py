"""Raw pointers and a vector of floats for numba, as wide as the registers of whichever processor it targets.

Raw pointers carry no reference counts or sign checks. Vectors take `+`, `-`, `*` and `/`, with each other or a number.
"""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias, get_type_hints

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, lower_cast, models, register_model, type_callable


def _vector_unit() -> tuple[int, int]:
    """Return the floats in a vector register and the number of such registers."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    enabled = features.split(",")
    if "+avx512f" in enabled:
        return 16, 32
    if "+avx" in enabled:
        return 8, 16
    return 4, 32 if triple.startswith(("aarch64", "arm64")) else 16


LANES, REGISTERS = _vector_unit()
INDEX, VECTOR = ir.IntType(64), ir.VectorType(ir.FloatType(), LANES)
SIZE, FLOATS, INTEGERS = types.int64, types.CPointer(types.float32), types.CPointer(types.int32)
SIZES = types.CPointer(SIZE)
_LARGEST_EXPONENT = 60.0  # far enough from the denormal floats, which are slow, to divide by a sum

Floats: TypeAlias = Annotated[Any, FLOATS]
Integers: TypeAlias = Annotated[Any, INTEGERS]
Sizes: TypeAlias = Annotated[Any, SIZES]


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_VECTOR = _VectorType("FloatVector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, VECTOR))


def read(builder: Any, pointer: Any, kind: Any = VECTOR) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=4)


def write(builder: Any, value: Any, pointer: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=4)


def shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(lanes))(lanes))


def broadcast(builder: Any, value: Any, lanes: int = LANES) -> Any:
    seeded = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, INDEX(0))
    return shuffle(builder, seeded, seeded, [0] * lanes)


def call(builder: Any, name: str, *operands: Any) -> Any:
    """Call one of LLVM's functions on vectors."""
    signature = ir.FunctionType(VECTOR, [VECTOR] * len(operands))
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{LANES}f32"), operands)


def operation(signature: Any, emit: Callable[..., Any]) -> Any:
    """Make `emit(builder, *arguments)` callable from compiled code."""

    def typer(_context: Any, *arguments: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, packed: Any) -> Any:
            # Without this hint LLVM splits 512-bit vectors in two on Intel processors.
            set.add(builder.function.attributes, f'"min-legal-vector-width"="{LANES * 32}"')
            given = zip(cgutils.unpack_tuple(builder, packed[0]), arguments, signature.args, strict=True)
            return emit(builder, *(context.cast(builder, *conversion) for conversion in given))

        return signature.return_type(types.StarArgTuple.from_types(arguments)), generate

    return intrinsic(typer)


def _field_type(hint: Any) -> Any:
    if hasattr(hint, "__metadata__"):
        return hint.__metadata__[0]
    if hint is int:
        return SIZE
    return types.BaseTuple.from_types(list(map(_field_type, get_type_hints(hint, include_extras=True).values())), hint)


def reader(record: Any) -> Any:
    """Return a compiled function from (int64 pointer, index) to the NamedTuple `record` of sizes and pointers there."""
    kind = _field_type(record)
    stored = cpu_target.target_context.get_value_type(kind).as_pointer()
    return operation(
        kind(SIZES, SIZE),
        lambda builder, pointer, index: builder.load(builder.gep(builder.bitcast(pointer, stored), [index])),
    )


def _fill(context: Any, builder: Any, kind: Any, _vector: Any, number: Any) -> Any:
    return broadcast(builder, context.cast(builder, number, kind, types.float32))


lower_cast(types.Number, _VectorType)(_fill)


def _define_operator(function: Any, instruction: str) -> None:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        operands = (context.cast(builder, *each, _VECTOR) for each in zip(given, signature.args, strict=True))
        return getattr(builder, instruction)(*operands, flags=["contract"])

    type_callable(function)(lambda _context: lambda left, right: _VECTOR if _VECTOR in (left, right) else None)
    for kinds in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
        lower_builtin(function, *kinds)(generate)


for _name, _prefix in itertools.product(("add", "sub", "mul", "truediv"), ("", "i")):
    _define_operator(getattr(operator, _prefix + _name), "f" + _name[-3:])


def _address(_context: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return context.make_array(array)(context, builder, arguments[0]).data

    return types.CPointer(array.dtype)(array), generate


def _at(_context: Any, pointer: Any, offset: Any) -> Any:
    return pointer(pointer, SIZE), lambda _context, builder, _signature, given: builder.gep(given[0], given[1:])


def _gate(builder: Any, value: Any, judge: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<=", judge, VECTOR(None)), VECTOR(None), value)


def _sqrt_plus(builder: Any, value: Any, added: Any) -> Any:
    if LANES == 4:
        return builder.fadd(call(builder, "sqrt", value), added)
    # With AVX, one Newton step from the processor's estimate of 1 / sqrt is faster, and within two roundings.
    eight = ir.VectorType(ir.FloatType(), 8)
    estimate = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(eight, [eight]), "llvm.x86.avx.rsqrt.ps.256"
    )
    parts = [
        builder.call(estimate, [shuffle(builder, value, value, [*range(top, top + 8)])]) for top in range(0, LANES, 8)
    ]
    inverse = shuffle(builder, parts[0], parts[-1], [*range(LANES)])
    root, half = builder.fmul(value, inverse), builder.fmul(VECTOR([-0.5] * LANES), inverse)
    return call(builder, "fmuladd", root, call(builder, "fmuladd", root, half, VECTOR([1.5] * LANES)), added)


def _exp(builder: Any, value: Any) -> Any:
    """Split off a power of two, and take the Taylor series of what is left."""

    def every(number: float) -> Any:
        return VECTOR([number] * LANES)

    for beyond, limit in (("<", -_LARGEST_EXPONENT), (">", _LARGEST_EXPONENT)):
        value = builder.select(builder.fcmp_ordered(beyond, value, every(limit)), every(limit), value)
    rounder = every(1.5 * 2**23 + 127)  # in the sum, the lowest bits are the exponent of the nearest power of two
    rounded = call(builder, "fmuladd", value, every(1 / math.log(2)), rounder)
    twos, series = builder.fsub(rounded, rounder), every(1 / math.factorial(7))
    for part in (355 / 512, math.log(2) - 355 / 512):  # the first product is exact
        value = call(builder, "fmuladd", twos, every(-part), value)
    for degree in reversed(range(7)):
        series = call(builder, "fmuladd", series, value, every(1 / math.factorial(degree)))
    words = ir.VectorType(ir.IntType(32), LANES)
    power = builder.shl(builder.bitcast(rounded, words), words([23] * LANES))
    return builder.fmul(series, builder.bitcast(power, VECTOR))


def _load_first(builder: Any, pointer: Any, count: Any) -> Any:
    word = ir.IntType(32)
    wanted = builder.icmp_signed(
        "<", ir.VectorType(word, LANES)([*range(LANES)]), broadcast(builder, builder.trunc(count, word))
    )
    operands = [builder.bitcast(pointer, VECTOR.as_pointer()), word(4), wanted, VECTOR(None)]
    signature = ir.FunctionType(VECTOR, [operand.type for operand in operands])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, signature, f"llvm.masked.load.v{LANES}f32.p0"), operands
    )


def _prefetch(builder: Any, pointer: Any) -> None:
    pointer, word = builder.bitcast(pointer, cgutils.voidptr_t), ir.IntType(32)
    signature = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
    prefetch = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(prefetch, [pointer, word(0), word(2), word(1)])  # data to be read, into the second cache


def _sum_lanes(builder: Any, sums: Any) -> Any:
    for step in reversed(range(LANES.bit_length() - 1)):
        sums = builder.fadd(sums, shuffle(builder, sums, sums, [lane ^ (1 << step) for lane in range(LANES)]))
    return builder.extract_element(sums, INDEX(0))


keep_loops_rolled = operation(types.void(), lambda builder: builder.function.attributes.add("optsize"))
"""For a function whose loops are short: unrolling would add a branch that cannot be predicted to each."""
address: Any = intrinsic(_address)
at: Any = intrinsic(_at)
load = operation(_VECTOR(FLOATS, SIZE), lambda builder, pointer, index: read(builder, builder.gep(pointer, [index])))
load_first = operation(_VECTOR(FLOATS, SIZE), _load_first)
"""`load_first(pointer, count)` reads no more than `count` floats, and has zeros in the other lanes."""
store = operation(
    types.void(FLOATS, SIZE, _VECTOR),
    lambda builder, pointer, index, value: write(builder, value, builder.gep(pointer, [index])),
)
vector = operation(_VECTOR(_VECTOR), lambda _builder, value: value)
sqrt_plus = operation(_VECTOR(_VECTOR, _VECTOR), _sqrt_plus)
"""`sqrt_plus(value, added)`, for a positive `value`."""
exp = operation(_VECTOR(_VECTOR), _exp)
"""Within a rounding or two, for a value up to `_LARGEST_EXPONENT` either way. Others count as that."""
absolute = operation(_VECTOR(_VECTOR), lambda builder, value: call(builder, "fabs", value))
gate = operation(_VECTOR(_VECTOR, _VECTOR), _gate)
"""`gate(value, judge)` is zero in the lanes where `judge` is zero or less."""
prefetch_floats, prefetch_integers = (operation(types.void(kind), _prefetch) for kind in (FLOATS, INTEGERS))
sum_lanes = operation(types.float32(_VECTOR), _sum_lanes)
