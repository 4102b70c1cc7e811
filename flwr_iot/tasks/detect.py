"""Detection of labelled anomalies: a row alarms when its score is above the threshold."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ..clients.training import Loss, Rows
from . import metrics
from .classify import Classify
from .histogram import Histogram, bins_of, top_of
from .task import Head, Units, Values


@dataclass(frozen=True)
class Detect(Classify):
    name = "detect"
    head: ClassVar[Head] = "logit"
    figures = ("precision-recall", "confusion")
    trivial_name = "always anomalous"
    raises_alarms = True

    @property
    def loss(self) -> Loss:
        return "binary"

    def outputs(self, inputs: int, deviations: int) -> int:
        return 1

    def scores(self, outputs: Values, x: Rows, rows: Any, units: Units) -> Values:
        return outputs[:, 0]

    def telling(self, y: Values) -> NDArray[np.bool_]:
        return np.asarray(y == 1)

    def cells(self, scores: Values, ranked: bool) -> Values:
        return bins_of(scores)[:, None]

    def from_sums(self, totals: Values, histogram: Histogram, ranked: bool) -> tuple[metrics.Metrics, float]:
        threshold = self.threshold(histogram)
        measured = self._counted(histogram, lambda cell: self.decide(top_of(cell), threshold))
        if ranked:
            known = histogram.where(histogram.y < self.classes)
            measured |= metrics.ranked([(known.y == 1, known.cell, known.rows)])
        return measured | {"loss": self.validation_loss(totals, histogram)}, threshold

    def validation_loss(self, totals: Values, histogram: Histogram) -> float:
        return float(totals[1] / totals[0]) if totals[0] else 0.0

    def normal(self, histogram: Histogram) -> Histogram:
        """Return the rows that count as normal: all, where there are no labels to go by."""
        return histogram.where(histogram.y == 0) if self.supervised and (histogram.y == 0).any() else histogram

    def threshold(self, histogram: Histogram) -> float:
        by_rate = self.at_false_alarm_rate(self.normal(histogram)) if self.false_alarm_rate else 0.0
        return histogram.threshold_of_best_f1() if self.tune_threshold and (histogram.y == 1).any() else by_rate

    def best_threshold(self, y: Values, scores: Values) -> float:
        return Histogram(y, bins_of(scores), np.ones(len(y))).threshold_of_best_f1() if (y == 1).any() else 0.0

    def at_false_alarm_rate(self, normal: Histogram) -> float:
        return float(normal.quantiles(1 - self.false_alarm_rate))

    def decide(self, scores: Values, threshold: Any) -> Values:
        return np.asarray(scores > threshold, np.int64)

    def confidence(self, scores: Values) -> Values | None:
        return scores

    def _scored(self, present: Values) -> Values:
        return np.asarray(present & (np.arange(present.shape[-1]) == 1))

    def from_tally(self, tally: Values) -> metrics.Metrics:
        return super().from_tally(tally) | ({} if tally.reshape(3, -1)[1, 1] else {"recall": None})

    def ranked(self, y: Values, scores: Values) -> metrics.Metrics:
        return metrics.ranked([(y == 1, scores, None)])

    def trivial(self, train_y: Values, own: bool = False) -> Values:
        return np.asarray(-1.0 if own and not (train_y == 1).any() else 1.0)

    def fleets_guess(self, mean: float, commonest: int) -> float:
        return 1

    def boosted(self, x: Values, y: Values, seed: int) -> Any:
        by_class = super().boosted(x, y, seed)
        return lambda rows: np.diff(by_class(rows))[:, 0]
