"""Scales each device's readings by its own rows, so that devices at different levels look alike."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .wild import FEWEST_ROWS, wild_cells

Scale = NDArray[np.float64]
"""The means and the deviations, as two rows with a column for each number that is scaled.

A device that follows the time of day has `HOURS` more rows: how far from its mean each number usually is at that hour.
"""

HOURS, HOUR = 24, 3600
FAR_FROM_ANY_HOUR = 100.0
"""A reading that is so many deviations off says nothing about the time of day."""

_FEWEST_DAYS = 7  # so that every weekday has a part
_WORTHWHILE = 0.9  # the share of its deviation that a number may keep, for its daily cycle to count
_WORST_HOUR = 2.5  # times the deviation that is left over the whole day
_LEAST_LEFT = 0.1  # of its deviation, so that a number which the clock decides does not alarm at its last digit


def scale_of(numbers: NDArray[Any], otherwise: Scale, seconds: NDArray[Any] | None = None) -> Scale:
    """Measure the columns. One with too few readings, or that never varies, is scaled as `otherwise` says.

    With the rows' dates, in `seconds`, also measure the daily cycle of those that have one.
    """
    present = ~np.isnan(numbers) & ~wild_cells(numbers)
    counts = present.sum(axis=0)
    means = np.where(present, numbers, 0).sum(axis=0) / np.maximum(counts, 1)
    deviations = _deviations(numbers - means, present)
    enough = counts >= FEWEST_ROWS
    varies = enough & (deviations > 1e-9 * np.abs(means))
    # A constant's mean is the constant itself, or its rounding error would be standardised into a signal.
    means = np.where(varies, means, np.where(present, numbers, -np.inf).max(axis=0, initial=-np.inf))
    scale = np.array([np.where(enough, means, otherwise[0]), np.where(varies, deviations, otherwise[1])])
    if seconds is None or len(np.unique(seconds // (HOURS * HOUR))) <= _FEWEST_DAYS:
        return scale
    return _with_daily_cycle(scale, numbers - means, present & varies, seconds)


def _deviations(offsets: NDArray[Any], present: NDArray[np.bool_]) -> NDArray[np.float64]:
    return np.asarray(
        np.sqrt(np.square(np.where(present, offsets, 0)).sum(axis=0) / np.maximum(present.sum(axis=0), 1))
    )


def _with_daily_cycle(scale: Scale, offsets: NDArray[Any], present: NDArray[np.bool_], seconds: NDArray[Any]) -> Scale:
    hour = np.floor(seconds / HOUR + 0.5).astype(np.int64) % HOURS
    counts = np.column_stack([np.bincount(hour, column, HOURS) for column in present.T])

    def hourly_means(cells: NDArray[Any]) -> NDArray[np.float64]:
        sums = np.column_stack([np.bincount(hour, column, HOURS) for column in np.where(present, cells, 0).T])
        return np.where(counts >= FEWEST_ROWS, sums / np.maximum(counts, 1), 0)

    cycle = hourly_means(offsets)
    errors = offsets - usual_offsets(np.vstack([scale, cycle])[None], np.zeros(len(hour), int), seconds)
    # Hourly means of mere noise would take a little off as well.
    left = _deviations(errors, present) * np.sqrt(counts.sum(axis=0) / np.maximum(counts.sum(axis=0) - HOURS, 1))
    # They cannot follow a sudden step, which would then look like an incident at the same time every day.
    fits_every_hour = np.sqrt(hourly_means(np.square(errors)).max(axis=0)) <= _WORST_HOUR * left
    cycles = cycle.any(axis=0) & (left < _WORTHWHILE * scale[1]) & fits_every_hour
    spread = np.where(cycles, np.maximum(left, _LEAST_LEFT * scale[1]), scale[1])
    return np.vstack([scale[0], spread, cycle * cycles]) if cycles.any() else scale


def usual_offsets(scales: NDArray[Any], device: NDArray[Any], seconds: NDArray[Any]) -> NDArray[np.float64]:
    hour, passed = np.divmod(seconds[:, None] / HOUR, 1)
    before, after = (scales[device, 2 + (hour[:, 0].astype(np.int64) + later) % HOURS] for later in (0, 1))
    return np.asarray(before + passed * (after - before))


def _likeliest_time(numbers: NDArray[Any], scales: NDArray[Any], device: NDArray[Any]) -> NDArray[np.float64]:
    """Return the hour, in seconds, whose usual readings are nearest to each row's."""
    offsets, spreads = numbers - scales[device, 0], scales[device, 1]
    counts, distances = np.asarray(scales[:, 2:].any(axis=1))[device] & ~np.isnan(numbers), []
    for hour in range(HOURS):
        deviations = np.abs(offsets - scales[device, 2 + hour]) / spreads
        distances.append(np.where(counts, np.minimum(deviations, FAR_FROM_ANY_HOUR), 0).sum(axis=1))
    return np.asarray(HOUR * np.argmin(distances, axis=0), np.float64)


def stacked(scales: Sequence[Any]) -> NDArray[np.float64]:
    """Return several devices' scales as one array. If any has a daily cycle, the others get a flat one."""
    stack = np.zeros((len(scales), max(map(len, scales)), len(scales[0][0])))
    for place, scale in enumerate(scales):
        stack[place, : len(scale)] = scale
    return stack


def without_cycles(
    numbers: NDArray[Any], scales: NDArray[Any], device: NDArray[Any], seconds: NDArray[Any] | None
) -> NDArray[np.float64]:
    """Take off what is usual for each row's device at its time of day. `scales` are `stacked`.

    A row with no time is given the benefit of the doubt, so only what would be odd at any hour remains.
    """
    seconds = _likeliest_time(numbers, scales, device) if seconds is None else seconds
    return np.asarray(numbers - usual_offsets(scales, device, seconds))


def has_cycle(scale: Any) -> bool:
    return len(scale) > 2 and bool(np.any(scale[2:]))
