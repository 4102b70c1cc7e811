"""Lays each stream's readings out step by step, so that a gap or another rate shifts no lag."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .streams import Indices, Mask

Floats = NDArray[np.float64]

EARLY = 0.6
"""A reading belongs to a step from this share of a step before it. Few devices log near that edge."""
LATEST_STEP, LAST_READING, WINDOW = 0, 1, 2
"""Where things lie in a stream's memory. The window runs from the latest step backwards."""


def steps_at(moments: Floats | None, step: float) -> Floats | None:
    return np.floor(moments / step + EARLY) if step and moments is not None else None


def fresh_memory(window: int) -> Floats:
    return np.full(WINDOW + window, np.nan)


@dataclass(frozen=True)
class Timetable:
    """Its rows are those of some streams, in order. Of several readings in one step, the latest counts."""

    cells: Floats
    """One for each step, with NaN for no reading. Each stream has room before and after its own."""
    place: Indices
    """Each row's cell."""
    now: Floats
    """What that cell held when the row came."""
    last: Floats
    """The latest reading by then, however old."""
    memories: Floats
    """What each stream carries on to its next row."""

    @classmethod
    def of(
        cls, readings: Floats, steps: Floats | None, starts: Mask, window: int, ahead: int = 0,
        memories: Floats | None = None,
    ) -> "Timetable":  # fmt: skip
        """Without `steps`, each row is one. There is room for `window` steps back, and for `ahead` steps on."""
        firsts, stream = np.flatnonzero(starts), np.cumsum(starts) - 1
        lasts = np.append(firsts[1:], len(starts)) - 1
        memories = np.tile(fresh_memory(window), (len(firsts), 1)) if memories is None else memories
        advance = np.ones(len(readings))
        if steps is not None:
            advance = np.diff(steps, prepend=0.0)
            advance[firsts] = np.nan_to_num(steps[firsts] - memories[:, LATEST_STEP], nan=1.0)
        advance = np.clip(advance, 0, max(window, ahead + 1)).astype(np.intp)
        place = np.cumsum(advance + starts * (window + ahead))
        cells, back = np.full(place[-1] + ahead + 1, np.nan), np.arange(window)
        cells[(place - advance)[firsts, None] - back] = memories[:, WINDOW:]

        known, rows = ~np.isnan(readings), np.arange(len(readings))
        latest = np.maximum.accumulate(np.where(known, rows, -1))
        is_own = latest >= firsts[stream]
        last = np.where(is_own, readings[latest], memories[stream, LAST_READING])
        now = np.where(is_own & (place[latest] == place), last, cells[place])
        cells[place] = now  # of equal places, NumPy assigns the last
        latest_steps = np.zeros(len(lasts)) if steps is None else steps[lasts]
        return cls(
            cells, place, now, last, np.column_stack([latest_steps, last[lasts], cells[place[lasts, None] - back]])
        )

    def before(self, rows: Indices, lags: NDArray[Any]) -> Floats:
        """Return the readings so many steps before each of `rows`."""
        readings = self.cells[self.place[rows, None] - lags.ravel()]
        readings[:, lags.ravel() == 0] = self.now[rows, None]
        return np.asarray(readings.reshape(len(rows), *lags.shape))

    def after(self, rows: Indices, steps: int, ends: Indices) -> Floats:
        """Return the readings of the `steps` steps after each of `rows`, as far as its row among `ends`."""
        places = self.place[rows, None] + np.arange(1, steps + 1)
        return np.where(places <= self.place[ends, None], self.cells[places], np.nan)
