"""Finds the columns that hold a table's time, and reads each row's."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import DataError
from . import dates
from .cells import name_key
from .codes import Values
from .table import Table

DATE_PARTS = ("year", "month", "day")
CLOCK_PARTS = {"hour": 3600, "minute": 60, "second": 1}
FEWEST_ROWS_TO_JUDGE = 20

_SAMPLE_CELLS = 100
_PART_RANGES = {
    "year": (1, 9999),
    "month": (1, 12),
    "day": (1, 31),
    "hour": (0, 24),
    "minute": (0, 60),
    "second": (0, 61),
}
_TIME_NAMES = {"ts", "time", "date", "datetime", "unixtime", "epoch", "createdat", "recordedat"}
_START = re.compile(r"(?<![a-z])(start(ed)?|begin|began|from|since|von)(?![a-z])|^start(time|date)", re.IGNORECASE)
_END = re.compile(r"(?<![a-z])(end(ed|e)?|until|till|to|stop(ped)?|bis)(?![a-z])|^end(time|date)", re.IGNORECASE)
_SPREADSHEET_DAYS = (32_874, 62_094)  # 1990 to 2070
_DAY_OF_1970 = 25_569
_MOST_UNREADABLE = 0.05
_EPOCH_SECONDS = (9e8, 4.2e9)  # 1998 to 2103
_EPOCH = re.compile(r"\d{9,19}([.,]\d+)?|\d[.,]\d+e\+?(0?9|1\d)", re.IGNORECASE)
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])([0-5]\d){0,2})?")


@dataclass(frozen=True)
class TimeColumns:
    """Where a table keeps its time."""

    columns: tuple[str, ...] = ()
    order: str | None = None
    """Of a date's parts, where its spelling leaves that open."""
    days: bool = False
    """Whether its numbers are a spreadsheet's, which count days from the end of 1899."""


@dataclass(frozen=True)
class Time:
    clock: TimeColumns = TimeColumns()
    moments: Values | None = None
    """As they were written, with NaN where one is blank."""
    dated: bool = False
    fault: str | None = None
    zoned: Any = None
    """The cells' own text, as a pandas array, if they name a zone or an offset."""
    wall_clock: bool = False
    """Whether these are dates with no zone, and so may follow summer time."""

    @property
    def note(self) -> str:
        if self.moments is None:
            why = f"The time cannot be used ({self.fault.rstrip('.')})" if self.fault else "No column gives the time"
            return f"{why}, so the order of the rows is used instead."
        *first, last = map(repr, self.clock.columns)
        order = f", {self.clock.order}" if self.clock.order else ""
        return f"Time is taken from {', '.join(first)}{' and ' if first else ''}{last}{order}."


def is_named_as_time(name: str) -> bool:
    return name_key(name) in _TIME_NAMES or "timestamp" in name_key(name)


def is_named_as_start(name: str) -> bool:
    return _START.search(name) is not None


def is_named_as_end(name: str) -> bool:
    return _END.search(name) is not None


def may_be_epoch(table: Table, name: str) -> bool:
    cells = set(table.sample(name, _SAMPLE_CELLS)) - {"0"}
    return bool(cells) and all(map(_EPOCH.fullmatch, cells))


def is_timestamp(table: Table, name: str) -> bool:
    if is_named_as_time(name):
        return True
    cells = table.sample(name, _SAMPLE_CELLS)
    if len(cells) > FEWEST_ROWS_TO_JUDGE and may_be_epoch(table, name):
        with suppress(DataError):
            steps = np.diff((values := table.numbers(name))[:100_000])
            return bool(_epoch_unit(values) and np.mean(steps >= 0) > 0.95 and np.mean(steps > 0) > 0.05)
    return sum(map(dates.looks_like_moment, cells)) > 0.9 * len(cells)


def _epoch_unit(values: Values, settled: bool = False) -> float | None:
    """Return the parts of a second that an epoch counts. Some of the rows may be from an unset clock."""
    high = np.fmax.reduce(values)
    for unit in (1, 1e3, 1e6, 1e9):
        if _EPOCH_SECONDS[0] * unit < high < _EPOCH_SECONDS[1] * unit:
            early = values[values <= _EPOCH_SECONDS[0] * unit]
            are_few = settled or 2 * len(early) < len(values)
            return unit if are_few and (early < 31 * dates.DAY * unit).all() else None
    return None


def _counts_days(name: str, values: Values) -> bool:
    """Tell a spreadsheet's dates from seconds of the same size: its fractions are long, and make whole seconds."""
    values = values[values > 0]
    if not len(values) or values.min() < _SPREADSHEET_DAYS[0] or values.max() > _SPREADSHEET_DAYS[1]:
        return False
    seconds = values * dates.DAY
    is_whole = np.abs(seconds - np.rint(seconds)).max() < 0.05
    return "date" in name_key(name) or bool(is_whole and (np.round(values, 3) != values).any())


