"""All that the server carries from one round to the next."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from ..clients import Outcome
from ..settings.resolved import Schedule
from ..strategies import Served
from ..strategies.updates import Weights
from ..tasks.metrics import Metrics
from ..tasks.sums import Evaluation
from .clock import VirtualClock
from .participation import STATUSES, Participation

_GROUPS = ("weights", "tallies", "final", "published")


@dataclass
class ServerState:
    weights: Weights
    """What clients start the next round from."""
    tallies: Weights
    """For each client: its rounds by status and by rebalancing outcome, and the weight that it lost to bounds."""
    final: Weights = field(default_factory=dict)
    """What the run ends with if it ends now."""
    final_round: int = 0
    threshold: float = 0.0
    rounds: int = 0
    latest: Metrics = field(default_factory=dict)
    best_rank: list[float] = field(default_factory=list)
    best_round: int = 0
    unchanged_rounds: int = 0
    hopeless_rounds: int = 0
    used_by_final: list[tuple[int, int]] = field(default_factory=list)
    """Each client with a state, and its last round that went into `final`."""
    published: Weights = field(default_factory=dict)
    """What the algorithm let clients see of its state when `final` was made."""
    clock: VirtualClock = field(default_factory=VirtualClock)
    personal_metrics: Metrics = field(default_factory=dict)
    """Once the run is over: the validation scores with the clients' own models, if they have any."""

    @classmethod
    def start(cls, weights: Weights, clients: int) -> "ServerState":
        widths = {"attendance": len(STATUSES), "rebalancing": len(Outcome)}
        tallies = {name: np.zeros((clients, width), np.int64) for name, width in widths.items()}
        return cls(weights, tallies | {"held_back": np.zeros(clients)})

    def is_over(self, schedule: Schedule) -> bool:
        stale = self.best_round > 0 and 0 < schedule.patience <= self.rounds - self.best_round
        return stale or self.rounds >= schedule.rounds

    def accept(self, number: int, served: Served, evaluation: Evaluation, keep_best: bool, used: Any) -> None:
        self.latest = evaluation.metrics
        if evaluation.telling and list(evaluation.rank) > self.best_rank:
            self.best_rank, self.best_round = list(evaluation.rank), number
        elif not self.best_rank:  # until some rows can tell models apart, the latest is the best
            self.best_round = number
        if self.best_round == number or not keep_best:
            self.final, self.final_round, self.threshold = dict(served), number, evaluation.threshold
            self.used_by_final, self.published = sorted(used.items()), served.published

    def count(self, number: int, participation: Participation, updated: bool, kept: Mapping[Any, float]) -> None:
        self.rounds, self.unchanged_rounds = number, self.unchanged_rounds + (not updated)
        np.add.at(self.tallies["attendance"], (participation.client, participation.status), 1)
        trained = (participation.steps > 0).astype(np.int64)
        np.add.at(self.tallies["rebalancing"], (participation.client, participation.rebalancing), trained)
        self.tallies["held_back"][list(kept)] += 1 - np.array(list(kept.values()))

    def pack(self) -> tuple[dict[str, Weights], dict[str, Any]]:
        """Return groups of arrays, and the rest as plain values."""
        held = {each.name: getattr(self, each.name) for each in fields(self)}
        under_way, held["clock"] = self.clock.pack()
        return {name: held.pop(name) for name in _GROUPS} | {"under_way": under_way}, held

    @classmethod
    def unpack(cls, groups: dict[str, Weights], values: dict[str, Any]) -> "ServerState":
        held: dict[str, Any] = {name: groups.get(name, {}) for name in _GROUPS}
        held["clock"] = VirtualClock.unpack(groups.get("under_way", {}), values.get("clock", {}))
        return cls(**values | held)
