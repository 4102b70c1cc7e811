"""What a competent person would try on one device by itself, with the rows and the history that federating has."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..algorithms.linear_fit import as_network, can_hold, fit_linear
from ..clients.training import dense
from ..datasets.streams import Indices, changes
from ..device.cohort import Cohort
from ..device.encoded import Encoded
from ..device.federation import Federation
from ..device.own_detector import own_detector
from ..models.blueprint import Blueprint
from ..models.module import Module
from ..models.predictor import Predictor
from ..seeds import generator
from ..tasks import Task
from ..tasks.detect import Detect
from ..tasks.histogram import Histogram, bins_of
from . import arms

CONSTANT, NETWORK = "constant", "network"
OURS = (NETWORK, "linear", "label_free_detector")
"""The rivals that a model's files can hold."""

_MOST_CELLS, _MOST_TREE_CELLS, _MOST_TREE_ROWS = 4_000_000, 1_000_000, 30_000
_ROWS_A_TREE, _ROWS_A_LEAF = 120, 250
_INCIDENTS_TO_TUNE = 4

Scores = Callable[[Encoded, Indices], NDArray[Any]]


class Rival(NamedTuple):
    scores: Scores
    threshold: float = 0.0
    predictor: Predictor | None = None
    """Where it is one of our own models."""


