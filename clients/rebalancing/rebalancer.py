"""Draws a client's rows anew each round so that its classes are equal."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..training import Rows
from .outcomes import NEIGHBOURS, ModeCollapseError, Outcome


@dataclass(frozen=True)
class RawRows:
    """The readings behind encoded rows. Generative samplers make new readings, which are then encoded."""

    values: NDArray[np.float64]
    continuous: NDArray[np.bool_]
    encode: Callable[[NDArray[np.float64]], Rows]
    features: int | None = None
    """How many columns are readings, where others follow that were derived from them."""


@dataclass(frozen=True)
class Draw:
    """One round's training rows: `x[rows]` and `y[rows]`."""

    x: Rows
    y: NDArray[Any]
    rows: NDArray[Any]
    outcome: Outcome = Outcome.AS_ASKED


# These two draw what imbalanced-learn's random samplers do, which would cost each worker a second to import.
def _oversample(classes: list[NDArray[Any]], rng: np.random.RandomState) -> list[NDArray[Any]]:
    most = max(map(len, classes))
    return [*classes, *(rows[rng.randint(len(rows), size=most - len(rows))] for rows in classes if len(rows) < most)]


def _undersample(classes: list[NDArray[Any]], rng: np.random.RandomState) -> list[NDArray[Any]]:
    fewest = min(map(len, classes))
    return [rng.choice(rows, fewest, replace=False) if len(rows) > fewest else rows for rows in classes]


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
class Resampling:
    """It either makes new rows with a sampler, or only picks among the rows of each class."""

    make: Callable[[], Any] | None = None
    pick: Callable[[list[NDArray[Any]], np.random.RandomState], list[NDArray[Any]]] = _oversample
    on_readings: bool = False


REBALANCERS: dict[str, Resampling | None] = {
    "none": None,
    "random": Resampling(),
    "undersample": Resampling(pick=_undersample),
    "smote": Resampling(_smote),
    "adasyn": Resampling(_adasyn),
    "density": Resampling(_density, on_readings=True),
    "gan": Resampling(_gan, on_readings=True),
}


def _own_method(sampler: Any) -> Resampling:
    from sklearn.base import clone

    return Resampling(lambda: clone(sampler))


class Rebalancer:
    """Rebalances `rows` of a table, by default all, with a name from `REBALANCERS` or any imbalanced-learn sampler.

    >>> y = np.array([0, 0, 0, 0, 1])
    >>> draw = Rebalancer(np.zeros((5, 2), "float32"), y, "smote").draw(np.random.default_rng(0))
    >>> np.bincount(draw.y[draw.rows]).tolist(), draw.outcome.name
    ([4, 4], 'TOO_FEW')
    """

    def __init__(
        self,
        x: Rows,
        y: NDArray[Any],
        sampler: Any = "random",
        raw: RawRows | None = None,
        rows: NDArray[Any] | None = None,
    ) -> None:
        if isinstance(sampler, str) and sampler not in REBALANCERS:
            raise ValueError(f"Unknown rebalancer {sampler!r}: choose from {', '.join(REBALANCERS)}.")
        self.x, self.y, self.rows = x, y, np.arange(len(y)) if rows is None else rows
        self.built_in = isinstance(sampler, str)
        self.method = None if sampler is None else REBALANCERS[sampler] if self.built_in else _own_method(sampler)
        if self.method is None:
            return
        self.labels = y[self.rows].astype(np.int64)
        self.classes = [self.rows[self.labels == label] for label in np.flatnonzero(np.bincount(self.labels))]
        self.sampler = self.method.make() if self.method.make else None
        self.raw = raw if self.method.on_readings else None
        if self.sampler is not None:
            self.sampler.set_params(**{} if self.raw is None else {"continuous": self.raw.continuous})
            self.seed_names = [name for name in self.sampler.get_params() if name.endswith("random_state")]
            self.own = x[self.rows] if self.raw is None else self.raw.values[self.rows]

    def draw(self, rng: np.random.Generator) -> Draw:
        if self.method is None:
            return Draw(self.x, self.y, self.rows)
        if len(self.classes) < 2:
            return Draw(self.x, self.y, self.rows, Outcome.ONE_CLASS)
        outcome, seed = Outcome.AS_ASKED, np.random.RandomState(rng.bit_generator)
        if self.sampler is not None:
            outcome = Outcome.TOO_FEW if min(map(len, self.classes)) <= NEIGHBOURS else Outcome.REFUSED
            try:
                if outcome != Outcome.TOO_FEW or not self.built_in:
                    return self._generate(self.sampler, seed)
            except ModeCollapseError:
                outcome = Outcome.COLLAPSED
            except (ValueError, RuntimeError) as error:
                # Only we know why our own samplers give up. A user's is excused for a lack of neighbours alone.
                if isinstance(error, TypeError) or not (self.built_in or "n_neighbors <" in str(error)):
                    raise
                outcome = outcome if self.built_in else Outcome.TOO_FEW
        return Draw(self.x, self.y, np.concatenate(self.method.pick(self.classes, seed)), outcome)

    def _generate(self, sampler: Any, seed: np.random.RandomState) -> Draw:
        sampler.set_params(**dict.fromkeys(self.seed_names, seed))
        # Once the rows have been checked, call the sampler's core: the checks take longer than a small client's draw.
        checked = self.built_in and hasattr(sampler, "sampling_strategy_")
        flat = self.own.reshape(len(self.labels), -1) if self.own.ndim > 2 else self.own
        x, y = (sampler._fit_resample if checked else sampler.fit_resample)(flat, self.labels)
        if self.raw is not None:
            x = self.raw.encode(x)
        elif self.own.ndim > 2:
            x = x.reshape(-1, *self.own.shape[1:])
        counts = np.bincount(self.labels)
        idle = np.array_equal(np.bincount(y), counts) and len(set(counts[counts > 0])) > 1
        return Draw(x, y, np.arange(len(y)), Outcome.UNCHANGED if idle else Outcome.AS_ASKED)
