"""Where a network's weights and activations lie in flat, vector-aligned buffers."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from ...training import Arrays
from .simd import LANES, SHORT_TILE, STRIP_DEPTH

# The columns of `Layout.layers`. WEIGHTS and BIAS are offsets into a weight vector; the last three, into `work`.
FAN_IN, FAN_OUT, INPUT_STRIDE, STRIDE, WEIGHTS, BIAS, INPUT, OUTPUT, DELTA = range(9)

_CACHE_LINE = 16  # floats


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _stride(width: int) -> int:
    padded = _round_up(width, LANES)
    # Rows a large power of two apart would compete for the same few cache sets.
    return padded + _CACHE_LINE if padded % 128 == 0 else padded


def aligned_zeros(rows: int, size: int) -> NDArray[np.float32]:
    """Return rows of at least `size` zeros that each start on a cache line."""
    size = _round_up(size, _CACHE_LINE)
    buffer = np.zeros(rows * size + _CACHE_LINE, np.float32)
    skip = -(buffer.ctypes.data // 4) % _CACHE_LINE
    return buffer[skip : skip + rows * size].reshape(rows, size)


class Layout:
    """The buffers of one network at one batch size. Padding holds zeros, and gets zero gradients."""

    def __init__(self, widths: Sequence[int], batch_size: int) -> None:
        rows = _round_up(batch_size, _CACHE_LINE)
        source, input_stride = 0, _stride(widths[0])
        work, self.count = rows * input_stride, 0
        layers = []
        for index, (fan_in, fan_out) in enumerate(pairwise(widths)):
            # A single output is a dot product, which padding to a whole vector would make many times dearer.
            stride = 1 if fan_out == 1 and 0 < index == len(widths) - 2 else _stride(fan_out)
            bias = self.count + (
                input_stride if stride == 1 else _round_up(fan_in, LANES if index else SHORT_TILE) * stride
            )
            layers.append((fan_in, fan_out, input_stride, stride, self.count, bias, source, work, work + rows * stride))
            self.count = _round_up(bias + stride, LANES)
            source, input_stride, work = work, stride, work + 2 * rows * stride
        self.layers = np.array(layers, np.int64)
        self._spans = [(fan_in, fan_out, stride, first, bias) for fan_in, fan_out, _, stride, first, bias, *_ in layers]
        # Whole strips are read, so the buffers have slack past their ends.
        self.work = aligned_zeros(1, work + STRIP_DEPTH)[0]
        span, widest = _stride(rows), int(self.layers[:, STRIDE].max())
        zeros, one_row = aligned_zeros(2, widest)
        matrix, other = aligned_zeros(2, widest * max(span, widest) * (len(layers) > 1) + STRIP_DEPTH)
        self.scratch = (zeros, np.ones(1, np.float32), matrix, span, one_row, other)

    def views(self, vector: NDArray[np.float32]) -> Arrays:
        """Return the weight matrices and biases inside `vector`, shaped as `torch.nn.Linear` holds them."""
        views = []
        for fan_in, fan_out, stride, first, bias in self._spans:
            views.append(vector[first : first + fan_in * stride].reshape(fan_in, stride)[:, :fan_out].T)
            views.append(vector[bias : bias + fan_out])
        return views

    def load(self, vector: NDArray[np.float32], weights: Arrays) -> None:
        for view, array in zip(self.views(vector), weights, strict=True):
            if view.shape != array.shape:
                raise ValueError(f"The network expects weights of shape {view.shape}, not {array.shape}.")
            view[...] = array
