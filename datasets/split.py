"""Splits rows into training rows, validation rows, and a hold-out on which nothing is chosen."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .dataset import Dataset
from .errors import DataError
from .streams import Indices, Streams, memory

Parts = NDArray[np.int8]
TRAIN, VALIDATION, TEST, UNUSED = range(4)
SOME_BLOCKS = 4
"""A whole device's role, beside the parts: it trains, but for some blocks that validate."""
SERVERS, RESTARTS = 5, 8
"""The part of a row that the server both plans from and validates on; and a mark that can be added to any part."""
SHUFFLED = ("random", "grouped")
"""The splits that keep no rows together."""
MOST_FOLDS = 5

GAP_SHARE, WIDEST_GAP_SHARE = 0.02, 0.15  # of a device's rows
_BLOCK_ROWS, _FEWEST_BLOCKS, MOST_BLOCKS = 300, 10, 50
_DRAWS = 200
_DEVICES_TO_SPARE = 10


@dataclass(frozen=True)
class Split:
    train: Indices
    validation: Indices
    holdout: Indices
    restarts: Indices = field(default_factory=lambda: np.zeros(0, np.intp))
    """Rows at which history starts afresh, so that none reaches from a held-out row to a training row."""

    @classmethod
    def of(cls, parts: Parts, restarts: Any = ()) -> "Split":
        train, validation, test = (np.flatnonzero(parts == part) for part in (TRAIN, VALIDATION, TEST))
        return cls(train, validation, test, np.asarray(restarts, np.intp))

    def parts(self, rows: int) -> Parts:
        """Return each row's part, with `RESTARTS` added where history does."""
        parts = np.full(rows, UNUSED, np.int8)
        parts[self.train], parts[self.holdout] = TRAIN, TEST
        parts[self.validation] = SERVERS if self.validation is self.train else VALIDATION
        parts[np.unique(self.restarts)] += RESTARTS
        return parts

    @classmethod
    def preset(cls, parts: Parts) -> "Split":
        """Undo `parts`."""
        split = cls.of(parts % RESTARTS, np.flatnonzero(parts >= RESTARTS))
        servers = np.flatnonzero(parts % RESTARTS == SERVERS)
        return replace(split, train=servers, validation=servers) if len(servers) else split


class Periods(NamedTuple):
    """One cut of time for a whole fleet: the part of each period, and the moments between them."""

    edges: tuple[float, ...]
    parts: tuple[int, ...]


@dataclass(frozen=True)
class SplitRequest:
    data: Dataset
    streams: Streams
    rows: Indices
    """The rows to deal out."""
    y: NDArray[Any] | None
    """The targets, where the split may look at them."""
    classes: int
    validation: float
    holdout: float
    gap: int
    """The fewest rows between two parts, where a device has enough."""
    rng: np.random.Generator
    lasting: float = 0.0
    """For how many rows a label lasts. A shorter gap would leak it."""
    blocks: tuple[int, ...] = ()
    """The part of each of one device's blocks, where the server has dealt them."""

    def unused(self) -> Parts:
        return np.full(len(self.data.y), UNUSED, np.int8)

    def deal(self, parts: Parts, items: Indices, gap: int = 0) -> None:
        deal(parts, items, (self.validation, self.holdout), gap)


