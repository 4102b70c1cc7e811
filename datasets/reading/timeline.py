"""Turns the times that one device wrote into times that passed, so that its rows keep their order and their steps."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import cache
from itertools import pairwise
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..streams import Mask, changes
from .codes import Values
from .dates import DAY, HOUR

REPEATED = "Left out {rows} with the time and readings of an earlier row, the first at {place}."
NO_TIME = (
    "The time is blank or unset in {rows}, the first at {place}. If the log is in order, such a row keeps its place."
)
HALF_DAYS = "The time is on a 12-hour clock with no AM or PM, so the file's order tells morning from afternoon."
SUMMER_TIME = (
    "Summer time begins or ends at {place}. The clock's jump is taken out, and a repeated hour follows the first in "
    "the file's order."
)
SET_BACK = "The clock was set back at {place}, so the rows keep the file's order."

_YEAR = 365 * DAY
_LATEST = 200 * _YEAR  # for which the calendar is asked about summer time
# One for each wall-clock time at which clocks are commonly changed.
_ZONES = (
    "Europe/London", "Europe/Berlin", "Europe/Helsinki", "America/New_York", "America/Santiago", "Asia/Jerusalem",
    "Australia/Sydney", "Pacific/Auckland",
)  # fmt: skip
_FACTORY_MONTHS = np.array(["1970-01", "1980-01", "2000-01"], "M8[M]").astype("M8[s]").astype(float)
_ORDERED = 0.9
"""The share of steps that do not go back, in a log that is in order."""
_FEWEST_IN_OVERLAP = 3


@dataclass
class DeviceLog:
    """One device's rows, in the order of its files."""

    times: Values
    files: NDArray[Any]
    hashes: Callable[[], NDArray[np.uint64]]
    dated: bool
    wall_clock: bool
    """Whether the times are dates with no zone."""
    named: bool
    """Whether the rows are known to be one device's."""


def true_times(log: DeviceLog) -> tuple[Values, dict[str, Mask]]:
    """Return each row's time, and the rows that each remark is about. The latest rows keep the time that they have."""
    times = np.where(_is_unset(log.times), np.nan, log.times) if log.dated else log.times.copy()
    remarks = {NO_TIME: np.isnan(times), REPEATED: np.zeros(len(times), bool)}
    rows = np.flatnonzero(~remarks[NO_TIME])
    if len(rows) and log.dated and log.files[0] != log.files[-1]:
        remarks[REPEATED][rows] = _repeats(times[rows], log.hashes()[rows], log.files[rows], sure=log.named)
        rows = rows[~remarks[REPEATED][rows]]
    steps = np.diff(times[rows])
    if np.sum(steps < 0) > np.sum(steps > 0):  # the newest row comes first
        rows = rows[::-1]
    if log.wall_clock and steps.any():
        for remark, mend in ((HALF_DAYS, _with_afternoons), (SUMMER_TIME, _without_summer_time)):
            remarks[remark] = np.zeros(len(times), bool)
            times[rows], remarks[remark][rows] = mend(times[rows])
    back = np.diff(times[rows], prepend=-np.inf) < 0
    is_ordered = len(rows) > 1 and back.mean() < 1 - _ORDERED
    if is_ordered and log.dated and 0 < back.sum() <= 2 + 12 * np.ptp(times[rows]) / _YEAR:
        remarks[REPEATED][rows] = _repeats(times[rows], log.hashes()[rows], np.cumsum(back), sure=False)
        rows = rows[~remarks[REPEATED][rows]]
        remarks[SET_BACK] = np.zeros(len(times), bool)
        times[rows], remarks[SET_BACK][rows] = _without_setbacks(times[rows], log.files[rows])
    if len(rows) and len(blank := np.flatnonzero(remarks[NO_TIME])):
        times[blank] = _between(blank, np.sort(rows), times) if is_ordered else times[rows].min()
    return times, remarks


