"""Finds the strictest split that a fleet can bear, from sums that each device works out, and says why."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import Field

from .notes import Array, Count, Note, Size
from .split import SPLITS, Periods, SplitRequest, by_periods, class_counts, lasting_of
from .statistics import GROUPS, Numbers
from .streams import Indices, Streams, changes
from .target import Target

MOST_ROWS = 60_000
"""Of a whole fleet, in which to look for dependence."""
_STRETCH, _MOST_COLUMNS, _LONGEST_LAG = 3000, 60, 200
_NOISE_DEVIATIONS = 4.75  # chance exceeds this once in a million lags
_FAINT_CORRELATION = 0.05
_LEAST_SHARE = 1 / 3  # of a class's share in the whole table
_COMMON_CLASS_ROWS = 10
_MOST_OUTSIDE = 0.2
_FEWEST_DEVICES, _FEWEST_WITH_A_CLASS = 5, 3
_MANY_TWINS = 0.2
CLOCK_QUANTILES = 21
_WHEN = ("earliest", "later", "latest")


class Dependence(Note):
    """How alike a device's neighbouring rows are, by the ranks of their readings."""

    products: dict[str, Array] = Field(default_factory=dict)
    """For each column: the largest square of a centred rank, and then the sums of products at each lag from 0."""
    rows: Count = 0
    streams: Count = 0

    @classmethod
    def of(cls, columns: Mapping[str, Any], streams: Streams, rows: Indices, most: int) -> "Dependence":
        if not most or not len(rows):
            return cls()
        rows = streams.in_order(rows)
        stretch, one_in = np.arange(len(rows)) // min(_STRETCH, most), -(-len(rows) // most)
        rows = rows[stretch % one_in == 0]
        stream, products = np.cumsum(changes(streams.device[rows])) - 1, {}
        for name, column in list(columns.items())[:: -(-len(columns) // _MOST_COLUMNS)]:
            values = np.asarray(column.cat.codes if column.dtype == "category" else column)[rows]
            ranks = np.nan_to_num(pd.Series(values).rank().to_numpy() / len(rows), nan=0.5)
            ranks = ranks - (np.bincount(stream, ranks) / np.bincount(stream))[stream]
            spectrum = np.abs(np.fft.rfft(ranks, 1 << (len(rows) + _LONGEST_LAG).bit_length())) ** 2
            products[name] = np.append(np.max(ranks**2), np.fft.irfft(spectrum)[: 1 + _LONGEST_LAG])
        return cls(products=products, rows=len(rows), streams=int(stream[-1]) + 1)

    @property
    def is_sound(self) -> bool:
        return all(a.shape == (2 + _LONGEST_LAG,) and (np.abs(a) <= self.rows).all() for a in self.products.values())


def strongest(parts: Sequence[Dependence]) -> tuple[str, float]:
    """Return the column whose rows go most with later ones, and that correlation; 0 if chance could give it."""
    rows, streams, found = sum(part.rows for part in parts), sum(part.streams for part in parts), ("", 0.0)
    for name in dict.fromkeys(name for part in parts for name in part.products):
        sums = np.array([part.products[name] for part in parts if name in part.products])
        largest, (power, *lags) = sums[:, 0].max(), sums[:, 1:].sum(axis=0)
        if rows < 8 or not power > 1e-12:
            continue
        correlation = float(np.abs(lags[: rows // 4]).max() / power)
        # Where a few rows hold all the variance, as a rare class does, any two of them would look like a pattern.
        chance = _NOISE_DEVIATIONS / rows**0.5 + 4 * largest / power + streams / rows
        if correlation > max(chance, _FAINT_CORRELATION, found[1]):
            found = name, correlation
    return found


class Evidence(Note):
    """What one device says about the ways in which its rows could be split. It reads no test row's readings."""

    counts: Array
    """Its rows by class: all that could be dealt out, and then those of each part of a split by time."""
    held: Count
    """Rows that test whatever the split."""
    earliest: Numbers = Numbers()
    latest: Numbers = Numbers()
    """A regression's targets."""
    lasting: Size = 0.0
    variety: Size = 0.0
    """As `lasting_of` gives them."""
    dependence: Dependence = Dependence()
    twins: Size = 0.0
    """The rows of `dependence` that repeat another, beyond those that would if the columns were unrelated."""

    moments: Array = Field(default_factory=lambda: np.zeros(0))
    """Evenly spaced quantiles of its rows' time, if it has one."""
    streams: Count = 1

    @classmethod
    def of(cls, request: SplitRequest, held: int, most: int, periods: Periods | None = None) -> "Evidence":
        """`most` rows are looked at for dependence. With `periods`, those are the split by time."""
        data, y, (lasting, variety) = request.data, request.y, lasting_of(request)
        split = by_periods(request, periods) if periods else SPLITS["time"](replace(request, lasting=lasting))
        latest = split.holdout if request.holdout else split.validation
        counts = class_counts(request, [request.rows, split.train, split.validation, latest])
        evidence = cls(counts=counts, held=held, lasting=lasting, variety=variety)
        if data.moments is not None and len(request.rows):
            evidence.moments = np.quantile(data.moments[request.rows], np.linspace(0, 1, CLOCK_QUANTILES))
            evidence.streams = len(np.unique(request.streams.device[request.rows]))
        if y is not None and not request.classes:
            evidence.earliest, evidence.latest = (
                Numbers.of(y[request.streams.in_order(rows)], groups, blurred=True)
                for rows, groups in ((split.train, GROUPS), (latest, 20))
            )
            evidence.earliest.quantiles[1:-1] = []
        if most:
            earlier = np.setdiff1d(request.rows, split.holdout, assume_unique=True)
            columns = ({data.target.name: y} if data.target and y is not None else {}) | dict(data.features.items())
            evidence.dependence = Dependence.of(columns, request.streams, earlier, most)
            evidence.twins = evidence.dependence.rows * _twins_beyond_chance(request, earlier[:most])
        return evidence

    @property
    def rows(self) -> int:
        return int(self.counts[0].sum())


def _twins_beyond_chance(request: SplitRequest, rows: Indices) -> float:
    sample, rng = request.data.features.iloc[rows], np.random.default_rng(0)
    if not len(rows) or (twins := pd.Series(request.data.row_hashes[rows]).duplicated().mean()) < _MANY_TWINS:
        return 0.0
    mixed = pd.DataFrame({name: column.array[rng.permutation(len(rows))] for name, column in sample.items()})
    return max(0.0, float(twins - mixed.duplicated().mean()))


def fleets_lasting(fleet: Sequence[Evidence]) -> float:
    variety = [each.variety for each in fleet]
    return float(np.average([each.lasting for each in fleet], weights=variety)) if any(variety) else 0.0


def _share_outside(fleet: Sequence[Evidence]) -> float:
    ends = [end for each in fleet for end in each.earliest.quantiles]
    tested = [each.latest for each in fleet if each.latest.count]
    if not ends or not tested:
        return 0.0
    low, high = min(ends), max(ends)
    shares = [np.mean([not low <= value <= high for value in each.quantiles]) for each in tested]
    return float(np.average(shares, weights=[each.count for each in tested]))


def against_the_latest_rows(fleet: Sequence[Evidence], target: Target | None) -> str | None:
    everywhere, *parts = np.sum([each.counts for each in fleet], axis=0)
    if not parts[-1].any():
        return "no device has enough rows to give up its latest"
    if target is None:
        return None
    if not target.classes:
        outside = _share_outside(fleet)
        return f"{outside:.0%} of the latest targets lie outside the earlier ones" if outside > _MOST_OUTSIDE else None
    for when in (0, 2, 1):
        held = parts[when]
        short = (held < _LEAST_SHARE * held.sum() * everywhere / everywhere.sum()) & (everywhere >= _COMMON_CLASS_ROWS)
        if short.any():
            label = int(np.argmax(short))
            amount = "too few rows" if held[label] else "no row"
            return f"the {_WHEN[when]} rows hold {amount} of the class {target.classes[label]!r}"
    return None


def _bears_holding_out_devices(counts: NDArray[Any]) -> bool:
    holders = np.count_nonzero(counts, axis=0)
    spread = np.all((holders >= _FEWEST_WITH_A_CLASS) | (holders == 0))
    return bool(spread and np.count_nonzero(counts.any(axis=1)) >= _FEWEST_DEVICES)


def strictest(
    fleet: Sequence[Evidence], target: Target | None, in_order: bool = False, shared: bool = False
) -> tuple[str, str]:
    """Return a `--split`, and the reason for it.

    Args:
        target: None where the split may not look at it.
        in_order: Whether the rows' order is known to matter.
        shared: Whether the devices share what happens, so that holding one out is no way around its time.
    """
    trains = [each for each in fleet if each.rows]
    if len(trains) >= 3 and any(each.held for each in fleet) and not any(each.held for each in trains):
        return "client", "the test rows are from new devices"
    column, correlation = strongest([each.dependence for each in fleet])
    if not correlation and not in_order:
        twins = sum(each.twins for each in fleet) / max(1, sum(each.dependence.rows for each in fleet))
        if twins >= _MANY_TWINS:
            return "grouped", f"neighbouring rows are independent, but {twins:.0%} of the rows are copies of others"
        return "random", "neighbouring rows are independent, in every column"
    if correlation:
        why = f"neighbouring rows are alike ({column!r} has a correlation of {correlation:.2f})"
    else:
        why = "rows follow one another in time" if shared else "rows have a history"
    if (against := against_the_latest_rows(fleet, target)) is None:
        return "time", why
    by_device = not shared and _bears_holding_out_devices(np.array([each.counts[0] for each in fleet]))
    return "client" if by_device else "blocks", f"{why}, but {against}"
