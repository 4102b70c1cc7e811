"""The compiled forward pass, backward pass and optimiser step of a ReLU network, on buffers laid out by `layout`."""

import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit

from ...training import ADAM_BETAS, EPSILON, RMSPROP_DECAY
from .layout import BIAS, DELTA, FAN_IN, FAN_OUT, INPUT, INPUT_STRIDE, OUTPUT, STRIDE, WEIGHTS
from .products import (
    OPTIONS,
    csr_product,
    dense_product,
    inner,
    nonzero_share,
    relu_product,
    transpose,
    worth_skipping_zeros,
)
from .simd import GATE, KEEP, LANES, RELU, add_scaled, address, at, dot, gate_scaled

LOSSES = ("binary", "multiclass", "mse", "mae")
OPTIMIZERS = ("rmsprop", "adam", "sgd")
_BINARY, _MULTICLASS, _MSE, _MAE = range(4)
_RMSPROP, _ADAM, _SGD = range(3)

# Denormal floats are slow on many processors, so values that decay towards them are held above or set to zero.
_NEGLIGIBLE = 1e-16
_SQUARE_FLOOR = 1e-32
_FEWEST_ROWS_TO_TRANSPOSE = 32
_MOSTLY_ACTIVE = 0.65

f32 = np.float32


@inner
def _forward(layers: Any, weights: Any, work: Any, x: Any, batch: Any) -> None:
    values, _, starts = x
    size = len(batch)
    for index in range(len(layers)):
        layer = layers[index]
        fan_in, input_stride, stride = layer[FAN_IN], layer[INPUT_STRIDE], layer[STRIDE]
        matrix, bias = at(weights, layer[WEIGHTS]), at(weights, layer[BIAS])
        source, output = at(work, layer[INPUT]), at(work, layer[OUTPUT])
        finish = RELU if index < len(layers) - 1 else KEEP
        if index == 0 and len(starts):
            csr_product(x, batch, matrix, output, stride, layer[FAN_OUT], bias, finish)
            continue
        shape = (size, layer[FAN_OUT], fan_in)
        if index == 0:
            for row in range(size):
                given, gathered = at(values, batch[row] * fan_in), at(source, row * input_stride)
                for column in range(fan_in):
                    gathered[column] = given[column]
            dense_product(source, input_stride, np.int64(1), matrix, output, stride, shape, bias, finish, output)
        elif stride == 1:
            for row in range(size):
                output[row] = bias[0] + dot(at(source, row * input_stride), matrix, input_stride)
        else:
            relu_product(source, input_stride, matrix, output, stride, shape, bias, finish, output)


@inner
def _loss_slope(last: Any, work: Any, y: Any, batch: Any, loss: int) -> None:
    """Write the slope of the batch's mean loss at the network's outputs."""
    outputs = last[FAN_OUT]
    share = f32(1 / (len(batch) * (1 if loss == _MULTICLASS else outputs)))
    for row in range(len(batch)):
        output, delta = at(work, last[OUTPUT] + row * last[STRIDE]), at(work, last[DELTA] + row * last[STRIDE])
        if loss == _MULTICLASS:
            highest, total = output[0], f32(0)
            for unit in range(outputs):
                highest = output[unit] if output[unit] > highest else highest
            for unit in range(outputs):
                delta[unit] = math.exp(output[unit] - highest)
                total += delta[unit]
            for unit in range(outputs):
                delta[unit] = delta[unit] / total - f32(unit == y[batch[row]])
        else:
            for unit in range(outputs):
                guess = f32(1) / (f32(1) + math.exp(-output[unit])) if loss == _BINARY else output[unit]
                error = guess - y[batch[row] * outputs + unit]
                delta[unit] = f32(error > 0) - f32(error < 0) if loss == _MAE else error * f32(1 + (loss == _MSE))
        for unit in range(outputs):
            delta[unit] = f32(0) if abs(delta[unit]) < _NEGLIGIBLE else delta[unit] * share


