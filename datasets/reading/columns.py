"""Tells readings from the timestamps, identifiers and constants that stand beside them."""

import re
import warnings
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..errors import DataError
from .cells import name_key
from .header import UNNAMED
from .table import Table

TIMESTAMP = "a timestamp"

_TIME_NAMES = {"ts", "time", "date", "datetime", "unixtime", "epoch", "createdat", "recordedat"}
_IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid)$|(device|sensor|node|mote|client|user)id$"
    r"|^(index|serial|unnamed: \d+|__index_level_\d+__)$)|[a-z](Id|ID)$"
)
_MOMENT = re.compile(r"\d{1,2}:\d\d|\d{1,4}([-/.])(\d{1,2}|[a-z]{3,9})\1\d{1,4}(?![.\d])|\d{1,2},? (\w{3,9},? )?\d{4}$")
_EPOCH_SECONDS = (9e8, 4.2e9)  # 1998 to 2103
_FEWEST_ROWS_TO_JUDGE = 20


def read_column(table: Table, name: str, numeric: bool) -> Any:
    return table.numbers(name) if numeric else table.words(name)[0]


def read_columns(table: Table, numeric: dict[str, bool]) -> dict[str, Any]:
    """Read columns whose types are settled already."""
    return {name: read_column(table, table.find(name), is_number) for name, is_number in numeric.items()}


def read_feature(table: Table, name: str) -> tuple[Any, str | None]:
    """Return a column's values, or None and why it is no feature."""
    if name.startswith(UNNAMED):
        return None, "has no name"
    if name_key(name) in _TIME_NAMES or "timestamp" in name_key(name):
        return None, TIMESTAMP
    if _IDENTIFIER_NAME.search(name):
        return None, "an identifier"
    if table.is_numeric(name):
        values = table.numbers(name)
        reason = _not_a_reading(values)
        return (None, reason) if reason else (values, None)
    sample = table.sample(name)
    if sum(_MOMENT.match(cell) is not None for cell in sample) > 0.9 * len(sample):
        return None, TIMESTAMP
    if len(sample) >= _FEWEST_ROWS_TO_JUDGE and len(set(sample)) > 0.9 * len(sample):
        return None, "an identifier or free text"
    words = table.words(name)[0]
    return (None, "constant") if words.codes.min() == words.codes.max() else (words, None)


def _not_a_reading(values: NDArray[np.float64]) -> str | None:
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    if np.isnan(low):
        return "empty"
    if low == high and not np.isnan(values).any():
        return "constant"
    steps = np.diff(values[:100_000])
    if len(steps) < _FEWEST_ROWS_TO_JUDGE:
        return None
    if max(np.mean(steps == 1), np.mean(steps == -1)) > 0.9:
        return "a row counter"
    in_epoch = any(_EPOCH_SECONDS[0] < low / unit and high / unit < _EPOCH_SECONDS[1] for unit in (1, 1e3, 1e6, 1e9))
    return TIMESTAMP if in_epoch and np.mean(steps >= 0) > 0.95 and np.mean(steps > 0) > 0.05 else None


def read_moments(table: Table, names: list[str]) -> NDArray[Any]:
    """Return numbers that put the rows in order of time. Several columns, such as a date and a time, are joined."""
    if len(names) == 1 and table.is_numeric(names[0]):
        moments = table.numbers(names[0])
    else:
        first, *rest = (pd.Series(table.words(name)[0]).astype("string").str.upper() for name in names)
        codes, texts = pd.factorize(first.str.cat(rest, sep=" ") if rest else first)
        readings = [_parse_moments(texts, day_first) for day_first in (False, True)]
        fewest = min(np.isnan(reading).sum() for reading in readings)
        one, *other = [reading for reading in readings if np.isnan(reading).sum() == fewest]
        if other and not fewest and (np.argsort(one, kind="stable") != np.argsort(other[0], kind="stable")).any():
            raise DataError(
                f"{table.name}, column {names[0]!r}: {texts[np.argmax(one != other[0])]!r} could have its day or its "
                "month first. Write the dates as year-month-day."
            )
        moments = np.append(one, np.nan)[codes]
    if np.isnan(moments).any():
        raise DataError(
            f"{table.place(int(np.argmax(np.isnan(moments))), names[0])}: the time is missing or unreadable."
        )
    return moments


def _parse_moments(texts: Any, day_first: bool) -> NDArray[np.float64]:
    with warnings.catch_warnings(action="ignore"):  # pandas remarks on the formats that it guesses
        form = "ISO8601" if len(texts) and re.match(r"\d{4}-\d\d-", texts[0]) else None
        moments = pd.to_datetime(texts, format=form, dayfirst=day_first, errors="coerce", utc=True)
    return np.asarray((moments - pd.Timestamp(0, tz="UTC")).total_seconds(), np.float64)
