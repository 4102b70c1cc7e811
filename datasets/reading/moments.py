"""Finds the columns that hold a table's time, and reads each row's."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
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
_EPOCH_SECONDS = (9e8, 4.2e9)  # 1998 to 2103
_EPOCH = re.compile(r"\d{9,19}([.,]\d+)?|\d[.,]\d+e\+?(0?9|1\d)", re.IGNORECASE)
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])([0-5]\d){0,2})?")


@dataclass(frozen=True)
class Clock:
    """Where a table keeps its time."""

    columns: tuple[str, ...] = ()
    order: str | None = None
    """Of a date's parts, where its spelling leaves that open."""


@dataclass(frozen=True)
class Time:
    clock: Clock = Clock()
    moments: Values | None = None
    dated: bool = False
    fault: str | None = None
    zoned: Any = None
    """The cells' own text, as a pandas array, if they name a zone or an offset."""

    @property
    def note(self) -> str:
        if self.moments is None:
            why = f"The time cannot be used ({self.fault.rstrip('.')})" if self.fault else "No column gives the time"
            return f"{why}, so the order of the rows stands in for it."
        *first, last = map(repr, self.clock.columns)
        order = f", {self.clock.order}" if self.clock.order else ""
        return f"Time is taken from {', '.join(first)}{' and ' if first else ''}{last}{order}."


def is_named_as_time(name: str) -> bool:
    return name_key(name) in _TIME_NAMES or "timestamp" in name_key(name)


def is_timestamp(table: Table, name: str) -> bool:
    if is_named_as_time(name):
        return True
    cells = table.sample(name, _SAMPLE_CELLS)
    if len(cells) > FEWEST_ROWS_TO_JUDGE and all(map(_EPOCH.fullmatch, cells)):
        with suppress(DataError):
            steps = np.diff((values := table.numbers(name))[:100_000])
            return bool(_epoch_unit(values) and np.mean(steps >= 0) > 0.95 and np.mean(steps > 0) > 0.05)
    return sum(map(dates.looks_like_moment, cells)) > 0.9 * len(cells)


def _epoch_unit(values: Values) -> float | None:
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    return next(
        (unit for unit in (1, 1e3, 1e6, 1e9) if _EPOCH_SECONDS[0] * unit < low <= high < _EPOCH_SECONDS[1] * unit), None
    )


def named_columns(table: Table, named: str) -> tuple[str, ...]:
    whole = table.lookup(named)
    return (whole,) if whole and named.count(",") <= whole.count(",") else tuple(map(table.find, named.split(",")))


def part_columns(table: Table, parts: Collection[str]) -> tuple[str, ...]:
    """Return the columns for as many of these parts, from the first on, as the table has."""
    found = [*map(table.lookup, parts), None]
    return tuple(filter(None, found[: found.index(None)]))


def _candidates(table: Table, stamps: Sequence[str]) -> list[tuple[str, ...]]:
    """Return the best kind of time that the table has: each entry is the columns of one."""
    if (ts := table.lookup("ts")) and ts in stamps:
        return [(ts,)]
    days = [name for name in stamps if all(map(dates.is_date_alone, table.sample(name, _SAMPLE_CELLS) or [""]))]
    clocks = [
        name
        for name in stamps
        if dates.is_clock_alone("".join(table.sample(name, _SAMPLE_CELLS)[:1])) and not table.is_numeric(name)
    ]
    if pairs := [(day, clock) for day in days for clock in clocks if day != clock]:
        return list(pairs)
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


def find_time(table: Table, stamps: Sequence[str]) -> Time:
    """Take the time from the finest of a table's timestamps, if they put the rows in one order."""
    times, faults = [], []
    for columns in _candidates(table, stamps):
        try:
            times.append(read_time(table, Clock(columns)))
        except DataError as error:
            faults.append(str(error))
    varying = [(time, time.moments) for time in times if time.moments is not None and np.ptp(time.moments)]
    varying = [pair for pair in varying if pair[0].dated] or varying
    if not varying:
        return Time(fault=next(iter(faults), None))
    if len(varying) > 1:
        varying.sort(key=lambda pair: -len(np.unique(pair[1])))
        order = np.lexsort([moments for _, moments in reversed(varying)])
        if any((np.diff(moments[order]) < 0).any() for _, moments in varying):
            names = "; ".join(",".join(time.clock.columns) for time, _ in varying)
            return Time(
                fault=f"{table.name} has several timestamps that disagree ({names}): name one with --time-column."
            )
    time, moments = varying[0]
    if time.dated and moments.max() <= dates.DAY:
        steps = np.diff(moments)
        if np.mean(steps >= 0) > 0.9 and steps.min() < -dates.DAY / 2:
            return Time(
                fault=f"{table.name}, column {time.clock.columns[0]!r}: the time passes midnight, and has no date."
            )
    return time


