"""Reads a fleet that nobody holds whole: a large table in blocks, or a file on each device."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .dataset import BY_ROW, NO_CLIENT, Dataset, Reading, SchemaReader, Source, described, load, read_whole, sort_key
from .errors import DataError
from .outlines import Outline, agreed_schema, outline
from .reading.blocks import FileRules
from .reading.excerpt import excerpt
from .reading.gaps import Gaps
from .reading.mending import mended_in_blocks
from .reading.survey import ColumnRoles, opened, survey
from .reading.table import Table

__all__ = ["Outline", "TableInBlocks", "agreed_schema", "load_in_blocks", "outline"]

_CELLS_AT_ONCE = 1 << 21
_BLOCKS_HELD_WHOLE = 4
"""Reading in blocks takes twice as long, so a table that is no larger than this is read whole."""
_CELLS_A_READING = 4
"""About how many cells each one of a wide table becomes."""
_NO_ROWS = np.arange(0)


@dataclass(frozen=True)
class TableInBlocks:
    head: Dataset
    """No rows, but all that is known of the table as a whole."""
    client_rows: NDArray[np.int64] | None
    """How many rows each client has, by its code in `head.owners`."""
    rows: int
    has_anomalies: bool
    """Whether some row's `y` is 1."""
    blocks: Callable[[], Iterator[Dataset]]
    """Yields the rows in the table's order, as often as it is called."""


def load_in_blocks(source: "Source | None", reading: Reading) -> TableInBlocks:
    """Read what `load` reads. A large table that names its clients is never held whole.

    A first pass keeps an excerpt that settles the schema. A second reads the rows by it, into a temporary file.
    """
    if source is None or isinstance(source, pd.DataFrame) or reading.pivot or not reading.names_clients:
        return _as_one_block(load(source, reading))
    cells = _CELLS_AT_ONCE // (_CELLS_A_READING if reading.client_per_column else 1)
    opening = opened(source, reading)
    tables = opening.in_blocks(cells, _BLOCKS_HELD_WHOLE * cells)
    first = deque(islice(tables, 2))
    if len(first) == 1:
        return _as_one_block(read_whole(first.pop(), opening, reading))
    opening = opened(source, reading)  # what the blocks suggest of the columns' notation does not count
    sample = excerpt(chain((first.popleft() for _ in range(2)), tables), opening)
    found = survey(sample, opening)
    return _read_by(described(sample, found, reading), found, source, reading, cells)


def _as_one_block(data: Dataset) -> TableInBlocks:
    client_rows = None if data.owners is None else np.bincount(data.owners.codes, minlength=len(data.owners.categories))
    return TableInBlocks(data.take(_NO_ROWS), client_rows, len(data.y), bool((data.y == 1).any()), lambda: iter([data]))


def _read_by(sample: Dataset, found: ColumnRoles, source: Source, reading: Reading, cells: int) -> TableInBlocks:
    """Read all rows as the excerpt was read."""
    head, gaps = sample.take(_NO_ROWS), Gaps(reading)
    reader = SchemaReader(head.schema, source, reading.decimal, reading.incidents, own_table=True)

    def read(table: Table) -> Dataset:
        data = reader.read(table)
        assert data.owners is not None
        if unknown := [*data.new_labels, *set(data.owners.categories) - {*head.schema.clients, NO_CLIENT}]:
            raise DataError(
                f"{table.name} changed while it was read: {unknown[0]!r} was not in it at first. "
                "Run on a copy that is not being written to."
            )
        data.owners = data.owners.set_categories(head.schema.clients)
        data.files = data.files.set_categories(head.files.categories)
        data.sort_keys = {name: sort_key(table, name, found) for name in head.sort_keys}
        gaps.count(table, data)
        return gaps.without_ownerless(table, data)

    replay, time_notes = mended_in_blocks(map(read, reader.opening.in_blocks(cells)))
    client_rows, has_anomalies = np.zeros(len(head.schema.clients), np.int64), False
    for block in replay():
        assert block.owners is not None
        client_rows += np.bincount(block.owners.codes, minlength=len(client_rows))
        has_anomalies |= bool((block.y == 1).any())
        head = head.without_time(block.time_fault) if block.time_fault else head
    largest = head.schema.clients[client_rows.argmax()]
    FileRules().check_size(int(client_rows.max()), len(head.schema.columns), f"The client {largest!r}")
    if reader.incidents:
        reader.incidents.check(reading)
    head.schema.columns = gaps.marked(head.schema.columns)
    head.notes += gaps.notes() + (reader.incidents.notes(reading) if reader.incidents else []) + time_notes

    def blocks() -> Iterator[Dataset]:
        for block in replay():
            if len(block.y):
                rows = {name: getattr(block, name) for name in ("features", "sort_keys", *BY_ROW)}
                yield replace(head, **rows)

    return TableInBlocks(head, client_rows, int(client_rows.sum()), has_anomalies, blocks)
