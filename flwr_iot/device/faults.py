"""Simulated device faults. Time here is virtual, so a slow device costs no real time."""

from collections.abc import Sequence

import numpy as np

from ..seeds import generator
from ..settings.resolved import FaultRates

LASTING_FAULTS = ("slow_devices", "slow_links", "flip_labels", "poison")


class Faults:
    def __init__(self, rates: FaultRates, seed: int, clients: int, active: Sequence[int]) -> None:
        """Faults strike only the `active` clients, which have rows."""
        self.rates, self.seed, self.clients = rates, seed, clients
        self.afflicted = {fault: self._pick(fault, active) for fault in LASTING_FAULTS}

    def _pick(self, fault: str, active: Sequence[int]) -> frozenset[int]:
        if not (share := getattr(self.rates, fault)):
            return frozenset()
        order = generator(self.seed, fault).permutation(self.clients)
        return frozenset(order[np.isin(order, active)][: max(round(share * len(active)), 1)].tolist())

    def dropped(self, server_round: int, invited: Sequence[int]) -> set[int]:
        if not self.rates.dropout:
            return set()
        missing = generator(self.seed, "dropout", server_round).random(self.clients) < self.rates.dropout
        return set(np.flatnonzero(missing).tolist()).intersection(invited)

    def seconds(self, client: int, steps: int, sent_bytes: int) -> float:
        """Return how long a device would take to fetch the model, train it and send its update."""
        rates = self.rates
        device, link = (rates.slowdown if client in self.afflicted[fault] else 1 for fault in LASTING_FAULTS[:2])
        return steps * rates.step_seconds * device + sent_bytes / rates.bandwidth * link
