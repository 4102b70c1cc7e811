"""Reads rows as they come down a pipe, as CSV or as JSON Lines, and then as a model's own table was read."""

import csv
import json
import os
import queue
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from .dataset import Dataset, Schema, SchemaReader, Source
from .errors import DataError
from .reading.cells import match_names, name_key
from .reading.numbers import PLAIN_NUMBER
from .reading.owners import client_key
from .reading.records import flattened
from .reading.typed import DATA_FRAME

Row = Mapping[str, Any]

LONGEST_LINE = 1 << 20
_BYTES_AT_ONCE, _READS_AHEAD = 1 << 16, 4
_PLACE_IN_A_FRAME = re.compile(f"^{DATA_FRAME}, (row 1: )?|, row 1(?=:)")
_SEPARATORS = ",;\t|"


def batches(descriptor: int, patience: float) -> Iterator[list[bytes]]:
    """Yield all the whole lines that have come so far, and none each time that nothing has for `patience` seconds."""
    chunks: queue.Queue[bytes | OSError] = queue.Queue(_READS_AHEAD)

    def read() -> None:  # on a thread, since only sockets can be waited for on every system
        try:
            while chunk := os.read(descriptor, _BYTES_AT_ONCE):
                chunks.put(chunk)
            chunks.put(b"")
        except OSError as error:
            chunks.put(error)

    threading.Thread(target=read, daemon=True).start()
    rest = b""
    while True:
        try:
            waiting = [chunks.get(timeout=patience)]
        except queue.Empty:
            yield []
            continue
        waiting += [chunks.get() for _ in range(chunks.qsize())]  # each batch has a fixed cost, so a backlog is one
        *lines, rest = b"".join([rest, *(chunk for chunk in waiting if isinstance(chunk, bytes))]).split(b"\n")
        rest = rest[: LONGEST_LINE + 1]
        if waiting[-1] == b"":
            yield [*lines, rest] if rest else lines
            return
        yield lines
        if isinstance(waiting[-1], OSError):
            raise waiting[-1]


class LineParser:
    """A line that opens an object is JSON. Any other is CSV, of which the first is the header."""

    def __init__(self, schema: Schema) -> None:
        self._schema, self._separator = schema, ","
        self._header: list[str] = []

    def parse(self, line: bytes) -> Row | None:
        """Return None for a line that is no row. Raise `ValueError` for a bad one, and `DataError` for a bad header."""
        if len(line) > LONGEST_LINE:
            raise ValueError(f"it is longer than {LONGEST_LINE:,} bytes")
        try:
            text = line.decode("utf-8").removeprefix("\ufeff").rstrip("\r")
            if not text.strip() or text.startswith("#"):
                return None
            if text.lstrip().startswith("{"):
                return dict(json.loads(text))
            if not self._header:
                self._separator = max(_SEPARATORS, key=text.count)
            cells = next(csv.reader([text], delimiter=self._separator))
        except (csv.Error, RecursionError) as error:
            raise ValueError(str(error)) from None
        if not self._header:
            self._header = self._names(cells)
        if cells == self._header:  # it comes again where files are sent one after another
            return None
        if len(cells) < len(self._header) or any(cells[len(self._header) :]):
            raise ValueError(f"it has {len(cells)} cells, where the header has {len(self._header)}")
        return dict(zip(self._header, cells, strict=False))

    def _names(self, cells: list[str]) -> list[str]:
        schema, target = self._schema, self._schema.target
        needed = [column.name for column in schema.columns if not column.optional]
        found = match_names(needed, cells)
        given = list(schema.reading.columns or map(str, range(1, schema.numbered_columns + 1)))
        if given and (schema.numbered_columns or len(found) < len(needed)):  # the model's table had no header either
            if target and len(cells) == len(given) - 1:
                return [name for name in given if name_key(name) != name_key(target.name)]
            return given
        if len(found) < len(needed) and not schema.reading.client_per_column:
            lacking = next(name for name in needed if name not in found)
            raise DataError(f"The first line, which is the header, has no column {lacking!r}, which is a feature.")
        return cells


