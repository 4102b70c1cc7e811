"""Finds a table among the titles, comments, units, totals and empty rows that people save around it."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import median, median_low
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..errors import MOST_COLUMNS, DataError, refuse_above
from .blocks import UNNAMED, Block, FileRules, sample
from .cells import BOOLEANS, MISSING_NUMBERS, match_names, plain, word
from .dates import looks_like_moment
from .numbers import PLAIN_NUMBER, Notation, as_number, parse
from .spelling import numbers_among, proven_mark

Row = Sequence[str]

HEAD_ROWS = 100
_ROWS_TO_JUDGE = 20
_MOST_HEADINGS, _FEWEST_SUMMED = 8, 5
_ROUNDING = 0.005
_COMMENT = re.compile(r"\s*#(?!\d|N/A|[A-Z/0]+[!?])")  # not #12, nor a spreadsheet's error
_ANNOTATION = r"^#(?: |(?:group|datatype|default)$)"
_TOTAL = re.compile(r"(grand |sub)?(total|sum|average|mean)s?:?")


def is_comment(line: str) -> bool:
    return _COMMENT.match(line) is not None


def _is_reading(cell: str) -> bool:
    return as_number(cell := plain(cell)) is not None or looks_like_moment(cell)


def _is_text(cell: str) -> bool:
    return not PLAIN_NUMBER.fullmatch(cell) and word(cell) not in MISSING_NUMBERS and not _is_reading(cell)


def find_header(head: Sequence[Row], source: str, rules: FileRules) -> tuple[int, Row, list[str]]:
    """Return the index at which the rows of readings begin, the columns' names, and notes."""
    filled = {index: count for index, row in enumerate(head) if (count := sum(bool(cell.strip()) for cell in row))}
    if not filled:
        raise DataError(f"{source} is empty.")
    refuse_above(max(map(len, head)), MOST_COLUMNS, "columns", source)
    first = next((index for index in filled if not is_comment(head[index][0])), 0)
    usual = median(count for index, count in filled.items() if index >= first)
    # A title is narrower than the table. The first cell does not count, since an index column often has no name.
    wide = [index for index, count in filled.items() if index >= first and count >= max(usual - 1, min(usual, 2))]
    width = median_low(len(head[index]) for index in wide)
    fitting = [index for index in wide if filled[index] <= width] or wide  # a line about the station may be wider
    top = max(fitting, key=lambda index: sum(map(_is_text, head[index][1:] or head[index])))
    above = head[top - 1] if top - 1 in wide else []
    if _is_header(head[top], above, [head[index] for index in wide if index > top], rules):
        if rules.columns and not match_names(rules.columns, head[top]):
            return top + 1, head[top], [f"{source} has a header, so its own names are used in place of --columns."]
        if len(stack := _header_rows(head, top, fitting)) > 1:
            index, names = _stacked_names([head[index] for index in stack])
            return stack[index] + 1, names, []
        doubt = (
            f"{source}: row {top + 1} is taken for the header, though it holds numbers. If it is a row of readings, "
            "name the columns with --columns."
        )
        return top + 1, head[top], [doubt] if 2 * sum(map(_is_reading, head[top])) >= filled[top] else []
    start = min(
        index for index in filled
        if index in wide or (index >= first and len(head[index]) == width and any(map(_is_reading, head[index])))
    )  # fmt: skip
    if rules.columns:
        used = max(column for index in wide for column, cell in enumerate(head[index], 1) if cell.strip())
        return start, rules.names(width, used, source), []
    for row in head[:first]:  # NumPy writes its header as a comment
        names = row[1:] if len(row) == width + 1 and row[0].strip() == "#" else row
        if len(names) == width and all(map(_is_text, names)):
            return start, [names[0].lstrip("# ") or "#", *names[1:]], []
    if width > 2 and list(head[start]) in ([str(column + shift) for column in range(width)] for shift in (0, 1)):
        raise DataError(
            f"{source}, row {start + 1}: {', '.join(head[start][:3])}… could be a header or readings. Put names in "
            "its place, or pass --columns if it holds readings."
        )
    note = f"{source} has no header, so its columns are named 1 to {width}. --columns gives other names."
    return start, [str(column + 1) for column in range(width)], [note]


