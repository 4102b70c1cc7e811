"""Turns cells as people spell them into numbers and words."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

MISSING_WORDS = frozenset({"", "na", "n/a", "nan", "null", "<na>", "#n/a"})
MISSING_NUMBERS = MISSING_WORDS | {
    *("none", "nil", "missing", "-", "--", "–", "—", "?", ".", "inf", "+inf", "-inf", "infinity", "-infinity"),
    *("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
}
BOOLEANS = {"true": "1", "yes": "1", "on": "1", "false": "0", "no": "0", "off": "0"}
LARGEST = 1e30  # squares of larger numbers overflow the network's floats many times over

_AFFIXES = re.compile(r"[$€£]? ?[-+(]?[\d.,][\d.,' ]*(?:e[-+]?\d+)?[-)]?(?P<unit>(?: ?[^\d\s.,:()+-][^\d]{0,11})?)")
_GROUPED = r"[1-9]\d{{0,2}}(?:[{marks}]\d{{3}})+"


def word(cell: str) -> str:
    """Return the spelling under which `High `, `HIGH` and `high` are one word."""
    return " ".join(unicodedata.normalize("NFKC", cell).replace("−", "-").casefold().split())


def level(cell: str) -> str:
    """Return the category that a cell stands for: its `word`, with `3.0` as `3`, or "" if it is missing."""
    text = word(cell)
    return "" if text in MISSING_WORDS else re.sub(r"^(-?[0-9]+)\.0+$", r"\1", text)


def name_key(name: str) -> str:
    """Return the spelling under which `Mote ID` and `mote_id` are one column."""
    return "".join(filter(str.isalnum, word(name))) or word(name)


def looks_numeric(cell: str) -> bool:
    return _AFFIXES.fullmatch(word(cell)) is not None


def decimal_evidence(cells: list[str]) -> str | None:
    """Return the decimal mark that these words prove, "?" if a comma could be either kind, or None for no sign."""
    digits = [match[0] for cell in cells if looks_numeric(cell) and (match := re.search(r"[\d.,]+", cell))]
    marked = [number for number in digits if not number.isdigit()]
    if not marked or 2 * len(digits) < len(cells):
        return None
    votes: Counter[str] = Counter()
    for number in marked:
        last = "," if number.rfind(",") > number.rfind(".") else "."
        if not re.fullmatch(_GROUPED.format(marks=last), number):
            votes[last] += 1
        elif number.count(last) > 1:
            votes[",."[last == ","]] += 1
    if votes:
        return votes.most_common(1)[0][0]
    mark = marked[0][-4]
    # No program writes both 512 and 1.230 for decimals: it would pad the one or trim the other.
    plain = [number for number in digits if number.isdigit()]
    if plain and max(map(len, plain)) <= 3 and sum(number.endswith("0") for number in marked) > 1:
        return ",."[mark == ","]
    return "?" if mark == "," else None


@dataclass(frozen=True, kw_only=True)
class Notation:
    """How a column writes its numbers. None is not known, and accepts any."""

    unit: str | None = None
    decimal: str | None = None
    grouped: bool = False
    missing: tuple[float, ...] = ()


@dataclass(frozen=True)
class NumberFormat:
    """How one column of one file writes its numbers."""

    decimal: str = "."
    unit: str = ""

    @classmethod
    def with_unit_of(cls, cells: list[str], decimal: str) -> "NumberFormat":
        units = Counter(match["unit"].strip() for cell in cells if (match := _AFFIXES.fullmatch(cell)))
        return cls(decimal, units.most_common(1)[0][0] if units else "")

    def parse(self, cells: Any) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        """Return the numbers, with NaN for missing ones, and the positions of cells that are neither."""
        if not pa.types.is_string(cells.type):
            return _finite(cells.cast(pa.float64(), safe=False))
        if self.decimal == ".":
            try:
                return _finite(cells.cast(pa.float64()))
            except pa.ArrowInvalid:
                pass
        coded = pc.dictionary_encode(cells.fill_null(""))
        numbers, bad = self._parse_spellings(coded.dictionary)
        codes = coded.indices.to_numpy()
        return numbers[codes], np.flatnonzero(np.isin(codes, bad))

    def _parse_spellings(self, cells: Any) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        text = pc.utf8_lower(pc.utf8_trim_whitespace(pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "−", "-")))
        missing = pc.is_in(text, pa.array(sorted(MISSING_NUMBERS)))
        truth = pa.array(list(BOOLEANS.values())).take(pc.index_in(text, pa.array(list(BOOLEANS))))
        text = pc.coalesce(truth, text)
        point, groups = re.escape(self.decimal), "' " + ",."[self.decimal == ","]
        affixes = rf"^[$€£] ?| ?{re.escape(self.unit)}$" if self.unit else "^[$€£] ?"
        text = pc.replace_substring_regex(text, affixes, "")
        text = pc.replace_substring_regex(text, r"^\((.*)\)$|^(.+)-$", r"-\1\2")
        whole = rf"(?:{_GROUPED.format(marks=groups)}|\d+)"
        valid = pc.match_substring_regex(text, rf"^[-+]?(?:{whole}(?:{point}\d*)?|{point}\d+)(?:e[-+]?\d+)?$")
        text = pc.replace_substring(pc.replace_substring_regex(text, f"[{groups}]", ""), ",", ".")
        numbers, huge = _finite(pc.if_else(valid, text, None).cast(pa.float64()))
        return numbers, np.union1d(huge, np.flatnonzero(~pc.or_(valid, missing).to_numpy(zero_copy_only=False)))


def _finite(cells: Any) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    numbers = cells.to_numpy(zero_copy_only=False)
    huge = np.flatnonzero(np.abs(numbers) > LARGEST)
    if not len(huge):
        return numbers, huge
    return np.where(np.isinf(numbers), np.nan, numbers), huge[np.isfinite(numbers[huge])]
