"""Gives each row its own device's past, as running means that take the same memory whatever the window."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from .streams import Mask

Floats = NDArray[np.float64]

MEANS = 3
COLUMNS = ("level", "recent change", "slow change", "spread")
"""What history adds for each reading. All readings' levels come first, and so on; one last column says how young the
stream is, and so how little its changes can tell."""
MEMORY = 2 * MEANS + 1
"""Numbers that a device carries for each reading: each mean's sum, each mean's weight, and the spread's sum."""
FAINT = 1e-3
"""The weight of a row's own reading in its means, which only counts where there is no past yet."""
YOUTH = 4.0

_SHARES_OF_THE_WINDOW = (1 / 9, 1 / 3, 1)
_CELLS_AT_ONCE = 1 << 17
_CHUNK = 32


class History(BaseModel):
    """Each reading, in deviations from its mean and held within `limit`, has exponential means over three spans.

    With `sums`, `weights` and `spread` as they stand before a row, whose reading is `z`:

        means = (sums + FAINT * z) / (weights + FAINT)
        columns = means[0], gain * (means[0] - means[1]), gain * (means[1] - means[2]), spread / (weights[1] + FAINT)
        youth = YOUTH * (1 - the largest of the readings' weights[2])

    After it, unless the reading is missing, `sums` move towards `z` by `rates`, `weights` towards 1, and `spread`
    towards `abs(z - means[1])` by `rates[1]`. A missing reading has `z` 0, and moves all of them towards 0.
    """

    window: int
    limit: float = 10.0
    settled: bool = False
    """Whether a stream starts as if it had always stood at the mean, with `weights` of 1, and not at its first row."""
    pause: float = 0.0
    """History restarts after a longer silence, in the unit of the table's time. With 0, it never does."""

    @property
    def rates(self) -> list[float]:
        return [2 / (max(1.0, share * self.window) + 1) for share in _SHARES_OF_THE_WINDOW]

    @property
    def gain(self) -> float:
        """Longer means differ less, and the network learns little from a small input."""
        return float(self.window**0.5 / 2.5)

    @staticmethod
    def width(readings: int) -> int:
        return len(COLUMNS) * readings + 1

    def middle_means(self, columns: NDArray[Any]) -> NDArray[Any]:
        """Return the means of the middle span that some rows' history was made of."""
        level, recent_change = np.split(columns[:, :-1], len(COLUMNS), axis=1)[:2]
        return np.asarray(level - recent_change / self.gain)

    def fresh(self, readings: int) -> Floats:
        memory = np.zeros((MEMORY, readings))
        memory[MEANS : 2 * MEANS] = self.settled
        return memory

    def columns(self, z: Floats, starts: Mask, memories: Floats | None = None) -> tuple[NDArray[np.float32], Floats]:
        """Return the history of rows in the order of their streams, and each stream's memory after its last row.

        `z` has NaN for a missing reading. `memories` holds one for each start, by default a fresh one.
        """
        count, readings = z.shape
        stream = np.cumsum(starts) - 1
        fresh = np.broadcast_to(self.fresh(readings), (stream[-1] + 1, MEMORY, readings))
        memories, columns = np.array(fresh if memories is None else memories), []
        at_once = max(1, _CELLS_AT_ONCE // readings // _CHUNK) * _CHUNK
        for top in range(0, count, at_once):
            rows = slice(top, top + at_once)
            own = slice(stream[top], stream[rows][-1] + 1)
            block, memories[own] = self._block(z[rows], np.append(True, starts[rows][1:]), memories[own])
            columns.append(block)
        return np.concatenate(columns), memories

    def _block(self, z: Floats, starts: Mask, memories: Floats) -> tuple[NDArray[np.float32], Floats]:
        present, ends = ~np.isnan(z), np.append(starts[1:], True)
        z, after = np.clip(np.where(present, z, 0), -self.limit, self.limit), np.empty_like(memories)

        def running(towards: NDArray[Any], rate: float, slot: int) -> Floats:
            added = np.roll(rate * towards, 1, axis=0)
            added[starts] = memories[:, slot, : added.shape[1]]
            before = _scan(np.where(starts, 0, 1 - rate), added)
            after[:, slot] = (1 - rate) * before[ends] + rate * towards[ends]
            return before

        alike = present.all() and not np.ptp(memories[:, MEANS : 2 * MEANS], axis=2).any()
        counted = present[:, :1] if alike else present  # with no gaps, one column of weights serves all
        weights = [running(counted, rate, MEANS + slot) + FAINT for slot, rate in enumerate(self.rates)]
        means = [(running(z, rate, slot) + FAINT * z) / weights[slot] for slot, rate in enumerate(self.rates)]
        spread = running(np.abs(z - means[1]) * present, self.rates[1], 2 * MEANS) / weights[1]
        moves = [self.gain * (quick - slow) for quick, slow in pairwise(means)]
        youth = YOUTH * (1 + FAINT - weights[2].max(axis=1, keepdims=True))
        return np.concatenate([means[0], *moves, spread, youth], axis=1, dtype=np.float32), after


def _scan(kept: NDArray[Any], added: Floats) -> Floats:
    """Return `total[t] = kept[t] * total[t - 1] + added[t]`, from short chunks that are worked out side by side."""
    count, spare = len(added), -len(added) % _CHUNK
    totals = np.pad(added, ((0, spare), (0, 0))).reshape(-1, _CHUNK, added.shape[1]).swapaxes(0, 1).copy()
    keeps = np.pad(kept, (0, spare)).reshape(-1, _CHUNK).T[:, :, None]
    for step in range(1, _CHUNK):
        totals[step] += keeps[step] * totals[step - 1]
    if count > _CHUNK:
        through = np.cumprod(keeps, axis=0)
        totals[:, 1:] += through[:, 1:] * _scan(through[-1, :, 0], totals[-1])[:-1]
    return totals.swapaxes(0, 1).reshape(-1, added.shape[1])[:count]
