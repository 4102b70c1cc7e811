"""A worker's side of going alone: it trains its devices' rivals, tries them on validation rows, and tests them."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..algorithms.finetune import STRETCHES
from ..datasets.streams import Indices, changes
from ..device.cohort import Cohort
from ..device.encoded import Encoded
from ..device.federation import Federation
from ..device.scoring import Models, Scorer
from ..models.blueprint import Blueprint
from ..models.predictor import Predictor
from ..tasks import Task
from ..tasks.alarms import NO_DEBOUNCE, Debounce
from .answers import Scored, scored_by, sums_by_client
from .rivals import Bench, Rival, Ways, constant, flat

_PROFILED_ROWS = 500

Pick = tuple[int, str]
"""The device that trained a rival, and the rival's name."""


class Record(NamedTuple):
    """How a rival did on each of some groups of validation rows."""

    tallies: NDArray[Any]
    errors: NDArray[np.float64]
    """The sums of its absolute errors, or its numbers of wrong rows."""


@dataclass
class TrainedRivals:
    """It stays with the worker."""

    rivals: dict[Pick, Rival]
    own: dict[Pick, Record]
    """On stretches of the device's own validation rows."""
    lent: dict[Pick, Record]
    """On each client of the borrowed rows, in the order of their numbers."""
    failed: list[Pick]


def _record(task: Task, rival: Rival, rows: Encoded, at: Indices, group: Indices, groups: int) -> Record:
    y, predicted = rows.y[at], task.decide(rival.scores(rows, at), rival.threshold)
    errors = np.nansum(np.abs(predicted - y), axis=tuple(range(1, y.ndim))) if task.has_units else predicted != y
    return Record(task.tally(y, predicted, group, groups), np.bincount(group, errors, groups).astype(np.float64))


def train(
    federation: Federation, blueprint: Blueprint, ways: Ways, rows: Encoded, borrowed: Encoded, clients: list[int],
    lenders: set[int],
) -> TrainedRivals:  # fmt: skip
    """A device whose rows cannot feed a rival falls back on its constant."""
    cohort, task, trained = Cohort(federation, rows), federation.task, TrainedRivals({}, {}, {}, [])
    theirs, owners = replace(borrowed, clients=dict(sorted(borrowed.clients.items()))).part("validation")
    judges, judge = np.unique(owners, return_inverse=True)
    for client in clients:
        bench, own = Bench(cohort, blueprint, client, borrowed), rows.clients[client].validation
        stretch = np.arange(len(own)) * STRETCHES // max(1, len(own))
        for name, way in ways.items():
            pick, rival = (client, name), way(bench)
            trained.failed += [pick] * (rival is None)
            trained.rivals[pick] = rival = rival or constant(bench)
            if task.supervised and len(own):
                trained.own[pick] = _record(task, rival, rows, own, stretch, STRETCHES)
            if task.supervised and client in lenders:
                trained.lent[pick] = _record(task, rival, borrowed, theirs, judge, len(judges))
    return trained


def records(trained: TrainedRivals) -> TrainedRivals:
    return replace(trained, rivals={})


def picked(trained: TrainedRivals, picks: set[Pick]) -> dict[Pick, Rival]:
    return {pick: rival for pick, rival in trained.rivals.items() if pick in picks}


def unkeepable(trained: TrainedRivals) -> list[Pick]:
    return [pick for pick, rival in trained.rivals.items() if rival.predictor is None]


def profiles(rows: Encoded) -> dict[int, NDArray[np.float64]]:
    """Return the mean and the deviation of each client's inputs, by which like devices are found. No target is read."""
    found = {}
    for client, own in rows.clients.items():
        if len(at := np.concatenate(own)):
            x = flat(rows, at[:: 1 + len(at) // _PROFILED_ROWS]).astype(np.float64)
            found[client] = np.append(x.mean(axis=0), x.std(axis=0))
    return found


class _RivalScorer(Scorer):
    def __init__(self, federation: Federation, rows: Encoded, rivals: dict[int, Rival], debounce: Debounce) -> None:
        super().__init__(federation, replace(rows, clients={c: own for c, own in rows.clients.items() if c in rivals}))
        thresholds = {client: rival.threshold for client, rival in rivals.items()}
        self.rivals, self.models = rivals, Models(Predictor(federation.family, {}), 0.0, debounce, {}, thresholds)

    def scores(self, models: Models, rows: Indices, owners: NDArray[Any]) -> NDArray[Any]:
        order = np.argsort(owners, kind="stable")
        groups = np.split(order, np.flatnonzero(changes(owners[order]))[1:])
        parts = [self.rivals[int(owners[places[0]])].scores(self.rows, rows[places]) for places in groups]
        return np.asarray(np.concatenate(parts, dtype=np.float64)[np.argsort(order)])


@dataclass(frozen=True)
class Lineup:
    """The rival that each client predicts with."""

    picks: dict[int, Pick]
    debounce: Debounce = NO_DEBOUNCE

    def scorer(self, federation: Federation, rows: Encoded, rivals: dict[Pick, Rival]) -> _RivalScorer:
        own = {client: rivals[self.picks[client]] for client in rows.clients if client in self.picks}
        return _RivalScorer(federation, rows, own, self.debounce)


def _at_hand(lent: dict[Pick, Rival], pieces: tuple[TrainedRivals, ...]) -> dict[Pick, Rival]:
    return lent | {pick: rival for piece in pieces for pick, rival in piece.rivals.items()}


def alarm_counts(
    rows: Encoded, federation: Federation, lineups: dict[str, Lineup], lent: dict[Pick, Rival], *pieces: TrainedRivals
) -> dict[str, list[NDArray[np.int64]]]:
    rivals = _at_hand(lent, pieces)
    scorers = {name: lineup.scorer(federation, rows, rivals) for name, lineup in lineups.items()}
    return {name: scorer.alarm_counts(scorer.models) for name, scorer in scorers.items()}


def tested(
    rows: Encoded, federation: Federation, part: str, whole: str, lineups: dict[str, Lineup], lent: dict[Pick, Rival],
    *pieces: TrainedRivals,
) -> tuple[Scored | None, dict[str, NDArray[np.float64]]]:  # fmt: skip
    """Return the answers of the lineup named `whole`, and of every lineup only its sums."""
    rivals, answers, sums = _at_hand(lent, pieces), None, {}
    for name, lineup in lineups.items() if len(rows.part(part)[0]) else ():
        scorer = lineup.scorer(federation, rows, rivals)
        scored, at = scored_by(scorer, part, scorer.models), rows.streams.in_order(rows.part(part)[0])
        sums[name], answers = sums_by_client(federation.task, rows.y[at], scored), scored if name == whole else answers
    return answers, sums
