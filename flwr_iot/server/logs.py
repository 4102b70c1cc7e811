"""Deals a table's devices out to workers, which keep their logs, and puts questions to them there."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, Protocol, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from ..device.log import Log
from ..device.probe import Sums
from ..device.questions import Answer, Question
from ..device.replies import reply_to
from ..engines.pool import Future, LocalPool, Pool
from ..engines.sharing import balance

Result = TypeVar("Result")

_CELLS_A_PIECE, _OTHER_COLUMNS = 1_000_000, 4


class Respondents(Protocol):
    """The devices that a plan is made from, simulated or real."""

    @property
    def count(self) -> int: ...

    def ask(self, question: Question[Answer], devices: Iterable[int] | None = None) -> dict[int, Answer]:
        """Return the answers of those that gave one, in order. By default, all are asked."""

    def total(self, question: Question[Sums], devices: Iterable[int]) -> Sums | None: ...


class Shelf:
    """A worker's pieces of the table, each sorted by device. A log is put together only while it is needed."""

    def __init__(self, *pieces: Log, whole: bool = False) -> None:
        """With `whole`, each piece is one log already."""
        self._pieces, self.rows = pieces, sum(len(piece.places) for piece in pieces)
        self._whole = {piece.number or 0: piece for piece in pieces} if whole else {}
        self._columns = [{name: column.array for name, column in each.data.features.items()} for each in pieces]

    def log(self, device: int) -> Log:
        if self._whole:
            return self._whole[device]
        first = self._pieces[0]
        owners: list[Any] = [piece.data.owners for piece in self._pieces]
        spans = [slice(*np.searchsorted(own.codes, [device, device + 1])) for own in owners]
        held = [place for place, span in enumerate(spans) if span.stop > span.start] or [0]

        def column(pick: Callable[[int], Any]) -> Any:
            if any(pick(place) is None for place in held):
                return None
            return stitched([pick(place)[spans[place]] for place in held])

        features = {name: column(lambda place, name=name: self._columns[place][name]) for name in self._columns[0]}  # type: ignore[misc]
        by_row = {
            name: column(lambda place, name=name: getattr(self._pieces[place].data, name))  # type: ignore[misc]
            for name in ("y", "rows", "files", "moments", "written_moments")
        }
        by_row |= {"features": pd.DataFrame(features, copy=False), "owners": None, "zoned_times": None}
        data = replace(first.data, sort_keys={}, **by_row)
        places, parts = (
            column(lambda place: self._pieces[place].places),
            column(lambda place: self._pieces[place].parts),
        )
        return Log(data, device, places, first.given_from, parts)


def stitched(parts: list[Any]) -> Any:
    """Join the parts of a column of numbers or of words."""
    if not isinstance(parts[0], pd.Categorical):
        return np.asarray(parts[0]) if len(parts) == 1 else np.concatenate(parts)
    if all(part.categories is parts[0].categories for part in parts):
        return pd.Categorical.from_codes(np.concatenate([part.codes for part in parts]), dtype=parts[0].dtype)
    return pd.api.types.union_categoricals([part.rename_categories(part.categories.astype(object)) for part in parts])


def _visit(shelf: Shelf, function: Callable[..., Any], own: Mapping[int, tuple[Any, ...]], *shared: Any) -> Any:
    return {device: function(shelf.log(device), *shared, *arguments) for device, arguments in own.items()}


def _total(shelf: Shelf, question: Question[Sums], devices: list[int]) -> Sums:
    return reduce(operator.add, (reply_to(shelf.log(device), question) for device in devices))


class Logs:
    """Each worker's `shelves` entry holds the logs of its `shares` entry."""

    def __init__(self, pool: Pool, shares: list[list[int]], shelves: list[Any]) -> None:
        self.pool, self.shares, self.shelves, self.count = pool, shares, shelves, sum(map(len, shares))

    @classmethod
    def here(cls, logs: Sequence[Log]) -> "Logs":
        return cls(LocalPool(), [[log.number or 0 for log in logs]], [Shelf(*logs, whole=True)])

    @classmethod
    def dealt(cls, blocks: Iterator[Log], rows: Sequence[int], pool: Pool) -> "Logs":
        """Send each worker its own devices' rows of each block. `rows` are how many each device has."""
        shares = [sorted(share) for share in balance(dict(enumerate(rows)), pool.workers) if share]
        worker_of, pieces = np.empty(len(rows), np.intp), [list[Future]() for _ in shares]
        for worker, share in enumerate(shares):
            worker_of[share] = worker
        for block in blocks:
            assert block.data.owners is not None
            order = np.argsort(block.data.owners.codes, kind="stable")
            workers = worker_of[block.data.owners.codes[order]]
            at_once = _CELLS_A_PIECE // (block.data.features.shape[1] + _OTHER_COLUMNS) + 1
            for worker in np.unique(workers).tolist():
                own = order[workers == worker]
                for part in np.array_split(own, -(-len(own) // at_once)):
                    if len(pieces[worker]) > 1:  # so that pieces never pile up here
                        pool.first_done(pieces[worker][-2:-1])
                    pieces[worker].append(pool.put_at(worker, block.take(part)))
        pa.default_memory_pool().release_unused()
        return cls(pool, shares, [pool.resident(Shelf, *own) for own in pieces])

    def visit(
        self, function: Callable[..., Result], *shared: Any, own: Mapping[int, Any] | None = None
    ) -> dict[int, Result]:
        """Call `function(log, *shared, *own[device])` where each log lies: for all devices, or for those in `own`."""
        asked = [{c: own[c] if own else () for c in share if own is None or c in own} for share in self.shares]
        calls = [
            self.pool.call(worker, _visit, self.shelves[worker], function, devices, *shared)
            for worker, devices in enumerate(asked)
            if devices
        ]
        return dict(
            sorted((item for part in self.pool.results(calls) for item in part.items()), key=lambda item: item[0])
        )

    def ask(self, question: Question[Answer], devices: Iterable[int] | None = None) -> dict[int, Answer]:
        return self.visit(reply_to, question, own=None if devices is None else dict.fromkeys(devices, ()))

    def total(self, question: Question[Sums], devices: Iterable[int]) -> Sums | None:
        asked = set(devices)
        calls = [
            self.pool.call(worker, _total, self.shelves[worker], question, own)
            for worker, share in enumerate(self.shares)
            if (own := [device for device in share if device in asked])
        ]
        return reduce(operator.add, self.pool.results(calls)) if calls else None
