"""Keeps a small excerpt of a large table, from which its columns can be told as well as from the whole."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..errors import MOST_CLASSES, DataError
from .blocks import Block
from .cells import MISSING_NUMBERS, level, match_names
from .codes import MOST_AT_AN_END, Values
from .opening import Opening
from .owners import client_key
from .table import LEADING_ROWS, Table

_LEADING_CELLS = 1 << 20
_ONE_ROW_IN, _FEWEST_ROWS = 256, 8
_MOST_SPELLINGS = 2 * MOST_CLASSES


@dataclass
class _Seen:
    """What the excerpt holds of one column so far."""

    cells: Counter[str] | None = field(default_factory=Counter)
    """How often the table has each cell, or None once it has too many different ones."""
    extremes: Values = field(default_factory=lambda: np.empty(0))
    by_device: dict[str, str] | None = field(default_factory=dict)
    """Each device's one cell, or None once some device has had two."""

    def first_changes(self, table: Table, name: str, devices: pd.Categorical) -> NDArray[np.intp]:
        """Return the rows in which a device first fills the column, and the first in which a device's value changes."""
        if self.by_device is None:
            return np.arange(0)
        codes, distinct = table.coded(name)
        rows, found = np.flatnonzero(~pd.Series(codes.astype(np.int64) << 32 | devices.codes).duplicated()), []
        for row in rows:
            if value := level(distinct[codes[row]].as_py(), MISSING_NUMBERS):
                if self.by_device.get(devices[row]) != value:
                    found.append(row)
                if self.by_device.setdefault(devices[row], value) != value:
                    self.by_device = None
                    break
        return np.array(found, np.intp)

    def new_cells(self, table: Table, name: str, limited: bool) -> NDArray[np.intp]:
        """Return the first and the last row of each cell that was not met twice before."""
        if self.cells is None:
            return np.arange(0)
        codes, distinct = table.coded(name)
        if limited and max(len(distinct), len(self.cells)) > _MOST_SPELLINGS:
            self.cells = None
            return np.flatnonzero(codes <= _MOST_SPELLINGS)[: 2 * _MOST_SPELLINGS]
        spellings = distinct.to_pylist()
        rows = np.flatnonzero(np.array([self.cells[cell] < 2 for cell in spellings])[codes])
        self.cells.update(dict(zip(spellings, np.bincount(codes, minlength=len(spellings)).tolist(), strict=True)))
        return rows[_first_and_last(codes[rows])]

    def new_extremes(self, values: Values) -> NDArray[np.intp]:
        """Return rows with the lowest and highest values so far, among which the codes for no reading are."""
        distinct = np.unique(np.append(self.extremes, values))
        distinct, kept = distinct[~np.isnan(distinct)], MOST_AT_AN_END + 1
        self.extremes = np.union1d(distinct[:kept], distinct[-kept:])
        rows = np.flatnonzero(np.isin(values, self.extremes))
        return rows[_first_and_last(values[rows])]


def _first_and_last(values: NDArray[np.generic]) -> NDArray[np.bool_]:
    series = pd.Series(values)
    return np.asarray(~(series.duplicated(keep="first") & series.duplicated(keep="last")))


def excerpt(tables: Iterable[Table], opening: Opening) -> Table:
    """Keep the leading rows, an even sample of the others, and those that show a column's rare words and extremes."""
    seen: dict[str, _Seen] = {}
    blocks: list[Block] = []
    done, leading, notes = 0, LEADING_ROWS, list[str]()
    for table in tables:
        leading = leading if done else min(leading, _LEADING_CELLS // len(table.columns))
        keep = np.arange(done, done + table.size) < leading
        ours = {own: name for name, own in match_names(seen, table.columns).items()}
        client = table.lookup(opening.reading.owner_column or "")
        devices = table.words(client, client_key)[0].add_categories(" ").fillna(" ") if client else table.files()
        for name in table.columns:
            column = seen.setdefault(ours.get(name, name), _Seen())
            keep[column.new_cells(table, name, limited=name != client)] = True
            keep[column.first_changes(table, name, devices)] = True
            with suppress(DataError):  # the column may never be read
                if column.cells is None and table.is_numeric(name):
                    keep[column.new_extremes(table.numbers(name))] = True
        sizes = [len(block.rows) for block in table.blocks]
        for block, own in zip(table.blocks, np.split(keep, np.cumsum(sizes)[:-1]), strict=True):
            own[np.linspace(0, len(own) - 1, max(len(own) // _ONE_ROW_IN, _FEWEST_ROWS)).astype(int)] = True
            blocks.append(replace(block.keep(own), notes=[]))
        done, notes = done + table.size, notes + table.notes
    whole = opening.table(blocks)
    whole.notes, whole.leading_rows = notes + whole.notes, leading
    for name, spelt in match_names(seen, whole.columns).items():
        if (counts := seen[name].cells) is not None:
            whole.cell_counts[spelt] = counts
    return whole
