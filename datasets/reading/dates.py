"""Turns dates and times of day, as people spell them, into seconds."""

import re
import warnings
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..threads import mapped
from .cells import MISSING_NUMBERS, word
from .codes import Values

HOUR, DAY = 3600, 86_400
DAY_FIRST, MONTH_FIRST, YEAR_FIRST = "day first", "month first", "year first"

_FORMATS = {MONTH_FIRST: ("%m %d %Y", "%m %d %y"), DAY_FIRST: ("%d %m %Y", "%d %m %y"), YEAR_FIRST: ("%y %m %d",)}
_NAMED_DATE = (
    r"(?:[a-z]{3,9},? )?(?:\d{1,2}[-/. ]*[a-z]{3,9}|[a-z]{3,9}[-/. ]+\d{1,2})[-/., ]+\d{2,4}"
    r"|\d{4}[-/ ][a-z]{3,9}[-/ ]\d{1,2}"
)
_DATE = rf"\d{{1,4}}[-/.]\d{{1,2}}[-/.]\d{{1,4}}|\d{{8}}|{_NAMED_DATE}|\d{{4}}-\d\d|[a-z]{{3,9}} \d{{4}}"
_ZONE_HOURS = {
    **{"wet": 0, "west": 1, "bst": 1, "cet": 1, "cest": 2, "mez": 1, "mesz": 2, "eet": 2, "eest": 3, "msk": 3},
    **{"est": -5, "edt": -4, "cst": -6, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7, "akst": -9, "akdt": -8},
    **{"jst": 9, "kst": 9, "awst": 8, "acst": 9.5, "acdt": 10.5, "aest": 10, "aedt": 11, "nzst": 12, "nzdt": 13},
    **{"z": 0, "utc": 0, "gmt": 0},
}
_ZONE_NAMES = "|".join(_ZONE_HOURS)
_UNTIL = r"(?: (?:-|–|to) \d.*)?"  # a span is timed by its start
_CLOCK = (
    r"(?P<hour>\d{1,2})(?:[:.h-]?(?P<minute>\d\d)(?:[:.-]?(?P<second>\d\d(?:[.,]\d+)?))?)? ?(?P<half>[ap]m)? ?"
    rf"(?P<zone_name>{_ZONE_NAMES})? ?(?:(?P<zone>[-+]\d\d):?(?P<zone_minute>\d\d)?)?{_UNTIL}"
)
_YEAR_LAST = r"^(\D+\d+) (\d+:[\d:]+(?: [a-z]+)?) (\d{4})$"  # C's ctime
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_MOMENT = re.compile(
    r"\d{1,2}:\d\d(?![\d:]*[a-f]{2}|(:\d\d){2})|\d{1,4}([-/.])(\d{1,2}|[a-z]{3,9})\2\d{1,4}(?![.\d])"
    rf"|\d{{1,2}},? (\w{{3,9}},? )?\d{{4}}$|([a-z]{{3,9}},? )?(\d{{1,2}} {_MONTH},? \d\d|{_MONTH} \d{{1,2}},? \d\d)",
    re.IGNORECASE,
)


def looks_like_moment(cell: str) -> bool:
    return _MOMENT.match(cell) is not None


def names_zone(cell: str) -> bool:
    zone = rf"(?:{_ZONE_NAMES})|(?:utc|gmt)? ?[-+]\d\d:?(?:\d\d)?"
    return re.search(rf"\d:\d\d(?:[:.,]\d+)* ?(?:[ap]m)? ?(?:{zone})(?: \d{{4}})?$", cell.lower()) is not None


def is_blank(cell: str) -> bool:
    """Tell whether a cell is missing, or all zeros, as an unset date is."""
    return word(cell) in MISSING_NUMBERS or re.fullmatch(r"[0\WTZ]+", cell) is not None


def is_date_alone(cell: str) -> bool:
    return re.fullmatch(rf"(?:{_DATE})(?: 00:00:00(\.0+)?)?", cell.lower()) is not None


