"""Takes in a round's updates: it leaves out the invalid ones, scores the rest if asked, and adds them up."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .algorithm import Algorithm, Round, ScoreFn, Step
from .changes import Layout, Received
from .sums import Sum, Total
from .updates import BadReplyError, ClientId, Update, Weights, checked_count


@dataclass
class Intake:
    """What some of a round's clients have sent. Intakes of other clients merge into it."""

    sum: Sum
    accepted: int = 0
    rejected: dict[ClientId, str] = field(default_factory=dict)
    scores: dict[ClientId, tuple[float, ...]] = field(default_factory=dict)

    def screen(self, algorithm: Algorithm, layout: Layout, client: ClientId, update: Update) -> Received | None:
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
        self.accepted += 1

    def merge(self, other: "Intake") -> None:
        self.sum.merge(other.sum)
        self.accepted += other.accepted
        self.rejected |= other.rejected
        self.scores |= other.scores

    def close(self, algorithm: Algorithm, layout: Layout, round: Round, min_updates: int) -> tuple[Step, Total | None]:
        """Take the server's step. With too few updates, the model and the state stay as they were."""
        if algorithm.chance is None and self.accepted < max(1, min_updates):
            return Step(None, round.state), None
        total = self.sum.finish(layout, round.rng)
        return algorithm.server_step(round, total), total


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
