"""What became of each client in a round."""

from collections.abc import Collection, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from ..device.faults import DROPPED, LATE, REJECTED, Faults
from ..device.reception import Collected

STATUSES = ("took part", "dropped out", "late", "rejected")

Visit = tuple[Any, ...]
"""As in `Collected.visits`."""
CLIENT, STATUS, SECONDS = range(3)
_COLUMNS = 7


def visits_of(collected: Collected, dropped: Collection[int]) -> list[Visit]:
    """Return a visit for each client that was asked, with its final status."""
    visits, rejected = collected.visits, collected.intake.rejected
    if rejected:
        visits = [(client, REJECTED if client in rejected else status, *rest) for client, status, *rest in visits]
    return [*visits, *((client, DROPPED, 0.0, 0, 0, 0, 0) for client in dropped)]


def seconds_waited(visits: Sequence[Visit], timeout: float) -> float:
    """The server waits for the slowest client, or until the timeout if one never answers in time."""
    if timeout and any(visit[STATUS] in (DROPPED, LATE) for visit in visits):
        return timeout
    return float(max(map(itemgetter(SECONDS), visits), default=0))


class Participation:
    """Columns with an entry for each time that the server heard of a client in this round, in client order."""

    def __init__(
        self, visits: Sequence[Visit], causes: Mapping[Any, str], seconds: float, faults: Faults, *labels: str
    ) -> None:
        """`labels` name any whole numbers that a policy has added to each visit."""
        table = np.array(sorted(visits, key=itemgetter(CLIENT)), np.float64).reshape(-1, _COLUMNS + len(labels)).T
        whole, self.seconds, self.simulated_seconds = table.astype(np.int64), table[SECONDS], seconds
        self.client, self.status, _, self.steps, self.rebalancing, self.bytes_down, self.bytes_up = whole[:_COLUMNS]
        self.more: dict[str, Any] = dict(zip(labels, whole[_COLUMNS:], strict=True))
        if faults.rates.profiles:
            self.more["joules"] = faults.watts[self.client] * self.seconds
        self.causes: dict[Any, str] = dict(sorted(causes.items()))
        self.scores: dict[Any, float] = {}
        self.counts: list[int] = np.bincount(self.status, minlength=len(STATUSES)).tolist()
        self._tier: tuple[int, int, float] | None = None

    def add_tier(self, bytes_down: int, bytes_up: int, seconds: float) -> None:
        """Count what passed between the edges and the server, and how long the server waited for that."""
        self._tier = bytes_down, bytes_up, seconds

    def totals(self) -> dict[str, Any]:
        cloud_down, cloud_up, cloud_seconds = self._tier or (0, 0, 0.0)
        down, up = int(self.bytes_down.sum()) + cloud_down, int(self.bytes_up.sum()) + cloud_up
        totals = {
            "steps": int(self.steps.sum()), "bytes": down + up, "simulated_seconds": self.simulated_seconds,
            "bytes_down": down, "bytes_up": up,
        }  # fmt: skip
        if "joules" in self.more:
            totals["joules"] = float(self.more["joules"].sum())
        if self._tier:
            totals |= {
                "edge_bytes": down + up - cloud_down - cloud_up, "cloud_bytes": cloud_down + cloud_up,
                "edge_seconds": self.simulated_seconds - cloud_seconds, "cloud_seconds": cloud_seconds,
            }  # fmt: skip
        return totals


def last_line(cause: str) -> str:
    return cause.strip().splitlines()[-1]
