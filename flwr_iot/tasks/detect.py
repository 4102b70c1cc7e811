"""Detection of labelled anomalies: a row alarms when its score is above the threshold."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..clients.training import Loss, Rows
from . import metrics
from .classify import Classify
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

    def normal(self, y: Values) -> Any:
        """Select the rows that count as normal: all, where there are no labels to go by."""
        return y == 0 if self.supervised and (y == 0).any() else slice(None)

    def threshold(self, y: Values, scores: Values) -> float:
        by_rate = self.at_false_alarm_rate(scores[self.normal(y)]) if self.false_alarm_rate and len(y) else 0.0
        return metrics.best_threshold(y, scores, by_rate) if self.tune_threshold else by_rate

    def at_false_alarm_rate(self, normal_scores: Values) -> float:
        """A new row is as likely to fall into any gap between these, so the rate holds on average."""
        return float(np.quantile(normal_scores, 1 - self.false_alarm_rate, method="weibull"))

    def decide(self, scores: Values, threshold: Any) -> Values:
        return np.asarray(scores > threshold, np.int64)

    def confidence(self, scores: Values) -> Values | None:
        return scores

    def _scored(self, present: Values) -> Values:
        return np.asarray(present & (np.arange(present.shape[-1]) == 1))

    def from_tally(self, tally: Values) -> metrics.Metrics:
        return super().from_tally(tally) | ({} if tally.reshape(3, -1)[1, 1] else {"recall": None})

    def ranked(self, y: Values, scores: Values) -> metrics.Metrics:
        return metrics.ranked([(y == 1, scores)])

    def trivial(self, train_y: Values, own: bool = False) -> Values:
        return np.asarray(-1.0 if own and not (train_y == 1).any() else 1.0)

    def boosted(self, x: Values, y: Values, seed: int) -> Any:
        by_class = super().boosted(x, y, seed)
        return lambda rows: np.diff(by_class(rows))[:, 0]
