"""Regression of a quantity."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..clients.training import Loss, Rows
from . import metrics
from .histogram import Histogram, bins_of, top_of
from .task import BOOSTING, Head, Task, Units, Values

INTERVAL_LEVEL = 0.8
_NO_TARGET = 0  # a cell that no score falls into
_LEAST_VARIANCE = 1e-200  # dividing by less would overflow


@dataclass(frozen=True)
class Regress(Task):
    """Its threshold is half the width of its interval, in the spread of its `Units`."""

    name, headline = "regress", "mae"
    head: ClassVar[Head] = "value"
    quick_metrics = all_metrics = metrics.ERRORS
    figures = ("predicted-actual",)
    trivial_name = "always the training mean"
    has_units = True
    term_count, error_terms = 6, 3

    @property
    def loss(self) -> Loss:
        return self.error

    def units(self, mean: float, deviation: float) -> Units:
        return Units(mean, deviation or 1.0)

    def targets(self, x: Rows, y: Values, units: Units) -> Values:
        centre, spread = units.at(slice(None))
        return np.asarray(np.clip(np.nan_to_num((y - centre) / spread), -1e30, 1e30), np.float32)

    def flipped(self, targets: Values) -> Values:
        return -targets

    def scores(self, outputs: Values, x: Rows, rows: Any, units: Units) -> Values:
        centre, spread = units.at(rows)
        return np.asarray(outputs[:, 0].astype(np.float64) * spread + centre)

    def decide(self, scores: Values, threshold: Any) -> Values:
        return scores

    def quantities(self, y: Values) -> Values:
        return y

    def terms(self, outputs: Values, targets: Values, y: Values, scores: Values) -> Values:
        return np.column_stack([super().terms(outputs, targets, y, scores), *terms_of_errors(y, scores)[1:]])

    def counted(self, scores: Values, y: Values, rows: Any, units: Units) -> Values:
        return np.asarray(np.abs(y - scores) / units.at(rows)[1])

    def cells(self, scores: Values, ranked: bool) -> Values:
        return np.where(np.isnan(scores), _NO_TARGET, bins_of(scores)).reshape(len(scores), -1)

    def from_sums(self, totals: Values, histogram: Histogram, ranked: bool) -> tuple[metrics.Metrics, float]:
        if not totals[0]:
            return dict.fromkeys((*self.all_metrics, "loss")), 0.0
        errors = histogram.where(histogram.cell != _NO_TARGET)
        reach = float(errors.quantiles(INTERVAL_LEVEL)) if len(errors.rows) else 0.0
        return self.from_tally(np.delete(totals, 1)) | {"loss": float(totals[1] / totals[0])}, reach

    def tally(
        self, y: Values, predicted: Values, group: Values | None = None, groups: int = 1, rows: Values | None = None
    ) -> Values:
        terms = [each if rows is None else each * rows for each in terms_of_errors(y, predicted)]
        return np.column_stack([[t.sum()] if group is None else np.bincount(group, t, groups) for t in terms])

    def from_tally(self, tally: Values) -> metrics.Metrics:
        absolute, square, mean, power = (tally[1:] / tally[0]).tolist()
        return _errors(absolute, square, power - mean**2 if power - mean**2 > 1e-12 * power else 0.0)

    def measure(self, y: Values, predicted: Values, scores: Values | None = None) -> metrics.Metrics:
        """The variance comes from the rows, since their sums of squares would lose it on a high level."""
        known = ~np.isnan(y)
        if not known.any():
            return dict.fromkeys(self.all_metrics)
        y, errors = y[known], (predicted - y)[known]
        return _errors(float(np.abs(errors).mean()), float(np.mean(errors**2)), float(y.var()) * bool(np.ptp(y)))

    def headlines(self, tallies: Values) -> Values:
        with np.errstate(invalid="ignore"):
            return np.asarray(tallies[..., 1] / tallies[..., 0])

    def trivial(self, train_y: Values, own: bool = False) -> Values:
        return np.asarray(np.median(train_y) if own else train_y.mean())

    def fleets_guess(self, mean: float, commonest: int) -> float:
        return mean

    def boosted(self, x: Values, y: Values, seed: int) -> Any:
        from sklearn.ensemble import HistGradientBoostingRegressor

        return HistGradientBoostingRegressor(loss="absolute_error", random_state=seed, **BOOSTING).fit(x, y).predict

    def describe(self, y: Values) -> tuple[str, list[Any]]:
        return "client_targets", np.sort(y)[[0, len(y) // 2, -1]].tolist() if len(y) else [None] * 3


def coverage(cells: Values, rows: Values, reach: float) -> float:
    """Return the share of errors within an interval, from the numbers of `rows` in the `cells` of a histogram."""
    known = cells != _NO_TARGET
    return float(rows[known & (top_of(cells) <= reach)].sum() / max(1, rows[known].sum()))


def terms_of_errors(y: Values, predicted: Values) -> list[Values]:
    """Return 1, the absolute and the squared error, the target and its square, for each row."""
    return [np.ones(y.shape), np.abs(predicted - y), np.square(predicted - y), y, np.square(y)]


def _errors(absolute: float, square: float, variance: float) -> metrics.Metrics:
    return {"mae": absolute, "rmse": square**0.5, "r2": 1 - square / variance if variance > _LEAST_VARIANCE else None}
