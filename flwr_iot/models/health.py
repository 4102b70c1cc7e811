"""Tells when a sensor is dead, stuck or out of range, by what was usual for its device in training."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..datasets.encode import Values
from ..datasets.reading.codes import LARGEST
from ..datasets.streams import Indices, Mask
from ..datasets.wild import FEWEST_ROWS, ranked, wild_cells
from .kernels import kernel

OK, WARMING_UP = "ok", "warming-up"
COUNTERS = 3
"""What a device carries for each number: its latest reading, the rows since that changed, and since there was one."""

_DEAD_AFTER, _STUCK_AFTER = 3, 12  # rows, at least
_FEWEST_TO_JUDGE = 50
_MARGIN = 0.5  # of the range, on either side of it


class Fault(IntEnum):
    """The gravest comes first."""

    DEAD = 1
    STUCK = 2
    OUT_OF_RANGE = 3

    @property
    def word(self) -> str:
        return self.name.lower().replace("_", "-")


class Habits(NamedTuple):
    """One device's, with an entry for each of `Encoder.numbers`, in the table's own units."""

    low: Values
    high: Values
    dead_after: Values
    """So many rows in a row without a reading."""
    stuck_after: Values
    """So many rows after the one in which the reading last changed."""
    pace: float = 0.0
    """The usual time between two rows, or 0 where that is not known."""

    @classmethod
    def unknown(cls, numbers: int) -> "Habits":
        return cls(*np.tile([[-LARGEST], [LARGEST], [_DEAD_AFTER], [LARGEST]], numbers))

    @classmethod
    def of(cls, numbers: Values, pace: float, in_order: bool = True) -> "Habits":
        """Measure a device's normal rows. Unless they are `in_order`, as it logged them, they show only its ranges."""
        habits, missing = cls.unknown(numbers.shape[1])._replace(pace=pace), np.isnan(numbers)
        if len(numbers) < _FEWEST_TO_JUDGE:
            return habits
        low, high = _range(numbers)
        dead_after = np.array([_longest_usual_gap(column) for column in missing.T]) if missing.any() else 0
        longest = _longest_runs(numbers)
        may_rest = (longest > len(numbers) / 4) | (not in_order)
        stuck_after = np.where(may_rest, LARGEST, np.maximum(_STUCK_AFTER, 3 * longest))
        return cls(low, high, np.maximum(habits.dead_after, 2 * dead_after), stuck_after, pace)

    @classmethod
    def of_fleet(cls, devices: Sequence["Habits"]) -> "Habits":
        """Allow a new device all that any of these did. One that had too few readings to tell has no part."""
        low, high, dead_after, stuck_after = np.array([each[:4] for each in devices]).swapaxes(0, 1)
        told = high < LARGEST

        def most(limits: Values) -> Values:
            return np.where(told.any(axis=0), limits.max(axis=0, where=told, initial=-LARGEST), LARGEST)

        return cls(-most(-low), most(high), dead_after.max(axis=0), most(stuck_after))

    def flat(self) -> Values:
        return np.append(self[:4], self.pace)

    @classmethod
    def from_flat(cls, flat: Any) -> "Habits":
        low, high, dead_after, stuck_after = np.reshape(flat[:-1], (4, -1))
        return cls(low, high, dead_after, stuck_after, float(flat[-1]))


def _range(numbers: Values) -> tuple[Values, Values]:
    """Each edge is a mean of several readings, next to the few most extreme, so that it gives none away."""
    ordered = np.sort(np.where(wild_cells(numbers), np.nan, numbers), axis=0)
    counts, ranks = np.count_nonzero(~np.isnan(ordered), axis=0), FEWEST_ROWS - 1 + np.arange(FEWEST_ROWS)[:, None]
    low, high = ranked(ordered, ranks).mean(axis=0), ranked(ordered, counts - 1 - ranks).mean(axis=0)
    margin = _MARGIN * (high - low) + 1e-6 * np.maximum(np.abs(low), np.abs(high))  # a float's rounding is no change
    known = counts >= _FEWEST_TO_JUDGE
    return np.where(known, low - margin, -LARGEST), np.where(known, high + margin, LARGEST)


def _longest_usual_gap(missing: Mask) -> float:
    """A sensor may be read only every so often. A few outages say nothing of that."""
    if missing.mean() > 0.9 and np.count_nonzero(~missing) < FEWEST_ROWS:  # the device has no such sensor
        return LARGEST / 2
    edges = np.flatnonzero(np.diff(missing, prepend=False, append=False))
    gaps = edges[1::2] - edges[::2]
    return float(np.ceil(np.quantile(gaps, 0.9))) if len(gaps) >= FEWEST_ROWS else 0.0


def _longest_runs(numbers: Values) -> NDArray[np.intp]:
    """Return for each column the most rows for which its latest reading stayed the same."""
    rows = np.arange(len(numbers))[:, None]
    if (missing := np.isnan(numbers)).any():
        numbers = np.take_along_axis(numbers, np.maximum.accumulate(np.where(missing, 0, rows)), axis=0)
    changed = numbers[1:] != numbers[:-1]
    return np.asarray((rows[1:] - np.maximum.accumulate(changed * rows[1:])).max(axis=0))


def faults_of(
    numbers: Values, order: Indices, starts: Mask, device: NDArray[Any], habits: Sequence[Habits], counters: Values
) -> NDArray[np.uint8]:
    """Return each cell's `Fault`, or 0. `counters` has an entry for each stream, zero if fresh, and is carried on."""
    faults, limits = np.zeros(numbers.shape, np.uint8), np.array([each[:4] for each in habits])
    arrays = "float64[:,:]", "intp[:]", "boolean[:]", "intp[:]", "float64[:,:,:]", "!float64[:,:,:]", "!uint8[:,:]"
    kernel(_watch, *arrays)(numbers, order, starts, device.astype(np.intp), limits, counters, faults)
    return faults


def _watch(
    numbers: Values, order: Indices, starts: Mask, device: Indices, limits: Values, counters: Values, faults: Any
) -> None:
    stream = -1
    for position in range(len(order)):
        stream += starts[position]
        row = order[position]
        own = device[row]
        for column in range(numbers.shape[1]):
            value = numbers[row, column]
            latest, same, silent = counters[stream, 0, column], counters[stream, 1, column], counters[stream, 2, column]
            if np.isnan(value):
                same, silent = same + (same > 0), silent + 1
            else:
                latest, same, silent = value, same + 1 if value == latest else 1, 0
            counters[stream, 0, column], counters[stream, 1, column], counters[stream, 2, column] = latest, same, silent
            if silent >= limits[own, 2, column]:
                faults[row, column] = Fault.DEAD.value
            elif same > limits[own, 3, column]:
                faults[row, column] = Fault.STUCK.value
            elif value < limits[own, 0, column] or value > limits[own, 1, column]:
                faults[row, column] = Fault.OUT_OF_RANGE.value


def spelled(faults: Sequence[int], names: Sequence[str]) -> str:
    """Return a row's status, such as `dead: heat; stuck: flow, volts`."""
    named = {kind: [name for name, fault in zip(names, faults, strict=True) if fault == kind] for kind in Fault}
    return "; ".join(f"{kind.word}: {', '.join(own)}" for kind, own in named.items() if own)