def is_clock_alone(cell: str) -> bool:
    return re.match(r"\d{1,2}[:.h]\d\d", cell) is not None and re.fullmatch(_CLOCK, cell.lower()) is not None


def iso_seconds(cells: Any) -> Values | None:
    """Read a column if all of it is ISO 8601, which needs no look at its distinct cells."""
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            _or_null(cells[:100]).cast(pa.timestamp("ns", zone))  # Arrow is slow to fail
            return np.concatenate(list(mapped(partial(_iso_seconds, zone=zone), cells.chunks)))
    return None


def _iso_seconds(cells: Any, zone: str | None) -> Values:
    nanoseconds = _or_null(cells).cast(pa.timestamp("ns", zone)).cast(pa.int64())
    return np.asarray(nanoseconds.to_numpy(zero_copy_only=False) / 1e9)


def _or_null(cells: Any) -> Any:
    return pc.if_else(blank, None, cells) if pc.any(blank := pc.equal(pc.binary_length(cells), 0)).as_py() else cells


def _parts(cells: Any, pattern: str) -> Any:
    text = pc.utf8_lower(pc.utf8_trim_whitespace(pc.utf8_normalize(cells, "NFKC")))
    if any(re.match(_YEAR_LAST, cell) for cell in text[:2].to_pylist()):
        text = pc.replace_substring_regex(text, _YEAR_LAST, r"\1 \3 \2")
    return pc.extract_regex(text, f"^{pattern}$")


def _seconds_of_day(parts: Any) -> Values:
    def number(name: str) -> Any:
        digits = pc.replace_substring(pc.struct_field(parts, name), ",", ".")
        return pc.if_else(pc.equal(digits, ""), "0", digits).cast(pa.float64()).to_numpy(zero_copy_only=False)

    hour, minute, second, zone = map(number, ("hour", "minute", "second", "zone"))
    half = pc.index_in(pc.struct_field(parts, "half"), pa.array(["am", "pm"])).fill_null(-1).to_numpy()
    hours = np.where(half < 0, hour, hour % 12 + 12 * half) - zone - np.copysign(number("zone_minute"), zone) / 60
    named = pc.index_in(pc.struct_field(parts, "zone_name"), pa.array(list(_ZONE_HOURS))).fill_null(-1).to_numpy()
    hours = hours - np.array([*_ZONE_HOURS.values(), 0])[named]
    return np.where((hour <= 24) & (minute < 60) & (second < 61), 3600 * hours + 60 * minute + second, np.nan)


def clock_seconds(cells: Any) -> Values:
    return _seconds_of_day(_parts(cells, _CLOCK))


def date_seconds(cells: Any) -> dict[str | None, Values]:
    """Return each reading of the dates, by the order that it takes their parts in. NaN where it fails."""
    parts = _parts(cells, f"(?P<date>{_DATE})(?:[-t_:, ]*{_CLOCK})?")
    coded = pc.dictionary_encode(pc.struct_field(parts, "date").fill_null(""))
    dates = pd.Series(coded.dictionary.to_pylist(), dtype="string")
    unsure = dates.str.fullmatch(r"\d{1,2}\D\d{1,2}\D\d+").astype(bool)
    sure, spaced = _days(dates.mask(unsure), "mixed"), dates.where(unsure).str.replace(r"\D", " ", regex=True)
    days: dict[str | None, Values] = {None: sure}
    if unsure.any():
        days = {
            order: np.fmin.reduce([sure, *(_days(spaced, form) for form in forms)]) for order, forms in _FORMATS.items()
        }
    clock = _seconds_of_day(parts)
    return {order: seconds[coded.indices.to_numpy()] + clock for order, seconds in days.items()}


def _days(dates: pd.Series, form: str) -> Values:
    with warnings.catch_warnings(action="ignore"):  # pandas remarks on what it cannot read
        days = pd.to_datetime(dates, format=form, errors="coerce", utc=True)
    return np.asarray((days.dt.as_unit("s") - pd.Timestamp(0, unit="s", tz="UTC")).dt.total_seconds(), np.float64)
