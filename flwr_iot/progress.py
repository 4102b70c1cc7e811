"""All that the server carries from one round to the next, besides the strategy's own state."""

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .attendance import STATUSES, Attendance
from .clients import Outcome
from .config import Config
from .judge import Verdict
from .metrics import Metrics
from .strategies.rules import RoundReport
from .strategies.updates import Weights

_ARRAYS = ("weights", "final", "attendance", "rebalancing")


@dataclass
class Progress:
    weights: Weights
    """What clients start the next round from."""
    attendance: NDArray[np.int64]
    """For each client, its rounds with each of `STATUSES`."""
    rebalancing: NDArray[np.int64]
    """For each client, its rounds with each `Outcome`."""
    final: Weights | None = None
    """What the run ends with if it ends now."""
    final_round: int = 0
    threshold: float = 0.0
    rounds: int = 0
    latest: Metrics = field(default_factory=dict)
    best_rank: list[float] = field(default_factory=list)
    best_round: int = 0
    unchanged_rounds: int = 0
    hopeless_rounds: int = 0

    @classmethod
    def start(cls, weights: Weights, clients: int) -> "Progress":
        return cls(weights, np.zeros((clients, len(STATUSES)), np.int64), np.zeros((clients, len(Outcome)), np.int64))

    def is_over(self, config: Config) -> bool:
        stale = config.patience is not None and self.best_round > 0 and self.rounds - self.best_round >= config.patience
        return stale or self.rounds >= (config.rounds or 0)

    def accept(self, number: int, served: Weights, verdict: Verdict, keep_best: bool) -> None:
        self.latest = verdict.metrics
        if list(verdict.rank) > self.best_rank:
            self.best_rank, self.best_round = list(verdict.rank), number
        if self.best_round == number or not keep_best:
            self.final, self.final_round, self.threshold = served, number, verdict.threshold

    def count(self, number: int, attendance: Attendance, report: RoundReport) -> None:
        self.rounds = number
        self.unchanged_rounds += report.weights is None
        for client, visit in attendance.visits.items():
            self.attendance[client, STATUSES.index(visit.status)] += 1
            self.rebalancing[client, visit.rebalancing] += visit.steps > 0

    def pack(self) -> tuple[dict[str, Weights], dict[str, Any]]:
        """Return groups of arrays, and the rest as plain values."""
        groups = {
            "weights": self.weights,
            "final": self.final or {},
            "tallies": {"attendance": self.attendance, "rebalancing": self.rebalancing},
        }
        return groups, {each.name: getattr(self, each.name) for each in fields(self) if each.name not in _ARRAYS}

    @classmethod
    def unpack(cls, groups: dict[str, Weights], values: dict[str, Any]) -> "Progress":
        tallies = {name: array.copy() for name, array in groups["tallies"].items()}
        return cls(groups["weights"], tallies["attendance"], tallies["rebalancing"], groups["final"] or None, **values)
