"""The optimiser's step, over the spans of weights that the backward pass listed."""

import math
from typing import Any, NamedTuple

import numpy as np

from ...training import ADAM_BETAS, CLIP_EPSILON, EPSILON, RMSPROP_DECAY
from .compiling import inlined, inner
from .layout import Memory, layer_at, list_span, span_at
from .simd import LANES, at, load, sqrt_plus, store, sum_lanes, vector

OPTIMIZERS = ("rmsprop", "adam", "sgd")
RMSPROP, ADAM, SGD, SGD_WITH_MOMENTUM = range(4)

# Denormal floats are slow on many processors, so squares are held above the first, and means are rounded to zero by
# adding and subtracting the second.
_SQUARE_FLOOR, _MEAN_ROUNDER = 1e-32, 1e-24
_DECAYS = np.append(RMSPROP_DECAY ** np.arange(500), 0).astype(np.float32)
_LEAST_TELLING_RATE = 1e-3  # below it, rounding hides too much of the gradient in the weights' change


class StepSettings(NamedTuple):
    optimizer: int
    lr: float
    proximal_mu: float
    clip_norm: float
    momentum: float
    weight_decay: float
    corrects: bool
    sums_gradient: bool
    """Otherwise, with a correction, `Memory.total` keeps the starting weights, and their change gives the sum."""


@inner
def start_optimizer(
    memory: Memory, optimizer: int, lr: float, proximal_mu: float, clip_norm: float, momentum: float,
    weight_decay: float, corrects: bool,
) -> StepSettings:  # fmt: skip
    optimizer = SGD_WITH_MOMENTUM if momentum else optimizer
    sums_gradient = corrects and (optimizer != SGD or weight_decay != 0 or lr < _LEAST_TELLING_RATE)
    _clear(memory.last_moved, layer_at(memory.layers, 0).fan_in)
    _clear(memory.square, memory.length * (optimizer in (RMSPROP, ADAM)))
    _clear(memory.mean, memory.length * _keeps_mean(optimizer))
    _clear(memory.total, memory.length * sums_gradient)
    if corrects and not sums_gradient:
        for cell in range(0, memory.length, LANES):
            store(memory.total, cell, load(memory.weights, cell))
    return StepSettings(optimizer, lr, proximal_mu, clip_norm, momentum, weight_decay, corrects, sums_gradient)


@inner
def finish_mean_gradient(memory: Memory, settings: StepSettings, steps: int) -> None:
    """Turn `memory.total` into the mean gradient."""
    if settings.corrects:
        for cell in range(0, memory.length, LANES):
            total = load(memory.total, cell)
            if not settings.sums_gradient:
                total = (total - load(memory.weights, cell)) * (1 / settings.lr) - steps * load(memory.correction, cell)
            store(memory.total, cell, total * (1 / max(1, steps)))


@inner
def take_step(memory: Memory, settings: StepSettings, spans: int, some_inputs_idle: bool, step: int) -> None:
    optimizer, pulls, corrects = settings.optimizer, settings.proximal_mu != 0, settings.corrects
    decays = settings.weight_decay != 0
    all_move = pulls or corrects or decays
    # Otherwise an idle input's weights stay where they are, and RMSprop makes up its decay when they next move.
    moving = spans
    if some_inputs_idle and (all_move or _keeps_mean(optimizer)):
        moving = _list_idle_inputs(memory, spans, all_move, step)
    scale = _clipping_scale(memory, settings, moving if pulls else spans) if settings.clip_norm else 1.0
    common = (memory, settings, moving, scale, step)
    if _keeps_mean(optimizer) or pulls or decays or (optimizer == SGD and settings.sums_gradient):
        _move(common, optimizer, pulls, corrects, settings.sums_gradient, decays)
    elif optimizer == SGD and corrects:
        _move(common, SGD, False, True, False, False)
    elif optimizer == SGD:
        _move(common, SGD, False, False, False, False)
    elif corrects:
        _move(common, RMSPROP, False, True, True, False)
    else:
        _move(common, RMSPROP, False, False, False, False)