def as_written(schema: Schema, source: Source, decimal: str | None) -> Dataset:
    """Do as `load_like` does, but leave the times alone. Mending them would go by the rows that happen to be here."""
    reader = SchemaReader(schema, source, decimal)
    data = reader.read(reader.opening.whole())
    if data.time_fault:
        raise DataError(data.time_fault)
    if data.moments is not None and (blank := np.isnan(data.moments)).any():
        row = int(blank.argmax())
        raise DataError(
            f"{data.files[row]}, row {data.rows[row]}: the time is blank, so the row cannot be put in order."
        )
    return data


def _plain_numbers(cells: list[Any]) -> list[str]:
    """Return the distinct texts that are empty, or a number that can be read in only one way."""
    texts = {cell for cell in cells if isinstance(cell, str)}
    return [text for text in texts if not text or PLAIN_NUMBER.fullmatch(text)]


class RowReader:
    """Reads rows that are dicts, so that none depends on those that it comes with. A cell that one lacks is missing."""

    def __init__(self, schema: Schema, decimal: str | None) -> None:
        self._decimal, self._clock = decimal, schema.clock.columns
        self._features = [column.name for column in schema.columns]
        self._names = [*self._features, *self._clock, *filter(None, [schema.reading.client_column])]
        self._pointed = {each.name for each in schema.columns if each.numeric and (decimal or each.decimal) != ","}
        # The reader would go through all the clients' names for every call.
        self._schema = schema.model_copy(update={"clients": (), "target": None})
        self._clients = {client_key(name): name for name in schema.clients}
        self._keys = lru_cache(256)(self._matched)

    def read(self, rows: Sequence[Row], numbers: Sequence[int]) -> Iterator[Dataset | tuple[int, str]]:
        """Yield the rows in their order, in blocks, and for each that cannot be read its number and the reason."""
        top, cells = 0, [self._cells(row) for row in rows]
        for end in range(1, len(cells) + 1):
            if end == len(cells) or cells[end].keys() != cells[top].keys():
                yield from self._blocks(cells[top:end], np.array(numbers[top:end]))
                top = end

    def _matched(self, keys: tuple[Any, ...]) -> dict[str, Any]:
        """Return a row's key for each of the model's columns. A key may be a number, where there was no header."""
        by_name = {str(key): key for key in keys}
        return {name: by_name[own] for name, own in match_names(self._names, by_name).items()}

    def _cells(self, row: Row) -> Row:
        if dict in map(type, row.values()):
            row = flattened(row)
        if self._schema.reading.client_per_column:
            return row
        keys = self._keys(tuple(row))
        if keys.keys().isdisjoint(self._features):
            return {}
        return dict.fromkeys(self._features) | {name: row[key] for name, key in keys.items()}

    def _blocks(self, cells: Sequence[Row], numbers: Any) -> Iterator[Dataset | tuple[int, str]]:
        try:
            block = self._read(cells)
        except DataError as error:
            if len(cells) == 1:
                yield int(numbers[0]), _PLACE_IN_A_FRAME.sub("", str(error))
                return
            half = len(cells) // 2
            yield from self._blocks(cells[:half], numbers[:half])
            yield from self._blocks(cells[half:], numbers[half:])
            return
        yield replace(block, rows=numbers[block.rows - 1], owners=self._as_known(block.owners))

    def _read(self, cells: Sequence[Row]) -> Dataset:
        if not cells[0]:
            pivot = " A stream cannot --pivot, so send all quantities in one row." if self._schema.reading.pivot else ""
            raise DataError(f"it has none of the features, such as {self._features[0]!r}.{pivot}")
        columns = {name: self._column(name, [row[name] for row in cells]) for name in cells[0]}
        return as_written(self._schema, pd.DataFrame(columns, copy=False), self._decimal)

    def _column(self, name: str, cells: list[Any]) -> Any:
        """A plain number is read here, so that what a neighbour's comma suggests cannot change it."""
        if name in self._pointed:
            plain = {cell: float(cell) if cell else None for cell in _plain_numbers(cells)}
            cells = [plain.get(cell, cell) if isinstance(cell, str) else cell for cell in cells] if plain else cells
            if set(map(type, cells)) <= {float, np.float64, type(None)}:
                return np.array(cells, float)
        return pd.Series(cells, dtype=object)

    def _as_known(self, owners: pd.Categorical | None) -> pd.Categorical | None:
        if owners is None:
            return None
        names = [self._clients.setdefault(client_key(name), name) for name in owners.categories]
        return owners if names == list(owners.categories) else owners.rename_categories(names)
