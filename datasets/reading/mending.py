"""Mends each device's times and drops its repeated rows, in a table that is held whole or comes in blocks."""

import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import compress
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..errors import DataError, counted
from ..streams import Indices, changes
from .codes import Values
from .dates import HOUR
from .moments import FEWEST_ROWS_TO_JUDGE, Time
from .timeline import NO_TIME, REPEATED, DeviceLog, true_times

if TYPE_CHECKING:
    from ..dataset import Dataset

Item = TypeVar("Item")

_ROWS_IN_CACHE = 1 << 15
_GROUPS = 16
"""The devices of a table in blocks are mended in this many groups, one after another."""


@dataclass
class _Findings:
    """What the rows of all devices show. Rows are told by their place in the table."""

    dated: bool = False
    wall_clock: bool = False
    named: bool = False
    earliest: float = np.nan
    remarks: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For each, its first row and its number of rows."""
    timeless: int | None = None
    """The first row of a device that has many rows and no time at all."""
    fault: str | None = None

    def add(self, block: "Dataset") -> None:
        self.named |= block.owners is not None
        if block.moments is None:
            self.fault = self.fault or block.time_fault or f"{block.files[0]} gives no time."
        elif not np.isnan(earliest := np.fmin.reduce(block.moments)):
            self.dated, self.wall_clock = self.dated or block.dated, self.wall_clock or block.wall_clock
            self.earliest = np.fmin(self.earliest, earliest)

    def corrections(
        self, places: Indices, devices: NDArray[Any], files: NDArray[Any], times: Values, hashes: Callable[[], Any]
    ) -> pd.DataFrame | None:
        """Mend some devices, given all their rows. Return the rows of those that changed."""
        found = []
        for rows in _irregular_logs(devices, times):
            own = partial(lambda rows: hashes()[rows], rows)
            moments, remarks = true_times(
                DeviceLog(times[rows], files[rows], own, self.dated, self.wall_clock, self.named)
            )
            if remarks[NO_TIME].all() and len(rows) >= FEWEST_ROWS_TO_JUDGE:
                self.timeless = int(places[rows[0]])
            for remark, about in remarks.items():
                if about.any():
                    first, count = self.remarks.get(remark, (places[-1], 0))
                    self.remarks[remark] = min(first, places[rows[about.argmax()]]), count + int(about.sum())
            if any(about.any() for about in remarks.values()):
                columns = {"moment": moments, "blank": remarks[NO_TIME], "repeated": remarks[REPEATED]}
                found.append(pd.DataFrame(columns, places[rows]))
        return pd.concat(found).sort_index() if found else None

    def notes(self, place_of: Callable[[int], str]) -> list[str]:
        """Say what was mended, and settle whether the time can be used."""
        if not self.fault and (np.isnan(self.earliest) or self.timeless is not None):
            self.fault = f"{place_of(self.timeless or 0)}: the time is missing, as in all of that device's rows."
        if self.fault:
            return [Time(fault=self.fault).note]
        by_first_row = sorted(self.remarks.items(), key=lambda item: (item[1], item[0]))
        return [text.format(rows=counted(rows, "row"), place=place_of(first)) for text, (first, rows) in by_first_row]

    def applied(self, block: "Dataset", top: int, corrections: pd.DataFrame | None) -> "Dataset":
        if self.fault or block.moments is None:
            return block.without_time(self.fault)
        block.dated = self.dated
        if corrections is None:
            return block
        rows, moments, written = corrections.index - top, block.moments.copy(), block.moments.copy()
        moments[rows] = corrections["moment"].fillna(self.earliest)
        written[rows[corrections["blank"]]] = np.nan
        block = replace(block, moments=moments, written_moments=written)
        repeated = rows[corrections["repeated"]]
        return block.take(np.delete(np.arange(len(moments)), repeated)) if len(repeated) else block


def _irregular_logs(devices: NDArray[Any], times: Values) -> list[Indices]:
    """Return the rows of each device whose time does not simply go forward at an even pace."""
    count = int(devices.max()) + 1
    last_time, last_step, irregular = np.full(count, np.nan), np.full(count, np.nan), np.zeros(count, bool)
    for top in range(0, len(times), _ROWS_IN_CACHE):
        order = top + np.argsort(devices[top : top + _ROWS_IN_CACHE], kind="stable")
        device, ordered = devices[order], times[order]
        firsts = np.flatnonzero(changes(device))
        present, lasts = device[firsts], np.append(firsts[1:], len(order)) - 1
        steps = ordered - np.roll(ordered, 1)
        steps[firsts] = ordered[firsts] - last_time[present]
        earlier = np.roll(steps, 1)
        earlier[firsts] = last_step[present]
        irregular[device[np.isnan(ordered) | (steps <= 0) | (np.abs(steps - earlier) >= HOUR / 2)]] = True
        last_time[present], last_step[present] = ordered[lasts], steps[lasts]
        if irregular.all():
            break
    if not irregular.any():
        return []
    logs = np.split(np.argsort(devices, kind="stable"), np.cumsum(np.bincount(devices))[:-1])
    return list(compress(logs, irregular))


def _hashes(data: "Dataset") -> NDArray[np.uint64]:
    return np.asarray(data.row_hashes ^ pd.util.hash_array(data.y))


def _place(data: "Dataset", index: int) -> str:
    return f"{data.files[index]}, row {data.rows[index]}"


def mended(data: "Dataset") -> "Dataset":
    if data.moments is None:
        return data
    findings, size = _Findings(), len(data.y)
    findings.add(data)
    devices = np.zeros(size, np.int8) if data.owners is None else data.owners.codes
    corrections = findings.corrections(
        np.arange(size), devices, data.files.codes, data.moments, cache(partial(_hashes, data))
    )
    data.notes += findings.notes(partial(_place, data))
    return findings.applied(data, 0, corrections)


class _Shelf:
    """Keeps things in a temporary file that has no name, so that nothing is left behind."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def put(self, item: Item) -> Callable[[], Item]:
        start = self.file.seek(0, 2)
        try:
            pickle.dump(item, self.file, protocol=5)
            self.file.flush()
        except OSError as error:
            raise DataError(
                f"The table's rows do not fit in {tempfile.gettempdir()}: {error}. "
                "Set TMPDIR to a folder with more room."
            ) from None
        return partial(self._get, start)

    def _get(self, start: int) -> Any:
        self.file.seek(start)
        return pickle.load(self.file)


