"""Tables of text, which the terminal, the pages, CSV and LaTeX all show."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ..store.folder import csv_bytes
from .latex import latex_table

MOST_ROWS_SHOWN = 200
"""On a page and in LaTeX. The CSV file has them all."""
NO_FIGURE = "–"
LONGEST_WORD = 22
"""On a page, a longer cell may break anywhere."""

_MOST_PLACES, _LARGEST_PLAIN = 10, 1e7

# Controls, marks that reverse the text after them, and what XML or UTF-8 cannot hold.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class TextTable:
    name: str
    """The stem of its files."""
    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1
    """How many columns, from the left, hold words. The rest hold numbers."""
    note: str = ""
    bars: Sequence[float] = ()
    """For each row, a length from 0 to 1 that a page draws before the first number."""
    best: Collection[int] = ()
    """The rows that are marked as the best."""
    grouped: bool = False
    """Whether the first column names groups of rows, and so is written once for each group."""
    subject: str = ""
    """What the table is about, for a caption that has no page around it."""

    @classmethod
    def of(
        cls, name: str, title: str, columns: Mapping[str, Sequence[str]], text_columns: int = 1, note: str = ""
    ) -> "TextTable":
        return cls(name, title, list(columns), list(map(list, zip(*columns.values(), strict=True))), text_columns, note)

    @property
    def shown_rows(self) -> list[list[str]]:
        return self.rows[:MOST_ROWS_SHOWN]

    def narrowest(self) -> int:
        """Return how many characters wide the table is, with gaps, when headers, intervals and long cells wrap."""
        columns = zip(self.header, *self.shown_rows, strict=True)
        return sum(2 + max([_longest_word(name), *map(_narrowest, set(cells))]) for name, *cells in columns)

    def files(self, synthetic: bool = False) -> dict[str, bytes]:
        """A table of synthetic data says so, since it travels without its page."""
        rows = [row if "".join(row).isprintable() else list(map(printable, row)) for row in (self.header, *self.rows)]
        hidden = len(self.rows) - MOST_ROWS_SHOWN
        footnotes = [f"The CSV file has {hidden:,} more rows."] * (hidden > 0) + ["Synthetic data."] * synthetic
        title = printable(": ".join(filter(None, (self.subject, self.title))))
        shown = replace(self, title=title, header=rows[0], rows=rows[1 : 1 + MOST_ROWS_SHOWN])
        latex = latex_table(shown, footnotes)
        if self.best:
            rows = [[*rows[0], "Best"], *([*row, "yes" * (at in self.best)] for at, row in enumerate(rows[1:]))]
        if synthetic:
            rows = [[*rows[0], "Data"], *([*row, "synthetic"] for row in rows[1:])]
        return {f"tables/{self.name}.csv": csv_bytes(rows), f"tables/{self.name}.tex": latex.encode()}


def _longest_word(text: str) -> int:
    return min(LONGEST_WORD, max(map(len, text.split(" "))))


def _narrowest(cell: str) -> int:
    return _longest_word(cell) if "±" in cell else min(LONGEST_WORD, len(cell))


def printable(text: str) -> str:
    """Make one harmless line of a user's text."""
    return _UNPRINTABLE.sub(lambda found: " " * found[0].isspace(), text)


def places_for(size: float) -> int:
    """Return the decimal places that write a figure of this size to about three digits."""
    if 0 < size < 0.01:
        return min(_MOST_PLACES, 1 - math.floor(math.log10(size)))
    return 0 if size >= 1000 else 1 if size >= 10 else 2 if size > 1 else 3


def fixed(value: float | None, places: int) -> str:
    """What rounds to zero has no sign."""
    if value is None or value != value:
        return NO_FIGURE
    return f"{value:.1e}" if abs(value) >= _LARGEST_PLAIN else f"{value:z,.{places}f}"


def number(value: float | None) -> str:
    """Write a figure that stands by itself."""
    size = abs(value or 0)
    return f"{value:.1e}" if 0 < size < 0.0005 else fixed(value, min(3, places_for(size)))


def shared_places(values: Iterable[float | None]) -> int:
    """Return the places for figures that stand together: those of the middle one, which no outlier moves."""
    sizes = sorted(abs(value) for value in values if value and value == value)
    return places_for(sizes[(len(sizes) - 1) // 2] if sizes else 1)


def numbers(values: Sequence[float | None]) -> list[str]:
    """Write a column of figures with one precision."""
    places = shared_places(values)
    return [fixed(value, places) for value in values]


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{round(seconds / length, 1):,g} {unit}"
    return f"{seconds:.3g} s"


def data_size(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} B"
