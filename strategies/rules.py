"""Algorithms that look at each update: the best local model, and any `Rule` of a user's."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from .algorithm import Algorithm, ScoreFn
from .changes import Received
from .rounds import Round, Step
from .sums import Kept, Sum, Total, mean_of
from .updates import ClientId, Weights, client_order


class Best(Algorithm):
    """Best-local as an `Algorithm`, which you can wrap. It takes the same arguments as `BestLocal`."""

    def __init__(self, score_fn: ScoreFn, top_k: int = 1) -> None:
        if not callable(score_fn):
            raise TypeError("score_fn must be a function of a list of arrays.")
        if top_k < 1:
            raise ValueError("top_k must be 1 or more.")
        self.score_fn, self.top_k = score_fn, top_k

    def zero(self, state: Weights) -> Sum:
        return Kept(best=self.top_k)

    def server_step(self, round: Round, total: Total) -> Step:
        leaders = total.updates
        chosen = leaders[0] if len(leaders) == 1 else mean_of(leaders)
        return Step(chosen.weights, winners=[update.client for update in leaders])


@dataclass
class RoundReport:
    """The outcome of a round."""

    weights: Weights | None = None
    """None where the model stays as it was."""
    winners: list[ClientId] = field(default_factory=list)
    scores: dict[ClientId, tuple[float, ...]] = field(default_factory=dict)
    rejected: dict[ClientId, str] = field(default_factory=dict)
    served: Weights | None = None
    """The model to predict with, where that is not the one that clients start from."""

    @classmethod
    def of(cls, step: Step, scores: dict[ClientId, tuple[float, ...]], rejected: dict[ClientId, str]) -> "RoundReport":
        in_order = {client: scores[client] for client in sorted(scores, key=client_order)}
        return cls(step.weights, step.winners, in_order, rejected, step.served)


class Rule(Protocol):
    """A method that changes the server alone."""

    state: Weights
    """All that the rule carries from round to round."""

    def combine(self, updates: Iterable[Received]) -> RoundReport:
        """Return the next model, from the valid updates in client order. Each has `client`, `weights` and `rows`."""


class Ruled(Algorithm):
    """A `Rule` as an algorithm."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule

    def init(self, weights: Weights) -> Weights:
        return dict(self.rule.state)

    def zero(self, state: Weights) -> Sum:
        return Kept()

    def server_step(self, round: Round, total: Total) -> Step:
        self.rule.state = dict(round.state)
        report = self.rule.combine(total.updates)
        return Step(report.weights, dict(self.rule.state), served=report.served, winners=report.winners)
