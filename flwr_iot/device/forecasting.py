"""The questions from whose answers the server plans a forecast."""

import numpy as np

from ..datasets.lags import RULES, Lags, median
from ..datasets.seasons import WEEKDAYS
from ..datasets.streams import Indices
from ..datasets.wild import FEWEST_ROWS
from .future import laid_out
from .log import Log
from .probe import Sums
from .questions import Question

_FURTHEST = 20.0  # in deviations, or in spreads
_NEAR = 0.05  # of a spread: smaller errors count as squares, so that no row takes all the weight


class _OfThePast(Question[Sums]):
    answered_by = Sums
    lags: Lags
    every: int
    """One in so many rows is used, on every device."""
    most: int
    """The most rows that one device counts for."""

    def _sample(self, log: Log, rows: Indices) -> Indices:
        """Drawn, since evenly spaced rows could all fall on one time of day."""
        positions = np.sort(log.streams.position[rows])
        count = min(self.most, -(-len(rows) // self.every))
        return np.sort(np.random.default_rng(log.number or 0).choice(positions, count, replace=False))

    @staticmethod
    def rows_in(answer: Sums) -> float:
        return float(answer.arrays[0][0])

    def _has(self, answer: Sums, *shapes: tuple[int, ...]) -> bool:
        shaped = [array.shape for array in answer.arrays] == [(1,), *shapes]
        return shaped and all(np.all(np.abs(array) < 1e100) for array in answer.arrays) and self.rows_in(answer) >= 0


class Cycles(_OfThePast):
    """For each cycle, how far are the readings from their median at the same time, and at the opposite time?

    The opposite time lies half a cycle nearer, so a mere drift makes it the better one.
    """

    cycles: list[int]

    def answer(self, log: Log) -> Sums:
        split = log.split(self.rule)
        table = laid_out(log, split, self.lags.changed(cycle=max(self.cycles))).table
        rows, misses = self._sample(log, split.train), []
        for cycle in self.cycles:
            lags = cycle * np.arange(1, WEEKDAYS + 1) - np.array([[0], [cycle // 2]])
            misses.append(np.abs(median(table.before(rows, lags), np.nan) - table.now[rows, None]))
        errors = np.array(misses)[:, ~np.isnan(misses).any(axis=(0, 2))].sum(axis=1)
        negative = np.any(log.data.y[split.train] < 0)
        return Sums(arrays=[np.array([len(rows)]), errors, np.array([negative], np.int64)])

    def accepts(self, answer: Sums) -> bool:
        return self._has(answer, (len(self.cycles), 2), (1,)) and answer.arrays[1].min() >= 0


class Mixing(_OfThePast):
    """How do the plain rules and their mix do, step by step, and what are the sums for a better mix?

    The sums of products are one step of reweighted least squares, which tends to the least absolute error.
    """

    validating: bool = False

    def answer(self, log: Log) -> Sums:
        lags, split = self.lags, log.split(self.rule)
        laid, rows = laid_out(log, split, lags), self._sample(log, split.validation if self.validating else split.train)
        future, top = laid.future(rows, lags.horizon), 0
        products, errors, in_spreads = (np.zeros(shape) for shape in self._shapes)
        for outlook in lags.outlooks(laid.table, rows):
            y = future[top : (top := top + len(outlook.last))] - outlook.last[:, None]
            known, y = ~np.isnan(y), np.nan_to_num(y)
            misses = np.abs(np.dstack([outlook.rules, outlook.mixed]) - y[..., None]) * known[..., None]
            errors += misses.sum(axis=(0, 1))
            in_spreads += [known.sum(axis=0), np.minimum(misses[..., -1] / outlook.spread, _FURTHEST).sum(axis=0)]
            scaled = (np.dstack([outlook.rules, y]) - outlook.mixed[..., None]) / outlook.deviation[..., None]
            scaled = scaled.clip(-_FURTHEST, _FURTHEST)
            near = _NEAR * np.clip(outlook.spread / outlook.deviation, _NEAR, 1)
            weights = known / (np.maximum(np.abs(scaled[..., -1]), near) if self.rule.task.error == "mae" else 1)
            products += np.einsum("rsi,rsj->sij", scaled[..., :-1] * weights[..., None], scaled)
        few = in_spreads[0] < FEWEST_ROWS  # a step that so few rows reach says just that each was one spread off
        products[few], in_spreads[1, few] = 0, in_spreads[0, few]
        return Sums(arrays=[np.array([len(rows)]), products, errors, in_spreads])

    @property
    def _shapes(self) -> list[tuple[int, ...]]:
        return [(self.lags.horizon, RULES, RULES + 1), (RULES + 1,), (2, self.lags.horizon)]

    def accepts(self, answer: Sums) -> bool:
        return self._has(answer, *self._shapes) and min(array.min() for array in answer.arrays[2:]) >= 0