@dataclass(frozen=True)
class Bench:
    """One device, with all that it has to work with."""

    cohort: Cohort
    blueprint: Blueprint
    client: int
    borrowed: Encoded
    """Other devices' validation rows, for a device that has none."""

    @property
    def task(self) -> Task:
        return self.cohort.federation.task

    @property
    def rows(self) -> Encoded:
        return self.cohort.rows

    def train(self, most: int = _MOST_CELLS) -> Indices:
        """Return evenly spaced ones of its own training rows: `most` at most, and fewer if they are wide."""
        train = self.rows.clients[self.client].train
        return train[:: 1 + len(train) // max(1, min(most, _MOST_CELLS // self.rows.x.shape[-1]))]

    def ours(self, predictor: Predictor, threshold: float = 0.0) -> Rival:
        return Rival(partial(_predicted, self.task, predictor), threshold, predictor)

    def with_threshold(self, rival: Rival) -> Rival:
        """A threshold that is tuned on an incident or two would only flatter the rival on those."""
        task, rows = self.task, self.rows.clients[self.client].validation
        if not isinstance(task, Detect) or not len(rows):
            return rival
        y = self.rows.y[rows] if task.supervised else np.zeros(len(rows))
        incidents = np.sum((changes(y) | self.rows.streams.breaks(rows)) & (y == 1))
        task = replace(task, tune_threshold=task.tune_threshold and incidents >= _INCIDENTS_TO_TUNE)
        histogram = Histogram(y.astype(np.int64), bins_of(rival.scores(self.rows, rows)), np.ones(len(y)))
        return rival._replace(threshold=task.threshold(histogram))


Ways = dict[str, Callable[[Bench], Rival | None]]


def flat(rows: Encoded, at: Indices) -> NDArray[np.float32]:
    """A user's module takes raw windows. Other models get the row itself, and the mean of its window."""
    x = dense(rows.x[at])
    return x if x.ndim == 2 else np.hstack([x[:, -1], x.mean(axis=1)])


def _predicted(task: Task, predictor: Predictor, rows: Encoded, at: Indices) -> NDArray[Any]:
    return predictor.scores(task, rows.x, at, rows.readings, rows.units)


def _by_outputs(task: Task, outputs: Callable[[Any], Any], rows: Encoded, at: Indices) -> NDArray[Any]:
    blocks = np.array_split(at, 1 + len(at) * int(np.prod(rows.x.shape[1:])) // _MOST_CELLS)
    return np.concatenate([task.scores(outputs(flat(rows, each)), rows.x, each, rows.units) for each in blocks])


def _repeated(score: NDArray[Any], rows: Encoded, at: Indices) -> NDArray[Any]:
    return np.repeat(score[None], len(at), axis=0)


def _by_plain_rule(place: int, rows: Encoded, at: Indices) -> NDArray[Any]:
    return rows.units.by_plain_rules(at)[..., place]


def _plain_rule(place: int, bench: Bench) -> Rival:
    return Rival(partial(_by_plain_rule, place))


def constant(bench: Bench) -> Rival:
    """A forecast stays at the last reading."""
    if bench.blueprint.lags:
        return _plain_rule(0, bench)
    labels = bench.task.visible(bench.rows.y[bench.rows.clients[bench.client].train])
    return Rival(partial(_repeated, bench.task.trivial(np.ones(1) if labels is None else labels, own=True)))


def _reading(blueprint: Blueprint, column: int, rows: Encoded, at: Indices) -> NDArray[np.float64]:
    """Undo the encoding of one of the columns of numbers."""
    place, standard = list(blueprint.encoder.standard.items())[column]
    first, x = sum(feature.width for feature in blueprint.encoder.features[:place]), rows.x[at]
    inputs = dense(x[:, [first]])[:, 0] if x.ndim == 2 else x[:, -1, first]
    values = inputs.astype(np.float64) * standard.scale + standard.mean
    if blueprint.fleet_scale is None:
        return np.asarray(values)
    devices, which = np.unique(rows.streams.device[at], return_inverse=True)
    scales = np.array([rows.scales.get(device, blueprint.fleet_scale) for device in devices.tolist()])
    return np.asarray(values * scales[which, 1, column] + scales[which, 0, column])


def _best_column(bench: Bench) -> Rival | None:
    train = bench.train(2000)
    copies = [partial(_reading, bench.blueprint, column) for column in range(len(bench.blueprint.encoder.standard))]
    errors = [np.abs(copy(bench.rows, train) - bench.rows.y[train]).mean() for copy in copies]
    return Rival(copies[int(np.argmin(errors))]) if copies else None


def _product(fitted: NDArray[np.float64], x: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.einsum("ri,io->ro", x, fitted[:-1]) + fitted[-1])  # BLAS's bits depend on the other rows


def _linear(bench: Bench) -> Rival | None:
    train, family = bench.train(), bench.cohort.federation.family
    if not np.ptp(targets := bench.rows.targets[train]):
        return None
    fitted = fit_linear(flat(bench.rows, train), targets, bench.task.classes)
    rival = Rival(partial(_by_outputs, bench.task, partial(_product, fitted)))
    if not isinstance(family, Module) and can_hold(like := _any_weights(bench), len(fitted) - 1):
        rival = rival._replace(predictor=Predictor(family, as_network(fitted, like)))
    return bench.with_threshold(rival)


def _boosted_trees(bench: Bench) -> Rival | None:
    """A short log cannot feed the usual hundred trees of 31 leaves, and fewer, bolder ones do as well on it."""
    from .trees import Boosting, fit_trees

    train, classes = bench.train(min(_MOST_TREE_ROWS, _MOST_TREE_CELLS // bench.rows.x.shape[-1])), bench.task.classes
    if not np.ptp(targets := bench.rows.targets[train]):
        return None
    # Each step grows a tree for every class.
    steps = int(np.clip(len(train) // _ROWS_A_TREE // max(1, classes // 4), 25, 100))
    boosting = Boosting(
        steps, rate=min(0.25, 10 / steps), leaves=int(np.clip(len(train) // _ROWS_A_LEAF, 8, 31)),
        rows_a_leaf=int(np.clip(len(train) // 20, 1, 20)), bins=int(np.clip(len(train) // 50, 32, 255)),
        ridge=1.0 * bool(classes),
    )  # fmt: skip
    trees = fit_trees(flat(bench.rows, train), targets, classes, boosting)
    return bench.with_threshold(Rival(partial(_by_outputs, bench.task, trees.outputs)))


def _any_weights(bench: Bench) -> Any:
    federation = bench.cohort.federation
    return federation.family.initial_weights(generator(federation.seed, "weights"))


def has_second_model(federation: Federation) -> bool:
    """Whether each device that joins also trains a network of its own, which is a quick first try at that rival."""
    is_first_try = not (isinstance(federation.family, Module) or federation.task.horizon)
    return federation.method.personal == "auto" and is_first_try


def _second_model(bench: Bench) -> Rival | None:
    if (weights := bench.cohort.device(bench.client).own_network()) is None:
        return None
    return bench.with_threshold(bench.ours(Predictor(bench.cohort.federation.family, weights)))


def _own_run(bench: Bench) -> Rival | None:
    """The whole run, on this device's rows."""
    client = bench.client
    if isinstance(models := arms.alone(bench.cohort.federation, bench.rows, [client], bench.borrowed)[client], str):
        return None
    rival = bench.ours(models.personal.get(client, models.shared), models.thresholds.get(client, models.threshold))
    return rival if bench.task.learns_the_normal else bench.with_threshold(rival)


def _detector(bench: Bench) -> Rival | None:
    predictor = own_detector(bench.cohort.federation, bench.rows, bench.client)
    return bench.ours(predictor) if predictor else None


def rivals_of(federation: Federation, blueprint: Blueprint, quick: bool = False) -> Ways:
    """Return each way to go alone, which gives None where a device's rows cannot feed it. A tie goes to the first."""
    task = federation.task
    if task.learns_the_normal:
        return {"label_free_detector" if federation.method.detector else NETWORK: _own_run}
    if blueprint.lags:
        rules = {name: partial(_plain_rule, place) for place, name in enumerate(blueprint.lags.plain_rules)}
        return {NETWORK: _own_run, **rules}
    rivals: Ways = {"label_free_detector": _detector} if task.raises_alarms else {}
    rivals |= {NETWORK: _second_model if quick else _own_run, "linear": _linear, "boosted_trees": _boosted_trees}
    return rivals | ({"best_column": _best_column} if task.has_units else {}) | {CONSTANT: constant}
