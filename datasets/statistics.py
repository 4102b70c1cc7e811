"""What a client can share about its columns without sharing rows, and how such summaries add up."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import BaseModel

from .threads import mapped

_QUANTILES = 129
_ROWS_A_QUANTILE = 5
_MOST_SKETCHED_ROWS = 200_000


class Numbers(BaseModel):
    kind: Literal["numbers"] = "numbers"
    count: int = 0
    missing: int = 0
    mean: float = 0.0
    variance: float = 0.0
    quantiles: list[float] = []
    """Evenly spaced, from the least value to the greatest."""

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Numbers":
        absent = np.isnan(values)
        present = values[~absent] if absent.any() else values
        if not len(present):
            return cls(missing=len(values))
        sample = np.sort(present[:: 1 + len(present) // _MOST_SKETCHED_ROWS])
        points = min(_QUANTILES, 2 + len(present) // _ROWS_A_QUANTILE)
        quantiles = sample[np.linspace(0, len(sample) - 1, points).round().astype(int)]
        quantiles[[0, -1]] = present.min(), present.max()
        return cls(
            count=len(present), missing=len(values) - len(present), mean=present.mean(), variance=present.var(),
            quantiles=quantiles.tolist(),
        )  # fmt: skip

    @classmethod
    def merge(cls, parts: Sequence["Numbers"]) -> "Numbers":
        missing, parts = sum(part.missing for part in parts), [part for part in parts if part.count]
        if not parts:
            return cls(missing=missing)
        counts = [part.count for part in parts]
        mean = np.average([part.mean for part in parts], weights=counts)
        variance = np.average([part.variance + (part.mean - mean) ** 2 for part in parts], weights=counts)
        points = np.concatenate([part.quantiles for part in parts])
        weights = np.concatenate([np.full(len(part.quantiles), part.count / len(part.quantiles)) for part in parts])
        quantiles = np.quantile(points, np.linspace(0, 1, _QUANTILES), weights=weights, method="inverted_cdf")
        return cls(count=sum(counts), missing=missing, mean=mean, variance=variance, quantiles=quantiles.tolist())


class Words(BaseModel):
    kind: Literal["words"] = "words"
    counts: dict[str, int] = {}
    missing: int = 0

    @classmethod
    def of(cls, column: pd.Series) -> "Words":
        counts = column.value_counts(sort=False)
        return cls(counts=counts[counts > 0].to_dict(), missing=len(column) - counts.sum())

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
