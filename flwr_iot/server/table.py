"""Reads the table that the settings name, a block at a time, with any separate test table after it."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..datasets.dataset import NO_CLIENT, Dataset, Reading, Schema, joined, load_like
from ..datasets.in_parts import load_in_blocks
from ..datasets.reading.cells import name_key
from ..datasets.split import Parts
from ..device.log import Log
from ..errors import DataError
from ..settings.config import Config
from ..settings.resolve import TableFacts, reading_of

_CLIENT_COLUMN = "client"
_ODD = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class FleetTable:
    head: Dataset
    """No rows, but all that is known of them."""
    own_blocks: Callable[[], Iterator[Dataset]]
    own_rows: int
    has_anomalies: bool
    client_rows: NDArray[np.int64] | None
    test: Dataset | None = None
    parts: Parts | None = None
    """Each row's part, for a run that an earlier release has split."""

    @property
    def names(self) -> list[str] | None:
        return None if self.head.owners is None else list(map(str, self.head.owners.categories))

    @property
    def facts(self) -> TableFacts:
        return TableFacts(self.head.target, self.head.task, len(self.names) if self.names else None, self.has_anomalies)

    @property
    def schema(self) -> Schema:
        return self.head.schema

    @property
    def rows(self) -> int:
        return self.own_rows + (len(self.test.y) if self.test else 0)

    def held(self) -> "FleetTable":
        """Return the table with all its blocks read, for many runs or for another machine."""
        return replace(self, own_blocks=partial(iter, list(self.own_blocks())))

    def blocks(self) -> Iterator[Log]:
        """Yield the rows in order. Those of a table that names no devices come all at once."""
        top = 0
        for block in self._datasets():
            rows = slice(top, top := top + len(block.y))
            yield Log(
                block, None, np.arange(rows.start, top), self.own_rows, None if self.parts is None else self.parts[rows]
            )

    def _datasets(self) -> Iterator[Dataset]:
        if self.test is None:
            yield from self.own_blocks()
        elif self.names is None:
            yield joined(*self.own_blocks(), self.test)  # type: ignore[call-arg]
        else:
            for block in self.own_blocks():
                yield replace(block, moments=None) if self.head.time_fault else block
            yield joined(self.head, self.test)


class Fingerprint:
    """Differs when anything that a run learns from differs, wherever the blocks are cut."""

    def __init__(self, table: FleetTable) -> None:
        target = table.head.target
        self._columns, self._sum = repr((sorted(map(name_key, table.head.features)), target and target.kind)), 0

    def add(self, block: Log) -> Log:
        data, mixed = block.data, block.places.astype(np.uint64)
        owners = None if data.owners is None else data.owners.codes.astype(np.int64)
        for column in (data.row_hashes, np.nan_to_num(data.y, nan=-1), owners, data.moments, *data.sort_keys.values()):
            if column is not None:
                mixed = pd.util.hash_array(mixed * _ODD + pd.util.hash_array(np.asarray(column)))
        self._sum += int(mixed.sum())
        return block

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr((self._columns, self._sum % (1 << 64))).encode()).hexdigest()


def _as_one_frame(frames: Mapping[str, pd.DataFrame], reading: Reading) -> tuple[pd.DataFrame, Reading]:
    if reading.client_column or reading.client_per_file or reading.client_per_folder:
        raise DataError("A dict of DataFrames names its devices by its keys, so leave the client's column out.")
    taken, column = {name_key(str(name)) for frame in frames.values() for name in frame}, _CLIENT_COLUMN
    while name_key(column) in taken:
        column += " name"
    parts = [frame.assign(**{column: str(name)}) for name, frame in frames.items()]
    whole = pd.concat(parts, ignore_index=all(isinstance(frame.index, pd.RangeIndex) for frame in parts))
    return whole, replace(reading, client_column=column)


def read(config: Config) -> FleetTable:
    source, reading = config.data, reading_of(config)
    own = load_in_blocks(*(_as_one_frame(source, reading) if isinstance(source, Mapping) else (source, reading)))
    head = own.head
    if config.columns and not {*config.columns} & {*head.features, *head.left_out}:
        raise DataError("--columns names the columns of a file with no header, and this table has names of its own.")
    table = FleetTable(head, own.blocks, own.rows, own.has_anomalies, own.client_rows)
    if config.test_data is None:
        return table
    given = config.test_data
    given = _as_one_frame(given, reading)[0] if isinstance(given, Mapping) else given
    test = load_like(head.schema, given, incidents=reading.incidents)
    if head.owners is not None and test.owners is None:
        raise DataError("--test-data does not name its clients, as --data does.")
    if test.new_labels:
        raise DataError(f"--test-data holds the label {next(iter(test.new_labels))!r}, which --data does not.")
    if not reading.labels_optional and np.isnan(test.y).all():
        raise DataError("--test-data has no row with a target, so it can score nothing.")
    if head.owners is not None and test.owners is not None and NO_CLIENT in test.owners.categories:
        raise DataError("--test-data has a row that names no client.")
    both, rows = joined(head, test), own.client_rows
    if rows is not None and both.owners is not None:
        tested = np.bincount(both.owners.codes, None, len(both.owners.categories))
        rows = tested + np.pad(rows, (0, len(tested) - len(rows)))
    return replace(table, head=both.take(slice(0)), client_rows=rows, test=test)