def named_columns(table: Table, named: str) -> tuple[str, ...]:
    whole = table.lookup(named)
    return (whole,) if whole and named.count(",") <= whole.count(",") else tuple(map(table.find, named.split(",")))


def part_columns(table: Table, parts: Collection[str]) -> tuple[str, ...]:
    """Return the columns for as many of these parts, from the first on, as the table has."""
    found = [*map(table.lookup, parts), None]
    return tuple(filter(None, found[: found.index(None)]))


def spelt_clocks(table: Table, stamps: Sequence[str]) -> list[tuple[str, ...]]:
    """Return the best kind of time that the table has: each entry is the columns of one."""
    if (ts := table.lookup("ts")) and ts in stamps:
        return [(ts,)]
    days = [name for name in stamps if all(map(dates.is_date_alone, table.sample(name, _SAMPLE_CELLS) or [""]))]
    clocks = [
        name
        for name in stamps
        if dates.is_clock_alone("".join(table.sample(name, _SAMPLE_CELLS)[:1])) and not table.is_numeric(name)
    ]
    pairs = zip(days, clocks, strict=True) if len(days) == len(clocks) else product(days, clocks)
    if paired := [(day, clock) for day, clock in pairs if day != clock]:
        return list(paired)
    # A number that only looks like an epoch may be a meter's total, and a time of day repeats itself.
    weak = {
        name
        for name in stamps
        if (name not in days and name in clocks) or (not is_named_as_time(name) and table.is_numeric(name))
    }
    whole, hours = [name for name in stamps if name not in weak], part_columns(table, CLOCK_PARTS)
    found = [(name, *(hours if whole == days else ())) for name in whole]
    if len(parts := part_columns(table, DATE_PARTS)) == len(DATE_PARTS):
        found.append((*parts, *(hours or clocks[:1])))
    return found or [(name,) for name in stamps]


def find_time(table: Table, stamps: Sequence[str], order: str | None = None) -> Time:
    """Take the time from the finest of a table's timestamps, if they put the rows in one order."""
    if any(map(is_named_as_start, stamps)):  # a span is timed by its start
        stamps = [name for name in stamps if is_named_as_start(name) or not is_named_as_end(name)]
    times, faults = [], []
    for columns in spelt_clocks(table, stamps):
        try:
            times.append(read_time(table, TimeColumns(columns, order)))
        except DataError as error:
            faults.append(str(error))
    read = [(time, time.moments) for time in times if time.moments is not None]
    varying = [(time, moments) for time, moments in read if np.fmin.reduce(moments) < np.fmax.reduce(moments)]
    varying = [pair for pair in varying if pair[0].dated] or varying
    if len(varying) > 1:
        varying.sort(key=lambda pair: -len(np.unique(pair[1])))
        if not _agree([moments for _, moments in varying]):
            whole = [pair for pair in varying if not np.isnan(pair[1]).any()]
            if not whole or not _agree([moments for _, moments in whole]):
                names = "; ".join(",".join(time.clock.columns) for time, _ in varying)
                return Time(
                    fault=f"{table.name} has several timestamps that disagree ({names}): name one with --time-column."
                )
            varying = whole
    if not varying:
        return Time(fault=next(iter(faults), None))
    time, moments = varying[0]
    if time.dated and np.fmax.reduce(moments) <= dates.DAY:
        steps = np.diff(moments[~np.isnan(moments)])
        if np.mean(steps >= 0) > 0.9 and steps.min() < -dates.DAY / 4:
            return Time(
                fault=f"{table.name}, column {time.clock.columns[0]!r}: the time passes midnight, and has no date."
            )
    return time


def _agree(timestamps: list[Values]) -> bool:
    filled = ~np.isnan(sum(timestamps))
    timestamps = [moments[filled] for moments in timestamps]
    order = np.lexsort(timestamps[::-1])
    return not any((np.diff(moments[order]) < 0).any() for moments in timestamps)


