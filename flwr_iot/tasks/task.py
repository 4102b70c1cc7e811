"""The contract of a kind of problem, so that no other file has to ask which kind it is."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from ..clients.scoring import row_losses
from ..clients.training import Loss, Rows
from .alarms import DEBOUNCES, NO_DEBOUNCE, Debounce
from .histogram import Histogram
from .metrics import Metrics

Values = NDArray[Any]
Head = Literal["logit", "softmax", "value", "forecast", "reconstruction", "distance"]


@dataclass(frozen=True)
class Units:
    """A regression learns `(y - centre) / spread`. With `device`, each row has its own device's.

    A forecast has its own for each row and step, so there `device` numbers the rows.
    """

    centre: Any = 0.0
    spread: Any = 1.0
    device: NDArray[Any] | None = None
    lowest: float = -np.inf
    """No forecast lies below this."""
    plain: Values | None = None
    """How far from the centre each of a forecast's plain rules lies, along a last axis."""

    def interval(self, predicted: Values, reach: Any, rows: Any) -> tuple[Values, Values]:
        """Return the ends of the intervals that reach so many spreads to either side."""
        half = reach * self.at(rows)[1]
        return np.maximum(predicted - half, self.lowest), predicted + half

    def only(self, rows: Any) -> "Units":
        if self.device is None:
            return self
        kept, device = np.unique(self.device[rows], return_inverse=True)
        plain = None if self.plain is None else self.plain[kept]
        return Units(self.centre[kept], self.spread[kept], device, self.lowest, plain)

    def by_plain_rules(self, rows: Any) -> Values:
        assert self.plain is not None
        assert self.device is not None
        return np.asarray(self.at(rows)[0][..., None] + self.plain[self.device[rows]])

    def at(self, rows: Any) -> tuple[Any, Any]:
        if self.device is None:
            return self.centre, self.spread
        return self.centre[self.device[rows]], self.spread[self.device[rows]]