def _is_heading(row: Row, below: Sequence[Row]) -> bool:
    """Tell whether a row has no reading, and has words in a column in which the rows of readings have numbers."""
    return not any(map(_is_reading, row)) and any(
        _is_text(cell) and word(cell) not in BOOLEANS and all(as_number(plain(other)) for other in others)
        for cell, *others in zip(row, *below, strict=False)
    )


def _header_rows(head: Sequence[Row], top: int, fitting: list[int]) -> list[int]:
    """Return the headings that stand together with row `top`, directly above the readings."""
    below = [index for index in fitting if index > top and any(map(_is_reading, head[index]))][:2]
    if not below or below[0] > top + _MOST_HEADINGS:
        return [top]
    names = [word(cell) for cell in head[top] if cell.strip()]
    first = top - 1 if top and len(set(names)) < len(names) else top  # the row above may tell twins apart
    rows = [
        index
        for index in range(first, below[0])
        if len(head[index]) == len(head[top]) and not is_comment(head[index][0])
    ]
    return [index for index in rows if index == top or _is_heading(head[index], [head[each] for each in below])]


def _holds_units(row: Row) -> bool:
    return all(len(cell) <= 2 or cell[0] in "[(" for cell in map(str.strip, row[1:]))


def _stacked_names(rows: Sequence[Row]) -> tuple[int, Row]:
    """Return the heading that best tells the columns apart, and its names. The others settle blanks and twins."""
    named = [index for index, row in enumerate(rows) if not index or not _holds_units(row)]
    best = max(named, key=lambda index: len(set(map(word, rows[index])) - {""}))
    names = list(rows[best])
    for row in (*rows[:best], *rows[best + 1 :]):
        counts, group = Counter(map(word, names)), ""
        for column, name in enumerate(names):
            group = row[column].strip() or group  # a merged cell spans the blank ones after it
            if not name.strip():
                names[column] = "" if column and _holds_units(row) else row[column]
            elif counts[word(name)] > 1:
                names[column] = f"{name} {group}"
    return best, names


def _is_header(row: Row, above: Row, below: Sequence[Row], rules: FileRules) -> bool:
    """Tell whether the row with the most text names the columns, or is one of the readings."""
    below = [other for other in below if other != row]
    columns = [[other[index] for other in below if index < len(other)] for index in range(len(row))]
    over_readings = [
        _is_text(cell)
        for cell, column in zip(row, columns, strict=True)
        if sum(map(_is_reading, column[:_ROWS_TO_JUDGE])) > sum(map(_is_text, column[:_ROWS_TO_JUDGE]))
    ]
    if any(map(_is_reading, row)) and any(map(_is_reading, above)):
        return False
    if 2 * sum(over_readings) > len(over_readings):
        return True
    recurs = any(_is_text(cell) and cell in column for cell, column in zip(row, columns, strict=True))
    if rules.columns:
        return bool(match_names(rules.columns, filter(_is_text, row))) and not recurs
    return any(over_readings) or (any(map(_is_text, row[1:] or row)) and not (recurs and over_readings))


def _rows_where(cells: Any, test: Callable[[Any, str], Any], skip: int = 0) -> NDArray[np.intp]:
    """Return the rows for which `test(column, name)` holds in every column, giving up early."""
    rows = np.arange(cells.num_rows)
    columns = list(zip(cells.columns, cells.schema.names, strict=True))[skip:]
    for column, name in sorted(columns, key=lambda pair: pa.types.is_string(pair[0].type)):  # numbers test faster
        if len(rows):
            holds = test(column if len(rows) == len(column) else column.take(rows), name)
            rows = rows[holds.fill_null(False).to_numpy(zero_copy_only=False)]
    return rows


def _is_blank(cells: Any, _name: str = "") -> Any:
    if pa.types.is_string(cells.type):
        return pc.match_substring_regex(cells, r"^[\s\p{Z},;]*$|^[-=_]{3,}$").fill_null(True)
    return cells.is_null()


def _is_name(cells: Any, name: str) -> Any:
    if not pa.types.is_string(cells.type):
        return cells.is_null() if name.startswith(UNNAMED) else pa.repeat(False, len(cells))
    return _is_blank(cells) if name.startswith(UNNAMED) else pc.equal(cells, name)


