"""Splits rows into training rows, the server's global test set, and a hold-out on which nothing is chosen."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .dataset import Dataset
from .errors import DataError
from .streams import Indices, Streams, memory

Parts = NDArray[np.int8]
TRAIN, VALIDATION, TEST, UNUSED = range(4)
MOST_FOLDS = 5

_GAP_SHARE, _WIDEST_GAP_SHARE = 0.02, 0.15  # of a device's rows
_BLOCK_ROWS, _FEWEST_BLOCKS, _MOST_BLOCKS = 300, 10, 50
_DRAWS = 200
_DEVICES_TO_SPARE = 10


@dataclass(frozen=True)
class Split:
    train: Indices
    global_test: Indices
    holdout: Indices
    restarts: Indices = field(default_factory=lambda: np.zeros(0, np.intp))
    """Rows at which history starts afresh, so that none reaches from a held-out row to a training row."""

    @classmethod
    def of(cls, parts: Parts, restarts: Any = ()) -> "Split":
        train, validation, test = (np.flatnonzero(parts == part) for part in (TRAIN, VALIDATION, TEST))
        return cls(train, validation, test, np.asarray(restarts, np.intp))


@dataclass(frozen=True)
class Request:
    data: Dataset
    streams: Streams
    rows: Indices
    """The rows to deal out."""
    y: NDArray[Any] | None
    """The targets, where the split may look at them."""
    classes: int
    global_test: float
    holdout: float
    gap: int
    """The fewest rows between two parts, where a device has enough."""
    rng: np.random.Generator

    def unused(self) -> Parts:
        return np.full(len(self.data.y), UNUSED, np.int8)

    def deal(self, parts: Parts, items: Indices, gap: int = 0) -> None:
        """Give the last `items` to the hold-out and those before to the test set: one each at least, given three."""
        sizes = [max(round(share * len(items)), len(items) > 2) for share in (self.global_test, self.holdout) if share]
        gap = min(gap, max(0, len(items) - sum(sizes)) // 4)
        end = max(1, len(items) - sum(sizes) - gap * len(sizes))
        parts[items[:end]] = TRAIN
        for part, size in zip((VALIDATION, TEST), sizes, strict=False):
            parts[items[end + gap : end + gap + size]] = part
            end += gap + size


def _random(request: Request) -> Split:
    parts, rows = request.unused(), request.rng.permutation(request.rows)
    strata = [rows]
    if request.y is not None and request.classes:
        rows = rows[np.argsort(request.y[rows].astype(np.int16), kind="stable")]
        strata = np.split(rows, np.cumsum(np.bincount(request.y[rows].astype(np.intp)))[:-1])
    for stratum in strata:
        request.deal(parts, stratum)
    return Split.of(parts)


def by_group(request: Request, groups: NDArray[Any], what: str) -> Split:
    codes, distinct = pd.factorize(groups[request.rows])
    if len(distinct) < 3:
        raise DataError(f"This split needs three {what} or more, and the table has {len(distinct)}.")
    parts, dealt = request.unused(), np.zeros(len(distinct), np.int8)
    request.deal(dealt, request.rng.permutation(len(distinct)))
    parts[request.rows] = dealt[codes]
    return Split.of(parts)


def _lasting(request: Request, devices: list[Indices]) -> float:
    """Return for how many rows a label lasts, going by rows that are never tested. A shorter gap would leak it."""
    if request.y is None or not request.classes:
        return 0.0
    share = 1 - request.global_test - request.holdout
    earlier = [request.y[rows[: int(share * len(rows))]] for rows in devices]
    commonest = np.bincount(np.concatenate(earlier).astype(np.intp), minlength=1).argmax()
    return memory(
        np.concatenate([np.zeros(1), *((y == commonest) - np.mean(y == commonest) for y in earlier if len(y))])
    )


def _by_time(request: Request) -> Split:
    parts, devices = request.unused(), request.streams.by_device(request.rows)
    lasting = _lasting(request, devices)
    for rows in devices:
        gap = np.clip(lasting, _GAP_SHARE * len(rows), _WIDEST_GAP_SHARE * len(rows))
        request.deal(parts, rows, max(request.gap, 1, round(gap)))
    return Split.of(parts)


def _class_counts(request: Request, groups: list[Indices]) -> NDArray[Any]:
    if request.y is None or not request.classes:
        return np.array([[len(rows)] for rows in groups])
    return np.array([np.bincount(request.y[rows].astype(np.intp), None, request.classes) for rows in groups])


def _fairest(counts: NDArray[Any], draw: Callable[[], Parts]) -> Parts:
    """Draw until each part has at least half its share of every class. Failing that, favour training, then the test."""
    best, shares = (-1.0, np.zeros(0, np.int8)), counts.sum(axis=0) / counts.sum()
    for _ in range(min(_DRAWS, 1 + 10_000_000 // counts.size)):
        parts, merit = draw(), 0.0
        for part, worth in ((TRAIN, 4), (TEST, 2), (VALIDATION, 1)):
            held = counts[parts == part].sum(axis=0)[shares > 0]
            fair = np.minimum(1, 2 * held / held.sum() / shares[shares > 0]) if held.any() else np.ones(1)
            merit += worth * (np.mean(fair > 0) + 0.1 * fair.mean()) / 1.1
        best = max(best, (merit, parts), key=lambda each: each[0])
        if merit > 7 - 1e-9:
            break
    return best[1]


def _by_blocks(request: Request) -> Split:
    devices = [
        np.array_split(rows, min(len(rows), int(np.clip(len(rows) // _BLOCK_ROWS, _FEWEST_BLOCKS, _MOST_BLOCKS))))
        for rows in request.streams.by_device(request.rows)
    ]
    firsts = np.cumsum([0, *map(len, devices)])

    def draw() -> Parts:
        dealt = np.zeros(firsts[-1], np.int8)
        for first, blocks in zip(firsts, devices, strict=False):
            request.deal(dealt, first + request.rng.permutation(len(blocks)))
        return dealt

    dealt = _fairest(_class_counts(request, [block for blocks in devices for block in blocks]), draw)
    parts, restarts = request.unused(), []
    for first, blocks in zip(firsts, devices, strict=False):
        own = dealt[first : first + len(blocks)]
        for block, part in zip(blocks, own, strict=True):
            parts[block] = part
        for index in np.flatnonzero(own[1:] != own[:-1]):
            # The gap comes out of the block that matters less, and then serves the next part as history.
            before, after = blocks[index], blocks[index + 1]
            size = min(max(request.gap, len(before) // 4), len(before) // 3)
            gap = before[len(before) - size :] if own[index] < own[index + 1] else after[:size]
            parts[gap] = UNUSED
            restarts.append(gap[0] if size else after[0])
    return Split.of(parts, restarts)


def _devices(request: Request) -> list[Indices]:
    if request.data.owners is None:
        raise DataError("--split client holds whole clients out, so the table must name them, as with --client-column.")
    return request.streams.by_device(request.rows)


def _validating(request: Request, devices: list[Indices], holdout: Indices) -> Split:
    """Take the global test set from whole devices if there are enough to spare, and otherwise from blocks of each."""
    rows = np.sort(np.concatenate(devices))
    rest = replace(request, rows=rows, holdout=0.0)
    if len(devices) < _DEVICES_TO_SPARE:
        blocks = _by_blocks(rest)
        return Split(blocks.train, blocks.global_test, holdout, blocks.restarts)

    def draw() -> Parts:
        dealt = np.zeros(len(devices), np.int8)
        rest.deal(dealt, request.rng.permutation(len(devices)))
        return dealt

    parts = request.unused()
    for device, part in zip(devices, _fairest(_class_counts(request, devices), draw), strict=True):
        parts[device] = part
    parts[holdout] = TEST
    return Split.of(parts)


def _by_client(request: Request) -> Split:
    """The model that a run ends with holds no device out. Its scores come from `rotation`."""
    return _validating(request, _devices(request), np.zeros(0, np.intp))


def rotation(request: Request) -> list[Split]:
    """Hold each device out once. Those that have the rarest class are spread evenly over the turns."""
    devices = _devices(request)
    if len(devices) < 3:
        raise DataError(f"--split client needs three clients or more, and the table has {len(devices)}.")
    counts, order = _class_counts(request, devices), request.rng.permutation(len(devices))
    totals = counts.sum(axis=0)
    order = order[np.argsort(counts[order, np.argmin(np.where(totals, totals, np.inf))] == 0, kind="stable")]
    folds = min(MOST_FOLDS, len(devices))
    turns = [set(order[fold::folds].tolist()) for fold in range(folds)]
    return [
        _validating(
            request,
            [rows for device, rows in enumerate(devices) if device not in held],
            np.sort(np.concatenate([devices[device] for device in held])),
        )
        for held in turns
    ]


SPLITS: dict[str, Callable[[Request], Split]] = {
    "time": _by_time,
    "client": _by_client,
    "blocks": _by_blocks,
    "random": _random,
    "grouped": lambda request: by_group(request, request.data.row_hashes, "distinct rows"),
}