@inner
def _keeps_mean(optimizer: int) -> bool:
    return optimizer in (ADAM, SGD_WITH_MOMENTUM)


@inner
def _clear(cells: Any, count: int) -> None:
    for cell in range(count):
        cells[cell] = 0


@inner
def _list_idle_inputs(memory: Memory, spans: int, unmoved_too: bool, step: int) -> int:
    """Add spans with a gradient of zero for the inputs that this batch does not store. Return the count of spans."""
    layer = layer_at(memory.layers, 0)
    for place in range(layer.fan_in):
        moved = memory.last_moved[place]
        moves = (moved != step) & (unmoved_too | (moved > 0))
        spans += moves * list_span(memory.spans, spans, place * layer.stride, layer.stride, memory.length, 1)
        memory.last_moved[place] = max(moved, step * moves)
    return spans


@inner
def _clipping_scale(memory: Memory, settings: StepSettings, spans: int) -> float:
    first = second = third = fourth = vector(0)
    for index in range(spans):
        span = span_at(memory.spans, index)
        weights, anchor = at(memory.weights, span.offset), at(memory.anchor, span.offset)
        for cell in range(0, span.length, LANES):
            gradient = load(memory.gradient, span.gradient + cell)
            if settings.proximal_mu:
                gradient += settings.proximal_mu * (load(weights, cell) - load(anchor, cell))
            # Four sums take turns, so that none waits for the one before.
            first, second, third, fourth = second, third, fourth, first + gradient * gradient
    scale = settings.clip_norm / (math.sqrt(sum_lanes(first + second + third + fourth)) + CLIP_EPSILON)
    return 1.0 if scale > 1 else scale


@inlined
def _move(common: Any, optimizer: int, pulls: bool, corrects: bool, sums_gradient: bool, decays: bool) -> None:
    memory, settings, spans, scale, step = common
    lr, epsilon, (first, second) = settings.lr, EPSILON, ADAM_BETAS
    if optimizer == ADAM:
        unbiased = math.sqrt(1 - second ** float(step))
        lr, epsilon = lr * unbiased / (1 - first ** float(step)), epsilon * unbiased
    for index in range(spans):
        span = span_at(memory.spans, index)
        gradients = at(memory.gradient, span.gradient - span.offset)
        decay = vector(_DECAYS[min(span.waited, len(_DECAYS) - 1)])
        adds = sums_gradient and (pulls or span.gradient != memory.length)
        for cell in range(span.offset, span.offset + span.length, LANES):
            weights, gradient = load(memory.weights, cell), load(gradients, cell)
            if pulls:
                gradient += settings.proximal_mu * (weights - load(memory.anchor, cell))
            gradient *= scale
            if adds:
                store(memory.total, cell, load(memory.total, cell) + gradient)
            if corrects:
                gradient += load(memory.correction, cell)
            if decays:
                gradient += settings.weight_decay * weights
            if optimizer == RMSPROP:
                square = (1 - RMSPROP_DECAY) * gradient * gradient + (decay * load(memory.square, cell) + _SQUARE_FLOOR)
                store(memory.square, cell, square)
                gradient /= sqrt_plus(square, epsilon)
            elif optimizer == ADAM:
                mean = first * load(memory.mean, cell) + (1 - first) * gradient
                square = (1 - second) * gradient * gradient + (second * load(memory.square, cell) + _SQUARE_FLOOR)
                store(memory.mean, cell, mean + _MEAN_ROUNDER - _MEAN_ROUNDER)
                store(memory.square, cell, square)
                gradient = mean / sqrt_plus(square, epsilon)
            elif optimizer == SGD_WITH_MOMENTUM:
                gradient += settings.momentum * load(memory.mean, cell)
                store(memory.mean, cell, gradient + _MEAN_ROUNDER - _MEAN_ROUNDER)
            store(memory.weights, cell, weights - lr * gradient)
