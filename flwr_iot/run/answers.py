"""The rows on which a model is judged, and what it answers there."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..datasets.audit import seen_in_training
from ..datasets.streams import Indices, Mask
from ..tasks import Task
from ..tasks.alarms import DEBOUNCES, NO_DEBOUNCE, Debounce, choose_debounce, debounced
from ..tasks.metrics import Metrics
from .arms import Questions
from .setup import Setup


@dataclass(frozen=True)
class Answers:
    """For each test row, in the order of the devices' streams."""

    rows: Indices
    client: NDArray[np.intp]
    breaks: Mask
    """Where a row does not follow straight on from the one before."""
    unseen: Mask
    y: NDArray[np.float64]
    scores: NDArray[Any]
    thresholds: NDArray[np.float64]
    predicted: NDArray[Any]
    trivial: NDArray[Any]
    """The prediction of a model that looks at no feature."""
    own_trivial: NDArray[Any]
    """The same, by one that knows the device."""

    @classmethod
    def joined(cls, parts: list["Answers"]) -> "Answers":
        return cls(*(np.concatenate([getattr(part, each.name) for part in parts]) for each in fields(cls)))

    def measure(self, task: Task, places: Any = slice(None), ranked: bool = True) -> Metrics:
        scores = self.scores[places] if ranked else None
        if scores is not None and np.ptp(self.thresholds):  # several models' scores rank together by their margins
            scores = scores - self.thresholds[places]
        return task.measure(self.y[places], self.predicted[places], scores)


@dataclass(frozen=True)
class Exam:
    task: Task
    questions: Questions
    """The test rows, and for a detector with history also the validation rows and those just before either."""
    breaks: Mask
    y: NDArray[np.float64]
    validates: Mask
    tests: Mask
    known: dict[str, NDArray[Any]]
    """The parts of `Answers` that no model changes."""

    @classmethod
    def of(cls, setup: Setup) -> "Exam":
        task, streams, split, y = setup.task, setup.plan.streams, setup.split, setup.data.y
        test = rows = streams.in_order(setup.final_rows)
        debounces = (
            task.raises_alarms and task.with_history and setup.settings.config.split not in ("random", "grouped")
        )
        if debounces:
            rows = streams.with_rows_before(np.union1d(test, split.global_test), DEBOUNCES[-1][1] - 1)
        owner = np.full(len(y), -1)
        for client, data in enumerate(setup.clients):
            owner[data.validation], owner[data.test] = client, client
        owned = np.flatnonzero(owner[rows] >= 0)
        owners = owner[rows][owned[np.searchsorted(owned, np.arange(len(rows)))]]  # history goes with the next row

        def guess(train: Indices, own: bool) -> Any:
            labelled = y[train][~np.isnan(y[train])] if task.supervised else np.ones(1)
            return task.decide(task.trivial(labelled, own)[None], 0.0)[0]

        fleets = guess(split.train, own=True)
        named = setup.data.owners is not None
        own_guesses = np.array([guess(c.train, own=True) if named and len(c.train) else fleets for c in setup.clients])
        known = {
            "rows": test, "client": owner[test], "breaks": streams.breaks(test), "y": y[test],
            "unseen": ~seen_in_training(setup.data, split.train, test),
            "trivial": np.full(len(test), guess(split.train, own=False)), "own_trivial": own_guesses[owner[test]],
        }  # fmt: skip
        validates = np.isin(rows, split.global_test) if debounces else np.zeros(len(rows), bool)
        questions = Questions(rows, owners, setup.clients)
        return cls(task, questions, streams.breaks(rows), y[rows], validates, np.isin(rows, test), known)

    def debounce(self, scores: NDArray[Any], thresholds: Any) -> Debounce:
        if not self.validates.any():
            return NO_DEBOUNCE
        y = self.y if self.task.supervised else np.zeros(len(self.y))
        return choose_debounce(y, self.task.decide(scores, thresholds), self.breaks, self.validates)

    def answers(self, scores: NDArray[Any], thresholds: NDArray[Any], rule: Debounce | None = None) -> Answers:
        predicted = debounced(
            self.task.decide(scores, thresholds), self.breaks, rule or self.debounce(scores, thresholds)
        )
        tests = self.tests
        return Answers(**self.known, scores=scores[tests], thresholds=thresholds[tests], predicted=predicted[tests])
