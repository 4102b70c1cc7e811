"""Finds a table among the titles, units, totals and empty rows that people save around it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..errors import MOST_COLUMNS, DataError, refuse_above
from .cells import BOOLEANS, MISSING_NUMBERS, looks_numeric, name_key, word

HEAD_ROWS = 100
UNNAMED = "unnamed column "
_TOTAL = re.compile(r"(grand |sub)?(total|sum|average|mean)s?:?")


@dataclass
class Block:
    """Consecutive rows of one file. `rows` numbers them as a spreadsheet would."""

    source: str
    cells: Any  # a pyarrow.RecordBatch
    rows: NDArray[np.int64]
    notes: list[str] = field(default_factory=list)

    def keep(self, mask: NDArray[np.bool_]) -> "Block":
        return self if mask.all() else Block(self.source, self.cells.filter(mask), self.rows[mask], self.notes)


def _is_text(cell: str) -> bool:
    return word(cell) not in MISSING_NUMBERS and not looks_numeric(cell)


def find_header(head: Sequence[Sequence[str]], source: str) -> int:
    """Return the index of the header: the first of the rows that hold the most text."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in head]
    if not any(filled):
        raise DataError(f"{source} is empty.")
    refuse_above(max(map(len, head)), MOST_COLUMNS, "columns", source)
    # A title is narrower than the table. The first cell does not count, since an index column often has no name.
    usual = np.median([count for count in filled if count])
    wide = [index for index, count in enumerate(filled) if count >= max(usual - 1, min(usual, 2))]
    text = [sum(map(_is_text, head[index][1:] or head[index])) for index in wide]
    if not max(text):
        raise DataError(f"{source} has no header: add a first row that names the columns.")
    return wide[text.index(max(text))]


def column_names(header: Sequence[Any], source: str) -> list[str]:
    refuse_above(len(header), MOST_COLUMNS, "columns", source)
    names = [" ".join(str(cell).split()) or f"{UNNAMED}{index}" for index, cell in enumerate(header, 1)]
    first: dict[str, int] = {}
    for index, name in enumerate(names, 1):
        if first.setdefault(name_key(name), index) != index:
            raise DataError(
                f"{source}: columns {first[name_key(name)]} and {index} are both named {name!r}. "
                "Rename one, or add a header if the file has none."
            )
    return names


def _rows_where(cells: Any, test: Any) -> NDArray[np.intp]:
    """Return the rows for which `test(column, name)` holds in every column, giving up early."""
    (first, *columns), (first_name, *names) = cells.columns, cells.schema.names
    rows = np.flatnonzero(test(first, first_name).to_numpy(zero_copy_only=False))
    for column, name in zip(columns, names, strict=True):
        if len(rows):
            rows = rows[test(column.take(rows), name).to_numpy(zero_copy_only=False)]
    return rows


def _is_blank(cells: Any, _name: str) -> Any:
    if pa.types.is_string(cells.type):
        return pc.match_substring_regex(cells, r"^[\s\p{Z}]*$|^[-=_]{3,}$")
    return cells.is_null()


def _is_name(cells: Any, name: str) -> Any:
    if name.startswith(UNNAMED):
        return _is_blank(cells, name)
    return pc.equal(cells, name) if pa.types.is_string(cells.type) else pa.repeat(False, len(cells))


def tidy(block: Block, first: bool, last: bool) -> Block:
    """Leave out the rows of a block that are not readings. All but empty ones are noted."""
    keep = np.ones(len(block.rows), bool)
    keep[_rows_where(block.cells, _is_blank)] = False

    def leave_out(index: int, reason: str) -> None:
        keep[index] = False
        block.notes.append(f"{block.source}: left out row {block.rows[index]}, which {reason}.")

    def words(index: int) -> list[str]:
        return [word(column[index].cast(pa.string()).as_py() or "") for column in block.cells.columns]

    for index in _rows_where(block.cells, _is_name):
        leave_out(index, "repeats the header")
    kept = np.flatnonzero(keep) if first or last else np.arange(0)
    if first and len(kept) > 2:
        top, *below = map(words, kept[:3])
        units = [
            _is_text(cell) and cell not in BOOLEANS and all(looks_numeric(row[column]) for row in below)
            for column, cell in enumerate(top)
        ]
        if any(units) and not any(map(looks_numeric, top)):
            leave_out(kept[0], "holds units, not readings")
    if last:
        for index in kept[-2:]:
            opening = next(filter(None, words(index)), "")
            alike = pc.sum(pc.equal(block.cells[0], block.cells[0][index])).as_py() or 0
            if _TOTAL.fullmatch(opening) and (alike <= 2 or not words(index)[0]):
                leave_out(index, "holds totals")
    return block.keep(keep)


def text_batch(rows: Sequence[Sequence[str]], names: list[str]) -> Any:
    columns = [pa.array([row[index] for row in rows], pa.string()) for index in range(len(names))]
    return pa.RecordBatch.from_arrays(columns, names)
