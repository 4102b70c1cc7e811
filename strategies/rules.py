"""How a round's updates become the next model, on NumPy alone. Both of Flower's APIs call these."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .optimizers import ServerOptimizer
from .updates import LOG, ClientId, TooFewUpdatesError, Update, Updates, Weights, client_order, like

ScoreFn: TypeAlias = Callable[[list[NDArray[Any]]], float | tuple[float, ...]]

_SMOOTH = "smooth/"


@dataclass
class RoundReport:
    """What a round came to."""

    weights: Weights | None = None
    """None where the model stays as it was."""
    winners: list[ClientId] = field(default_factory=list)
    scores: dict[ClientId, tuple[float, ...]] = field(default_factory=dict)
    rejected: dict[ClientId, str] = field(default_factory=dict)
    served: Weights | None = None
    """The model to predict with, where that is not the one that clients start from."""


class Rule(Protocol):
    state: Weights
    """All that the rule carries from round to round."""

    def combine(self, updates: Updates) -> RoundReport: ...


def run_rule(rule: Rule, updates: Updates, server_round: int) -> RoundReport:
    try:
        report = rule.combine(updates)
    except TooFewUpdatesError as error:
        LOG.warning("Round %s leaves the model as it was: %s.", server_round, error)
        report = RoundReport()
    report.rejected = updates.rejected
    return report


def weighted_mean(updates: Iterable[Update]) -> tuple[Weights, Weights]:
    """Fold updates into their mean by rows. Return it in float64, and in the updates' own types."""
    sums: Weights = {}
    total = 0.0
    for update in updates:
        total += update.rows
        for key, array in update.weights.items():
            term = np.multiply(array, update.rows, dtype=np.float64)
            if key in sums:
                sums[key] += term
            else:
                sums[key] = np.asarray(term)
    mean = {key: np.asarray(array / total) for key, array in sums.items()}
    return mean, {key: like(update.weights[key], array) for key, array in mean.items()}


def trainable(weights: Weights) -> list[str]:
    """Return the arrays that a server step may move. A step past the mean could make a variance negative."""
    return [
        key
        for key, array in weights.items()
        if array.dtype.kind == "f" and not key.endswith(("running_mean", "running_var"))
    ]


class Average:
    """The mean of the updates by rows, followed by a server optimiser if one is given."""

    def __init__(self, optimizer: ServerOptimizer | None = None) -> None:
        self.optimizer = optimizer
        self.state: Weights = {}

    def combine(self, updates: Updates) -> RoundReport:
        mean, weights = weighted_mean(updates)
        if self.optimizer is None or not updates.current:
            return RoundReport(weights)
        count = int(self.state.get("count", 0)) + 1
        state: Weights = {"count": np.asarray(count)}
        for key in trainable(weights):
            current = updates.current[key]
            moments = {name.partition("/")[0]: old for name, old in self.state.items() if name.partition("/")[2] == key}
            step, moved = self.optimizer.step(mean[key] - current, moments, count)
            weights[key] = like(current, np.asarray(current + step))
            state |= {f"{name}/{key}": np.asarray(moment) for name, moment in moved.items()}
        self.state = state
        return RoundReport(weights)


class Smoothed:
    """Clients train from `rule`'s model, and predictions come from its running mean over the rounds."""

    def __init__(self, rule: Rule, memory: float) -> None:
        self.rule, self.memory = rule, memory
        self.state: Weights = {}

    def combine(self, updates: Updates) -> RoundReport:
        self.rule.state = {key: array for key, array in self.state.items() if not key.startswith(_SMOOTH)}
        report = self.rule.combine(updates)
        served = dict(report.weights or {})
        for key in trainable(served):
            earlier = self.state.get(_SMOOTH + key, served[key])
            served[key] = like(served[key], np.asarray(self.memory * earlier + (1 - self.memory) * served[key]))
        self.state = self.rule.state | {_SMOOTH + key: array for key, array in served.items()}
        return replace(report, served=served)


class Best:
    """The local model with the highest score, or the mean by rows of the `top_k` highest."""

    def __init__(self, score_fn: ScoreFn, top_k: int = 1) -> None:
        if not callable(score_fn):
            raise TypeError("score_fn must be a function of a list of arrays.")
        if top_k < 1:
            raise ValueError("top_k must be 1 or more.")
        self.score_fn, self.top_k = score_fn, top_k
        self.state: Weights = {}

    def combine(self, updates: Updates) -> RoundReport:
        scores: dict[ClientId, tuple[float, ...]] = {}
        leaders: list[Update] = []
        for update in updates:
            try:
                scores[update.client] = score(self.score_fn, update.weights)
            except Exception as error:  # a model that breaks the user's function must not end the run
                updates.reject(update.client, f"its model could not be scored: {type(error).__name__}: {error}")
                continue
            # The sort is stable and updates come in client order, so a tie goes to the lowest id.
            leaders = sorted([*leaders, update], key=lambda each: scores[each.client], reverse=True)[: self.top_k]
        in_order = sorted(leaders, key=lambda update: client_order(update.client))
        weights = leaders[0].weights if len(leaders) == 1 else weighted_mean(in_order)[1]
        return RoundReport(weights, [update.client for update in leaders], scores)


def score(score_fn: ScoreFn, weights: Weights) -> tuple[float, ...]:
    result = score_fn([array.copy() for array in weights.values()])
    values = tuple(map(float, result if isinstance(result, tuple | list) else [result]))
    if not values or any(map(math.isnan, values)):
        raise ValueError(f"the score is {result!r}")
    return values
