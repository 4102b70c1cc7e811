"""What a client can share about its columns without sharing rows, and how such summaries add up."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import BaseModel

from .known import REGISTER_RANGE
from .threads import mapped

FEWEST_ROWS = 5
"""Nothing that is shared stands for fewer rows, so that none of it is a single reading."""

_GROUPS = 129
_MOST_SKETCHED_ROWS = 200_000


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
    def of(cls, values: NDArray[Any]) -> "Numbers":
        absent = np.isnan(values)
        present = values[~absent] if absent.any() else values
        missing = len(values) - len(present)
        if len(present) < FEWEST_ROWS:
            return cls(missing=missing)
        sample, low, high = np.sort(present[:: 1 + len(present) // _MOST_SKETCHED_ROWS]), present.min(), present.max()
        edges = np.linspace(0, len(sample), min(_GROUPS, len(sample) // FEWEST_ROWS) + 1).astype(int)
        # Summed from each group's first reading, so that a group of equal readings has just their value.
        above_first = sample - np.repeat(sample[edges[:-1]], np.diff(edges))
        means = sample[edges[:-1]] + np.add.reduceat(above_first, edges[:-1]) / np.diff(edges)
        beyond = (
            0 if 0 <= low <= high < REGISTER_RANGE else np.count_nonzero((present < 0) | (present >= REGISTER_RANGE))
        )
        return cls(
            count=len(present), missing=missing, mean=present.mean() if low < high else low,
            variance=present.var() if low < high else 0, beyond_registers=int(beyond), quantiles=means.tolist(),
        )  # fmt: skip

    @classmethod
    def merge(cls, parts: Sequence["Numbers"]) -> "Numbers":
        missing, parts = sum(part.missing for part in parts), [part for part in parts if part.count]
        if not parts:
            return cls(missing=missing)
        counts = [part.count for part in parts]
        mean = parts[0].mean + np.average([part.mean - parts[0].mean for part in parts], weights=counts)
        variance = np.average([part.variance + (part.mean - mean) ** 2 for part in parts], weights=counts)
        points = np.concatenate([part.quantiles for part in parts])
        weights = np.concatenate([np.full(len(part.quantiles), part.count / len(part.quantiles)) for part in parts])
        quantiles = np.quantile(points, np.linspace(0, 1, _GROUPS), weights=weights, method="inverted_cdf")
        return cls(
            count=sum(counts), missing=missing, mean=mean, variance=variance, quantiles=quantiles.tolist(),
            beyond_registers=sum(part.beyond_registers for part in parts),
        )  # fmt: skip


class Words(BaseModel):
    kind: Literal["words"] = "words"
    counts: dict[str, int] = {}
    missing: int = 0

    @classmethod
    def of(cls, column: pd.Series) -> "Words":
        counts = column.value_counts(sort=False)
        return cls(counts=counts[counts >= FEWEST_ROWS].to_dict(), missing=len(column) - counts.sum())

    @classmethod
    def merge(cls, parts: Sequence["Words"]) -> "Words":
        counts: Counter[str] = sum((Counter(part.counts) for part in parts), Counter())
        return cls(counts=counts, missing=sum(part.missing for part in parts))


Statistics = dict[str, Numbers | Words]


def describe(features: pd.DataFrame, rows: NDArray[Any] | slice = slice(None)) -> Statistics:
    def summarise(column: pd.Series) -> Numbers | Words:
        return Words.of(column.iloc[rows]) if column.dtype == "category" else Numbers.of(column.to_numpy()[rows])

    return dict(zip(features, mapped(summarise, [column for _, column in features.items()]), strict=True))


def merge(parts: Sequence[Statistics]) -> Statistics:
    """Return the statistics of several clients' rows together."""
    merged: Statistics = {}
    for name, first in parts[0].items():
        alike: list[Any] = [part[name] for part in parts]
        merged[name] = first.merge(alike)
    return merged
