"""Where a network's weights, activations and bookkeeping lie in memory. Padding holds zeros."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .blocks import MOST_ROWS, SHORT_TILE, WORD
from .compiling import inner
from .products import BLOCK_ROOM, MOST_DEPTH, Scratch, whole_vectors
from .simd import LANES, Floats, Integers, Sizes, at, reader

SLOTS = 1024
_CACHE_LINE = 16  # floats
_ONES = np.ones(LANES, np.float32)


class Layer(NamedTuple):
    """The first layer's matrix has a row for each input, for a sparse row to pick from. The others are as in torch."""

    fan_in: int
    fan_out: int
    input_stride: int
    stride: int
    matrix: int
    """Like `bias`, an offset into the weights, or into any vector laid out like them."""
    bias: int
    input: Floats
    output: Floats
    delta: Floats
    """The gradient of the loss at the layer's sums. Before a single output, it takes the place of `output`."""


class Span(NamedTuple):
    """A run of weights for the optimiser to move."""

    offset: int
    length: int
    gradient: int
    """The offset of its gradient."""
    waited: int
    """The steps since it last moved."""


class Buckets(NamedTuple):
    """A sparse batch sorted by input. Each input has `Memory.batch_stride` places, of which the first stays empty."""

    rows: Integers
    values: Floats
    counts: Integers
    firsts: Integers
    """Like `ends`, with an entry for each bucket in use."""
    ends: Integers


class Memory(NamedTuple):
    layers: Sizes
    depth: int
    length: int
    """Of each of the next seven vectors."""
    weights: Floats
    anchor: Floats
    correction: Floats
    total: Floats
    """The gradient, summed over steps."""
    square: Floats
    mean: Floats
    gradient: Floats
    zeros: Floats
    """They follow `gradient`, at its offset `length`."""
    rows: Sizes
    """Like the next three, with an entry for each distinct row of a batch."""
    repeats: Floats
    firsts: Integers
    ends: Integers
    slots: Integers
    """A hash table from a row to its place in `rows`."""
    last_moved: Sizes
    """For each input, the step at which its weights last moved."""
    spans: Sizes
    usual: Floats
    sums: Floats
    batch_stride: int
    buckets: Buckets
    scratch: Scratch


layer_at, span_at, memory_at = reader(Layer), reader(Span), reader(Memory)
_SPAN_FIELDS = len(Span._fields)


@inner
def list_span(spans: Sizes, index: int, offset: int, length: int, gradient: int, waited: int) -> int:
    """Write a `Span`, and return how many that is."""
    span = at(spans, _SPAN_FIELDS * index)
    span[0], span[1], span[2], span[3] = offset, length, gradient, waited
    return 1


def _stride(width: int) -> int:
    padded = whole_vectors(width)
    # Rows a large power of two apart would compete for the same few cache sets.
    return padded + _CACHE_LINE if padded % 128 == 0 else padded


class Layout:
    """Owns the memory of one network at one batch size. `record` is its `Memory`, as compiled code reads it."""

    def __init__(self, widths: Sequence[int], batch_size: int) -> None:
        self._owned: list[NDArray[Any]] = []
        # Whole tiles are written and whole squares are transposed, so every matrix has spare rows.
        rows, take = whole_vectors(batch_size) + SHORT_TILE, self._take
        inputs, widest, batch_stride = widths[0], max(map(_stride, widths[1:])), _stride(batch_size + 1)
        if inputs * batch_stride >= 1 << 31:
            raise ValueError(f"A batch of {batch_size:,} rows of {inputs:,} inputs is too large. Use smaller batches.")
        source, length, layers = take(rows * _stride(inputs)), 0, []
        for index, (fan_in, fan_out) in enumerate(pairwise(widths)):
            input_stride, stride = _stride(fan_in), _stride(fan_out)
            height, width = (fan_out, input_stride) if index else (fan_in, stride)
            bias, output = length + (whole_vectors(height) + SHORT_TILE) * width, take(rows * stride)
            delta = output if index == len(widths) - 3 and widths[-1] == 1 else take(rows * stride)
            layers.append(Layer(fan_in, fan_out, input_stride, stride, length, bias, source, output, delta))
            source, length = output, bias + stride + -(bias + stride) % _CACHE_LINE
        self._layers, gradient = np.array(layers, np.int64), take(length + widest)
        memory = Memory(
            layers=self._layers.ctypes.data, depth=len(layers), length=length,
            weights=take(length), anchor=take(length), correction=take(length), total=take(length),
            square=take(length), mean=take(length), gradient=gradient, zeros=gradient + 4 * length,
            rows=take(2 * rows), repeats=take(rows), firsts=take(rows), ends=take(rows), slots=take(SLOTS),
            last_moved=take(2 * inputs), spans=take(2 * _SPAN_FIELDS * (inputs + 2 * len(layers) + 1)),
            usual=take(SHORT_TILE * widest), sums=take(SHORT_TILE * widest),
            batch_stride=batch_stride,
            buckets=Buckets(*(take(inputs * each) for each in (batch_stride, batch_stride, 1, 1, 1))),
            scratch=Scratch(_ONES.ctypes.data, take(BLOCK_ROOM), take(2 * MOST_ROWS * -(-MOST_DEPTH // WORD))),
        )  # fmt: skip
        self.record = np.hstack(memory, dtype=np.int64)

    def _take(self, words: int) -> int:
        """Return the address of that many 32-bit zeros, on a cache line and with slack for reading past their end."""
        self._owned.append(np.zeros(words + _CACHE_LINE + WORD, np.float32))
        address: int = self._owned[-1].ctypes.data
        return address + -address % (4 * _CACHE_LINE)
