"""A forecast of a quantity for each of a device's next steps."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..clients.training import Rows
from ..errors import SettingsError
from .regress import Regress, terms_of_errors
from .task import Head, Units, Values

_FURTHEST = 30.0  # spreads; a spread may be next to nothing


@dataclass(frozen=True)
class Forecast(Regress):
    """`y` and the scores have a column for each step. Tallies and metrics also take them as one long column."""

    name = "forecaster"
    head: ClassVar[Head] = "forecast"

    def outputs(self, inputs: int, deviations: int) -> int:
        return self.horizon

    def targets(self, x: Rows, y: Values, units: Units) -> Values:
        """Trainers take no missing targets, so one of those is bridged from its neighbours, or is the plain mix."""
        centre, spread = units.at(slice(None))
        targets: Values = np.clip((y - centre) / spread, -_FURTHEST, _FURTHEST).astype(np.float32)
        missing = np.isnan(targets)
        partial = missing.any(axis=1) & ~missing.all(axis=1)
        targets[partial] = _bridged(targets[partial])
        return np.nan_to_num(targets, copy=False)

    def scores(self, outputs: Values, x: Rows, rows: Any, units: Units) -> Values:
        centre, spread = units.at(rows)
        return np.asarray(np.maximum(outputs.astype(np.float64) * spread + centre, units.lowest))

    def terms(self, outputs: Values, targets: Values, y: Values, scores: Values) -> Values:
        losses = np.abs(outputs - targets) if self.error == "mae" else np.square(outputs - targets)
        known = np.isfinite(y).astype(np.float64)
        count, *errors = terms_of_errors(np.where(known, y, 0), scores)
        return np.column_stack([np.einsum("rs,rs->r", each, known) for each in (count, losses, *errors)])

    def tally(
        self, y: Values, predicted: Values, group: Values | None = None, groups: int = 1, rows: Values | None = None
    ) -> Values:
        known = ~np.isnan(y)
        group, rows = (None if each is None else each[np.nonzero(known)[0]] for each in (group, rows))
        return super().tally(y[known], predicted[known], group, groups, rows)

    def boosted(self, x: Values, y: Values, seed: int) -> Any:
        raise SettingsError("Boosted trees cannot go with --horizon.")

    def describe(self, y: Values) -> tuple[str, list[Any]]:
        y = y.reshape(len(y), -1)[:, 0] if len(y) else y.ravel()
        return super().describe(y[~np.isnan(y)])


def _bridged(values: Values) -> Values:
    """Draw straight lines between the known values of each row."""
    steps, known = np.arange(values.shape[1]), ~np.isnan(values)
    before = np.maximum.accumulate(np.where(known, steps, 0), axis=1)
    after = np.minimum.accumulate(np.where(known, steps, steps[-1])[:, ::-1], axis=1)[:, ::-1]
    low, high = (np.take_along_axis(values, each, axis=1) for each in (before, after))
    return np.asarray(low + (high - low) * (steps - before) / np.maximum(after - before, 1))
