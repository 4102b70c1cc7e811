"""Turns readings into a network's inputs, by rules fitted to statistics of the training rows."""

from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from .errors import MOST_INPUTS, DataError, refuse_above
from .known import REGISTER_RANGE
from .reading.cells import name_key
from .statistics import FEWEST_ROWS, Numbers, Statistics, Words
from .threads import mapped

MOST_LEVELS = 256
FURTHEST_DEVIATIONS = 100.0
_SPARSE_BELOW = 0.2
_MOST_KNOTS, _KNOTS_IN_ALL, _ROWS_A_KNOT = 64, 512, 100
_ROWS_AT_ONCE = 1 << 15

Values = NDArray[np.float64]
Entries = list[tuple[Any, Any]]
"""For each nonzero of a row: its position among the feature's inputs, and its value. Either may be one number."""


class Standard(BaseModel):
    """A number in standard deviations from the mean. A missing one takes the mean.

    With `knots`, one more input stands for each knot, and a reading shares a weight of one between the two knots
    around it. With `flags_missing`, the last input says whether the reading was missing.
    """

    kind: Literal["standard"] = "standard"
    name: str
    mean: float
    scale: float
    flags_missing: bool = False
    knots: list[float] = []

    @property
    def width(self) -> int:
        return 1 + len(self.knots) + self.flags_missing

    def entries(self, values: Values) -> Entries:
        missing = np.isnan(values)
        values = np.where(missing, self.mean, values)
        entries: Entries = [(0, np.clip((values - self.mean) / self.scale, -FURTHEST_DEVIATIONS, FURTHEST_DEVIATIONS))]
        if self.knots:
            place = np.interp(values, self.knots, np.arange(len(self.knots)))
            below = np.minimum(place.astype(np.int32), len(self.knots) - 2)
            entries += [(1 + below, 1 - (place - below)), (2 + below, place - below)]
        return [*entries, (self.width - 1, missing)] if self.flags_missing else entries


