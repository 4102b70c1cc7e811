"""Draws a client's rows anew each round so that its classes are equal."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..training import Rows

NEIGHBOURS = 5


class Outcome(IntEnum):
    """What rebalancing came to on one client in one round."""

    AS_ASKED = 0
    ONE_CLASS = 1
    TOO_FEW = 2
    REFUSED = 3
    COLLAPSED = 4

    @property
    def description(self) -> str:
        return (
            "rebalanced as asked",
            "held one class, and trained on its rows as they are",
            "had too few rows of a class for the method, and used random oversampling",
            "had rows on which the method can generate nothing, and used random oversampling",
            "had a generator whose modes collapsed, and used random oversampling",
        )[self]


class ModeCollapseError(RuntimeError):
    """A generator's rows cover too little of the real ones."""


@dataclass(frozen=True)
class RawRows:
    """The readings behind encoded rows. Generative samplers make new readings, which are then encoded."""

    values: NDArray[np.float64]
    continuous: NDArray[np.bool_]
    encode: Callable[[NDArray[np.float64]], Rows]


@dataclass(frozen=True)
class Draw:
    """One round's training rows: `x[rows]` and `y[rows]`."""

    x: Rows
    y: NDArray[Any]
    rows: NDArray[Any]
    outcome: Outcome = Outcome.AS_ASKED


def _random() -> Any:
    from imblearn.over_sampling import RandomOverSampler

    return RandomOverSampler()


def _undersample() -> Any:
    from imblearn.under_sampling import RandomUnderSampler

    return RandomUnderSampler()


def _smote() -> Any:
    from imblearn.over_sampling import SMOTE

    from .neighbours import RememberedNeighbours

    return SMOTE(k_neighbors=RememberedNeighbours(NEIGHBOURS + 1))


def _adasyn() -> Any:
    from imblearn.over_sampling import ADASYN

    from .neighbours import RememberedNeighbours

    return ADASYN(n_neighbors=RememberedNeighbours(NEIGHBOURS + 1))


def _density() -> Any:
    from .generative import DensityOverSampler

    return DensityOverSampler()


def _gan() -> Any:
    from .gan import GanOverSampler

    return GanOverSampler()


@dataclass(frozen=True)
class Method:
    make: Callable[[], Any]
    fewest_rows: int = 1
    """Rows that each class needs."""
    only_picks_rows: bool = False
    on_readings: bool = False


REBALANCERS: dict[str, Method | None] = {
    "none": None,
    "random": Method(_random, only_picks_rows=True),
    "undersample": Method(_undersample, only_picks_rows=True),
    "smote": Method(_smote, NEIGHBOURS + 1),
    "adasyn": Method(_adasyn, NEIGHBOURS + 1),
    "density": Method(_density, NEIGHBOURS + 1, on_readings=True),
    "gan": Method(_gan, NEIGHBOURS + 1, on_readings=True),
}


def _own_method(sampler: Any) -> Method:
    from sklearn.base import clone

    return Method(lambda: clone(sampler))


def _resample(sampler: Any, x: Rows, y: NDArray[Any]) -> Any:
    """Check the rows once, then call the sampler's core: the checks take longer than a small client's draw."""
    return sampler._fit_resample(x, y) if hasattr(sampler, "sampling_strategy_") else sampler.fit_resample(x, y)


class Rebalancer:
    """Rebalances one client's rows with a name from `REBALANCERS`, or with any imbalanced-learn sampler.

    >>> y = np.array([0, 0, 0, 0, 1])
    >>> draw = Rebalancer(np.zeros((5, 2), "float32"), y, "smote").draw(np.random.default_rng(0))
    >>> np.bincount(draw.y[draw.rows]).tolist(), draw.outcome.name
    ([4, 4], 'TOO_FEW')
    """

    def __init__(self, x: Rows, y: NDArray[Any], sampler: Any = "random", raw: RawRows | None = None) -> None:
        if isinstance(sampler, str) and sampler not in REBALANCERS:
            raise ValueError(f"Unknown rebalancer {sampler!r}: choose from {', '.join(REBALANCERS)}.")
        self.x, self.y = x, y
        self.method = (
            None if sampler is None else REBALANCERS[sampler] if isinstance(sampler, str) else _own_method(sampler)
        )
        if self.method is None:
            return
        self.class_rows = np.unique(y, return_counts=True)[1]
        self.sampler = self.method.make()
        self.picker = self.sampler if self.method.only_picks_rows else None
        self.raw = raw if self.method.on_readings else None
        if self.raw is not None:
            self.sampler.set_params(continuous=self.raw.continuous)
        self.seed_names = [name for name in self.sampler.get_params() if name.endswith("random_state")]

    def draw(self, rng: np.random.Generator) -> Draw:
        if self.method is None:
            return Draw(self.x, self.y, np.arange(len(self.y)))
        if len(self.class_rows) < 2:
            return Draw(self.x, self.y, np.arange(len(self.y)), Outcome.ONE_CLASS)
        seed = np.random.RandomState(rng.bit_generator)
        if self.method.only_picks_rows:
            return self._pick(seed, Outcome.AS_ASKED)
        if self.class_rows.min() < self.method.fewest_rows:
            return self._pick(seed, Outcome.TOO_FEW)
        try:
            return self._generate(seed)
        except ModeCollapseError:
            return self._pick(seed, Outcome.COLLAPSED)
        except (ValueError, RuntimeError) as error:
            if isinstance(error, TypeError):  # scikit-learn's error for a bad argument is both
                raise
            return self._pick(seed, Outcome.REFUSED)

    def _pick(self, seed: np.random.RandomState, outcome: Outcome) -> Draw:
        self.picker = self.picker or _random()
        self.picker.random_state = seed
        rows, _ = _resample(self.picker, np.arange(len(self.y))[:, None], self.y)
        return Draw(self.x, self.y, rows[:, 0], outcome)

    def _generate(self, seed: np.random.RandomState) -> Draw:
        self.sampler.set_params(**dict.fromkeys(self.seed_names, seed))
        if self.raw is not None:
            values, y = self.sampler.fit_resample(self.raw.values, self.y)
            x = self.raw.encode(values)
        elif self.x.ndim > 2:
            flat, y = self.sampler.fit_resample(self.x.reshape(len(self.y), -1), self.y)
            x = flat.reshape(-1, *self.x.shape[1:])
        elif self.method in REBALANCERS.values():
            x, y = _resample(self.sampler, self.x, self.y)
        else:
            x, y = self.sampler.fit_resample(self.x, self.y)
        return Draw(x, y, np.arange(len(y)))
