"""Receives clients' updates, on a worker or on the server: it times them, lets attackers strike, and folds the rest."""

import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ..seeds import generator
from ..strategies import Algorithm, Update
from ..strategies.algorithm import ScoreFn, wants_reports
from ..strategies.changes import Received, VectorLayout
from ..strategies.intake import Intake
from ..strategies.server_half import Call
from . import attacks
from .faults import DROPPED, TOOK_PART, Faults


class Cost(NamedTuple):
    steps: int
    rebalancing: int
    bytes_down: int
    bytes_up: int


@dataclass
class Collected:
    """What some of a round's clients have come to: a partial sum, and a small table."""

    intake: Intake
    visits: list[tuple[Any, ...]] = field(default_factory=list)
    """For each client: its id, its status, its simulated seconds, and then its `Cost`."""
    colluders: list[Received] = field(default_factory=list)
    """Attackers' honest updates, which wait for those of the others."""


def merged(first: Collected, *others: Collected) -> Collected:
    for other in others:
        first.intake.merge(other.intake)
        first.visits += other.visits
        first.colluders += other.colluders
    return first


def merged_elsewhere(first: Collected, *others: Collected) -> Collected:
    """What comes from another process is read-only, and a sum may merge in place."""
    return merged(copy.deepcopy(first), *others)


class Reception:
    def __init__(self, call: Call, algorithm: Algorithm, faults: Faults, score_fn: ScoreFn | None) -> None:
        self.call, self.algorithm, self.faults, self.score_fn = call, algorithm, faults, score_fn
        self.collected = Collected(Intake(copy.deepcopy(call.zero), wants_reports(algorithm)))

    @cached_property
    def layout(self) -> VectorLayout:
        return VectorLayout(self.algorithm.blank(self.call.weights))

    def take(self, client: int, update: Update | Received | str, cost: Cost, source: Any = None) -> None:
        """Take a client's update, or the cause of its failure."""
        faults, intake = self.faults, self.collected.intake
        status, seconds = faults.outcome(client, cost.steps, cost.bytes_down + cost.bytes_up, self.call.now)
        cost = cost._replace(bytes_up=0) if status == DROPPED else cost
        self.collected.visits.append((client, status, seconds, *cost))
        if status != TOOK_PART:
            return
        if isinstance(update, str):
            intake.rejected[client] = update
            return
        received = intake.screen(self.algorithm, self.layout, client, update) if isinstance(update, Update) else update
        if received is None:
            return
        received.source = source
        if client in faults.afflicted["poison"]:
            if faults.rates.attack in attacks.TOGETHER:
                self.collected.colluders.append(received.kept())
                return
            rng = generator(faults.seed, "attack", self.call.number, client)
            received = attacks.ALONE[faults.rates.attack](received, rng)
        intake.add(received, self.score_fn)

    def complete(self, *others: Collected) -> Collected:
        """Merge what was received elsewhere, and let the attackers collude."""
        collected = merged(self.collected, *others)
        for crafted in attacks.colluding(self.faults.rates.attack, collected.colluders):
            collected.intake.add(crafted, self.score_fn)
        return collected
