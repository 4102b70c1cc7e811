"""Keeps single readings out of the sums that a device sends."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .wild import FEWEST_ROWS

_LIGHTEST, _HEAVIEST = 0.5, 1.5  # such weights cost a sum as much precision as losing a thirteenth of its rows would


def row_weights(rows: int, *readings: NDArray[Any]) -> NDArray[np.float64]:
    """Draw the weight with which each row counts in a sum. Their mean is 1.

    The seed is the number of rows and some of their `readings`, which the server does not know. So the same rows always
    give the same sum, and with one row more every weight is new. The difference of two sums is then not that row.

    >>> row_weights(5, np.arange(5.0)).round(1).tolist() == row_weights(6, np.arange(6.0))[:5].round(1).tolist()
    False
    """
    # Adding 0 turns -0 into 0, and whole numbers add up to the same bits in any order.
    seeds = [int((each[~np.isnan(each)] + np.float64(0)).view(np.uint64).sum()) for each in readings]
    weights = np.random.default_rng([rows, *seeds]).uniform(_LIGHTEST, _HEAVIEST, rows)
    return weights / weights.mean() if rows else weights


def without_spikes(values: NDArray[Any], fewest: int = FEWEST_ROWS) -> NDArray[Any]:
    """Flatten each column that is flat but for a few rows. Its sums and its products would be those rows.

    >>> without_spikes(np.array([0, 0, 0, 7.5, 0, 0])).tolist()
    [0.0, 0.0, 0.0, 0.0, 0.0, 0.0]
    """
    if len(values) < fewest:
        return values
    first = np.sort(values[: 2 * fewest - 1], axis=0)  # a column that flat shows it in its first rows
    usual = first[len(first) // 2]
    if np.all(2 * np.count_nonzero(first == usual, axis=0) <= len(first)):
        return values
    odd_rows = np.count_nonzero(values != usual, axis=0)
    spiked = (odd_rows > 0) & (odd_rows < min(fewest, len(values) / 2))
    return np.where(spiked, usual, values) if spiked.any() else values
