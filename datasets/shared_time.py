"""Tells whether devices share what happens to them, and cuts their common time into periods for the whole fleet."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .blurring import row_weights, without_spikes
from .split import GAP_SHARE, TEST, TRAIN, UNUSED, VALIDATION, WIDEST_GAP_SHARE, Periods, SplitRequest, period_of
from .wild import FEWEST_ROWS

MOST_BINS, MOST_STREAMS, MOST_SERIES = 400, 64, 4
_FEWEST_BINS = 12
_OTHER_LAGS = (2, 3, 5)
_TOGETHER, _CHANCE_DEVIATIONS = 0.2, 3.0


class FleetClock:
    """Turns a share of the fleet's rows into the moment by which so many were logged."""

    def __init__(self, quantiles: Sequence[NDArray[Any]], rows: Sequence[int], streams: int = 1) -> None:
        """Each log gives evenly spaced quantiles of its moments, and its number of rows, in `streams` streams."""
        self.usual_rows = float(np.median(rows)) / streams
        self._moments = np.unique(np.quantile(np.concatenate(quantiles), np.linspace(0, 1, 4001), method="nearest"))
        logged = (
            np.interp(self._moments, own, np.linspace(0, count, len(own)))
            for own, count in zip(quantiles, rows, strict=True)
        )
        self._shares = sum(logged) / sum(rows)

    def at(self, shares: Any) -> tuple[float, ...]:
        return tuple(np.interp(shares, self._shares, self._moments).tolist())

    def edges(self, count: int) -> tuple[float, ...]:
        """Return the moments between `count` periods with equally many rows."""
        return self.at(np.arange(1, count) / count)

    def latest_held_out(self, shares: tuple[float, float], gap: int, lasting: float) -> Periods:
        """Train, validate and test one after another, with the gaps of a split by time."""
        sizes = [share for share in shares if share]
        apart = max(np.clip(lasting / self.usual_rows, GAP_SHARE, WIDEST_GAP_SHARE), (gap + 1) / self.usual_rows)
        apart = min(apart, (1 - sum(sizes)) / 4)
        lengths = [length for size in sizes for length in (apart, size)]
        starts = 1 - np.cumsum(lengths[::-1])[::-1]
        return Periods(self.at(starts), (TRAIN, UNUSED, VALIDATION, UNUSED, TEST)[: len(starts) + 1])

    def in_blocks(self, dealt: Sequence[int], gap: int) -> Periods:
        """Give each of the blocks of `edges` its part. A gap comes out of the block that matters less."""
        starts, parts = list[float](), [dealt[0]]
        apart = np.clip(gap * len(dealt) / self.usual_rows, 1 / 4, 1 / 3)
        for edge, (before, after) in enumerate(pairwise(dealt), 1):
            if before != after:
                starts += [edge - apart, edge] if before < after else [edge, edge + apart]
                parts += [UNUSED, after]
        return Periods(self.at(np.array(starts) / len(dealt)), tuple(parts))


def binned_means(request: SplitRequest, edges: tuple[float, ...]) -> NDArray[np.float64]:
    """Return, for each stream and series, the mean of its earlier rows in each bin of time; NaN for too few rows.

    The series is the target, or some of the readings where the split may not look at that.
    """
    data, bins = request.data, len(edges) + 1
    numbers = [column.to_numpy() for _, column in data.features.items() if column.dtype != "category"]
    series = numbers[:: 1 + len(numbers) // (MOST_SERIES + 1)] if request.y is None else [request.y]
    streams = request.streams.by_device(request.rows)[:MOST_STREAMS]
    means = np.full((len(streams), MOST_SERIES if request.y is None else 1, bins), np.nan)
    for stream, rows in enumerate(streams):
        rows = rows[: max(1, int((1 - request.validation - request.holdout) * len(rows)))]
        for place, values in enumerate(series[:MOST_SERIES]):
            known = rows[~np.isnan(values[rows])]
            which, readings = period_of(request, edges, known), without_spikes(values[known])
            # Other edges put other rows in a bin. And streams that share a seed would seem to change together.
            weights = row_weights(len(known), readings, np.array([stream, *edges, *(n[rows[0]] for n in numbers)]))
            counts, totals, sums = (np.bincount(which, each, bins) for each in (None, weights, weights * readings))
            np.divide(sums, totals, out=means[stream, place], where=counts >= FEWEST_ROWS)
    return means


def _best_partners(changes: NDArray[np.float64], known: NDArray[np.float64], lag: int) -> NDArray[np.float64]:
    """Return each device's highest correlation with another's changes `lag` bins later; 0 if chance could give it."""
    later, later_known = np.roll(changes, lag, axis=1), np.roll(known, lag, axis=1)
    overlap, power = known @ later_known.T, (changes**2 @ later_known.T) * (known @ later.T**2)
    correlation = changes @ later.T / np.sqrt(np.maximum(power, 1e-30))
    np.fill_diagonal(correlation, 0)
    beyond_chance = correlation * np.sqrt(overlap) > _CHANCE_DEVIATIONS
    return np.asarray(np.where(beyond_chance & (overlap >= _FEWEST_BINS), correlation, 0).max(axis=1))


def change_together(means: NDArray[np.float64]) -> bool:
    """Tell from all streams' `binned_means` whether they change at the same moments, and not just at like ones.

    Engines that wear alike, or experiments that follow one script, match as well when one is shifted by a few bins.
    """
    for series in np.diff(means).swapaxes(0, 1):
        known = np.isfinite(series)
        changes = np.where(known, series, 0)
        mean_change = changes.sum(axis=1, keepdims=True) / np.maximum(known.sum(axis=1, keepdims=True), 1)
        changes = (changes - mean_change) * known
        largest = np.abs(changes).max(axis=1, initial=0)
        varies = largest > 1e-9 * np.abs(np.where(known, series, 0)).max(axis=1, initial=0)
        if varies.sum() < 2:
            continue
        changes, seen = changes[varies] / largest[varies, None], known[varies].astype(float)
        shifted = [_best_partners(changes, seen, way * lag) for lag in _OTHER_LAGS for way in (1, -1)]
        if _best_partners(changes, seen, 0).mean() - np.mean(shifted) > _TOGETHER:
            return True
    return False
