"""The forward pass of a ReLU network, and the gradient of the loss at its outputs."""

from typing import Any

import numpy as np

from .batches import Gathered, StoredRows
from .compiling import inner
from .layout import Layer, Memory, layer_at
from .products import NO_FLOOR, FirstTerm, Matrix, csr_product, nonzero_share, product
from .simd import LANES, Floats, absolute, at, exp, gate, keep_loops_rolled, load, load_first, store, sum_lanes, vector

LOSSES = ("binary", "multiclass", "mse", "mae")
_BINARY, _MULTICLASS, _MSE, _MAE = range(4)
_NEGLIGIBLE = 1e-16  # smaller deltas would lead to denormal floats, which are slow on many processors

f32 = np.float32


@inner
def forward(memory: Memory, table: StoredRows, batch: Gathered) -> None:
    scratch, size = memory.scratch, batch.size
    for index in range(memory.depth):
        layer = layer_at(memory.layers, index)
        source, output = Matrix(layer.input, layer.input_stride, 1), Matrix(layer.output, layer.stride, 1)
        weights, start = at(memory.weights, layer.matrix), FirstTerm(at(memory.weights, layer.bias), 0, scratch.ones, 0)
        floor = 0.0 if index < memory.depth - 1 else NO_FLOOR
        if index == 0:
            depth, stride = batch.dense_columns, layer.stride
            if table.sparse:
                lists, lowest = (table.places, memory.firsts, memory.ends), NO_FLOOR if depth else floor
                matrix = Matrix(weights, stride, 1)
                csr_product(table.values, lists, matrix, output, start, (size, layer.fan_out), lowest)
                start = FirstTerm(layer.output, stride, scratch.ones, 0)
            matrix = Matrix(at(weights, (layer.fan_in - depth) * stride), stride, 1)
            product(source, matrix, output, start, (size, layer.fan_out, depth), floor, 1.0, scratch)
        elif index == memory.depth - 1 and layer.fan_out == 1:  # padded to a vector, it would be many times dearer
            _single_output(layer, weights, start.cells[0], size)
        else:
            matrix, nonzero = Matrix(weights, 1, layer.input_stride), nonzero_share(source, size, layer.fan_in, scratch)
            product(source, matrix, output, start, (size, layer.fan_out, layer.fan_in), floor, nonzero, scratch)


@inner
def _single_output(layer: Layer, weights: Floats, bias: float, size: int) -> None:
    keep_loops_rolled()
    for row in range(size):
        given, sums = at(layer.input, row * layer.input_stride), vector(0)
        for column in range(0, layer.fan_in, LANES):
            sums += load(given, column) * load(weights, column)
        layer.output[row * layer.stride] = bias + sum_lanes(sums)


@inner
def loss_gradient(memory: Memory, y: Floats, size: int, count: int, loss: int) -> None:
    """Write the last layer's `delta`, for the mean loss of `size` distinct rows that stand for `count`."""
    keep_loops_rolled()
    last, ones = layer_at(memory.layers, memory.depth - 1), memory.scratch.ones
    outputs = last.fan_out
    share = f32(1 / (count * (1 if loss == _MULTICLASS else outputs)))
    for row in range(size):
        output, delta, place = at(last.output, row * last.stride), at(last.delta, row * last.stride), memory.rows[row]
        total = _exponentials(output, delta, outputs, ones) if loss == _MULTICLASS else f32(1)
        for unit in range(0, outputs, LANES):
            if loss == _MULTICLASS:
                label = int(y[place]) - unit
                error = load(delta, unit) / total - (load_first(ones, label + 1) - load_first(ones, label))
            else:
                guess = load(output, unit)
                if loss == _BINARY:
                    guess = load_first(ones, outputs - unit) / (1 + exp(0 - guess))
                error = guess - load_first(at(y, place * outputs + unit), outputs - unit)
                error = gate(1, error) - gate(1, 0 - error) if loss == _MAE else error * (1 + (loss == _MSE))
            store(delta, unit, gate(error * share * memory.repeats[row], absolute(error) - _NEGLIGIBLE))


@inner
def _exponentials(logits: Floats, into: Floats, count: int, ones: Floats) -> Any:
    """Write the numerators of a softmax, and return their sum."""
    keep_loops_rolled()
    highest, total = logits[0], vector(0)
    for unit in range(count):
        highest = logits[unit] if logits[unit] > highest else highest
    for unit in range(0, count, LANES):
        powers = exp(load(logits, unit) - highest) * load_first(ones, count - unit)
        store(into, unit, powers)
        total += powers
    return sum_lanes(total)
