"""A quick stand-in for the network, by which the server judges each window, scale and season before training.

It is ridge regression on the inputs and on random ReLU features of them. Devices first send sums of products, and then
the validation loss of the server's solutions.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..algorithms.blas import one_thread
from ..clients.training import dense
from ..datasets.notes import Array, Note
from ..datasets.split import Split
from ..datasets.statistics import without_spikes
from ..datasets.streams import Indices, Streams
from ..models.blueprint import Blueprint, seconds_of
from .encoding import own_scale, streams_by
from .log import Log
from .questions import Question

WINDOWS = (12, 36, 108)
ONE = 1 << 20
"""Sums travel in fixed point, in which their order does not matter."""
_MOST_INPUTS, _RANDOM_FEATURES, _FURTHEST = 400, 128, 6.0
_STRETCH, _ROWS_A_PROBED_ROW, _SHORTEST_THIRDS = 3000, 12, 900
_RIDGES = (1e-3, 3e-2)


class Sums(Note):
    """One array for each blueprint. Those of several devices add up."""

    arrays: list[Array]

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(arrays=[own + theirs for own, theirs in zip(self.arrays, other.arrays, strict=True)])


@dataclass(frozen=True)
class _Rows:
    features: NDArray[np.float64]
    wanted: NDArray[np.float64]
    spread: Any


@cache
def _projections(inputs: int) -> tuple[Any, NDArray[np.float32], NDArray[np.float32]]:
    rng, width = np.random.default_rng(0), min(inputs, _MOST_INPUTS)
    narrowing = rng.normal(size=(inputs, width)).astype(np.float32) / inputs**0.5 if inputs > width else None
    turn = (rng.normal(size=(width, _RANDOM_FEATURES)) / width**0.5).astype(np.float32)
    return narrowing, turn, rng.normal(0, 0.5, _RANDOM_FEATURES).astype(np.float32)


def _features(x: Any) -> NDArray[np.float64]:
    narrowing, turn, shift = _projections(x.shape[1])
    plain = np.clip(dense(x), -_FURTHEST, _FURTHEST)
    plain = plain if narrowing is None else np.clip(plain @ narrowing, -_FURTHEST, _FURTHEST)
    return np.column_stack([np.ones(len(plain)), plain, np.clip(plain @ turn + shift, 0, _FURTHEST)])


def _parts(log: Log, split: Split) -> tuple[Indices, Indices]:
    """Return the rows to fit and to judge by. The server's own rows give every third stretch to judge by."""
    if split.train is not split.validation:
        return split.train, split.validation
    thirds = [
        rows[np.arange(len(rows)) * 3 * np.clip(len(rows) // _SHORTEST_THIRDS, 1, 4) // len(rows) % 3 == 2]
        for rows in log.streams.by_device(split.train)
    ]
    return np.setdiff1d(split.train, np.concatenate(thirds)), np.concatenate(thirds)


def _scaling(blueprint: Blueprint) -> tuple[bool, bool]:
    """The blueprints of one question that agree on this give a device the same scale."""
    return blueprint.fleet_scale is None, blueprint.follows_the_day


class _Probe(Question[Sums]):
    answered_by = Sums
    blueprints: list[Blueprint]
    every: int
    """One in so many training rows is used, on every device."""
    every_judged: int
    most: int
    """The most rows that one device counts for."""

    def _encoded(self, log: Log) -> Iterator[tuple[_Rows, _Rows]]:
        """Yield the rows to fit and those to judge by, as each blueprint has them. Long logs give some stretches."""
        task, split = self.rule.task, log.split(self.rule)
        train, judged = _parts(log, split)
        rows = log.streams.with_rows_before(np.concatenate([train, judged]), max(WINDOWS))
        rows = rows[~np.isin(rows, split.holdout)]
        stretch, (trains, judges) = np.arange(len(rows)) // _STRETCH, (np.isin(rows, each) for each in (train, judged))
        skips = [-(-every // _ROWS_A_PROBED_ROW) for every in (self.every_judged * 4, self.every)]
        # Those that judge are counted from their own first one, or a log with only one of them could lose it.
        judging = np.bincount(stretch, judges)[stretch] > 0
        kept = np.where(judging, (stretch - stretch[judging.argmax()]) % skips[0], stretch % skips[1]) == 0
        chosen = [
            np.flatnonzero(part[kept])[:: max(1, round(every * part[kept].sum() / max(1, part.sum())))][: self.most]
            for part, every in ((trains, self.every), (judges, self.every_judged))
        ]
        rows = rows[kept]
        features, y = {name: column.values[rows] for name, column in log.data.features.items()}, log.data.y[rows]
        dates = seconds_of(log.data)
        seconds = np.zeros(len(rows)) if dates is None else dates[rows]
        scalings = {_scaling(blueprint): blueprint for blueprint in self.blueprints}
        scales = {kind: own_scale(log, each, log.learnt_from(self.rule, split)) for kind, each in scalings.items()}
        for blueprint in self.blueprints:
            scale = scales[_scaling(blueprint)]
            streams = Streams(0 * rows, np.arange(len(rows)), streams_by(log, blueprint, split).breaks(rows))
            inputs = blueprint.inputs(features, streams, None if scale is None else scale[None], seconds=seconds)
            wanted = y[:, None] == np.arange(task.classes) if task.classes else task.targets(inputs.x, y, inputs.units)
            wanted = np.clip(wanted, -_FURTHEST, _FURTHEST).reshape(len(y), -1).astype(np.float64)
            fit, judge = (_Rows(_features(inputs.x[own]), wanted[own], inputs.units.at(own)[1]) for own in chosen)
            yield fit, judge


def _products(fit: _Rows) -> NDArray[np.float64]:
    both = without_spikes(np.hstack([fit.features, fit.wanted]))
    return np.asarray(both[:, : fit.features.shape[1]].T @ both)


class Moments(_Probe):
    """What are the sums of products of the features, with each other and then with the targets?"""

    def answer(self, log: Log) -> Sums:
        with one_thread():
            sums = [_products(fit) for fit, _ in self._encoded(log)]
        return Sums(arrays=[np.rint(each * ONE).astype(np.int64) for each in sums])

    @staticmethod
    def rows_in(answer: Sums) -> float:
        return float(answer.arrays[0][0, 0] / ONE)

    def accepts(self, answer: Sums) -> bool:
        widths = [1 + min(each.widths[0], _MOST_INPUTS) + _RANDOM_FEATURES for each in self.blueprints]
        shapes = [(width, width + max(1, self.rule.task.classes)) for width in widths]
        if [array.shape for array in answer.arrays] != shapes or any(a.dtype != np.int64 for a in answer.arrays):
            return False
        limit = _FURTHEST**2 * ONE * self.most
        return all(-limit <= array.min() <= array.max() <= limit for array in answer.arrays)


def solutions(moments: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return the weights for each strength of the ridge."""
    gram, products = np.split(moments / ONE, [len(moments)], axis=1)
    with one_thread():
        return np.array([np.linalg.solve(gram + ridge * gram[0, 0] * np.eye(len(gram)), products) for ridge in _RIDGES])


class Losses(_Probe):
    """How many validation rows are there, and what is each solution's sum of losses on them?"""

    weights: list[Array]
    own_level: bool
    """Whether each device also gets a level of its own, as fine-tuning would give it."""

    def answer(self, log: Log) -> Sums:
        with one_thread():
            pairs = zip(self._encoded(log), self.weights, strict=True)
            sums = [[len(judge.wanted), *(self._loss(fit, judge, each) for each in own)] for (fit, judge), own in pairs]
        return Sums(arrays=list(np.array(sums)))

    def _loss(self, fit: _Rows, judge: _Rows, weights: NDArray[np.float64]) -> float:
        guesses = judge.features @ weights
        if self.own_level and len(fit.wanted):
            guesses += np.mean(fit.wanted - fit.features @ weights, axis=0)
        if self.rule.task.classes:
            return float(np.square(np.clip(guesses, 0, 1) - judge.wanted).sum())
        return float(np.sum(np.abs(guesses - judge.wanted)[:, 0] * judge.spread))

    @staticmethod
    def rows_in(answer: Sums) -> float:
        return float(answer.arrays[0][0])

    def accepts(self, answer: Sums) -> bool:
        shaped = [array.shape for array in answer.arrays] == [(1 + len(_RIDGES),)] * len(self.blueprints)
        return shaped and all(0 <= a.min() <= a.max() < np.inf and a[0] <= self.most for a in answer.arrays)
