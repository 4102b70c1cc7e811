"""Sums of updates. Any grouping of the clients gives the same bits, so each worker can fold its own."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import iadd
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from .changes import ModelStack, Received, Vector, VectorLayout
from .updates import Payload, Weights, client_order, finite_numbers

_BITS, _BITS_A_LEVEL = 44, 8  # 44 of an integer's 63 bits leave room for half a million terms
_LOWEST_LEVEL = -800  # so that scaling a tiny term up cannot overflow
# Adding this rounds a float to a whole number, which then stands in its lowest bits.
_ROUNDER = np.float64(1.5 * 2**52)
_ROUNDER_BITS = np.array([_ROUNDER]).view(np.int64)


@dataclass
class Total:
    """The sum of a round's updates. Under `Mean`, `weights`, `extra` and `metrics` are means, weighted by rows."""

    layout: VectorLayout
    change: Vector
    count: float
    """How many updates went into it."""
    metrics: dict[str, float] = field(default_factory=dict)
    updates: list[Received] = field(default_factory=list)
    """The single updates under `Kept`, or the groups' means under `GroupMeans`."""
    notes: dict[str, Any] = field(default_factory=dict)
    """Anything else that a wrapper's sum needs to tell that wrapper's server step."""

    @cached_property
    def _payload(self) -> Payload:
        return Payload.of(self.layout.arrays(self.change))

    @property
    def weights(self) -> Weights:
        return self._payload.weights

    @property
    def extra(self) -> Weights:
        return self._payload.extra

    def scaled(self, factor: float) -> "Total":
        change = self.change.copy()
        change[: self.layout.floats] *= factor
        return replace(self, change=change, updates=[update.scaled(factor) for update in self.updates])


class Sum(Protocol):
    """`Algorithm.zero` makes one. It is pickled to the workers, and back."""

    def add(self, update: Received) -> None: ...

    def merge(self, other: Self) -> None: ...

    def finish(self, layout: VectorLayout, rng: np.random.Generator) -> Total: ...


class ExactSum:
    """Adds vectors in fixed point, where order does not matter.

    Each term is rounded by its own size alone, to 36 bits or more, and terms of like size share an accumulator.
    """

    def __init__(self) -> None:
        self._levels: dict[int, NDArray[np.int64]] = {}
        self._terms: dict[int, int] = defaultdict(int)

    def add(self, vector: Vector, factor: float, largest: float) -> None:
        """Add `factor` times `vector`, none of whose entries is above `largest` in size."""
        if not (size := abs(factor) * largest):
            return
        exponent = math.frexp(size)[1]
        level = max(math.ceil(exponent / _BITS_A_LEVEL) * _BITS_A_LEVEL, _LOWEST_LEVEL)
        term = np.multiply(vector, math.ldexp(factor, _BITS - level), dtype=np.float64)
        term += _ROUNDER
        self._take(level, term.view(np.int64), 1)

    def _take(self, level: int, integers: NDArray[np.int64], terms: int) -> None:
        if (held := self._levels.get(level)) is None:
            self._levels[level] = integers
        else:  # what comes from another process may be read-only
            self._levels[level] = np.add(held, integers, out=held if held.flags.writeable else None)
        self._terms[level] += terms

    def merge(self, other: "ExactSum") -> None:
        for level, integers in other._levels.items():
            self._take(level, integers, other._terms[level])

    def total(self, size: int) -> Vector:
        return reduce(iadd, map(self._level, sorted(self._levels))) if self._levels else np.zeros(size)

    def _level(self, level: int) -> Vector:
        rounders = _ROUNDER_BITS * self._terms[level]  # wraps around, as the sum did
        floats = np.subtract(self._levels[level], rounders, out=np.empty(len(self._levels[level])))
        floats *= math.ldexp(1, level - _BITS)
        return floats


class Mean:
    """The default sum: the mean of the updates, weighted by their rows."""

    def __init__(self) -> None:
        self._changes, self._rows = ExactSum(), list[float]()
        self._metrics: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self._waiting: dict[ModelStack, dict[int, float]] = defaultdict(dict)

    def add(self, update: Received) -> None:
        self._rows.append(update.rows)
        for name, value in finite_numbers(update.metrics).items():
            self._metrics[name].append((update.rows * value, update.rows))
        if update.layout.floats < len(update.layout.origin):
            self._changes.add(update.change, update.rows, float(np.abs(update.change).max()))
        elif update.batch:
            stack, place = update.batch
            self._waiting[stack][place] = update.rows * update.factor
        elif update.length:
            self._changes.add(update.unscaled, update.rows * update.factor, update.length / abs(update.factor))
        if len(self._waiting) > 1:
            self._settle(keep=1)

    def _settle(self, keep: int = 0) -> None:
        """Have each batch add up its own models, where they are."""
        for batch in list(self._waiting)[: len(self._waiting) - keep]:
            places = self._waiting.pop(batch)
            factors = np.zeros(len(batch))
            factors[list(places)] = list(places.values())
            total = batch.weighted_sum(factors)
            self._changes.add(total, 1.0, float(np.abs(total).max()))

    def __getstate__(self) -> dict[str, Any]:
        self._settle()
        return vars(self)

    def merge(self, other: "Mean") -> None:
        other._settle()
        self._changes.merge(other._changes)
        self._rows += other._rows
        for name, values in other._metrics.items():
            self._metrics[name] += values

    def finish(self, layout: VectorLayout, rng: np.random.Generator) -> Total:
        self._settle()
        change = self._changes.total(len(layout.origin))
        change /= math.fsum(self._rows) or 1
        metrics = {}
        for name in sorted(self._metrics):
            weighted, rows = zip(*self._metrics[name], strict=True)
            metrics[name] = math.fsum(weighted) / math.fsum(rows)
        return Total(layout, change, len(self._rows), metrics)


class Kept:
    """A sum that keeps the single updates: all of them in client order, or the `best` few by their score."""

    def __init__(self, best: int | None = None) -> None:
        self._best, self._count = best, 0
        self._updates: list[Received] = []

    def add(self, update: Received) -> None:
        self._count += 1
        full = self._best is not None and len(self._updates) == self._best
        if not full or _rank(update) < _rank(self._updates[-1]):
            self._keep([update.kept()])

    def __getstate__(self) -> dict[str, Any]:
        """A layout is twice the size of an update, and `finish` is given one."""
        unlaid: Any = None
        return vars(self) | {"_updates": [replace(update, layout=unlaid) for update in self._updates]}

    def merge(self, other: "Kept") -> None:
        self._count += other._count
        self._keep(other._updates)

    def _keep(self, updates: list[Received]) -> None:
        self._updates += updates
        if self._best is not None:
            self._updates = sorted(self._updates, key=_rank)[: self._best]

    def finish(self, layout: VectorLayout, rng: np.random.Generator) -> Total:
        updates = self._updates if self._best else sorted(self._updates, key=lambda each: client_order(each.client))
        updates = [replace(each, layout=layout) for each in updates]
        return Total(layout, np.zeros(len(layout.origin)), self._count, updates=updates)


def _rank(update: Received) -> tuple[list[float], tuple[bool, int, str]]:
    """The highest score comes first, and then the lowest id."""
    return [-part for part in update.score], client_order(update.client)


def mean_of(updates: list[Received]) -> Total:
    mean = Mean()
    for update in updates:
        mean.add(update)
    return mean.finish(updates[0].layout, np.random.default_rng(0))
