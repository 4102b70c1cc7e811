"""Alarms as an operator meets them: debounced, and counted by incident and by episode, with no point adjustment.

Each function takes rows in the order of their streams, with `breaks` where one does not follow on from the last.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..datasets.streams import Mask, run_starts

Debounce = tuple[int, int]
"""Alarm when at least so many of the last so many rows are above the threshold."""
NO_DEBOUNCE: Debounce = (1, 1)
DEBOUNCES: tuple[Debounce, ...] = (NO_DEBOUNCE, (2, 3), (3, 5), (5, 9), (9, 15))
WITHOUT_LABELS: Debounce = (3, 5)
"""For a distance from the normal. With no labels every episode counts as false, and the longest rule would win."""
FALSE_ALARM_RATES = (0.5, 0.2, 0.1, 0.05, 0.02, 0.01, 5e-3, 2e-3, 1e-3, 5e-4, 2e-4, 1e-4, 1e-5, 1e-6)
"""A model keeps the threshold for each of these, so that another rate needs no training."""

_FLEETS_WEIGHT = 40  # in rows


def debounced(above: NDArray[Any], breaks: Mask, rule: Debounce) -> NDArray[np.int64]:
    if rule == NO_DEBOUNCE:
        return above
    sums, ends = np.append(0, np.cumsum(above)), np.arange(1, len(above) + 1)
    return np.asarray(sums[ends] - sums[np.maximum(ends - rule[1], run_starts(breaks))] >= rule[0], np.int64)


def threshold_at(rate: float, quantiles: Sequence[float]) -> float:
    """Return the score that `rate` of the normal rows exceed, given those for `FALSE_ALARM_RATES`."""
    return float(np.interp(-np.log(rate), -np.log(FALSE_ALARM_RATES), quantiles))


def own_threshold(fleets: float, own: float, rows: int) -> float:
    """Return a device's threshold for a distance, from the fleet's and that of its own validation `rows`.

    The fewer its rows, the nearer it stays to the fleet's. It never goes below that, as a calm stretch is no promise.
    """
    return float(fleets * (own / fleets) ** (rows / (rows + _FLEETS_WEIGHT))) if own > fleets > 0 else fleets


def episodes(flags: Mask, breaks: Mask) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return where each run of flagged rows starts, and where it has ended."""
    joined = flags & np.append(False, flags[:-1]) & ~breaks
    return np.flatnonzero(flags & ~joined), 1 + np.flatnonzero(flags & ~np.append(joined[1:], False))


def count_alarms(y: NDArray[Any], alarming: Mask, breaks: Mask) -> dict[str, Any]:
    """An incident is a run of anomalous rows. An episode of alarms is false if all its rows are labelled normal."""
    places, unlabelled = np.arange(len(y)), np.isnan(y)
    before = np.maximum.accumulate(np.where(unlabelled & ~breaks, 0, places))
    after = np.minimum.accumulate(np.where(unlabelled & ~np.append(breaks[1:], True), len(y), places)[::-1])[::-1]
    starts, ends = episodes((y[before] == 1) & (y[after] == 1), breaks)  # a row with no label cuts no incident in two
    alarms = np.append(np.flatnonzero(alarming), len(y))
    first = alarms[np.searchsorted(alarms, starts)]
    delays = (first - starts)[first < ends]
    raised, cleared = episodes(alarming, breaks)
    not_normal, labelled = np.append(0, np.cumsum(y != 0)), not unlabelled.all()
    return {
        "episodes": len(raised),
        "incidents": len(starts) if labelled else None,
        "caught": len(delays) if labelled else None,
        "false_alarms": int(np.sum(not_normal[cleared] == not_normal[raised])) if labelled else None,
        "false_alarm_rate": float(alarming[y == 0].mean()) if (y == 0).any() else None,
        "median_delay_rows": float(np.median(delays)) if len(delays) else None,
    }
