"""Flower's own strategies as algorithms: its robust rules, and any strategy of a user's."""

import math
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp import strategy as flower

from ..errors import RunFailedError
from ..strategies import Algorithm, AlgorithmStrategy, Kept, Round, Step, Total, Update, Wrapper
from ..strategies.changes import Received
from ..strategies.records import ROWS_KEY, to_content, to_record, to_weights
from ..strategies.sums import Sum
from ..strategies.updates import Weights, finite_numbers, like, split_off

OWN = "strategy:"
SCORES = "scores"
"""In a total's notes: the scores that a user's strategy gave the clients' models."""


def _as_reply(update: Received) -> Message:
    """Return the reply that Flower delivered, or one like it, with the update as it stands after screening."""
    if update.source is None:
        asked = Message(RecordDict(), int(update.client), "train")
        return Message(to_content(Update(update.weights, update.rows)), reply_to=asked)
    reply: Message = update.source
    (key,), (metrics,) = reply.content.array_records, reply.content.metric_records.values()
    reply.content[key] = to_record(update.weights)
    if metrics[ROWS_KEY] != update.rows:
        metrics[ROWS_KEY] = update.rows
    return reply


def _aggregate(strategy: flower.Strategy, name: str, round: Round, total: Total) -> Step:
    try:
        record, metrics = strategy.aggregate_train(round.number, list(map(_as_reply, total.updates)))
    except Exception:  # Flower's code or the user's
        raise RunFailedError(f"{name} failed in round {round.number}: {traceback.format_exc()}") from None
    new = None if record is None else to_weights(record)
    if new and {key: a.shape for key, a in new.items()} != {key: a.shape for key, a in round.weights.items()}:
        raise RunFailedError(f"{name} returned arrays whose names or shapes are not the model's.")
    weights = new and {key: like(old, new[key]) for key, old in round.weights.items()}
    return Step(weights or None, metrics=finite_numbers(metrics or {}))


class Robust(Algorithm):
    """One of Flower's rules, told to expect the share `distrust` of a round's updates to be bad, rounded up."""

    def __init__(self, make: Callable[[int, int], flower.Strategy], distrust: float) -> None:
        self.make, self.distrust = make, distrust

    def zero(self, state: Weights) -> Sum:
        return Kept()

    def server_step(self, round: Round, total: Total) -> Step:
        count = len(total.updates)
        bad = min(math.ceil(self.distrust * count - 1e-9), (count - 1) // 2)  # always a minority
        strategy = self.make(bad, count)
        return replace(_aggregate(strategy, type(strategy).__name__, round, total), metrics={})


def median() -> Algorithm:
    return Robust(lambda bad, count: flower.FedMedian(), 0)


def trimmed_mean(distrust: float) -> Algorithm:
    # Flower rounds the number to cut down.
    return Robust(lambda bad, count: flower.FedTrimmedAvg(beta=(bad + 0.25) / count), distrust)


def krum(distrust: float) -> Algorithm:
    return Robust(lambda bad, count: flower.Krum(num_malicious_nodes=bad), distrust)


class FlowerStrategy(Algorithm):
    """A user's strategy, which writes its own messages and keeps its own state."""

    def __init__(self, strategy: flower.Strategy, name: str) -> None:
        self.strategy, self.name = strategy, name

    @property
    def resumable(self) -> bool:
        return hasattr(self.strategy, "load_state_dict")

    def check_wrapper(self, outer: Wrapper) -> None:
        # The strategy does its own sampling, so only a wrapper's sum can reach what is within it.
        if isinstance(self.strategy, AlgorithmStrategy) and type(outer).zero is not Wrapper.zero:
            self.strategy.algorithm.check_wrapper(outer)

    def init(self, weights: Weights) -> Weights:
        state: dict[str, Any] = self.strategy.state_dict() if hasattr(self.strategy, "state_dict") else {}
        return {OWN + key: np.array(array) for key, array in state.items()}

    def restore(self, state: Weights) -> None:
        """Give the strategy its own part of the server's state."""
        if hasattr(self.strategy, "load_state_dict"):
            self.strategy.load_state_dict(split_off(state, OWN)[0])

    def messages(self, action: str, number: int, weights: Weights, grid: Grid) -> list[Message]:
        return list(getattr(self.strategy, f"configure_{action}")(number, to_record(weights), ConfigRecord(), grid))

    def evaluated(self, number: int, replies: list[Message]) -> dict[str, float]:
        metrics = finite_numbers(self.strategy.aggregate_evaluate(number, replies) or {})
        return {f"evaluate_{name}": value for name, value in metrics.items()}

    def zero(self, state: Weights) -> Sum:
        return Kept()

    def server_step(self, round: Round, total: Total) -> Step:
        step = replace(_aggregate(self.strategy, self.name, round, total), state=self.init(round.weights))
        if not isinstance(self.strategy, AlgorithmStrategy):
            return step
        report = self.strategy.report
        total.notes[SCORES] = report.scores
        ours = {name: value for name, value in step.metrics.items() if name not in ("accepted", "rejected", "winner")}
        return replace(step, served=report.served, winners=report.winners, metrics=ours)
