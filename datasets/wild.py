"""Finds the few readings, such as one of 65535, that would swamp a mean or a variance."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

FEWEST_ROWS = 5
"""Nothing that is shared stands for fewer rows, so that none of it is a single reading."""

_FEW_ROWS, _FEW_SHARE = 4, 0.005
_FEWEST_TO_JUDGE = 30
_WIDTHS = 2.0


def ranked(ordered: NDArray[Any], ranks: Any) -> NDArray[Any]:
    """Return the reading of a given rank in each sorted column."""
    return np.asarray(ordered[np.minimum(np.maximum(ranks, 0), len(ordered) - 1), np.arange(ordered.shape[1])])


def tame_range(ordered: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the limits beyond which a reading is wild, for each sorted column."""
    counts = np.count_nonzero(~np.isnan(ordered), axis=0)
    few = np.maximum(_FEW_ROWS, (_FEW_SHARE * counts).astype(int))
    low, high = ranked(ordered, few), ranked(ordered, counts - 1 - few)
    margin = np.where((counts >= _FEWEST_TO_JUDGE) & (low < high), _WIDTHS * (high - low), np.inf)
    return low - margin, high + margin


def wild_cells(numbers: NDArray[Any]) -> NDArray[np.bool_]:
    """Tell which cells lie far outside the range that holds all but a few of their column's readings.

    A column that nearly always stands at one value is a switch, and its other values are not wild.

    >>> wild_cells(np.append(np.arange(50.0), 65535)[:, None]).nonzero()[0].tolist()
    [50]
    """
    if len(numbers) < _FEWEST_TO_JUDGE:
        return np.zeros(numbers.shape, bool)
    low, high = tame_range(np.sort(numbers, axis=0))
    return np.asarray((numbers < low) | (numbers > high))


def upper_quartile(figures: Any) -> Any:
    """Over the first axis. It is an honest device's figure, where up to a quarter of them are made up."""
    return np.sort(figures, axis=0)[(len(figures) - 1) * 3 // 4]
