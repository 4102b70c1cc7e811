"""The compiled functions that Python calls: one loads an array of weights, one trains and one predicts."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from numba import types

from .backward import backward
from .batches import StoredRows, gather, merge_repeats, prefetch, shuffle, without_learnt_rows
from .compiling import compiled, inner
from .forward import forward, loss_gradient
from .layout import Memory, layer_at, memory_at
from .optimizer import SGD, finish_mean_gradient, start_optimizer, take_step
from .products import transpose
from .simd import LANES, Floats, address, at, keep_loops_rolled, store

WEIGHTS, ANCHOR, CORRECTION = range(3)


def pack(record: Any, vector: int, index: int, array: Any) -> None:
    memory = memory_at(address(record), 0)
    packed = memory.weights if vector == WEIGHTS else memory.anchor if vector == ANCHOR else memory.correction
    _copy(memory, index, packed, address(array), True)


def train(
    record: Any, values: Any, places: Any, starts: Any, y: Any, rows: Any, order: Any, moves: Any, results: Any,
    batch_size: int, epochs: int, seed: int, loss: int, optimizer: int, lr: float, proximal_mu: float, clip_norm: float,
    momentum: float, weight_decay: float,
) -> None:  # fmt: skip
    """Write the weights to the first row of `results`. A second row asks for the correction and the mean gradient."""
    memory, count, step = memory_at(address(record), 0), len(rows), 0
    table = StoredRows(len(starts) > 0, address(values), address(places), address(starts))
    settings = start_optimizer(memory, optimizer, lr, proximal_mu, clip_norm, momentum, weight_decay, len(results) > 1)
    inputs, ordered = layer_at(memory.layers, 0).fan_in, address(order) if count > batch_size else address(rows)
    for epoch in range(epochs):
        if count > batch_size:  # within one batch, order does not matter
            shuffle(ordered, address(rows), count, seed, epoch)
        for first in range(0, count, batch_size):
            step, drawn = step + 1, min(batch_size, count - first)
            size, upcoming = merge_repeats(memory, at(ordered, first), drawn), first + drawn
            prefetch(table, inputs, address(y), at(ordered, upcoming), min(batch_size, count - upcoming))
            batch = gather(memory, table, memory.rows, size)
            forward(memory, table, batch)
            loss_gradient(memory, address(y), size, drawn, loss)
            batch = without_learnt_rows(memory, batch)
            spans = backward(memory, table, batch, address(moves), optimizer != SGD, step)
            take_step(memory, settings, spans, table.sparse and moves[0] != 0, step)
    finish_mean_gradient(memory, settings, step)
    plain = address(results)
    for part in range(len(results)):
        for index in range(2 * memory.depth):
            plain = at(plain, _copy(memory, index, memory.total if part else memory.weights, plain, False))


def predict(record: Any, values: Any, places: Any, starts: Any, rows: Any, batch_size: int, outputs: Any) -> None:
    memory = memory_at(address(record), 0)
    table = StoredRows(len(starts) > 0, address(values), address(places), address(starts))
    last = layer_at(memory.layers, memory.depth - 1)
    for first in range(0, len(rows), batch_size):
        batch = gather(memory, table, at(address(rows), first), min(batch_size, len(rows) - first))
        forward(memory, table, batch)
        for row in range(batch.size):
            for unit in range(last.fan_out):
                outputs[first + row, unit] = last.output[row * last.stride + unit]


@inner
def _copy(memory: Memory, index: int, packed: Floats, plain: Floats, inwards: bool) -> int:
    """Copy the array with this index between a vector of our layout and torch's own. Return its size."""
    layer = layer_at(memory.layers, index // 2)
    if index % 2:
        packed, rows, columns, stride = at(packed, layer.bias), 1, layer.fan_out, layer.stride
    elif index:
        packed, rows, columns, stride = at(packed, layer.matrix), layer.fan_out, layer.fan_in, layer.input_stride
    else:
        rows, columns, stride = layer.fan_in, layer.fan_out, layer.stride
    if inwards:
        _clear_padding(packed, rows, columns, stride)
    if index:
        for row in range(rows):
            ours, theirs = at(packed, row * stride), at(plain, row * columns)
            source, target = (theirs, ours) if inwards else (ours, theirs)
            for column in range(columns):
                target[column] = source[column]
    elif inwards:
        transpose(plain, rows, packed, stride, columns, rows)
    else:
        transpose(packed, stride, plain, rows, rows, columns)
    return int(rows * columns)


@inner
def _clear_padding(packed: Floats, rows: int, columns: int, stride: int) -> None:
    """A client that diverged has left NaN there."""
    keep_loops_rolled()
    for row in range(rows):
        for column in range(columns - columns % LANES, stride, LANES):
            store(packed, row * stride + column, 0)


class Kernels(NamedTuple):
    pack: Any
    train: Any
    predict: Any


_loaded: list[Kernels] = []


def load_kernels(announce: Callable[[], None] = lambda: None) -> Kernels:
    if not _loaded:
        size, number, results, once = types.int64, types.float64, types.float32[:, ::1], cache(announce)
        floats, integers, sizes = (
            types.Array(kind, 1, "C", readonly=True) for kind in (types.float32, types.int32, size)
        )
        table = (floats, integers, integers)
        signatures: dict[Any, Any] = {
            pack: (sizes, size, size, floats),
            train: (sizes, *table, floats, sizes, size[::1], sizes, results, *[size] * 5, *[number] * 5),
            predict: (sizes, *table, sizes, size, results),
        }
        _loaded.append(Kernels(*(compiled(function, signature, once) for function, signature in signatures.items())))
    return _loaded[0]