class Bins(BaseModel):
    """A 16-bit register, one-hot in bins of `size`. A missing one is in no bin."""

    kind: Literal["bins"] = "bins"
    name: str
    size: int

    @property
    def width(self) -> int:
        return -(-REGISTER_RANGE // self.size)

    def entries(self, values: Values) -> Entries:
        return [(np.fmin(np.fmax(values / self.size, 0), self.width - 1).astype(np.int32), ~np.isnan(values))]


class Categories(BaseModel):
    """A word, one-hot. A missing one is the level "". A level that is not listed sets no input."""

    kind: Literal["categories"] = "categories"
    name: str
    levels: list[str]

    @property
    def width(self) -> int:
        return len(self.levels)

    def codes(self, words: pd.Categorical) -> Values:
        return np.asarray(
            pd.Index(self.levels, dtype=object).get_indexer([*words.categories, ""])[words.codes], np.float64
        )

    def entries(self, values: Values) -> Entries:
        return [(np.maximum(values, 0).astype(np.int32), values >= 0)] if self.levels else []


class Encoder(BaseModel):
    """`compact` gives one float for each feature of a row, which is cheap to hold and send; `expand`, the inputs."""

    features: list[Annotated[Standard | Bins | Categories, Field(discriminator="kind")]]

    @cached_property
    def width(self) -> int:
        return sum(feature.width for feature in self.features)

    @property
    def continuous(self) -> NDArray[np.bool_]:
        return np.array([not isinstance(feature, Categories) for feature in self.features])

    def compact(self, features: Any) -> Values:
        """Take the features from a DataFrame, or from a dict of arrays and `Categorical`s."""
        columns = [
            feature.codes(pd.Categorical(features[feature.name]))
            if isinstance(feature, Categories)
            else features[feature.name]
            for feature in self.features
        ]
        return np.array(columns, np.float64).T  # stored by column, which is how `expand` reads it

    @cached_property
    def standard(self) -> dict[int, Standard]:
        """The features that are standardised numbers, by their place."""
        return {place: feature for place, feature in enumerate(self.features) if isinstance(feature, Standard)}

    @cached_property
    def numbers(self) -> dict[int, Standard | Bins]:
        """The features that are numbers, by their place."""
        return {place: feature for place, feature in enumerate(self.features) if not isinstance(feature, Categories)}

    def deviations(self, values: Values) -> Values:
        """Return the standardised numbers alone, with NaN for missing ones."""
        features = self.standard.values()
        return np.asarray((values[:, list(self.standard)] - [f.mean for f in features]) / [f.scale for f in features])

    def expand(self, values: Values, more: NDArray[np.float32] | None = None) -> Any:
        """Return float32 inputs, followed by `more`: a CSR matrix where that saves work, and otherwise an array."""
        filled = sum(len(feature.entries(values[:0, 0])) for feature in self.features)
        added = 0 if more is None else more.shape[1]
        inputs = np.empty((len(values), filled + added), np.float32)
        places = np.empty(inputs.shape, np.int32) if filled < self.width else None
        if more is not None:
            inputs[:, filled:] = more
            if places is not None:
                places[:, filled:] = np.arange(self.width, self.width + added)

        def fill(top: int) -> None:
            rows, slot, offset = slice(top, top + _ROWS_AT_ONCE), 0, 0
            for feature, column in zip(self.features, values[rows].T, strict=True):
                for place, value in feature.entries(column):
                    inputs[rows, slot] = value
                    if places is not None:
                        places[rows, slot] = offset + place
                    slot += 1
                offset += feature.width

        list(mapped(fill, range(0, len(values), _ROWS_AT_ONCE)))
        if places is None:
            return inputs
        from scipy.sparse import csr_matrix

        starts = np.arange(0, inputs.size + 1, filled + added, dtype=np.int32 if inputs.size < 1 << 31 else np.int64)
        matrix = csr_matrix((inputs.ravel(), places.ravel(), starts), shape=(len(values), self.width + added))
        return matrix if filled < _SPARSE_BELOW * self.width else matrix.toarray()


def fit_encoder(statistics: Statistics, bin_size: int = 0, quantiles: bool = False) -> Encoder:
    """Put numbers in bins of `bin_size`, or standardise them, with `quantiles` as knots if asked."""
    features: list[Standard | Bins | Categories] = []
    for name in sorted(
        statistics, key=lambda name: (name_key(name), name)
    ):  # so that the order of a file's columns changes nothing
        column = statistics[name]
        if isinstance(column, Words):
            commonest = sorted(column.counts, key=lambda level: (-column.counts[level], level))[:MOST_LEVELS]
            features.append(Categories(name=name, levels=sorted(commonest) + [""] * bool(column.missing)))
        elif bin_size:
            if column.beyond_registers:
                raise DataError(
                    f"{name!r} has {column.beyond_registers:,} readings outside what bins cover, which is 0 to "
                    f"{REGISTER_RANGE - 1:,}. Pass --bin-size 0 to standardise it."
                )
            features.append(Bins(name=name, size=bin_size))
        else:
            scale = column.variance**0.5 or 1.0
            knots = _knots(column, len(statistics)) if quantiles else []
            features.append(
                Standard(name=name, mean=column.mean, scale=scale, flags_missing=column.missing > 0, knots=knots)
            )
    encoder = Encoder(features=features)
    if not encoder.width:
        raise DataError(f"No word of the features stands in {FEWEST_ROWS} training rows, so there is nothing to go by.")
    refuse_above(
        encoder.width, MOST_INPUTS, "inputs", "The encoded table", "Use fewer --features, or a larger --bin-size."
    )
    return encoder


def _knots(column: Numbers, columns: int) -> list[float]:
    count = min(_MOST_KNOTS, _KNOTS_IN_ALL // columns, column.count // (_ROWS_A_KNOT * columns))
    knots: Any = (
        np.unique(np.quantile(column.quantiles, np.linspace(0, 1, count + 1), method="nearest")) if count else []
    )
    return list(map(float, knots)) if len(knots) > 2 else []
