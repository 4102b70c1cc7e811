"""Finds the numbers, such as -999, that loggers write for no reading."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..errors import DataError, counted, listed
from .cells import word

Values = NDArray[np.float64]

LARGEST = 1e30  # squares of larger numbers overflow the network's floats many times over
_NEGATIVE_CODE = re.compile(r"9+(\.9+)?|(\d)\2\2+|\d+[05]0|12[78]|273\.15|3276\.?[78]|327\.6[78]|214748364[78]")
_POSITIVE_CODE = re.compile(r"999+(\.9+)?|3276\.?7|6553\.?5|327\.67|655\.35|2147483647|4294967295")
_FAR = 1.5  # times the readings' own range
MOST_AT_AN_END = 3
_MANY_VALUES = 10
_SAMPLE_ROWS = 20_000


def given_codes(missing: tuple[str, ...] | None) -> tuple[tuple[float, ...] | None, tuple[str, ...]]:
    """Split --missing into numbers, or None if they are to be found, and words."""
    codes = [word(str(code)) for code in missing or ()]
    if "none" in codes and len(codes) > 1:
        raise DataError("--missing none says that there are no codes, so it cannot be listed with others.")
    numbers = pd.to_numeric(np.array(codes, object), errors="coerce").astype(float)
    words = tuple(code for code, number in zip(codes, numbers, strict=True) if np.isnan(number) and code != "none")
    return None if missing is None else tuple(numbers[np.isfinite(numbers)].tolist()), words


def is_code(values: Values, codes: Iterable[float]) -> NDArray[np.bool_]:
    exact = np.array(list(codes), float)
    with np.errstate(over="ignore"):  # a Parquet file may hold -999.9 in single precision
        return np.isin(values, [*exact, *exact.astype(np.float32)])


def _looks_like_code(value: float) -> bool:
    digits = f"{abs(value):.0f}" if value.is_integer() else f"{abs(value):.7g}"
    return abs(value) > LARGEST or bool((_NEGATIVE_CODE if value < 0 else _POSITIVE_CODE).fullmatch(digits))


def _is_far_off(code: float, readings: Values) -> bool:
    if not len(readings):
        return True
    some = readings[:: 1 + len(readings) // _SAMPLE_ROWS]
    low, high, varied = readings.min(), readings.max(), len(pd.unique(some)) >= _MANY_VALUES
    if code > 0:  # 999 may be a sensor's ceiling, and 65535 one of a few settings
        return bool(varied and code - high > _FAR * (high - np.quantile(some, 0.01)))
    # A quantity that is otherwise never negative gives its code away, however wide its range.
    never_negative = low >= 0 and varied and (some % code).any()
    return bool(never_negative or low - code > _FAR * (np.quantile(some, 0.99, method="higher") - low))


def _far_off(suspects: set[float], values: Values) -> set[float]:
    """Return the suspects that lie far from all other values. One that does not is a reading, and may be near more."""
    if suspects and len(values) > _SAMPLE_ROWS:  # a sample clears most
        suspects = _far_off(suspects, values[:: 1 + len(values) // _SAMPLE_ROWS])
    while suspects:
        readings = values[~np.isnan(values) & ~is_code(values, suspects)]
        if (far := {code for code in suspects if _is_far_off(code, readings)}) == suspects:
            break
        suspects = far
    return suspects


def find_codes(values: Values) -> set[float]:
    """Return a column's repeated, far-off codes.

    >>> find_codes(np.array([20.5, -999, 21.0, 19.5, -999])), find_codes(np.array([20.5, 0, 21.0, 19.5, 0]))
    ({-999.0}, set())
    """
    suspects, rest = set(), values
    for end in (np.fmin, np.fmax):
        for _ in range(MOST_AT_AN_END):
            if not _looks_like_code(extreme := float(end.reduce(rest, initial=np.nan))):
                break
            suspects.add(extreme)
            rest = np.where(rest == extreme, np.nan, rest)
    if not suspects or not np.fmin.reduce(rest, initial=np.nan) < np.fmax.reduce(rest, initial=np.nan):
        return set()
    return {code for code in _far_off(suspects, values) if np.count_nonzero(values == code) > 1}


@dataclass(frozen=True)
class Codes:
    """The codes that the user gave, or else those that were found among a table's features."""

    given: tuple[float, ...] | None
    found: frozenset[float] = frozenset()

    def of(self, values: Values, own: Iterable[float] = ()) -> tuple[float, ...]:
        """Return a column's codes. One that is found in any column holds in all that lie far from it."""
        if self.given is not None:
            return self.given
        return tuple(sorted({*own, *_far_off({*own, *self.found}, values)}))


def codes_note(counts: Mapping[str, Mapping[float, int]], given: bool) -> list[str]:
    """Say how many cells of which columns were taken for missing."""
    notes = []
    for code in sorted({code for column in counts.values() for code in column}):
        cells = {name: column[code] for name, column in counts.items() if code in column}
        where = f"{counted(sum(cells.values()), 'cell')} of {listed(list(cells), 8)}"
        why = "" if given else " It is repeated, and far from the readings. If it is a reading, pass --missing none."
        notes.append(f"{code:.10g} is taken for a missing reading in {where}.{why}")
    return notes
