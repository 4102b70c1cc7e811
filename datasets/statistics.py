"""What a client can share about its columns without sharing rows, and how such summaries add up."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import BaseModel

from .blurring import row_weights
from .blurring import without_spikes as without_spikes
from .known import REGISTER_RANGE
from .threads import mapped
from .wild import FEWEST_ROWS as FEWEST_ROWS
from .wild import tame_range, upper_quartile

GROUPS = 129
_MOST_SKETCHED_ROWS = 200_000
_FEWEST_BOUNDED, _WILD = 3, 10.0


def _group_means(ordered: NDArray[Any], groups: int, weights: NDArray[np.float64] | None) -> list[float]:
    edges = np.linspace(0, len(ordered), groups + 1).astype(int)
    firsts, weights = edges[:-1], np.ones(len(ordered)) if weights is None else weights[: len(ordered)]
    # Summed from each group's first reading, so that a group of equal readings has just their value.
    above_first = (ordered - np.repeat(ordered[firsts], np.diff(edges))) * weights
    return list((ordered[firsts] + np.add.reduceat(above_first, firsts) / np.add.reduceat(weights, firsts)).tolist())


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
    def of(
        cls, values: NDArray[Any], groups: int = GROUPS, fewest: int = FEWEST_ROWS, blurred: bool = False
    ) -> "Numbers":
        """What a device sends is `blurred`: it has no spikes, and each reading counts with its `row_weights`."""
        absent = np.isnan(values)
        present = values[~absent] if absent.any() else values
        missing = len(values) - len(present)
        if len(present) < fewest:
            return cls(missing=missing)
        present = without_spikes(present, fewest) if blurred else present
        count, low, high = len(present), present.min(), present.max()
        beyond = (
            0 if 0 <= low <= high < REGISTER_RANGE else np.count_nonzero((present < 0) | (present >= REGISTER_RANGE))
        )
        sample = np.sort(present[:: 1 + count // _MOST_SKETCHED_ROWS])
        (least,), (most,) = tame_range(sample[:, None])
        if low < least or high > most:  # a few wild readings would decide the variance
            present, sample = (each[(least <= each) & (each <= most)] for each in (present, sample))
        weights = row_weights(len(present), sample) if blurred else None
        mean = np.average(present, weights=weights) if low < high else low
        return cls(
            count=count, missing=missing, mean=mean, variance=np.average(np.square(present - mean), weights=weights),
            beyond_registers=int(beyond), quantiles=_group_means(sample, min(groups, len(sample) // fewest), weights),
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
    def of(cls, column: pd.Series, fewest: int = FEWEST_ROWS, blurred: bool = False) -> "Words":
        codes = column.cat.codes.to_numpy()
        present = codes[codes >= 0]
        rows = np.bincount(present)
        # A word's code depends on the other devices' words, so only the counts may seed the weights.
        counts = np.rint(np.bincount(present, row_weights(len(present), rows))) if blurred else rows
        common = np.flatnonzero(rows >= fewest)
        return cls(
            counts=dict(zip(column.cat.categories[common], counts[common].astype(int).tolist(), strict=True)),
            missing=len(codes) - len(present),
        )

    @classmethod
    def merge(cls, parts: Sequence["Words"]) -> "Words":
        counts = Counter[str]()
        for part in parts:
            counts.update(part.counts)
        return cls(counts=counts, missing=sum(part.missing for part in parts))


Statistics = dict[str, Numbers | Words]


def describe(
    features: pd.DataFrame,
    rows: NDArray[Any] | slice = slice(None),
    groups: int = GROUPS,
    fewest: int = FEWEST_ROWS,
    blurred: bool = False,
) -> Statistics:
    def summarise(column: pd.Series) -> Numbers | Words:
        if column.dtype == "category":
            return Words.of(column.iloc[rows], fewest, blurred)
        return Numbers.of(column.to_numpy()[rows], groups, fewest, blurred)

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
