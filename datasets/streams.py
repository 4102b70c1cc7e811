"""A table's rows as each device logged them, one after another."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from .dataset import Dataset

Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Streams:
    device: NDArray[Any]
    """For each row, the number of its device."""
    order: Indices
    """The rows by device, and then by time. A row's place in it is its position."""
    starts: Mask
    """For each position, whether the rows before it are no history of it."""

    @classmethod
    def of(cls, device: NDArray[Any], moments: NDArray[Any] | None) -> "Streams":
        order = np.arange(len(device))
        if moments is not None and (np.diff(moments) < 0).any():
            order = np.argsort(moments, kind="stable")
        if (np.diff(device[order]) < 0).any():
            order = order[np.argsort(device[order], kind="stable")]
        return cls(device, order, changes(device[order]))

    @cached_property
    def position(self) -> Indices:
        position = np.empty_like(self.order)
        position[self.order] = np.arange(len(position))
        return position

    def restarted(self, positions: Mask) -> "Streams":
        return replace(self, starts=self.starts | positions)

    def after_pauses(self, moments: NDArray[Any] | None, pause: float) -> "Streams":
        """Also restart where a device was silent for longer than `pause`."""
        if moments is None or not pause:
            return self
        return self.restarted(np.diff(moments[self.order], prepend=moments[self.order[0]]) > pause)

    def usual_step(self, moments: NDArray[Any] | None, rows: Indices) -> float:
        """Return the median time between one of `rows` and the row before it, or 0 where that is not known."""
        positions = self.position[rows]
        positions = positions[~self.starts[positions]][:: 1 + len(rows) // 100_000]
        if moments is None or not len(positions):
            return 0.0
        steps = moments[self.order[positions]] - moments[self.order[positions - 1]]
        return float(np.median(steps[steps > 0])) if (steps > 0).any() else 0.0

    def in_order(self, rows: Indices) -> Indices:
        return self.order[np.sort(self.position[rows])]

    def by_device(self, rows: Indices) -> list[Indices]:
        """Return `rows` in time order, apart for each device that has any."""
        rows = self.in_order(rows)
        return np.split(rows, np.flatnonzero(changes(self.device[rows]))[1:]) if len(rows) else []

    def with_rows_before(self, rows: Indices, count: int) -> Indices:
        """Return `rows` and up to `count` rows of history behind each, in order."""
        ends = self.position[rows] + 1
        edges = np.bincount(np.maximum(ends - 1 - count, run_starts(self.starts)[ends - 1]), None, len(self.order) + 1)
        return self.order[np.cumsum(edges - np.bincount(ends, None, len(edges)))[:-1] > 0]

    def skips(self, rows: Indices) -> NDArray[np.bool_]:
        """Like `breaks`, but blind to pauses in logging: history restarts after one, and an incident goes on."""
        return np.asarray(changes(self.device[rows]) | (np.diff(self.position[rows], prepend=-2) != 1))

    def breaks(self, rows: Indices) -> Mask:
        """For `rows` in order, tell which do not follow straight on from the one before."""
        positions = self.position[rows]
        return np.asarray(self.starts[positions] | (np.diff(positions, prepend=-2) != 1))


def changes(values: NDArray[Any]) -> Mask:
    """Tell where a value is the first, or differs from the one before."""
    changed = np.ones(len(values), bool)
    changed[1:] = values[1:] != values[:-1]
    return changed


def run_starts(starts: Mask) -> Indices:
    """Return, for each position, that of the latest start."""
    return np.maximum.accumulate(np.where(starts, np.arange(len(starts)), 0))


def memory(values: NDArray[Any]) -> float:
    """Return for how many rows a series stays alike: the sum of its autocorrelations, up to where they have died."""
    centred = values[:200_000] - values[:200_000].mean()
    if not (power := centred @ centred) > 0:
        return 1.0
    lags = np.fft.irfft(np.abs(np.fft.rfft(centred, 1 << (2 * len(centred)).bit_length())) ** 2)[: len(centred)] / power
    return float(max(1.0, 2 * lags[: np.argmax(np.append(lags, 0) < 0.05)].sum() - 1))


def files_are_devices(data: "Dataset") -> bool:
    """Files that follow one another in time are one device's log. Any others are taken for separate devices."""
    codes = data.files.codes
    if data.owners is not None or codes.min() == codes.max():
        return False
    return data.moments is None or changes(codes[np.argsort(data.moments, kind="stable")]).sum() > len(np.unique(codes))


def devices_of(data: "Dataset", by_file: bool) -> tuple[NDArray[Any], list[str]]:
    """Return each row's device, and the devices' names."""
    named = data.owners if data.owners is not None else data.files if by_file else None
    if named is None:
        return np.zeros(len(data.y), np.int8), [""]
    return np.asarray(named.codes), list(map(str, named.categories))