def tidy(block: Block, first: bool, last: bool) -> Block:
    """Leave out the rows of a block that are not readings. All but empty ones are noted."""
    keep, opening = np.ones(len(block.rows), bool), block.cells[0]

    def leave_out(rows: Any, reason: str) -> None:
        block.notes += [f"{block.source}: left out row {row}, which {reason}." for row in block.rows[rows][keep[rows]]]
        keep[rows] = False

    def cells(index: int) -> list[str]:
        return [plain(column[index].cast(pa.string()).as_py() or "") for column in block.cells.columns]

    alone = _rows_where(block.cells, _is_blank, skip=1)
    keep[alone[_is_blank(opening.take(alone)).to_numpy(zero_copy_only=False)]] = False
    if not block.cells.schema.names[-1].isdecimal():  # or else the names may be numbers of our own
        leave_out(_rows_where(block.cells, _is_name), "repeats the header")
    if pa.types.is_string(opening.type) and block.cells.num_columns > 1 and keep.any():
        hashed = pc.indices_nonzero(pc.starts_with(opening, "#")).to_numpy()
        leave_out(hashed[pc.match_substring_regex(opening.take(hashed), _ANNOTATION).to_pylist()], "is a comment")
    kept = np.flatnonzero(keep) if first or last else np.arange(0)
    if first and len(kept) > 2:
        headings, units = _further_headings([cells(index) for index in kept[: _MOST_HEADINGS + 2]])
        leave_out(kept[headings], "is part of the header")
        if headings:
            named = zip(block.cells.schema.names, units, strict=True)
            block.units = {name: unit for name, unit in named if _is_text(unit) and as_number(f"1 {unit}")}
    if len(alone) and keep.any():
        # With one column beside it, a word alone may be a row whose other cell is missing.
        opens_with_readings = _is_reading(cells(int(keep.argmax()))[0])
        if block.cells.num_columns > (1 if opens_with_readings else 2):
            lone_cells = opening.take(alone).cast(pa.string()).to_pylist()
            leave_out(alone[[_is_text(cell or "") for cell in lone_cells]], "holds only a note")
    for index in kept[-2:] if last else ():
        row = cells(index)
        alike = pc.sum(pc.equal(opening, opening[index])).as_py() or 0  # `total` may be a device's name
        if _TOTAL.fullmatch(word(next(filter(None, row), ""))) and (alike <= 2 or not row[0]):
            leave_out([index], "holds totals")
    closing = kept[keep[kept]][-1:]
    if last and keep.sum() > _FEWEST_SUMMED and _is_bare_total(block, keep, cells(closing[0]), first):
        leave_out(closing, "holds totals")
    return block.keep(keep)


def _further_headings(rows: Sequence[Row]) -> tuple[list[int], list[str]]:
    """Return which of the first rows still belong to the header, and the cells of the one most like a row of units."""
    top = next((number for number, row in enumerate(rows) if any(map(_is_reading, row))), 1)
    readings = rows[top : top + 2]
    headings = [number for number, row in enumerate(rows[:top]) if _is_heading(row, readings) or set(row) == {"", "-"}]
    units: Row = max((rows[number] for number in headings), key=_holds_units, default=())
    return headings, [cell.strip("[]() ") for cell in units]


def _is_bare_total(block: Block, keep: NDArray[np.bool_], row: Row, is_whole: bool) -> bool:
    """Tell whether the last row has no time, and mostly holds the sums of the columns above it."""
    if any(map(looks_like_moment, row)) or (row[0] and not is_whole):
        return False
    sums = []
    for column, cell in zip(block.cells.columns, row, strict=True):
        if as_number(cell):
            numbers = numbers_among([*sample([column], _ROWS_TO_JUDGE), cell])
            *_, unit = sorted(number.unit for number in numbers)
            values = parse(column, Notation(decimal=proven_mark(numbers), unit=unit or None))[0][keep]
            total, above = abs(values[-1]), abs(np.nansum(values[:-1]))
            largest = np.nanmax(np.abs(values[:-1]), initial=0)
            if is_whole:
                is_sum = abs(total - above) <= _ROUNDING * above
            else:  # of a long file, only the last rows are at hand
                is_sum = total > max(above, _FEWEST_SUMMED * largest)
            sums.append(is_sum and total > largest > 0)
    return bool(sums) and (all(sums) if row[0] else 2 * sum(sums) >= len(sums))