@dataclass(frozen=True)
class Task(ABC):
    """A model's `scores` are a detector's alarm levels, a classifier's logits, or a regression's values.

    `y` holds class indices or values, as floats, with NaN where a row has no target.
    """

    classes: int = 0
    error: Literal["mse", "mae"] = "mse"
    """The loss, where the outputs are quantities."""
    supervised: bool = True
    """Without this, labels only ever score the result."""
    tune_threshold: bool = False
    false_alarm_rate: float = 0.0
    with_history: bool = False
    horizon: int = 0
    """How many steps ahead it forecasts."""

    name: ClassVar[str]
    headline: ClassVar[str]
    quick_metrics: ClassVar[tuple[str, ...]]
    """Those of every round."""
    all_metrics: ClassVar[tuple[str, ...]]
    head: ClassVar[Head]
    """How outputs become a score, for the exports to follow."""
    figures: ClassVar[tuple[str, ...]]
    trivial_name: ClassVar[str]
    has_units: ClassVar[bool] = False
    """Whether the target is a quantity, which is learnt in deviations from its mean."""
    term_count: ClassVar[int] = 2
    error_terms: ClassVar[int] = 1
    """How many of the `terms` after the first are errors, which a bad device could inflate."""
    raises_alarms: ClassVar[bool] = False
    learns_the_normal: ClassVar[bool] = False

    @property
    @abstractmethod
    def loss(self) -> Loss: ...

    def outputs(self, inputs: int, deviations: int) -> int:
        return 1

    def trains_on(self, y: Values) -> NDArray[np.bool_]:
        return np.ones(len(y), bool)

    def units(self, mean: float, deviation: float) -> Units:
        return Units()

    def targets(self, x: Rows, y: Values, units: Units) -> Values:
        """Return what the network is trained towards, for every row."""
        return np.nan_to_num(y).astype(np.float32)

    def flipped(self, targets: Values) -> Values:
        """Return the targets of a client whose labels are wrong."""
        return np.asarray(self.classes - 1 - targets)

    @abstractmethod
    def scores(self, outputs: Values, x: Rows, rows: Any, units: Units) -> Values:
        """Turn the outputs for `x[rows]` into scores."""

    def terms(self, outputs: Values, targets: Values, y: Values, scores: Values) -> Values:
        """Return what a device adds up for each validation row: 1 if it counts, its loss, and any more."""
        return np.column_stack([np.ones(len(y)), row_losses(outputs, targets, self.loss)])

    def counted(self, scores: Values, y: Values, rows: Any, units: Units) -> Values:
        """Return the figures that `cells` puts in bins, from which a threshold is chosen."""
        return scores

    def cells(self, scores: Values, ranked: bool) -> Values:
        """Return the cells of a histogram in which each row counts, beside its class. `ranked` may need more."""
        return np.zeros((len(scores), 0), np.int64)

    @abstractmethod
    def from_sums(self, totals: Values, histogram: Histogram, ranked: bool) -> tuple[Metrics, float]:
        """Return the metrics with the loss, and the threshold, that the devices' `terms` and `cells` come to."""

    @property
    def watched(self) -> str:
        """The metric to show after each round."""
        return self.headline if self.supervised else "loss"

    @property
    def alarm_rules(self) -> tuple[Debounce, ...]:
        """Those to choose from."""
        return DEBOUNCES if self.raises_alarms and self.with_history else (NO_DEBOUNCE,)

    def threshold(self, histogram: Histogram) -> float:
        return 0.0

    def best_threshold(self, y: Values, scores: Values) -> float:
        """Return the one with the highest F1 on these rows, for a model whose scores have no natural one."""
        return 0.0

    def usable(self, y: Values) -> NDArray[np.bool_]:
        """Tell which rows can train or validate."""
        return ~np.isnan(y) if self.supervised else np.ones(len(y), bool)

    def visible(self, y: Values) -> Values | None:
        """Return the targets, unless nothing may be chosen by them."""
        return y if self.supervised else None

    def quantities(self, y: Values) -> Values:
        """Return the targets that have a mean and a scale, with NaN for those that do not."""
        return np.full(len(y), np.nan)

    def telling(self, y: Values) -> NDArray[np.bool_]:
        """Tell which test rows can tell a good model from a bad one."""
        return ~np.isnan(y)

    def can_choose_on(self, y: Values) -> bool:
        """Tell whether a lower loss on these rows would speak for a model."""
        return len(y) > 0

    @abstractmethod
    def decide(self, scores: Values, threshold: Any) -> Values:
        """Return class indices, or a regression's values."""

    def confidence(self, scores: Values) -> Values | None:
        """Return the one number that is shown beside each prediction, if there is one."""
        return None

    @abstractmethod
    def tally(
        self, y: Values, predicted: Values, group: Values | None = None, groups: int = 1, rows: Values | None = None
    ) -> Values:
        """Return a row of sums for each group of rows. Tallies add up, across rows and across clients.

        With `rows`, each entry stands for so many.
        """

    @abstractmethod
    def from_tally(self, tally: Values) -> Metrics:
        """Return the quick metrics."""

    @abstractmethod
    def headlines(self, tallies: Values) -> Values:
        """Return the headline metric for each row of tallies, with NaN where it is undefined."""

    def ranked(self, y: Values, scores: Values) -> Metrics:
        """Return the metrics that need every row's score."""
        return {}

    def measure(self, y: Values, predicted: Values, scores: Values | None = None) -> Metrics:
        """Return the quick metrics on the rows that have a target, and with `scores` all metrics."""
        if (unknown := np.isnan(y)).any():
            y, predicted, scores = y[~unknown], predicted[~unknown], None if scores is None else scores[~unknown]
        if not len(y):
            return dict.fromkeys(self.quick_metrics if scores is None else self.all_metrics)
        return self.from_tally(self.tally(y, predicted)[0]) | ({} if scores is None else self.ranked(y, scores))

    @abstractmethod
    def trivial(self, train_y: Values, own: bool = False) -> Values:
        """Return one row's score by a model that looks at no feature. `own` asks for the best such for one device."""

    @abstractmethod
    def fleets_guess(self, mean: float, commonest: int) -> float:
        """Return the same model's prediction, from what a server without rows knows of the targets."""

    @abstractmethod
    def boosted(self, x: Values, y: Values, seed: int) -> Any:
        """Fit scikit-learn's gradient boosting, and return a function from rows to their scores."""

    def describe(self, y: Values) -> tuple[str, list[Any]]:
        """Return the summary's key for what each client's targets are like, and this client's entry."""
        return "client_classes", np.bincount(y[~np.isnan(y)].astype(np.intp), None, self.classes).tolist()


# Its own early stopping would set aside a stratified share, which a class of one row cannot give.
BOOSTING = {"early_stopping": False}
