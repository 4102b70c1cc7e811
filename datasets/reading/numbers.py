"""Turns cells into numbers, given their decimal mark and unit."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .cells import BOOLEANS, MISSING_NUMBERS, plain

OTHER_MARK = {".": ",", ",": "."}
PLAIN_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_CURRENCIES = ("$", "€", "£")
_PARTS = re.compile(
    r"(?P<currency>[$€£]?) ?[-+(]?(?P<digits>[\d.,][\d.,' ]*(?:e[-+]?\d+)?)[-)]? ?"
    r"(?P<unit>(?:[^\d\s.,:()+-](?:\D|(?<=[ms])[23]){0,11})?)",
    re.IGNORECASE,
)


def _grammar(decimal: str) -> str:
    grouped = "|".join(rf"[1-9]\d{{0,2}}(?:[{mark}]\d{{3}})+" for mark in (OTHER_MARK[decimal], "'", " "))
    return rf"^[-+]?(?:(?:{grouped})(?:[{decimal}]\d*)?|(?:\d+(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[-+]?\d+)?)$"


_GRAMMARS = {mark: re.compile(_grammar(mark)) for mark in OTHER_MARK}


@dataclass(frozen=True, kw_only=True)
class Notation:
    """How a column writes its numbers. None is not known, and accepts any."""

    unit: str | None = None
    decimal: str | None = None
    grouped: bool = False
    """Whether the other of point and comma stands between thousands."""
    missing: tuple[float, ...] = ()
    """The codes for no reading."""


class Number(NamedTuple):
    """One cell that holds a number."""

    digits: str
    unit: str
    marks: str
    """The decimal marks under which it can be read."""

    @property
    def is_marked(self) -> bool:
        return "." in self.digits or "," in self.digits


def as_number(cell: str) -> Number | None:
    """Take a `plain` cell apart."""
    if cell.isdecimal():
        return Number(cell, "", ".,")
    if not (parts := _PARTS.fullmatch(cell)):
        return None
    digits = parts["digits"].rstrip().lower()
    marks = ".," if digits.isdecimal() else "".join(mark for mark in _GRAMMARS if _GRAMMARS[mark].match(digits))
    return Number(digits, parts["unit"] or parts["currency"], marks) if marks else None


def _unit_pattern(unit: str) -> str:
    """Letter case does not count, except between milli and mega."""
    prefix = unit[0] if len(unit) > 1 and unit[0] in "mM" else ""
    return f"{prefix}(?i:{re.escape(unit[len(prefix) :])})"


def same_unit(one: str, other: str) -> bool:
    return re.fullmatch(_unit_pattern(one), other) is not None


def parse(cells: Any, written: Notation) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """Return the numbers, with NaN for missing ones, and the positions of cells that are neither."""
    if written.decimal != "," or not pa.types.is_string(cells.type):
        with suppress(pa.ArrowInvalid):
            cells[:100].cast(pa.float64(), safe=False)  # Arrow is slow to fail, so a few cells go first
            return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False), np.arange(0)
    coded = pc.dictionary_encode(cells.fill_null(""))
    numbers, bad = _parse_spellings(coded.dictionary, written.decimal or ".", written.unit)
    codes = coded.indices.to_numpy()
    return numbers[codes], np.flatnonzero(bad[codes])


def _parse_spellings(cells: Any, decimal: str, unit: str | None) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    text = pc.utf8_trim_whitespace(pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "−", "-"))
    lower = pc.utf8_lower(text)
    missing = pc.is_in(lower, pa.array(sorted(MISSING_NUMBERS)))
    truth = pa.array(list(BOOLEANS.values())).take(pc.index_in(lower, pa.array(list(BOOLEANS))))
    affixes = f"^[{unit if unit in _CURRENCIES else ''.join(_CURRENCIES)}] ?"
    text = pc.replace_substring_regex(text, f"{affixes}| *{_unit_pattern(unit)}$" if unit else affixes, "")
    text = pc.replace_substring_regex(pc.coalesce(truth, pc.utf8_lower(text)), r"^\((.*)\)$|^(.+)-$", r"-\1\2")
    valid = pc.match_substring_regex(text, _GRAMMARS[decimal].pattern)
    text = pc.replace_substring(pc.replace_substring_regex(text, f"[' {OTHER_MARK[decimal]}]", ""), ",", ".")
    numbers = pc.if_else(valid, text, None).cast(pa.float64()).to_numpy(zero_copy_only=False)
    return numbers, ~pc.or_(valid, missing).to_numpy(zero_copy_only=False)


def fault(cell: str, written: Notation) -> str:
    """Say why `parse` did not take a cell."""
    number, decimal = as_number(plain(cell)), written.decimal or "."
    if number and number.unit and not same_unit(number.unit, written.unit or ""):
        others = f"is in {written.unit}" if written.unit else "names no unit"
        return f"is in {number.unit}, but the rest of the column {others}. Convert it to one unit."
    if number and decimal not in number.marks:
        return f"is not a number with the decimal mark {decimal!r}. Write the column one way, or set --decimal."
    return "is not a number. Correct it, name it with --missing if it means no reading, or --exclude the column."
