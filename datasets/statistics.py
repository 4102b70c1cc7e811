"""What a client can share about its columns without sharing rows, and how such summaries add up."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import BaseModel

from .known import REGISTER_RANGE
from .threads import mapped
from .wild import FEWEST_ROWS as FEWEST_ROWS
from .wild import tame_range, upper_quartile

GROUPS = 129
_MOST_SKETCHED_ROWS = 200_000
_FEWEST_BOUNDED, _WILD = 3, 10.0


class Numbers(BaseModel):
    kind: Literal["numbers"] = "numbers"
    count: int = 0
    missing: int = 0
    mean: float = 0.0
    variance: float = 0.0
    beyond_registers: int = 0
    """How many readings a 16-bit register could not hold."""
    quantiles: list[float] = []
    """The means of equal groups of the sorted readings."""

    @classmethod
    def of(cls, values: NDArray[Any], groups: int = GROUPS, fewest: int = FEWEST_ROWS) -> "Numbers":
        absent = np.isnan(values)
        present = values[~absent] if absent.any() else values
        missing = len(values) - len(present)
        if len(present) < fewest:
            return cls(missing=missing)
        count, low, high = len(present), present.min(), present.max()
        beyond = (
            0 if 0 <= low <= high < REGISTER_RANGE else np.count_nonzero((present < 0) | (present >= REGISTER_RANGE))
        )
        sample = np.sort(present[:: 1 + count // _MOST_SKETCHED_ROWS])
        (least,), (most,) = tame_range(sample[:, None])
        if low < least or high > most:  # a few wild readings would decide the variance
            present, sample = (each[(least <= each) & (each <= most)] for each in (present, sample))
        edges = np.linspace(0, len(sample), min(groups, len(sample) // fewest) + 1).astype(int)
        # Summed from each group's first reading, so that a group of equal readings has just their value.
        above_first = sample - np.repeat(sample[edges[:-1]], np.diff(edges))
        means = sample[edges[:-1]] + np.add.reduceat(above_first, edges[:-1]) / np.diff(edges)
        return cls(
            count=count, missing=missing, mean=present.mean() if low < high else low,
            variance=present.var() if low < high else 0, beyond_registers=int(beyond), quantiles=means.tolist(),
        )  # fmt: skip

    @classmethod
    def merge(cls, parts: Sequence["Numbers"]) -> "Numbers":
        missing, parts = sum(part.missing for part in parts), [part for part in parts if part.count]
        if len(parts) < 2:
            return (parts[0] if parts else cls()).model_copy(update={"missing": missing})
        counts = [part.count for part in parts]
        mean = parts[0].mean + np.average([part.mean - parts[0].mean for part in parts], weights=counts)
        variance = np.average([part.variance + (part.mean - mean) ** 2 for part in parts], weights=counts)
        points = np.concatenate([part.quantiles for part in parts])
        weights = np.concatenate([np.full(len(part.quantiles), part.count / len(part.quantiles)) for part in parts])
        quantiles = np.quantile(points, np.linspace(0, 1, GROUPS), weights=weights, method="inverted_cdf")
        return cls(
            count=sum(counts), missing=missing, mean=mean, variance=variance, quantiles=quantiles.tolist(),
            beyond_registers=sum(part.beyond_registers for part in parts),
        )  # fmt: skip

    def standardised(self, otherwise: float) -> "Numbers":
        """Return the statistics of these readings in deviations from their own mean, or in units of `otherwise`."""
        deviation = self.variance**0.5 or otherwise
        quantiles = [(each - self.mean) / deviation for each in self.quantiles]
        return self.model_copy(update={"mean": 0.0, "variance": float(self.variance > 0), "quantiles": quantiles})


class Words(BaseModel):
    kind: Literal["words"] = "words"
    counts: dict[str, int] = {}
    missing: int = 0

    @classmethod
    def of(cls, column: pd.Series, fewest: int = FEWEST_ROWS) -> "Words":
        counts = column.value_counts(sort=False)
        return cls(counts=counts[counts >= fewest].to_dict(), missing=len(column) - counts.sum())

    @classmethod
    def merge(cls, parts: Sequence["Words"]) -> "Words":
        counts = Counter[str]()
        for part in parts:
            counts.update(part.counts)
        return cls(counts=counts, missing=sum(part.missing for part in parts))


Statistics = dict[str, Numbers | Words]


def in_fives(values: Any, fewest: int = FEWEST_ROWS) -> Any:
    """Leave off the last few, so that two answers about a growing log differ by no rows, or by `fewest` or more."""
    return values[: len(values) // fewest * fewest]


def without_spikes(values: NDArray[Any], fewest: int = FEWEST_ROWS) -> NDArray[Any]:
    """Flatten each column that is flat but for a few rows. Its sums and its products would be those rows."""
    if not len(values):
        return values
    usual = np.median(values[: 2 * fewest - 1], axis=0)  # a column that flat shows it in its first rows
    flat = np.count_nonzero(values != usual, axis=0) < min(fewest, len(values) - fewest + 1)
    return np.where(flat, usual, values) if flat.any() else values


def discreet(values: NDArray[Any], fewest: int = FEWEST_ROWS) -> NDArray[Any]:
    """Return readings, given in time order, from whose sums no single one can be worked out.

    >>> discreet(np.array([0, 0, np.nan, 0, 7.5, 0, 0, 0, 0, 0, 0, 3.0])).tolist().count(0)
    10
    """
    absent = np.isnan(values)
    return np.concatenate([without_spikes(in_fives(values[~absent], fewest), fewest), values[absent]])


def describe(
    features: pd.DataFrame,
    rows: NDArray[Any] | slice = slice(None),
    groups: int = GROUPS,
    fewest: int = FEWEST_ROWS,
    guarded: bool = False,
) -> Statistics:
    """With `guarded`, `rows` are in time order, and the statistics are those of the `discreet` readings."""

    def summarise(column: pd.Series) -> Numbers | Words:
        if column.dtype == "category":
            return Words.of(in_fives(column.iloc[rows], fewest) if guarded else column.iloc[rows], fewest)
        values = column.to_numpy()[rows]
        return Numbers.of(discreet(values, fewest) if guarded else values, groups, fewest)

    spread: Any = mapped if len(features) > _MOST_SKETCHED_ROWS else map
    return dict(zip(features, spread(summarise, [column for _, column in features.items()]), strict=True))


def wild(parts: Sequence[Numbers]) -> list[int]:
    """Return the places of those whose readings lie very much further from the median device's than is usual."""
    places = [place for place, part in enumerate(parts) if part.count]
    if len(places) < _FEWEST_BOUNDED:
        return []
    means, variances = np.array([(parts[place].mean, parts[place].variance) for place in places]).T
    ends = np.array([(parts[place].quantiles[0], parts[place].quantiles[-1]) for place in places])
    centre = np.median(means)
    reach = np.maximum(np.hypot(means - centre, np.sqrt(variances)), np.abs(ends - centre).max(axis=1) / _WILD)
    usual = upper_quartile(reach)
    return [place for place, own in zip(places, reach, strict=True) if 0 < _WILD * usual < own]


def _with_share(part: Any, share: float) -> Any:
    if share >= 1:
        return part
    if isinstance(part, Words):
        return Words(counts={word: math.ceil(rows * share) for word, rows in part.counts.items()}, missing=part.missing)
    return part.model_copy(update={"count": math.ceil(part.count * share)})


def merge_bounded(parts: Sequence[Any]) -> Any:
    """Merge one column's statistics, without the wild ones, and with no device's rows far outweighing the others'."""
    rows = [sum(part.counts.values()) if isinstance(part, Words) else part.count for part in parts]
    holders = [count for count in rows if count]
    most = _WILD * upper_quartile(holders) if len(holders) >= _FEWEST_BOUNDED else math.inf
    left_out = set() if isinstance(parts[0], Words) else set(wild(parts))
    return parts[0].merge(
        [
            Numbers(missing=part.missing) if place in left_out else _with_share(part, most / max(rows[place], 1))
            for place, part in enumerate(parts)
        ]
    )


def merge(parts: Sequence[Statistics]) -> Statistics:
    """Return the statistics of several clients' rows together."""
    return {name: merge_bounded([part[name] for part in parts]) for name in parts[0]}