@inner
def _back_by_complement(layers: Any, weights: Any, gradient: Any, work: Any, scratch: Any, size: int) -> None:
    """Do both backward products of the last hidden layer, when it feeds one output and most of its units are active.

    Its delta is then the output's slopes times the output's weights, but for the few inactive units. So each product
    is taken once for all units, which is cheap, and then the inactive ones are taken away.
    """
    zeros, one, transposed, span, whole, other = scratch
    layer, last, keep = layers[len(layers) - 2], layers[len(layers) - 1], np.int64(KEEP)
    fan_in, fan_out, stride, input_stride = layer[FAN_IN], layer[FAN_OUT], layer[STRIDE], layer[INPUT_STRIDE]
    source, inactive, below = at(work, layer[INPUT]), at(work, layer[DELTA]), at(work, layers[len(layers) - 3, DELTA])
    exits, slopes = at(weights, last[WEIGHTS]), at(work, last[DELTA])
    for row in range(size):
        output, missing, slope = at(work, layer[OUTPUT] + row * stride), at(inactive, row * stride), -slopes[row]
        for unit in range(stride):
            missing[unit] = slope * f32(output[unit] <= 0)

    # Both sums take the same terms in the same order, so a dead unit's gradient is exactly zero. RMSprop and Adam
    # would blow any rounding error up to a whole step.
    _weighted_sum(whole, source, input_stride, slopes, size)
    transpose(inactive, stride, transposed, span, size, fan_out)
    relu_product(transposed, span, source, other, input_stride, (fan_out, fan_in, size), zeros, keep, zeros)
    for unit in range(fan_out):
        sums, factor = at(other, unit * input_stride), exits[unit]
        for cell in range(input_stride):
            sums[cell] = factor * (sums[cell] + whole[cell])
    for cell in range(fan_out * input_stride, (fan_out + LANES - 1) // LANES * LANES * input_stride):
        other[cell] = 0  # these rows become the padding
    transpose(other, input_stride, at(gradient, layer[WEIGHTS]), stride, fan_out, fan_in)

    transpose(at(weights, layer[WEIGHTS]), stride, transposed, input_stride, fan_in, fan_out)
    _weighted_sum(whole, transposed, input_stride, exits, fan_out)
    for row in range(size):
        missing = at(inactive, row * stride)
        for unit in range(stride):
            missing[unit] *= exits[unit]
    relu_product(inactive, stride, transposed, below, input_stride, (size, fan_in, fan_out), zeros, keep, zeros)
    for row in range(size):
        passed = at(below, row * input_stride)
        add_scaled(passed, whole, at(slopes, row), input_stride)
        gate_scaled(passed, passed, one, at(source, row * input_stride), input_stride)


@inner
def _weighted_sum(total: Any, rows: Any, stride: int, factors: Any, count: int) -> None:
    for cell in range(stride):
        total[cell] = 0
    for row in range(count):
        add_scaled(total, at(rows, row * stride), at(factors, row), stride)


@inner
def _backward(layers: Any, weights: Any, gradient: Any, work: Any, scratch: Any, x: Any, batch: Any) -> None:
    values, columns, starts = x
    zeros, ones, transposed, span, _, _ = scratch
    size, one, keep = len(batch), np.int64(1), np.int64(KEEP)
    for index in range(len(layers) - 1, -1, -1):
        layer = layers[index]
        fan_in, fan_out, stride, input_stride = layer[FAN_IN], layer[FAN_OUT], layer[STRIDE], layer[INPUT_STRIDE]
        source, delta = at(work, layer[INPUT]), at(work, layer[DELTA])
        slope, bias_slope = at(gradient, layer[WEIGHTS]), at(gradient, layer[BIAS])
        matrix, below = at(weights, layer[WEIGHTS]), at(work, layers[index - 1, DELTA])
        if stride == 1:
            for row in range(size):
                active, passed = at(source, row * input_stride), at(below, row * input_stride)
                bias_slope[0] += delta[row]
                add_scaled(slope, active, at(delta, row), input_stride)
                gate_scaled(passed, matrix, at(delta, row), active, input_stride)
            continue
        for row in range(size):
            add_scaled(bias_slope, at(delta, row * stride), ones, stride)
        shape = (fan_in, fan_out, size)
        if index == 0 and len(starts):
            for row in range(size):
                for entry in range(starts[batch[row]], starts[batch[row] + 1]):
                    add_scaled(at(slope, columns[entry] * stride), at(delta, row * stride), at(values, entry), stride)
        elif index == 0:
            dense_product(source, one, input_stride, delta, slope, stride, shape, zeros, keep, zeros)
        elif (
            index == len(layers) - 2
            and layers[index + 1, STRIDE] == 1
            and worth_skipping_zeros(fan_in)
            and size >= _FEWEST_ROWS_TO_TRANSPOSE
            and nonzero_share(delta, stride, size, fan_out) > _MOSTLY_ACTIVE
        ):
            _back_by_complement(layers, weights, gradient, work, scratch, size)
        else:
            if worth_skipping_zeros(fan_out) and size >= _FEWEST_ROWS_TO_TRANSPOSE:
                transpose(source, input_stride, transposed, span, size, fan_in)
                relu_product(transposed, span, delta, slope, stride, shape, zeros, keep, zeros)
            else:
                dense_product(source, one, input_stride, delta, slope, stride, shape, zeros, keep, zeros)
            transpose(matrix, stride, transposed, input_stride, fan_in, fan_out)
            shape = (size, fan_in, fan_out)
            relu_product(delta, stride, transposed, below, input_stride, shape, zeros, np.int64(GATE), source)


@inner
def _step(vectors: Any, count: int, optimizer: int, lr: float, scale: Any, steps: int) -> None:
    """Move the weights against `scale` times the gradient, and clear the gradient."""
    weights, gradient, square, mean = vectors
    if optimizer == _SGD:
        for index in range(count):
            weights[index] -= f32(lr) * scale * gradient[index]
            gradient[index] = 0
    elif optimizer == _RMSPROP:
        for index in range(count):
            slope = scale * gradient[index]
            power = f32(1 - RMSPROP_DECAY) * slope * slope + (f32(RMSPROP_DECAY) * square[index] + f32(_SQUARE_FLOOR))
            weights[index] -= f32(lr) * slope / (math.sqrt(power) + f32(EPSILON))
            square[index], gradient[index] = power, 0
    else:
        first, second = ADAM_BETAS
        rate, unbias = f32(lr / (1 - first ** float(steps))), f32((1 - second ** float(steps)) ** -0.5)
        for index in range(count):
            slope = scale * gradient[index]
            drift = f32(first) * mean[index] + f32(1 - first) * slope
            power = f32(1 - second) * slope * slope + (f32(second) * square[index] + f32(_SQUARE_FLOOR))
            weights[index] -= rate * drift / (math.sqrt(power) * unbias + f32(EPSILON))
            mean[index] = f32(0) if abs(drift) < f32(_SQUARE_FLOOR) else drift
            square[index], gradient[index] = power, 0


def _entry_points(sources: int) -> tuple[Any, Any]:
    # numba's cache notices edits to this file alone, but it keys on closures, so `sources` covers the other files.
    def train(
        layers: Any, state: Any, work: Any, scratch: Any, x: Any, y: Any, orders: Any, settings: Any, steps: int
    ) -> int:
        loss, optimizer, batch_size, count, lr, proximal_mu, clip_norm, corrects, freezes = settings
        weights, gradient, anchor = address(state[0]), address(state[1]), address(state[4])
        correction, total, movable = address(state[5]), address(state[6]), address(state[7])
        vectors = (weights, gradient, address(state[2]), address(state[3]))
        spare = (
            address(scratch[0]),
            address(scratch[1]),
            address(scratch[2]),
            scratch[3],
            address(scratch[4]),
            address(scratch[5]),
        )
        rows = (address(x[0]), address(x[1]), x[2])
        for epoch in range(len(orders)):
            for first in range(0, orders.shape[1], batch_size):
                batch = orders[epoch, first : first + batch_size]
                _forward(layers, weights, address(work), rows, batch)
                _loss_slope(layers[len(layers) - 1], address(work), address(y), batch, loss)
                _backward(layers, weights, gradient, address(work), spare, rows, batch)
                if proximal_mu:
                    for index in range(count):
                        gradient[index] += f32(proximal_mu) * (weights[index] - anchor[index])
                if freezes:
                    for index in range(count):
                        gradient[index] *= movable[index]
                scale = (
                    f32(min(1.0, clip_norm / (math.sqrt(dot(gradient, gradient, count)) + 1e-6)))
                    if clip_norm
                    else f32(1)
                )
                if corrects:
                    for index in range(count):
                        total[index] += scale * gradient[index]
                        gradient[index] = scale * gradient[index] + correction[index] * movable[index]
                    scale = f32(1)
                steps += 1
                _step(vectors, count, optimizer, lr, scale, steps)
        return steps + 0 * sources

    def predict(layers: Any, weights: Any, work: Any, x: Any, order: Any, batch_size: int, outputs: Any) -> int:
        last = layers[len(layers) - 1]
        for first in range(0, len(order), batch_size):
            batch = order[first : first + batch_size]
            _forward(layers, address(weights), address(work), (address(x[0]), address(x[1]), x[2]), batch)
            for row in range(len(batch)):
                for unit in range(last[FAN_OUT]):
                    outputs[first + row, unit] = work[last[OUTPUT] + row * last[STRIDE] + unit]
        return sources

    compiled: Any = njit(cache=True, nogil=True, **OPTIONS)
    return compiled(train), compiled(predict)


_here = Path(__file__).parent
train, predict = _entry_points(
    zlib.crc32(
        b"".join((_here / name).read_bytes() for name in ("simd.py", "products.py", "layout.py", "../../training.py"))
    )
)
