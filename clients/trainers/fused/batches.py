"""Orders an epoch's rows, and brings a batch of them from the table to where the first layer reads them."""

from typing import NamedTuple

from ...training import SHUFFLE_TURNS, epoch_key, hashed, swapped
from .compiling import inner
from .layout import SLOTS, Layer, Memory, layer_at
from .simd import (
    LANES,
    Floats,
    Integers,
    Sizes,
    at,
    keep_loops_rolled,
    load,
    load_first,
    prefetch_floats,
    prefetch_integers,
    store,
)

_NARROWEST_BLOCK = 6


class StoredRows(NamedTuple):
    """A CSR matrix, or a dense one in `values` alone."""

    sparse: bool
    values: Floats
    places: Integers
    starts: Integers


class Gathered(NamedTuple):
    size: int
    dense_columns: int
    """The last columns, which every row stores. They are copied to the first layer's `input`, and the entries before
    them stay in the table, from `Memory.firsts` to `Memory.ends`."""


for _shared in (hashed, epoch_key, swapped):
    inner(_shared)


@inner
def shuffle(order: Sizes, rows: Sizes, count: int, seed: int, epoch: int) -> None:
    """Write `rows[shuffled(...)]`, a turn at a time so that the loop over positions runs on vectors."""
    for position in range(count):
        order[position] = position
    key = epoch_key(seed, epoch)
    for turn in range(SHUFFLE_TURNS):
        for position in range(count):
            order[position] = swapped(order[position], count, key, turn)
    for position in range(count):
        order[position] = rows[order[position]]


@inner
def prefetch(table: StoredRows, width: int, y: Floats, rows: Sizes, count: int) -> None:
    """Ask for the next batch while this one is computed, since a large table lies outside every cache."""
    keep_loops_rolled()
    for index in range(count):
        row = rows[index]
        prefetch_floats(at(y, row))
        first, end = (table.starts[row], table.starts[row + 1]) if table.sparse else (row * width, (row + 1) * width)
        for entry in (first, end - 1):  # the processor finds the rest of a long row by itself
            prefetch_floats(at(table.values, entry))
            prefetch_integers(at(table.places, entry * table.sparse))


@inner
def merge_repeats(memory: Memory, rows: Sizes, count: int) -> int:
    """Fill `memory.rows` and `memory.repeats`, so that a row that oversampling repeats is computed once."""
    size = 0
    for index in range(count):
        row = rows[index]
        earlier = memory.slots[row % SLOTS]
        if earlier < size and memory.rows[earlier] == row:
            memory.repeats[earlier] += 1
        else:
            memory.rows[size], memory.repeats[size], memory.slots[row % SLOTS] = row, 1, size
            size += 1
    return size


@inner
def gather(memory: Memory, table: StoredRows, rows: Sizes, size: int) -> Gathered:
    keep_loops_rolled()
    layer = layer_at(memory.layers, 0)
    width = shared = layer.fan_in
    if table.sparse:
        for row in range(size):
            first, end = table.starts[rows[row]], table.starts[rows[row] + 1]
            memory.firsts[row], memory.ends[row] = first, end
            run, longest = 0, min(shared, end - first)
            while run < longest and table.places[end - 1 - run] == width - 1 - run:
                run += 1
            shared = run
        if shared < _NARROWEST_BLOCK:
            return Gathered(size, 0)
    for row in range(size):
        first = rows[row] * width
        if table.sparse:
            first = memory.ends[row] = memory.ends[row] - shared
        given, gathered = at(table.values, first), at(layer.input, row * layer.input_stride)
        for column in range(0, shared, LANES):
            store(gathered, column, load_first(at(given, column), shared - column))
    return Gathered(size, shared)


@inner
def without_learnt_rows(memory: Memory, batch: Gathered) -> Gathered:
    """Drop the rows whose loss has no gradient, as a sure and right answer's has none, from all that goes backward."""
    last, size, row = layer_at(memory.layers, memory.depth - 1), batch.size, 0
    while row < size and size > 1:
        if not _is_learnt(last, row):
            row += 1
            continue
        size -= 1
        if not _is_learnt(last, size):
            _move_row(memory, batch, size, row)
    return Gathered(size, batch.dense_columns)


@inner
def _is_learnt(last: Layer, row: int) -> bool:
    unit = 0
    while unit < last.fan_out and last.delta[row * last.stride + unit] == 0:
        unit += 1
    return unit == last.fan_out


@inner
def _move_row(memory: Memory, batch: Gathered, source: int, target: int) -> None:
    memory.firsts[target], memory.ends[target] = memory.firsts[source], memory.ends[source]
    for index in range(memory.depth):
        layer = layer_at(memory.layers, index)
        _copy_row(layer.input, layer.input_stride, layer.fan_in if index else batch.dense_columns, source, target)
    last = layer_at(memory.layers, memory.depth - 1)
    _copy_row(last.delta, last.stride, last.fan_out, source, target)


@inner
def _copy_row(cells: Floats, stride: int, width: int, source: int, target: int) -> None:
    keep_loops_rolled()
    for column in range(0, width, LANES):
        store(cells, target * stride + column, load(cells, source * stride + column))
