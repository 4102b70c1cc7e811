"""Oversampling with new readings, drawn from a model of each smaller class."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.neighbors import KDTree
from sklearn.utils import check_random_state

from ..training import dense
from .outcomes import NEIGHBOURS

Points = NDArray[np.float64]


class GenerativeOverSampler(BaseEstimator):  # type: ignore[misc]
    """Adds rows until the classes are equal, with the interface of an imbalanced-learn sampler.

    Only the `continuous` columns (all, by default) are generated, within the class's own range. Categories and
    missing values come from a real row nearby.
    """

    def __init__(self, continuous: NDArray[np.bool_] | None = None, random_state: Any = None) -> None:
        self.continuous = continuous
        self.random_state = random_state

    def fit_resample(self, x: Any, y: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        x = x if isinstance(x, np.ndarray) else dense(x)
        rng = check_random_state(self.random_state)
        labels, counts = np.unique(y, return_counts=True)
        wanted = counts.max() - counts
        added = [self._like(x[y == label], count, rng) for label, count in zip(labels, wanted, strict=True) if count]
        return np.concatenate([x, *added]), np.concatenate([y, np.repeat(labels, wanted)])

    def _like(self, real: NDArray[Any], count: int, rng: np.random.RandomState) -> NDArray[Any]:
        low, high = np.fmin.reduce(real), np.fmax.reduce(real)
        columns = np.flatnonzero((high > low) & (True if self.continuous is None else self.continuous))
        if not len(columns):
            raise ValueError("No continuous column varies within the class.")
        centre, spread = np.nanmean(real[:, columns], axis=0), np.nanstd(real[:, columns], axis=0)
        points, donors = self._generate(np.nan_to_num((real[:, columns] - centre) / spread), count, rng)
        rows: NDArray[Any] = real[donors]
        readings = np.clip(points * spread + centre, low[columns], high[columns])
        rows[:, columns] = np.where(np.isnan(rows[:, columns]), np.nan, readings)
        return rows

    def _generate(self, real: Points, count: int, rng: np.random.RandomState) -> tuple[Points, NDArray[Any]]:
        """Return new standardised points, and for each the real row that lends its other columns."""
        raise NotImplementedError


class DensityOverSampler(GenerativeOverSampler):
    """Samples a Gaussian kernel density estimate whose kernels are as wide as the rows are sparse.

    One bandwidth for all rows would blur tight clusters into the other class, so each row's kernel reaches about
    as far as its fifth neighbour.
    """

    def _generate(self, real: Points, count: int, rng: np.random.RandomState) -> tuple[Points, NDArray[Any]]:
        donors = rng.randint(len(real), size=count)
        bandwidth = neighbourhood_radii(real)[donors, None] / (2 * np.sqrt(real.shape[1]))
        return real[donors] + bandwidth * rng.standard_normal((count, real.shape[1])), donors


def neighbourhood_radii(points: Points) -> Points:
    """Return each point's distance to its fifth nearest neighbour."""
    radii: Points = KDTree(points).query(points, k=min(NEIGHBOURS + 1, len(points)))[0][:, -1]
    return radii