def read_time(table: Table, clock: Clock) -> Time:
    """Add up the clock's columns: a timestamp, a date and a time of day, or parts from the year to the second."""
    named = [name for name in clock.columns if name_key(name) in _PART_RANGES and len(clock.columns) > 1]
    parts = {name_key(name): name for name in named if table.is_numeric(name)}
    rest = [name for name in clock.columns if name not in parts.values()]
    total, order, dated = _part_seconds(table, parts), None, True
    for name in rest:
        cells, leads = table.sample(name, _SAMPLE_CELLS), name == rest[0] and "day" not in parts
        if table.is_numeric(name) and not all(map(_COMPACT_DATE.fullmatch, cells or [""])):
            unit = _epoch_unit(seconds := table.numbers(name))
            seconds, dated = seconds / (unit or 1), unit is not None
            if len(clock.columns) > 1:
                raise DataError(
                    f"{table.name}, column {name!r}: numbers join other time columns only if they are named "
                    f"{', '.join(_PART_RANGES)}."
                )
        elif not leads or (
            cells and all(dates.is_clock_alone(cell) and not dates.is_date_alone(cell) for cell in cells)
        ):
            codes, distinct = table.coded(name)
            seconds = dates.clock_seconds(distinct)[codes]
        else:
            seconds, order = _read_dates(table, name, clock.order)
        total = total + _checked(table, name, seconds)
    return Time(Clock(clock.columns, order), total, dated, zoned=_zoned_text(table, rest))


def _zoned_text(table: Table, names: Sequence[str]) -> Any:
    if not names or not any(map(dates.names_zone, table.sample(names[-1], _SAMPLE_CELLS))):
        return None
    text = pc.utf8_trim_whitespace(
        pc.binary_join_element_wise(*(table.cells(name).cast(pa.string()) for name in names), " ")
    )
    return pd.array(pc.if_else(pc.equal(text, ""), None, text), "str")


def _checked(table: Table, name: str, seconds: Values) -> Values:
    if (unread := np.isnan(seconds)).any():
        cell = table.cells(name)[index := int(unread.argmax())].as_py()
        fault = f"{str(cell)[:60]!r} cannot be read as a time" if cell else "the time is missing"
        raise DataError(f"{table.place(index, name)}: {fault}.")
    return seconds


def _part_seconds(table: Table, parts: dict[str, str]) -> Values:
    values = {}
    for part, name in parts.items():
        numbers, (low, high) = table.numbers(name), _PART_RANGES[part]
        counts_on = part == next(each for each in _PART_RANGES if each in parts) and part != "year"  # as day 40 may
        values[part] = _checked(
            table, name, np.where(counts_on | (low <= numbers) & (numbers <= high), numbers, np.nan)
        )
    year = np.asarray(values.get("year", 1972))  # a leap year
    months = (
        12 * (np.where(year < 100, year + np.where(year < 69, 2000, 1900), year) - 1970) + values.get("month", 1) - 1
    )
    first = months.astype(np.int64).astype("M8[M]").astype("M8[s]").astype(np.float64)
    days = first + dates.DAY * (values.get("day", 1) - 1) if parts.keys() & DATE_PARTS else np.zeros(())
    return np.asarray(days + sum(values.get(part, 0) * seconds for part, seconds in CLOCK_PARTS.items()))


def _read_dates(table: Table, name: str, expected: str | None) -> tuple[Values, str | None]:
    cells = table.cells(name)
    if pa.types.is_string(cells.type) and (seconds := dates.iso_seconds(cells)) is not None:
        return seconds, None
    codes, distinct = table.coded(name)
    readings = dates.date_seconds(distinct)
    whole = {order: seconds for order, seconds in readings.items() if not np.isnan(seconds).any()}
    if not whole:
        return min(readings.values(), key=lambda seconds: np.isnan(seconds).sum())[codes], None
    # Read the wrong way, the days of a log become months or years.
    order = expected if expected in whole else min(whole, key=lambda order: np.ptp(whole[order]))
    if order not in (expected, dates.YEAR_FIRST) and {dates.DAY_FIRST, dates.MONTH_FIRST} <= whole.keys():
        one, other = whole[dates.DAY_FIRST], whole[dates.MONTH_FIRST]
        if (np.argsort(one, kind="stable") != np.argsort(other, kind="stable")).any():
            raise DataError(
                f"{table.name}, column {name!r}: {distinct[int(np.argmax(one != other))].as_py()!r} could have its "
                "day or its month first. Write the dates as year-month-day."
            )
    return whole[order][codes], order