def read_time(table: Table, clock: TimeColumns, *, settled: bool = False) -> Time:
    """Add up the clock's columns: a timestamp, a date and a time of day, or parts from the year to the second.

    A clock that is `settled` was found in another table, so here it may be blank in any number of rows.
    """
    named = [name for name in clock.columns if name_key(name) in _PART_RANGES and len(clock.columns) > 1]
    parts = {name_key(name): name for name in named if table.is_numeric(name)}
    rest = [name for name in clock.columns if name not in parts.values()]
    total, order, days, unit, dated = _part_seconds(table, parts), None, clock.days, None, True
    for name in rest:
        cells, leads = table.sample(name, _SAMPLE_CELLS), name == rest[0] and "day" not in parts
        is_spelt = all(dates.looks_like_moment(cell) or _COMPACT_DATE.fullmatch(cell) for cell in cells)
        if not is_spelt and table.is_numeric(name):
            if len(clock.columns) > 1:
                raise DataError(
                    f"{table.name}, column {name!r}: a column of numbers can be part of the time only if it is named "
                    f"one of {', '.join(_PART_RANGES)}. Rename it, or leave it out of --time-column."
                )
            unit = _epoch_unit(numbers := table.numbers(name), settled)
            days = not unit and (days if settled else _counts_days(name, numbers))
            seconds = np.round((numbers - _DAY_OF_1970) * dates.DAY, 1) if days else numbers / (unit or 1)
            dated = days or unit is not None
        elif not leads or all(dates.is_clock_alone(cell) and not dates.is_date_alone(cell) for cell in cells):
            codes, distinct = table.coded(name)
            seconds = dates.clock_seconds(distinct)[codes]
        else:
            seconds, order = _read_dates(table, name, clock.order)
        seconds = _checked(table, name, seconds)
        total = total + seconds if parts or name != rest[0] else seconds
    if not settled and 2 * (blank := np.isnan(total)).sum() > table.size:
        raise DataError(f"{table.place(int(blank.argmax()), clock.columns[0])}: the time is missing, as in most rows.")
    zoned = _zoned_text(table, rest)
    return Time(
        TimeColumns(clock.columns, order, days), total, dated, None, zoned, dated and not unit and zoned is None
    )


def _zoned_text(table: Table, names: Sequence[str]) -> Any:
    if not names or not any(map(dates.names_zone, table.sample(names[-1], _SAMPLE_CELLS))):
        return None
    cells = [table.cells(name).cast(pa.string()) for name in names]
    text = pc.utf8_trim_whitespace(pc.binary_join_element_wise(*cells, " "))
    return pd.array(pc.if_else(pc.equal(text, ""), None, text), "string[pyarrow]")


def _checked(table: Table, name: str, seconds: Values) -> Values:
    """Refuse a column in which more than the odd cell is filled with something other than a time."""
    if len(unread := np.flatnonzero(np.isnan(seconds))):
        coded = pc.dictionary_encode(table.cells(name).take(unread).cast(pa.string()).fill_null("").combine_chunks())
        is_blank = np.array([dates.is_blank(cell) for cell in coded.dictionary.to_pylist()])
        unread = unread[~is_blank[coded.indices.to_numpy()]]
        if len(unread) > max(1, _MOST_UNREADABLE * table.size):
            cell = str(table.cells(name)[int(unread[0])].as_py())
            raise DataError(f"{table.place(int(unread[0]), name)}: {cell[:60]!r} cannot be read as a time.")
    return seconds


def _part_seconds(table: Table, parts: dict[str, str]) -> Values:
    values = {}
    for part, name in parts.items():
        numbers, (low, high) = table.numbers(name), _PART_RANGES[part]
        counts_on = part == next(each for each in _PART_RANGES if each in parts) and part != "year"  # as day 40 may
        in_range = (low <= numbers) & (numbers <= high)
        values[part] = _checked(table, name, np.where(counts_on | in_range, numbers, np.nan))
    year = np.asarray(values.get("year", 1972))  # a leap year
    century = np.where(year < 69, 2000, np.where(year < 100, 1900, 0))  # for a year of two digits
    months = 12 * (century + year - 1970) + values.get("month", 1) - 1
    first = months.astype("M8[M]").astype("M8[s]").astype(np.float64) + 0 * months  # NaN stays NaN
    days = first + dates.DAY * (values.get("day", 1) - 1) if parts.keys() & DATE_PARTS else np.zeros(())
    return np.asarray(days + sum(values.get(part, 0) * seconds for part, seconds in CLOCK_PARTS.items()))


def _read_dates(table: Table, name: str, expected: str | None) -> tuple[Values, str | None]:
    cells = table.cells(name)
    if pa.types.is_string(cells.type) and (seconds := dates.iso_seconds(cells)) is not None:
        return seconds, None
    codes, distinct = table.coded(name)
    readings = dates.date_seconds(distinct)
    unread = {order: np.isnan(seconds) for order, seconds in readings.items()}
    fewest = min(unread.values(), key=np.sum)
    whole = {order: seconds for order, seconds in readings.items() if unread[order].sum() == fewest.sum()}
    if fewest.all():
        return next(iter(whole.values()))[codes], None
    # Read the wrong way, the days of a log become months or years.
    spans = {order: np.nanmax(seconds) - np.nanmin(seconds) for order, seconds in whole.items()}
    order = expected if expected in whole else min(spans, key=spans.__getitem__)
    if order not in (expected, dates.YEAR_FIRST) and {dates.DAY_FIRST, dates.MONTH_FIRST} <= whole.keys():
        one, other = whole[dates.DAY_FIRST], whole[dates.MONTH_FIRST]
        if (np.argsort(one, kind="stable") != np.argsort(other, kind="stable")).any():
            cell = distinct[int(np.argmax(np.abs(one - other) > 0))].as_py()
            raise DataError(
                f"{table.name}, column {name!r}: {cell!r} could have its "
                "day or its month first. Write the dates as year-month-day."
            )
    return whole[order][codes], order