def deal(parts: Parts, items: Indices, shares: tuple[float, float], gap: int = 0) -> None:
    """Give the last `items` to the hold-out and those before to the validation set: one each at least, given three."""
    sizes = [max(round(share * len(items)), len(items) > 2) for share in shares if share]
    gap = min(gap, max(0, len(items) - sum(sizes)) // 4)
    end = max(1, len(items) - sum(sizes) - gap * len(sizes))
    parts[items[:end]] = TRAIN
    for part, size in zip((VALIDATION, TEST), sizes, strict=False):
        parts[items[end + gap : end + gap + size]] = part
        end += gap + size


def _random(request: SplitRequest) -> Split:
    parts, rows = request.unused(), request.rng.permutation(request.rows)
    strata = [rows]
    if request.y is not None and request.classes:
        rows = rows[np.argsort(request.y[rows].astype(np.int16), kind="stable")]
        strata = np.split(rows, np.cumsum(np.bincount(request.y[rows].astype(np.intp)))[:-1])
    for stratum in strata:
        request.deal(parts, stratum)
    return Split.of(parts)


def by_group(request: SplitRequest, groups: NDArray[Any], what: str) -> Split:
    codes, distinct = pd.factorize(groups[request.rows])
    if len(distinct) < 3:
        raise DataError(
            f"This split needs three {what} or more, and the table has {len(distinct)}. Choose another --split."
        )
    parts, dealt = request.unused(), np.zeros(len(distinct), np.int8)
    request.deal(dealt, request.rng.permutation(len(distinct)))
    parts[request.rows] = dealt[codes]
    return Split.of(parts)


def by_hash(request: SplitRequest, salt: int) -> Split:
    """Equal rows go to the same part on every device, with no word between them."""
    draws = pd.util.hash_array(request.data.row_hashes[request.rows] ^ np.uint64(salt)) / 2.0**64
    parts = request.unused()
    parts[request.rows] = np.searchsorted(1 - np.cumsum([request.holdout, request.validation])[::-1], draws)
    return Split.of(parts)


def lasting_of(request: SplitRequest) -> tuple[float, float]:
    """Return for how many rows a label lasts, going by rows that are never tested, and how much the labels vary."""
    if request.y is None or not request.classes or not len(request.rows):
        return 0.0, 0.0
    share = 1 - request.validation - request.holdout
    earlier = [request.y[rows[: int(share * len(rows))]] for rows in request.streams.by_device(request.rows)]
    commonest = np.bincount(np.concatenate(earlier).astype(np.intp), minlength=1).argmax()
    centred = np.concatenate([np.zeros(1), *((y == commonest) - np.mean(y == commonest) for y in earlier if len(y))])
    return memory(centred), float(np.square(centred).sum())


def _by_time(request: SplitRequest) -> Split:
    parts = request.unused()
    for rows in request.streams.by_device(request.rows):
        gap = np.clip(request.lasting, GAP_SHARE * len(rows), WIDEST_GAP_SHARE * len(rows))
        request.deal(parts, rows, max(request.gap, 1, round(gap)))
    return Split.of(parts)


def class_counts(request: SplitRequest, groups: list[Indices]) -> NDArray[Any]:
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


def blocks_for(rows: float) -> int:
    return int(min(rows, np.clip(rows // _BLOCK_ROWS, _FEWEST_BLOCKS, MOST_BLOCKS)))


def _cut(rows: Indices, count: int = 0) -> list[Indices]:
    return np.array_split(rows, count or blocks_for(len(rows)))


def period_of(request: SplitRequest, edges: tuple[float, ...], rows: Indices) -> Indices:
    if request.data.moments is None:
        raise DataError("The fleet's rows are split by their time, and this table has none. Add a column of times.")
    return np.searchsorted(edges, request.data.moments[rows], "right")


def by_periods(request: SplitRequest, periods: Periods, role: int | None = None) -> Split:
    """A device whose `role` is to be held out keeps its test period alone, and those that train keep the others."""
    parts, rows = request.unused(), request.streams.in_order(request.rows)
    parts[rows] = np.array(periods.parts)[period_of(request, periods.edges, rows)]
    used = np.flatnonzero(parts[rows] != UNUSED)
    # The gap after a held-out period serves the next one as history.
    restarts = rows[used[:-1][np.diff(parts[rows[used]]) < 0] + 1]
    if role is not None:
        parts[(parts == TEST) != (role == TEST)] = UNUSED
    return Split.of(parts, restarts)


def block_counts(request: SplitRequest) -> list[NDArray[Any]]:
    """Return, for each device, the rows by class of each of its blocks."""
    return [class_counts(request, _cut(rows)) for rows in request.streams.by_device(request.rows)]


def deal_blocks(counts: list[NDArray[Any]], shares: tuple[float, float], rng: np.random.Generator) -> list[Parts]:
    """Give each device's blocks their parts. It is one draw for the fleet, so that a rare class reaches every part."""
    firsts = np.cumsum([0, *map(len, counts)])

    def draw() -> Parts:
        dealt = np.zeros(firsts[-1], np.int8)
        for first, blocks in zip(firsts, counts, strict=False):
            deal(dealt, first + rng.permutation(len(blocks)), shares)
        return dealt

    return np.split(_fairest(np.concatenate(counts), draw), firsts[1:-1])


def _by_blocks(request: SplitRequest) -> Split:
    shares, parts, restarts = (request.validation, request.holdout), request.unused(), []
    dealt = (
        [np.array(request.blocks, np.int8)]
        if request.blocks
        else deal_blocks(block_counts(request), shares, request.rng)
    )
    for rows, own in zip(request.streams.by_device(request.rows), dealt, strict=True):
        blocks = _cut(rows, len(own))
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


def roles_of(counts: NDArray[Any], validation: float, rng: np.random.Generator, held: Any = ()) -> Parts:
    """Give each whole device a part, from its rows by class. With too few to spare, each validates on `SOME_BLOCKS`."""
    roles, devices = np.full(len(counts), SOME_BLOCKS, np.int8), np.setdiff1d(np.flatnonzero(counts.any(axis=1)), held)
    roles[list(held)] = TEST

    def draw() -> Parts:
        dealt = np.zeros(len(devices), np.int8)
        deal(dealt, rng.permutation(len(devices)), (validation, 0.0))
        return dealt

    if len(devices) >= _DEVICES_TO_SPARE:
        roles[devices] = _fairest(counts[devices], draw)
    return roles


def rotation(counts: NDArray[Any], validation: float, rng: np.random.Generator) -> list[Parts]:
    """Hold each device out once. Those that have the rarest class are spread evenly over the turns."""
    devices, totals = rng.permutation(np.flatnonzero(counts.any(axis=1))), counts.sum(axis=0)
    if len(devices) < 3:
        raise DataError(
            f"--split client needs three clients or more, and the table has {len(devices)}. Choose another --split."
        )
    devices = devices[np.argsort(counts[devices, np.argmin(np.where(totals, totals, np.inf))] == 0, kind="stable")]
    folds = min(MOST_FOLDS, len(devices))
    return [roles_of(counts, validation, rng, devices[fold::folds]) for fold in range(folds)]


def by_role(request: SplitRequest, role: int) -> Split:
    if role == SOME_BLOCKS:
        return _by_blocks(replace(request, holdout=0.0))
    parts = request.unused()
    parts[request.rows] = role
    return Split.of(parts)


SPLITS: dict[str, Callable[[SplitRequest], Split]] = {
    "time": _by_time,
    "blocks": _by_blocks,
    "random": _random,
    "grouped": lambda request: by_group(request, request.data.row_hashes, "distinct rows"),
}
