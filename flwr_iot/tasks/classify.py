"""Classification into several classes, scored by macro means."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..clients.training import Loss, Rows
from . import metrics
from .histogram import BINS, Histogram, bins_of
from .task import BOOSTING, Head, Task, Units, Values

MOST_RANKED_CELLS = 20_000_000
"""Past this many rows times classes, ROC AUC and average precision come from evenly spaced rows."""


@dataclass(frozen=True)
class Classify(Task):
    name, headline = "classify", "f1"
    head: ClassVar[Head] = "softmax"
    quick_metrics, all_metrics = metrics.COUNTED, metrics.COUNTED + metrics.RANKED
    figures: ClassVar[tuple[str, ...]] = ("confusion",)
    trivial_name = "always the commonest class"

    @property
    def loss(self) -> Loss:
        return "multiclass"

    def outputs(self, inputs: int, deviations: int) -> int:
        return self.classes

    def scores(self, outputs: Values, x: Rows, rows: Any, units: Units) -> Values:
        return outputs

    def can_choose_on(self, y: Values) -> bool:
        return len(y) > 0 and y.min() < y.max()

    def decide(self, scores: Values, threshold: Any) -> Values:
        return np.asarray(scores.argmax(axis=1))

    def confidence(self, scores: Values) -> Values | None:
        return np.asarray(1 / np.exp(scores - scores.max(axis=1, keepdims=True)).sum(axis=1, dtype=np.float64))

    def cells(self, scores: Values, ranked: bool) -> Values:
        """The first is the predicted class. The log of each class's chance then has a range of bins of its own."""
        predicted = self.decide(scores, 0.0)[:, None]
        if not ranked:
            return predicted
        chances = np.log(metrics.probabilities(scores) + 1e-300)
        return np.hstack([predicted, bins_of(chances) + BINS * np.arange(1, self.classes + 1)])

    def from_sums(self, totals: Values, histogram: Histogram, ranked: bool) -> tuple[metrics.Metrics, float]:
        measured = self._counted(histogram.where(histogram.cell < BINS), lambda cell: cell)
        if ranked:
            of_class = [histogram.where(histogram.cell // BINS == label + 1) for label in range(self.classes)]
            measured |= metrics.ranked((each.y == label, each.cell, each.rows) for label, each in enumerate(of_class))
        return measured | {"loss": float(totals[1] / totals[0])}, 0.0

    def _counted(self, histogram: Histogram, decide: Callable[[Values], Values]) -> metrics.Metrics:
        known = histogram.where(histogram.y < self.classes)
        if not len(known.y):
            return dict.fromkeys(self.quick_metrics)
        return self.from_tally(self.tally(known.y, decide(known.cell), rows=known.rows)[0])

    def tally(
        self, y: Values, predicted: Values, group: Values | None = None, groups: int = 1, rows: Values | None = None
    ) -> Values:
        """Count each class's hits, its rows and its predictions. A label of `classes` is one that the model lacks."""
        width, y = self.classes + 1, y.astype(np.intp)
        first = 0 if group is None else group.astype(np.intp) * width
        hits = (y == predicted) * (1 if rows is None else rows)
        counted = ((first + y, hits), (first + y, rows), (first + predicted, rows))
        return np.hstack([np.bincount(each, by, groups * width).reshape(groups, width) for each, by in counted])

    def _averaged(self, tallies: Values) -> dict[str, Values]:
        """Return means over the classes that occur or are predicted."""
        width = tallies.shape[-1] // 3
        hits, actual, predicted = (tallies[..., first : first + width] for first in (0, width, 2 * width))
        counted = self._scored((actual + predicted) > 0)
        with np.errstate(invalid="ignore"):
            by_class = metrics.per_class(hits, actual, predicted).items()
            return {name: (each * counted).sum(axis=-1) / counted.sum(axis=-1) for name, each in by_class}

    def _scored(self, present: Values) -> Values:
        return present

    def from_tally(self, tally: Values) -> metrics.Metrics:
        hits, actual, _ = tally.reshape(3, -1)
        means = {name: None if np.isnan(mean) else float(mean) for name, mean in self._averaged(tally).items()}
        return {"accuracy": float(hits.sum() / actual.sum()), **means}

    def headlines(self, tallies: Values) -> Values:
        return self._averaged(tallies)["f1"]

    def ranked(self, y: Values, scores: Values) -> metrics.Metrics:
        step = 1 + scores.size // MOST_RANKED_CELLS
        y, chances = y[::step], metrics.probabilities(scores[::step])
        return metrics.ranked((y == label, chances[:, int(label)], None) for label in np.unique(y[y < self.classes]))

    def trivial(self, train_y: Values, own: bool = False) -> Values:
        return np.asarray(np.bincount(train_y.astype(np.intp), None, self.classes) / len(train_y))

    def fleets_guess(self, mean: float, commonest: int) -> float:
        return commonest

    def boosted(self, x: Values, y: Values, seed: int) -> Any:
        from sklearn.ensemble import HistGradientBoostingClassifier

        classifier = HistGradientBoostingClassifier(random_state=seed, **BOOSTING).fit(x, y.astype(int))

        def scores(rows: Values) -> Values:
            chances = np.zeros((len(rows), self.classes), np.float32)
            chances[:, classifier.classes_] = classifier.predict_proba(rows)
            return np.asarray(np.log(chances + 1e-30))

        return scores