def _is_unset(times: Values) -> Mask:
    """A clock that has lost its power starts again from a date long before the rest of the log."""
    unset = times < _FACTORY_MONTHS[0]
    for start in _FACTORY_MONTHS:
        unset |= (start <= times) & (times < start + 31 * DAY)
    is_apart = unset.any() and np.fmin.reduce(times[~unset], initial=np.nan) - times[unset].max() > _YEAR
    return np.asarray(unset & is_apart)


def _between(blank: NDArray[np.intp], rows: NDArray[np.intp], times: Values) -> Values:
    pace = np.median(np.diff(times[rows]) / np.diff(rows))
    beyond = blank - np.clip(blank, rows[0], rows[-1])
    return np.asarray(np.interp(blank, rows, times[rows]) + pace * beyond)


def _repeats(times: Values, hashes: NDArray[np.uint64], download: NDArray[Any], sure: bool) -> Mask:
    """Tell which rows an earlier download holds too. Unless `sure`, the two may be of devices that agree by chance."""

    def is_in_earlier(keys: NDArray[Any]) -> Mask:
        codes = pd.factorize(keys)[0]
        first = np.flatnonzero(changes(np.maximum.accumulate(codes)))
        return np.asarray(download != download[first][codes])

    same = is_in_earlier(hashes ^ pd.util.hash_array(times))
    if sure or not same.any():
        return same
    agreeing, shared = (np.bincount(download, each) for each in (same, is_in_earlier(times)))
    varies = np.bincount(download, ~changes(download) & changes(hashes)) > 0
    may_differ = agreeing > 1  # in one of the rows at the same time
    overlaps = varies & (shared - agreeing <= may_differ)
    return np.asarray(same & overlaps[download])


def _usual_step(times: Values) -> float:
    steps = np.abs(np.diff(times))
    return float(np.median(steps[steps > 0]))


def _with_afternoons(times: Values) -> tuple[Values, Mask]:
    """Read a 12-hour clock, if that makes more of the steps usual ones. Return the times, and which have moved."""
    day, unchanged = np.floor(times / DAY), (times, np.zeros(len(times), bool))
    clock = times - day * DAY
    if clock.min() < HOUR or clock.max() >= 13 * HOUR or (np.diff(day) < 0).any():
        return unchanged
    mornings = day * DAY + clock % (DAY / 2)
    noons = pd.Series(np.diff(mornings, prepend=-np.inf) < -HOUR).groupby(day).cumsum().to_numpy(copy=True)
    if day[-1] > day[0] and not noons[day == day[0]].any():
        noons[day == day[0]] = 1
    mended, usual = mornings + noons * DAY / 2, _usual_step(times)
    before, after = (np.sum(np.abs(np.diff(each) - usual) <= max(usual, HOUR)) for each in (times, mended))
    return (mended, mended != times) if noons.max() <= 1 and after > before else unchanged


def _clocks_change(earlier: float, later: float, by: float) -> bool:
    """Tell whether some place moves its clocks `by` seconds between two of its wall-clock times."""
    if not 0 < earlier < _LATEST:
        return False
    first, last = (datetime(1970, 1, 1) + timedelta(seconds=time) for time in (earlier, later))
    for zone in map(ZoneInfo, _ZONES):
        # In an hour that is skipped, the two folds' offsets are swapped, so a time in one is never a match.
        before, after = zone.utcoffset(first.replace(fold=by > 0)), zone.utcoffset(last.replace(fold=by < 0))
        if before is not None and after is not None and (after - before).total_seconds() == by:
            return True
    return False


@cache
def _days_of_change(year: int) -> list[int]:
    """Return the days of a year, counted from 1970, after whose start some place changes its clocks."""
    first, end = ((date(each, 1, 1) - date(1970, 1, 1)).days for each in (year, year + 1))
    midnights = [datetime(1970, 1, 1) + timedelta(day) for day in range(first, end + 1)]
    zones = list(map(ZoneInfo, _ZONES))
    offsets = [[zone.utcoffset(midnight) for zone in zones] for midnight in midnights]
    return [day for day, (before, after) in enumerate(pairwise(offsets), first) if before != after]