def _numbered(names: pd.Categorical, numbers: dict[str, int]) -> NDArray[np.int32]:
    of_category = [numbers.setdefault(name, len(numbers)) for name in names.categories]
    return np.asarray(np.take(of_category, names.codes), np.int32)


def mended_in_blocks(blocks: Iterable["Dataset"]) -> tuple[Callable[[], Iterator["Dataset"]], list[str]]:
    """Do as `mended` does for the blocks together. Return a function that yields them, and notes on them all."""
    shelf, findings, tops, timed = _Shelf(), _Findings(), [0], False
    kept: list[Callable[[], Dataset]] = []
    groups: dict[int, list[Callable[[], list[Any]]]] = {}
    device_numbers, file_numbers = dict[str, int](), dict[str, int]()
    for block in blocks:
        kept.append(shelf.put(block))
        tops.append(tops[-1] + len(block.y))
        findings.add(block)
        timed |= block.moments is not None or block.time_fault is not None
        if block.moments is not None:
            devices = (
                np.zeros(len(block.y), np.int32) if block.owners is None else _numbered(block.owners, device_numbers)
            )
            columns = (
                np.arange(*tops[-2:]),
                devices,
                _numbered(block.files, file_numbers),
                block.moments,
                _hashes(block),
            )
            for group in pd.unique(group_of_row := devices % _GROUPS):
                rows = np.flatnonzero(group_of_row == group)
                groups.setdefault(group, []).append(shelf.put([column[rows] for column in columns]))
    if not timed:
        return lambda: (block() for block in kept), []
    corrections: list[list[Callable[[], pd.DataFrame]]] = [[] for _ in kept]
    for parts in groups.values():
        places, devices, files, times, hashes = map(np.concatenate, zip(*(part() for part in parts), strict=True))
        if (found := findings.corrections(places, devices, files, times, hashes.view)) is not None:
            for number, own in found.groupby(np.searchsorted(tops, found.index, "right") - 1):
                corrections[number].append(shelf.put(own))

    def place_of(row: int) -> str:
        number = int(np.searchsorted(tops, row, "right")) - 1
        return _place(kept[number](), row - tops[number])

    def replay() -> Iterator["Dataset"]:
        for block, top, parts in zip(kept, tops, corrections, strict=False):
            yield findings.applied(block(), top, pd.concat(part() for part in parts) if parts else None)

    return replay, findings.notes(place_of)
