"""Scales each device's readings by its own rows, so that devices at different levels look alike."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .statistics import FEWEST_ROWS

Scale = NDArray[np.float64]
"""Two rows, the means and the deviations, with a column for each number that is scaled."""


def scale_of(numbers: NDArray[Any], otherwise: Scale) -> Scale:
    """Measure the columns. One with too few readings, or that never varies, is scaled as `otherwise` says."""
    present = ~np.isnan(numbers)
    counts = present.sum(axis=0)
    means = np.where(present, numbers, 0).sum(axis=0) / np.maximum(counts, 1)
    deviations = np.sqrt(np.square(np.where(present, numbers - means, 0)).sum(axis=0) / np.maximum(counts, 1))
    enough = counts >= FEWEST_ROWS
    varies = enough & (deviations > 1e-9 * np.abs(means))
    # A constant's mean is the constant itself, or its rounding error would be standardised into a signal.
    means = np.where(varies, means, np.where(present, numbers, -np.inf).max(axis=0, initial=-np.inf))
    return np.array([np.where(enough, means, otherwise[0]), np.where(varies, deviations, otherwise[1])])
