"""Takes in a round's updates: it leaves out the invalid ones, scores the rest if asked, and adds them up."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .algorithm import Algorithm, ScoreFn
from .changes import Received, VectorLayout
from .rounds import Report
from .sums import Sum
from .updates import BadReplyError, ClientId, Update, Weights, checked_count, finite_numbers


@dataclass
class Intake:
    """What some of a round's clients have sent. Intakes of other clients merge into it."""

    sum: Sum
    keeps_reports: bool = False
    accepted: list[ClientId] = field(default_factory=list)
    rejected: dict[ClientId, str] = field(default_factory=dict)
    scores: dict[ClientId, tuple[float, ...]] = field(default_factory=dict)
    reports: dict[ClientId, Report] = field(default_factory=dict)
    versions: dict[ClientId, int] = field(default_factory=dict)
    """The round in which a client made its update, where that is not the round that takes it in."""

    def screen(self, algorithm: Algorithm, layout: VectorLayout, client: ClientId, update: Update) -> Received | None:
        try:
            checked_count(update.rows)
            return algorithm.receive(client, update, layout)
        except BadReplyError as error:
            self.rejected[client] = str(error)
            return None

    def add(self, update: Received, score_fn: ScoreFn | None) -> None:
        try:
            _check_finite(update)
            if score_fn:
                update.score = self.scores[update.client] = update.score or _score(score_fn, update.weights)
        except BadReplyError as error:
            self.rejected[update.client] = str(error)
            return
        self.sum.add(update)
        self.accepted.append(update.client)
        if self.keeps_reports:
            self.reports[update.client] = Report(0.0, update.rows, finite_numbers(update.metrics))

    def merge(self, other: "Intake") -> None:
        self.sum.merge(other.sum)
        self.accepted += other.accepted
        self.rejected |= other.rejected
        self.scores |= other.scores
        self.reports |= other.reports


def _check_finite(update: Received) -> None:
    if math.isfinite(update.length):
        return
    for key, array in update.payload.arrays.items():
        if not np.isfinite(array).all():
            raise BadReplyError(f"array {key!r} holds NaN or infinity")
    raise BadReplyError("its change is so long that its length is NaN or infinity")


def _score(score_fn: ScoreFn, weights: Weights) -> tuple[float, ...]:
    try:
        result: Any = score_fn([array.copy() for array in weights.values()])
        values = tuple(map(float, result if isinstance(result, tuple | list) else [result]))
        if not values or any(map(math.isnan, values)):
            raise ValueError(f"the score is {result!r}")
    except Exception as error:  # a model that breaks the user's function must not end the run
        raise BadReplyError(f"its model could not be scored: {type(error).__name__}: {error}") from None
    return values
