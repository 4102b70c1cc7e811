"""A simulation's virtual clock. It moves from one event to the next, so a slow device costs no real time."""

import heapq
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..strategies.changes import Vector
from ..strategies.updates import Weights


class Arrival(NamedTuple):
    """The moment at which the server hears of a client. Those of one moment come oldest first, and then by client."""

    time: float
    version: int
    """The round whose model it started from."""
    client: int
    visit: tuple[Any, ...]
    """As in `Collected.visits`."""
    cause: str | None
    """Why its update was rejected."""
    rows: float = 0
    metrics: dict[str, float] = {}  # noqa: RUF012
    score: tuple[float, ...] = ()
    change: Vector | None = None
    """Its update, if that can be used."""


@dataclass
class VirtualClock:
    now: float = 0.0
    under_way: list[Arrival] = field(default_factory=list)
    """The updates that have yet to arrive, as a heap."""

    def expect(self, arrival: Arrival) -> None:
        heapq.heappush(self.under_way, arrival)

    def next_arrival(self) -> Arrival:
        arrival = heapq.heappop(self.under_way)
        self.now = max(self.now, arrival.time)
        return arrival

    def pack(self) -> tuple[Weights, dict[str, Any]]:
        """Return the updates under way by client, and the rest as plain values."""
        changes = {str(each.client): each.change for each in self.under_way if each.change is not None}
        without_changes = [each[:-1] for each in self.under_way]
        return changes, {"now": self.now, "under_way": without_changes}

    @classmethod
    def unpack(cls, changes: Weights, values: dict[str, Any]) -> "VirtualClock":
        arrivals = [Arrival(*each) for each in values.get("under_way", ())]
        return cls(
            values.get("now", 0.0),
            [each._replace(score=tuple(each.score), change=changes.get(str(each.client))) for each in arrivals],
        )
