"""The forward pass of a ReLU network, and the gradient of the loss at its outputs."""

import math

import numpy as np

from .batches import Batch, Table
from .blocks import SHORT_TILE
from .compiling import inner
from .layout import SMALL_BATCH, Layer, Memory, layer_at
from .products import NO_FLOOR, Matrix, Start, csr_product, nonzero_share, product, transpose, whole_vectors
from .simd import LANES, Floats, at, keep_loops_rolled, load, store, sum_lanes, vector

LOSSES = ("binary", "multiclass", "mse", "mae")
_BINARY, _MULTICLASS, _MSE, _MAE = range(4)
_NEGLIGIBLE = 1e-16  # smaller deltas would lead to denormal floats, which are slow on many processors

f32 = np.float32


@inner
def forward(memory: Memory, table: Table, batch: Batch) -> None:
    scratch, size = memory.scratch, batch.size
    for index in range(memory.depth):
        layer = layer_at(memory.layers, index)
        source, output = Matrix(layer.input, layer.input_stride, 1), Matrix(layer.output, layer.stride, 1)
        weights, start = at(memory.weights, layer.matrix), Start(at(memory.weights, layer.bias), 0, scratch.ones, 0)
        floor = 0.0 if index < memory.depth - 1 else NO_FLOOR
        if index == 0:
            depth, stride = batch.dense_columns, layer.stride
            if table.sparse:
                lists, lowest = (table.places, memory.firsts, memory.ends), NO_FLOOR if depth else floor
                matrix = Matrix(weights, stride, 1)
                csr_product(table.values, lists, matrix, output, start, (size, layer.fan_out), lowest)
                start = Start(layer.output, stride, scratch.ones, 0)
            matrix = Matrix(at(weights, (layer.fan_in - depth) * stride), stride, 1)
            product(source, matrix, output, start, (size, layer.fan_out, depth), floor, 1.0, scratch)
        elif index == memory.depth - 1 and layer.fan_out == 1:  # padded to a vector, it would be many times dearer
            _single_output(layer, weights, start.cells[0], size)
        elif size <= SMALL_BATCH and -size % LANES < SHORT_TILE:
            _by_unit(memory, layer, size, floor)
        else:
            matrix, nonzero = Matrix(weights, 1, layer.input_stride), nonzero_share(source, size, layer.fan_in, scratch)
            product(source, matrix, output, start, (size, layer.fan_out, layer.fan_in), floor, nonzero, scratch)


@inner
def _by_unit(memory: Memory, layer: Layer, size: int, floor: float) -> None:
    """Multiply with the batch's rows along the vectors. A small batch is cheaper to transpose than the weights."""
    weights = Matrix(at(memory.weights, layer.matrix), layer.input_stride, 1)
    rows, by_unit = Matrix(layer.input, 1, layer.input_stride), Matrix(memory.by_unit, memory.batch_stride, 1)
    bias, units = Start(memory.scratch.ones, 0, at(memory.weights, layer.bias), 1), whole_vectors(layer.fan_out)
    product(weights, rows, by_unit, bias, (layer.fan_out, size, layer.fan_in), floor, 1.0, memory.scratch)
    for cell in range(layer.fan_out * by_unit.down, units * by_unit.down, LANES):
        store(by_unit.cells, cell, 0)  # these rows become the padding
    transpose(by_unit.cells, by_unit.down, layer.output, layer.stride, units, whole_vectors(size))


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
    last = layer_at(memory.layers, memory.depth - 1)
    outputs = last.fan_out
    share = f32(1 / (count * (1 if loss == _MULTICLASS else outputs)))
    for row in range(size):
        output, delta = at(last.output, row * last.stride), at(last.delta, row * last.stride)
        if loss == _MULTICLASS:
            highest, total = output[0], f32(0)
            for unit in range(outputs):
                highest = output[unit] if output[unit] > highest else highest
            for unit in range(outputs):
                delta[unit] = math.exp(output[unit] - highest)
                total += delta[unit]
        for unit in range(outputs):
            if loss == _MULTICLASS:
                error = delta[unit] / total - f32(unit == y[memory.rows[row]])
            else:
                guess = f32(1) / (f32(1) + math.exp(-output[unit])) if loss == _BINARY else output[unit]
                error = guess - y[memory.rows[row] * outputs + unit]
                error = f32(error > 0) - f32(error < 0) if loss == _MAE else error * f32(1 + (loss == _MSE))
            delta[unit] = f32(0) if abs(error) < _NEGLIGIBLE else error * share * memory.repeats[row]
