"""Simulated devices and their faults: how long each takes, when it is online, and which ones fail or lie."""

from collections.abc import Sequence

import numpy as np

from ..seeds import generator
from ..settings.profiles import HOURS_A_DAY
from ..settings.resolved import FaultRates

LASTING_FAULTS = ("slow_devices", "slow_links", "flip_labels", "poison")
TOOK_PART, DROPPED, LATE, REJECTED = range(4)

_HOUR = 3600.0
_DAY = HOURS_A_DAY * _HOUR
_MOMENT = 1e-3  # seconds, and more than the clock's rounding


class Faults:
    def __init__(self, rates: FaultRates, seed: int, clients: int, active: Sequence[int]) -> None:
        """Faults strike only the `active` clients, which have rows."""
        self.rates, self.seed, self.clients, self.active = rates, seed, clients, list(active)
        self.afflicted = {fault: self._pick(fault, active) for fault in LASTING_FAULTS}
        if rates.profiles:
            self.kinds = self._deal_kinds()
            self.watts = np.array([profile.power for profile in rates.profiles])[self.kinds]
            self._online_for = _HOUR * np.array([profile.hours for profile in rates.profiles])[self.kinds]
            self._wakes = generator(seed, "hours").uniform(0, _DAY, clients)

    def _pick(self, fault: str, active: Sequence[int]) -> frozenset[int]:
        if not (share := getattr(self.rates, fault)):
            return frozenset()
        order = generator(self.seed, fault).permutation(self.clients)
        return frozenset(order[np.isin(order, active)][: max(round(share * len(active)), 1)].tolist())

    def _deal_kinds(self) -> np.ndarray:
        """Return each client's place among the profiles. Each kind gets its share, as nearly as whole clients allow."""
        ends, count = np.cumsum([profile.share for profile in self.rates.profiles]), len(self.active)
        kinds, order = np.zeros(self.clients, int), generator(self.seed, "profiles").permutation(self.active)
        kinds[order] = np.searchsorted(ends / ends[-1], (np.arange(count) + 0.5) / count)
        return kinds

    def dropped(self, server_round: int, invited: Sequence[int]) -> set[int]:
        if not self.rates.dropout:
            return set()
        missing = generator(self.seed, "dropout", server_round).random(self.clients) < self.rates.dropout
        return set(np.flatnonzero(missing).tolist()).intersection(invited)

    def seconds(self, client: int, steps: int, sent_bytes: int) -> float:
        """Return how long a device would take to fetch the model, train it and send its update."""
        rates, step_seconds, bandwidth = self.rates, self.rates.step_seconds, self.rates.bandwidth
        if rates.profiles:
            profile = rates.profiles[self.kinds[client]]
            step_seconds, bandwidth = 1 / profile.speed, profile.link
        device, link = (rates.slowdown if client in self.afflicted[fault] else 1 for fault in LASTING_FAULTS[:2])
        return steps * step_seconds * device + sent_bytes / bandwidth * link

    def outcome(self, client: int, steps: int, sent_bytes: int, now: float) -> tuple[int, float]:
        """Return whether work that a device begins `now` is delivered in time, and for how long the device works."""
        seconds = self.seconds(client, steps, sent_bytes)
        if self.rates.profiles and (left := float(self._time_left(client, now))) < seconds:
            return DROPPED, max(left, 0.0)
        return LATE if 0 < self.rates.round_timeout < seconds else TOOK_PART, seconds

    def _time_left(self, clients: int | list[int], now: float) -> np.ndarray:
        """Return the seconds until they go offline, which are negative once they have."""
        online_for = self._online_for[clients]
        return np.where(online_for < _DAY, online_for - (now - self._wakes[clients]) % _DAY, np.inf)

    def online(self, now: float) -> list[int]:
        if not self.rates.profiles:
            return list(self.active)
        return [self.active[place] for place in np.flatnonzero(self._time_left(self.active, now) > _MOMENT)]

    def wait_for(self, count: int, now: float) -> float:
        """Return the seconds until `count` devices are online, or as many as there ever are."""
        if not self.rates.profiles or (present := len(self.online(now))) >= count:
            return 0.0
        sleepers = np.array(self.active)[self._online_for[self.active] < _DAY].tolist()
        comings, goings = (self._wakes[sleepers] - now) % _DAY, (self._time_left(sleepers, now) - _MOMENT) % _DAY
        waits, changes = np.concatenate([comings, goings]), np.repeat([1, -1], len(sleepers))
        order = np.argsort(waits, kind="stable")
        counts = present + np.cumsum(changes[order])
        if (enough := min(count, counts.max(initial=0))) <= present:
            return 0.0
        return float(waits[order][np.argmax(counts >= enough)]) + _MOMENT
