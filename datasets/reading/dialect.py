"""Tells from the first lines of a text file how its cells are set apart, and what its columns are called."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, takewhile
from statistics import median_low

from ..errors import DataError
from .blocks import FileRules, column_names
from .cells import plain
from .header import HEAD_ROWS, Row, find_header, is_comment
from .numbers import as_number

_MARKS = "\t;,|"
_ROWS_TO_JUDGE = 5
_ATTRIBUTE = re.compile(r"""\s*@attribute\s+(?:'([^']*)'|"([^"]*)"|([^\s{]+))""", re.IGNORECASE)


@dataclass(frozen=True)
class Dialect:
    names: list[str]
    skip: int
    """The lines above the first row of readings."""
    separator: str
    """A space stands for any run of them."""
    quote: str | None = '"'
    unset: tuple[str, ...] = ()
    """What the format writes for a missing cell."""
    comment: str = "#"
    notes: list[str] = field(default_factory=list)

    def rows(self, lines: Sequence[str]) -> Sequence[Row]:
        return _split(lines[self.skip :], self.separator)[0]


def find_dialect(lines: Sequence[str], source: str, rules: FileRules) -> Dialect:
    first_statement = next((line for line in lines if line.strip() and line[0] != "%"), "")
    if first_statement.lstrip().lower().startswith("@relation"):
        return _arff(lines, source)
    comments = list(takewhile(lambda line: is_comment(line) or not line.strip(), lines))
    for line in comments:
        if line.startswith("#fields\t"):  # Zeek
            return Dialect(column_names(line.split("\t")[1:], source), len(comments), "\t", None, ("-", "(empty)"))
    passed = max(0, len(comments) - HEAD_ROWS // 2) if len(comments) < len(lines) else 0
    separator = _separator([line for line in lines[len(comments) :] or lines if line.strip()], rules)
    head, ends = _split(lines[passed:], separator)
    start, header, notes = find_header(head, source, rules)
    skip = passed + (ends[start - 1] if start else 0)
    rows = [row for row in head[start:] if len(row) > 1 and not is_comment(row[0])]
    if _has_row_names(header, rows, quoted="".join(lines[skip : skip + 1]).startswith('"'), separator=separator):
        header = ["", *header]
    return Dialect(column_names(_fit_to_rows(header, rows), source), skip, separator, notes=notes)


def _split(lines: Sequence[str], separator: str) -> tuple[list[Row], list[int]]:
    """Return the first rows, and the line on which each ends."""
    spaced = separator == " "
    reader = csv.reader(map(str.strip, lines) if spaced else lines, delimiter=separator, skipinitialspace=spaced)
    rows = [(row, reader.line_num) for row in islice(reader, HEAD_ROWS)]
    return [row for row, _ in rows], [end for _, end in rows]


def _separator(lines: Sequence[str], rules: FileRules) -> str:
    """Return the separator that leaves the fewest others inside cells, and then finds the most numbers."""
    title, *below = map(str.strip, lines[:_ROWS_TO_JUDGE])
    if len(rules.columns) < 2 and not set(title) & set(_MARKS) and " " not in title and all(map(as_number, below)):
        return ";"  # one column, whose commas and spaces are its numbers' own
    ranks = {}
    for separator in (*_MARKS, " "):
        with suppress(csv.Error):
            rows = _split(lines, separator)[0]
            widths = Counter(map(len, rows))
            if (width := max(widths, key=lambda width: (widths[width], width))) > 1:
                some = [row for row in rows if len(row) == width][-_ROWS_TO_JUDGE:]
                others = [cell for row in some for cell in row if "\t" in cell or not as_number(plain(cell))]
                strays = sum(any(mark in cell for mark in _MARKS) for cell in others)
                if separator != " " or len(others) < width * len(some):
                    ranks[separator] = (strays / len(some), len(others) / len(some) - width, -widths[width])
    return min(ranks, key=ranks.__getitem__, default=";" if "," not in lines[0] else ",")


def _has_row_names(header: Row, rows: Sequence[Row], quoted: bool, separator: str) -> bool:
    """R leaves its first column out of the header. A comma alone proves nothing, since it may split a decimal."""
    firsts = [row[0] for row in rows if len(row) == len(header) + 1]
    counted = separator != "," and firsts == [str(number + 1) for number in range(len(firsts))]
    return 2 * len(set(firsts)) > len(rows) and (quoted or counted) and any(row[-1].strip() for row in rows)


def _fit_to_rows(header: Row, rows: Sequence[Row]) -> Row:
    """Allow for a trailing separator on the header alone, or on the rows alone."""
    width = median_low(map(len, rows or [header]))
    named = max(index for index, name in enumerate(header, 1) if name.strip())
    if width < named or any(cell.strip() for row in rows for cell in row[len(header) :]):
        return header
    return [*header, *[""] * width][:width]


def _arff(lines: Sequence[str], source: str) -> Dialect:
    """Weka's format is comma-separated text below a list of attributes."""
    skip = next((number for number, line in enumerate(lines, 1) if line.strip().lower() == "@data"), 0)
    names = [next(filter(None, found.groups()), "") for line in lines[:skip] if (found := _ATTRIBUTE.match(line))]
    rows = "".join(line for line in lines[skip:] if line[0] != "%").lstrip()
    if not names:
        raise DataError(f"{source} is ARFF with no @data below its attributes, so it holds no table.")
    if rows.startswith("{"):
        raise DataError(f"{source} is sparse ARFF, which cannot be read. Save it as dense ARFF or as CSV.")
    quote = '"' if rows.count('"') > rows.count("'") else "'"
    return Dialect(column_names(names, source), skip, "," if "," in rows else " ", quote, ("?", " ?"), "%")
