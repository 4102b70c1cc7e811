"""The blocks of rows that every reader yields, and what it is told about the file."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import chain, count
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..errors import MOST_CELLS, MOST_COLUMNS, MOST_ROWS, DataError, refuse_above
from .cells import MISSING_NUMBERS, name_key, plain, word

Opener = Callable[[], AbstractContextManager[IO[bytes]]]

UNNAMED = "unnamed column "


@dataclass(frozen=True)
class FileRules:
    """What a reader is told before it opens a file."""

    columns: tuple[str, ...] = ()
    """Names for a file with no header."""
    optional: str | None = None
    """The one of them that such a file may lack."""
    spelt: frozenset[str] = frozenset()
    """The `name_key` of each column in which `1.10` may differ from `1.1`."""
    limited: bool = True
    """Whether too large a file is refused."""

    def names(self, width: int, used: int, source: str) -> list[str]:
        """Name a table's columns, of which those after the first `used` are empty."""
        names = list(self.columns)
        if width == len(names) - 1 and self.optional:
            names = [name for name in names if name_key(name) != name_key(self.optional)]
        if not min(used, width) <= len(names) <= width:
            raise DataError(
                f"{source} has no header and {width} columns, but --columns names {len(names)}. Name them all."
            )
        return names + [""] * (width - len(names))

    def check_size(self, rows: int, columns: int, source: str) -> None:
        refuse_above(columns, MOST_COLUMNS, "columns", source)
        if self.limited:
            refuse_above(rows, MOST_ROWS, "rows", source)
            refuse_above(rows * columns, MOST_CELLS, "cells", source)


@dataclass
class Block:
    """Consecutive rows of one file, in columns of numbers or of text. `rows` numbers them as a spreadsheet would."""

    source: str
    cells: Any  # a pyarrow.RecordBatch
    rows: NDArray[np.int64]
    notes: list[str] = field(default_factory=list)
    units: dict[str, str] = field(default_factory=dict)
    """From a row of units below the header."""
    pointed: frozenset[str] = frozenset()
    """The columns in which true numbers stand among text, and so were spelt here, with a decimal point."""
    cell_rows: dict[str, NDArray[np.int64]] = field(default_factory=dict)
    """For the columns whose cells came from other rows of a long table."""

    def keep(self, mask: NDArray[np.bool_]) -> "Block":
        return self if mask.all() else replace(self, cells=self.cells.filter(mask), rows=self.rows[mask])


def column_names(header: Sequence[Any], source: str) -> list[str]:
    refuse_above(len(header), MOST_COLUMNS, "columns", source)
    names = [" ".join(str(cell).split()) or f"{UNNAMED}{index}" for index, cell in enumerate(header, 1)]
    taken: set[str] = set()
    for index, name in enumerate(names):
        spellings = chain([name], (twin_name(name, number) for number in count(2)))
        names[index] = next(spelling for spelling in spellings if word(spelling) not in taken)
        taken.add(word(names[index]))
    return names


def twin_name(name: str, number: int = 2) -> str:
    """Return what a column is called whose name an earlier one has too."""
    return f"{name} #{number}"


def sample(columns: Sequence[Any], size: int) -> list[str]:
    """Return about `size` `plain` cells from all through the parts of a column, without the missing ones."""
    cells, columns = [], columns[:: 1 + len(columns) // size]
    for column in columns:
        share = size // len(columns)
        if not all(some := _spread(column, share)):  # the filled cells may be few
            some = _spread(column.filter(pc.not_equal(column.cast(pa.string()), "")), share)
        cells += some
    spellings = {cell: plain(cell) for cell in set(cells)}
    return [spellings[cell] for cell in cells if spellings[cell].casefold() not in MISSING_NUMBERS]


def _spread(column: Any, size: int) -> list[str]:
    if len(column) > size:
        column = column.take(np.arange(size) * (len(column) - 1) // max(size - 1, 1))
    return list(column.cast(pa.string()).to_pylist())
