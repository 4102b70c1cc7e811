"""Tells which of the rows that arrive in pieces were sent before, and which come late."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .streams import Indices, Mask

REMEMBERED = 256
"""So many of a device's latest rows are known when they come again."""


@dataclass
class Arrived:
    """One device's rows so far."""

    first: float
    latest: float
    recent: dict[int, float] = field(default_factory=dict)
    """The time of each remembered row by its fingerprint, in the order of their coming."""

    def is_repeat(self, fingerprint: int, moment: float) -> bool:
        """A row from a time that is no longer remembered is taken for one, as when a whole log is sent again."""
        if fingerprint in self.recent:
            return True
        has_forgotten = len(self.recent) == REMEMBERED
        return has_forgotten and self.first <= moment < self.latest and moment < min(self.recent.values())

    def add(self, fingerprint: int, moment: float) -> None:
        self.recent[fingerprint], self.latest = moment, max(self.latest, moment)
        if len(self.recent) > REMEMBERED:
            del self.recent[next(iter(self.recent))]


def sift(
    devices: dict[str, Arrived], names: list[str], moments: NDArray[Any], values: NDArray[Any], order: Indices
) -> tuple[Mask, Mask]:
    """Take the rows in `order`, each of the device that `names` gives. Return which are repeats, and which are late."""
    repeats, late = np.zeros((2, len(order)), bool)
    # NaN and zero each have more than one pattern of bits.
    contents = np.ascontiguousarray(np.column_stack([moments, np.nan_to_num(values, nan=np.inf)]) + 0.0)
    times = moments.tolist()
    for row in order.tolist():
        name, moment = names[row], times[row]
        fingerprint = int.from_bytes(hashlib.blake2b(contents[row].data, digest_size=7).digest())
        if (arrived := devices.get(name)) is None:
            arrived = devices[name] = Arrived(moment, moment)
        if arrived.is_repeat(fingerprint, moment):
            repeats[row] = True
        else:
            late[row] = moment < arrived.latest
            arrived.add(fingerprint, moment)
    return repeats, late
