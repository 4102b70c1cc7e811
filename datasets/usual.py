"""Finds the stretches of a log without labels that are probably incidents, so that they are not learnt as normal."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_FAR = 5.0  # in deviations, as measured by the median
_FLOOR, _LEAST_DEVIATION = 1e-3, 0.15
_MOST_UNUSUAL, _MOSTLY = 0.35, 0.5
_ROWS_A_READING = 10


def usual(means: NDArray[Any], lingers: int, readings: NDArray[Any]) -> NDArray[np.bool_]:
    """Tell which of a device's rows, in order, are not within `lingers` rows after one that is far from the median.

    `means` are running means of its standardised readings. Where too many rows would go, they are a way in which the
    device works, and all stay. So is the leap of a switch or a count, which mostly repeats itself among the `readings`.
    """
    if len(readings) > 1:
        means = means[:, np.mean(readings[1:] == readings[:-1], axis=0) <= _MOSTLY]
    rows, columns = means.shape
    if not columns or rows < _ROWS_A_READING * (columns + 2):
        return np.ones(rows, bool)
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(means.T)))
    whitened = means @ (axes / np.sqrt(np.maximum(variances, 0) + _FLOOR) @ axes.T)
    distances = np.abs(whitened - np.median(whitened, axis=0))
    far = (distances > _FAR * np.maximum(1.48 * np.median(distances, axis=0), _LEAST_DEVIATION)).any(axis=1)
    unusual = np.arange(rows) - np.maximum.accumulate(np.where(far, np.arange(rows), -np.inf)) <= lingers
    return np.asarray(~unusual | (unusual.mean() > _MOST_UNUSUAL))
