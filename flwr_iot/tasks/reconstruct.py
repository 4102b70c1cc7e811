"""Detection from what is normal: a row alarms when it is badly reconstructed, or far from the normal rows."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ..clients.training import Loss, Rows, dense
from .alarms import NO_DEBOUNCE, WITHOUT_LABELS, Debounce
from .detect import Detect
from .histogram import Histogram
from .task import Head, Units, Values

_DRIFT_SCORE = 0.5
"""About the mean score of rows that drift as far as the model allows."""
_STEADY_WIDTH = 1.5  # the upper quartile over the median, for the distance of a few steady readings


@dataclass(frozen=True)
class Reconstruct(Detect):
    name = "reconstruct"
    head: ClassVar[Head] = "reconstruction"
    learns_the_normal = True

    @property
    def loss(self) -> Loss:
        return self.error

    def outputs(self, inputs: int, deviations: int) -> int:
        return inputs

    def trains_on(self, y: Values) -> NDArray[np.bool_]:
        return np.asarray(y == 0) if self.supervised else np.ones(len(y), bool)

    def targets(self, x: Rows, y: Values, units: Units) -> Values:
        return dense(x)

    def scores(self, outputs: Values, x: Rows, rows: Any, units: Units) -> Values:
        return np.asarray(np.square(outputs - dense(x[rows])).mean(axis=1))

    def terms(self, outputs: Values, targets: Values, y: Values, scores: Values) -> Values:
        """Anomalies are meant to be reconstructed badly, so they stay out of the loss."""
        return np.asarray(super().terms(outputs, targets, y, scores) * self.trains_on(y)[:, None])

    def can_choose_on(self, y: Values) -> bool:
        return len(y) > 0

    def at_false_alarm_rate(self, normal: Histogram) -> float:
        """With history, a stretch of rows holds few independent scores, and perhaps an incident that nobody labelled.

        So the tail is not counted, but carried on from the median as a log-normal's, which leaves room for drift. The
        lower quartile gives its width. The upper one shows drift but also incidents, so it counts only up to a point.
        """
        if not self.with_history:
            return super().at_false_alarm_rate(normal)
        median, upper = normal.quantiles([0.5, 0.75]) + 1e-12
        by_upper = median * min(self.later_width(upper / median), 1e3) ** self._reach
        return float(max(self.by_lower_half(normal), min(by_upper, _DRIFT_SCORE * self._reach)))

    def by_lower_half(self, normal: Histogram) -> float:
        """Return the threshold by the scores that an incident nobody labelled leaves alone."""
        lower, median = normal.quantiles([0.25, 0.5]) + 1e-12
        return float(median * min(median / lower, 1e3) ** self._reach)

    @property
    def _reach(self) -> float:
        """How many times as far out as its upper quartile a bell curve leaves the rate of false alarms."""
        return NormalDist().inv_cdf(1 - self.false_alarm_rate) / NormalDist().inv_cdf(0.75)

    def later_width(self, width: float) -> float:
        """Return how far above their median to expect later scores' upper quartile, from the validation rows'."""
        return width


@dataclass(frozen=True)
class Distance(Reconstruct):
    """The outputs are a row's whitened deviations from the normal, and their mean square is its score."""

    name, head = "distance", "distance"

    def outputs(self, inputs: int, deviations: int) -> int:
        return deviations

    def targets(self, x: Rows, y: Values, units: Units) -> Values:
        return np.zeros(len(y), np.float32)

    def scores(self, outputs: Values, x: Rows, rows: Any, units: Units) -> Values:
        return np.asarray(np.square(outputs).mean(axis=1))

    def terms(self, outputs: Values, targets: Values, y: Values, scores: Values) -> Values:
        return np.column_stack([np.ones(len(y)), scores.astype(np.float64)])

    @property
    def alarm_rules(self) -> tuple[Debounce, ...]:
        return (WITHOUT_LABELS if self.with_history else NO_DEBOUNCE,)

    def later_width(self, width: float) -> float:
        """Scores that are already more uneven than a steady machine's come from one whose normal will move again."""
        return width * max(1.0, width / _STEADY_WIDTH)

    def validation_loss(self, totals: Values, histogram: Histogram) -> float:
        return float(histogram.quantiles(0.5))
