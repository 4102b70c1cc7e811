"""Scores counted by class in bins that every device knows, so that a threshold can be chosen without their rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .metrics import alarm_curve

BINS = 4096
"""Each is 1.6% wider than the last, from a millionth to 40 million on either side of zero, which is an edge."""
_FINEST, _BINS_AN_E_FOLD = 1e-6, 64
_TOPS = _FINEST * np.sinh((np.arange(BINS) - BINS // 2) / _BINS_AN_E_FOLD)


def bins_of(scores: NDArray[Any]) -> NDArray[np.int64]:
    place = np.ceil(np.arcsinh(np.nan_to_num(scores).astype(np.float64) / _FINEST) * _BINS_AN_E_FOLD)
    return np.asarray(np.clip(place + BINS // 2, 1, BINS - 1), np.int64)


def top_of(bins: Any) -> Any:
    """Return the highest score that falls into each bin."""
    return _TOPS[bins]


@dataclass(frozen=True)
class Histogram:
    """So many `rows` have the class `y` and fall into `cell`. A class past the last one stands for no label."""

    y: NDArray[np.int64]
    cell: NDArray[np.int64]
    rows: NDArray[np.float64]

    def where(self, chosen: NDArray[np.bool_]) -> "Histogram":
        return Histogram(self.y[chosen], self.cell[chosen], self.rows[chosen])

    def quantiles(self, shares: Any) -> NDArray[np.float64]:
        """A new row is as likely to fall into any gap between these rows, so a share holds on average."""
        rows = np.bincount(self.cell, self.rows)
        filled = np.flatnonzero(rows)
        last = np.cumsum(rows[filled])
        ranks = np.column_stack([last - np.maximum(rows[filled] - 1, 0), last]).ravel()
        return np.asarray(np.interp(np.multiply(shares, last[-1] + 1), ranks, np.repeat(top_of(filled), 2)))

    def threshold_of_best_f1(self) -> float:
        """It lies midway between the lowest bin that alarms and the next one that holds a row."""
        bins, hits, alarms = alarm_curve(self.y == 1, self.cell, self.rows)
        last = int(np.argmax(hits / (alarms + hits[-1])))
        floor = top_of(bins[last] - 1)
        below = top_of(bins[last + 1]) if last + 1 < len(bins) else floor - 1 - abs(floor)
        return float((floor + below) / 2)
