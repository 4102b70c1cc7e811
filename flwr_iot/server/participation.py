"""What became of each client in a round."""

from collections.abc import Collection
from typing import Any

import numpy as np

from ..device.reception import Collected

STATUSES = ("took part", "dropped out", "late", "rejected")
TOOK_PART, DROPPED, LATE, REJECTED = range(4)


class Participation:
    """Columns with an entry for each client that the round asked, in client order."""

    def __init__(self, collected: Collected, dropped: Collection[int], timeout: float) -> None:
        visits = sorted([*collected.visits, *((client, False, 0.0, 0, 0, 0, 0) for client in dropped)])
        table = np.array(visits, np.float64).reshape(-1, 7).T
        self.seconds = table[2]
        self.client, late, _, self.steps, self.rebalancing, self.bytes_down, self.bytes_up = table.astype(np.int64)
        self.causes: dict[Any, str] = dict(sorted(collected.intake.rejected.items()))
        self.scores: dict[Any, float] = {}
        self.status = late * LATE
        for status, clients in ((DROPPED, dropped), (REJECTED, self.causes)):
            self.status[np.searchsorted(self.client, list(clients))] = status
        self.counts: list[int] = np.bincount(self.status, minlength=len(STATUSES)).tolist()
        # The server waits for the slowest client, or until the timeout if one never answers in time.
        waited_out = timeout and self.counts[LATE] + self.counts[DROPPED]
        self.simulated_seconds = timeout if waited_out else float(self.seconds.max(initial=0))

    def totals(self) -> dict[str, Any]:
        down, up = int(self.bytes_down.sum()), int(self.bytes_up.sum())
        return {
            "steps": int(self.steps.sum()), "bytes": down + up, "simulated_seconds": self.simulated_seconds,
            "bytes_down": down, "bytes_up": up,
        }  # fmt: skip


def last_line(cause: str) -> str:
    return cause.strip().splitlines()[-1]
