"""Gives each row its own device's past, as running means that take the same memory whatever the window."""

from collections.abc import Callable
from functools import cache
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
_PAUSE_STEPS = 10


@cache
def _jitted(loop: Callable[..., None], *_arrays: str) -> Any:
    from numba import njit

    return njit(loop, nogil=True, error_model="numpy")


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

    @property
    def quickest_span(self) -> int:
        return max(1, round(_SHARES_OF_THE_WINDOW[0] * self.window))

    def pause_at(self, pace: Any) -> Any:
        """Return the pause of a device that usually logs a row every `pace`."""
        return pace * max(self.window, _PAUSE_STEPS)

    def restarts(self, gaps: Floats, earlier_gaps: Floats, pauses: Any) -> Mask:
        """Tell where history restarts, from the time before each row and before its forerunner, or NaN.

        A second long silence in a row is no pause, but the pace of a device that logs more slowly than was thought.
        """
        longest = np.where(earlier_gaps > pauses, self.pause_at(earlier_gaps), pauses)
        return np.asarray((gaps < 0) | ((gaps > longest) & (pauses > 0)))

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

    def columns(
        self, z: Floats, starts: Mask, memories: Floats | None = None, kernel: Callable[..., Any] = _jitted
    ) -> tuple[NDArray[np.float32], Floats]:
        """Return the history of rows in the order of their streams, and each stream's memory after its last row.

        `z` has NaN for a missing reading. `memories` holds one for each start, by default a fresh one. `kernel`
        compiles the loop, where the caller has a quicker way than doing so in every process.
        """
        streams, readings = int(np.count_nonzero(starts)), z.shape[1]
        memories = np.tile(self.fresh(readings), (streams, 1, 1)) if memories is None else memories.copy()
        if len(starts) != len(z) or not all(starts[:1]) or memories.shape != (streams, MEMORY, readings):
            raise ValueError("The first row has to start a stream, and each stream needs one memory.")
        columns = np.empty((len(z), self.width(readings)), np.float32)
        loop = kernel(_advance, "float64[:,:]", "boolean[:]", "float64[:]", "!float64[:,:,:]", "!float32[:,:]")
        loop(np.asarray(z, np.float64), starts, np.array([*self.rates, self.gain, self.limit]), memories, columns)
        return columns, memories


def _advance(z: Floats, starts: Mask, constants: Floats, memories: Floats, columns: NDArray[np.float32]) -> None:
    """Take one row after another, so that no bit depends on where a stream lies or where it is cut."""
    stream, readings, rates, gain, limit = -1, z.shape[1], constants, constants[MEANS], constants[MEANS + 1]
    for row in range(len(z)):
        stream += starts[row]
        memory, oldest = memories[stream], 0.0
        for reading in range(readings):
            present = 0.0 if np.isnan(z[row, reading]) else 1.0
            value = min(max(z[row, reading], -limit), limit) if present else 0.0
            oldest = max(oldest, memory[2 * MEANS - 1, reading])
            quicker = 0.0
            for span in range(MEANS):
                total, weight, rate = memory[span, reading], memory[MEANS + span, reading], rates[span]
                mean = (total + FAINT * value) / (weight + FAINT)
                columns[row, span * readings + reading] = gain * (quicker - mean) if span else mean
                memory[span, reading] = (1 - rate) * total + rate * value
                memory[MEANS + span, reading] = (1 - rate) * weight + rate * present
                if span == 1:
                    spread = memory[2 * MEANS, reading]
                    columns[row, MEANS * readings + reading] = spread / (weight + FAINT)
                    memory[2 * MEANS, reading] = (1 - rate) * spread + rate * present * abs(value - mean)
                quicker = mean
        columns[row, -1] = YOUTH * (1 - oldest)
