"""Turns a table with a column for each device into one with a row for each reading."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from ..errors import DataError
from .blocks import Block
from .columns import holds_readings, timestamps
from .moments import CLOCK_PARTS, DATE_PARTS, named_columns, part_columns
from .numbers import same_unit
from .options import DEVICE_COLUMN, VALUE_COLUMN, Reading
from .table import Table

_NOTE = "Each column of numbers is a client, unless --features or --exclude names it. An empty cell gives no row."


def narrowed(table: Table, reading: Reading, is_device: dict[str, bool]) -> Iterator[Block]:
    """The other columns go with each reading of their row. `is_device` keeps what earlier rows have settled."""
    if new := [name for name in table.columns if name not in is_device]:
        named = filter(None, (reading.target, *reading.features, *reading.exclude, *table.expected))
        others = {*map(table.lookup, named), *timestamps(table, is_device)}
        others |= {*part_columns(table, DATE_PARTS), *part_columns(table, CLOCK_PARTS)}
        others |= set(named_columns(table, reading.time_column) if reading.time_column and not table.expected else ())
        is_device |= {name: name not in others and holds_readings(table, name) for name in new}
    devices = [name for name in table.columns if is_device[name]]
    shared = {name: table.cells(name) for name in table.columns if not is_device[name]}
    if not devices:
        raise DataError(f"--client-per-column finds no column of numbers in {table.name}.")
    if taken := {table.lookup(DEVICE_COLUMN), table.lookup(VALUE_COLUMN)} & shared.keys():
        raise DataError(
            f"--client-per-column makes a column {taken.pop()!r}, but {table.name} has one already. Rename it."
        )
    values = np.column_stack([table.numbers(name) for name in devices])
    units = {name: unit for name in devices if (unit := table.spelling.known[name].unit)}
    first, unit = next(iter(units.items()), ("", ""))
    if other := next((name for name in units if not same_unit(unit, units[name])), None):
        raise DataError(
            f"{table.name}: {first!r} is in {unit}, but {other!r} in {units[other]}. Convert or --exclude one."
        )
    top, notes = 0, list(table.notes) if table.expected else [*table.notes, _NOTE]
    for block in table.blocks:
        row, device = np.nonzero(~np.isnan(values[top : top + len(block.rows)]))
        cells = {name: column.slice(top, len(block.rows)).combine_chunks().take(row) for name, column in shared.items()}
        cells |= {DEVICE_COLUMN: pa.array(devices).take(device), VALUE_COLUMN: values[top + row, device]}
        units = block.units | ({VALUE_COLUMN: unit} if unit else {})
        yield Block(block.source, pa.record_batch(cells), block.rows[row], notes, units, block.pointed)
        top, notes = top + len(block.rows), []