def _near_a_change(times: Values, steps: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return those of the `steps` that are worth the time of `_clocks_change`. A log with gaps has many others."""
    if not len(steps):
        return steps
    # A day on either side counts too, since some places change their clocks at midnight.
    ends = np.sort([times[steps], times[steps + 1]], axis=0).clip(0, _LATEST) // DAY + [[-1], [1]]
    first, last = (1970 + int(day // 365.2425) for day in (ends.min(), ends.max()))
    days = [day for year in range(first - 1, last + 2) for day in _days_of_change(year)]
    return np.asarray(steps[np.searchsorted(days, ends[0]) < np.searchsorted(days, ends[1], "right")])


def _in_order_of_passing(times: Values, is_ordered: bool) -> tuple[NDArray[np.intp], Mask]:
    """Return the rows' order, in which an hour whose every time stands twice is two hours, and where the second is."""
    order = np.arange(len(times)) if is_ordered else np.argsort(times, kind="stable")
    starts = np.flatnonzero(changes(times[order]))
    lengths = np.diff(starts, append=len(times))
    second = np.zeros(len(times), bool)
    if not (doubled := lengths == 2 * np.median(lengths)).any():
        return order, second
    hour = np.cumsum(changes(times[order][starts] // HOUR))
    wholly = np.bincount(hour, doubled)[hour] > 0.9 * np.bincount(hour)[hour]
    for start, length in zip(starts[wholly], lengths[wholly], strict=True):
        second[start + length // 2 : start + length] = _clocks_change(times[order[start]], times[order[start]], -HOUR)
    passing = np.lexsort((second, np.repeat(hour, lengths)))
    return order[passing], second[passing]


def _without_summer_time(times: Values) -> tuple[Values, Mask]:
    """Take out the steps that are an hour off, where the calendar says that clocks change. Return where they were."""
    order, second = _in_order_of_passing(times, bool(np.mean(np.diff(times) >= 0) > _ORDERED))
    ordered, found = times[order], np.zeros(len(times), bool)
    steps, usual = np.diff(ordered), _usual_step(ordered)
    moving = (steps != 0) | (second[1:] > second[:-1])
    is_steady = np.mean(np.abs(steps[moving] - usual) < HOUR / 2) > 0.75
    backward = np.flatnonzero(steps < 0)
    are_few = len(backward) <= 1 + np.ptp(times) / _YEAR
    later: dict[tuple[float, int], Mask] = {}
    for by in (HOUR, -HOUR):
        is_off = is_steady & moving & (np.abs(steps - by - usual) < HOUR / 2)
        suspects = np.flatnonzero(is_off | ((steps < 0) & are_few & (by < 0)))
        for index in _near_a_change(ordered, suspects):
            if _clocks_change(ordered[index], ordered[index + 1], by):
                after = later.setdefault((ordered[index] // DAY, by), ordered > ordered[index])
                end = min(backward[backward > index], default=len(steps))
                after[index + 1 : end + 1] = found[order[index + 1]] = True
    mended = times.copy()
    for (_, by), after in later.items():
        mended[order[~after]] += by
    return mended, found


def _without_setbacks(times: Values, files: NDArray[Any]) -> tuple[Values, Mask]:
    """Move the rows before a step back, where sorting would shuffle them together with those after it."""
    starts = np.flatnonzero(np.diff(times) < 0) + 1
    stretches, mended, found = np.split(times, starts), times.copy(), np.zeros(len(times), bool)
    usual = _usual_step(times) if len(starts) else 0
    for start, before, after in zip(starts, stretches, stretches[1:], strict=False):
        back = before[-1] - after[0]
        # Late rows would only fill a hole, and another device's log would start again from the beginning.
        covered = min(np.sum(before >= after[0]), np.sum(after <= before[-1]))
        both_cover = covered >= max(_FEWEST_IN_OVERLAP, 0.75 * back / usual)
        is_midway = before[0] <= after[0] - back and files[start] == files[start - 1]
        if both_cover and is_midway and back <= DAY:
            mended[:start] -= back + usual
            found[start] = True
    return mended, found
