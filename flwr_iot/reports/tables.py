"""Tables of text, which the terminal, the pages, CSV and LaTeX all show."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..store.folder import csv_bytes
from .latex import tabular

MOST_ROWS_SHOWN = 200
"""On a page and in LaTeX. The CSV file has them all."""
NO_FIGURE = "–"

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

    @classmethod
    def of(
        cls, name: str, title: str, columns: Mapping[str, Sequence[str]], text_columns: int = 1, note: str = ""
    ) -> "TextTable":
        return cls(name, title, list(columns), list(map(list, zip(*columns.values(), strict=True))), text_columns, note)

    def files(self, synthetic: bool = False) -> dict[str, bytes]:
        """A table of synthetic data says so, since it travels without its page."""
        rows = [row if "".join(row).isprintable() else list(map(printable, row)) for row in (self.header, *self.rows)]
        hidden = len(self.rows) - MOST_ROWS_SHOWN
        footnotes = [f"The CSV file has {hidden:,} more rows."] * (hidden > 0) + ["Synthetic data."] * synthetic
        latex = tabular(rows[: 1 + MOST_ROWS_SHOWN], self.text_columns, footnotes)
        if synthetic:
            rows = [[*rows[0], "Data"], *([*row, "synthetic"] for row in rows[1:])]
        return {f"tables/{self.name}.csv": csv_bytes(rows), f"tables/{self.name}.tex": latex.encode()}


def printable(text: str) -> str:
    """Make one harmless line of a user's text."""
    return _UNPRINTABLE.sub(lambda found: " " * found[0].isspace(), text)


def number(value: float | None, like: float = 0.0) -> str:
    """Write a figure to about three places, or to the places of the larger figure that it is `like`."""
    if value is None or value != value:
        return NO_FIGURE
    size = max(abs(value), abs(like))
    if size >= 1e7 or 0 < size < 0.0005:
        return f"{value:.1e}"
    return f"{value:,.{0 if size >= 1000 else 1 if size >= 10 else 2 if size > 1 else 3}f}"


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
