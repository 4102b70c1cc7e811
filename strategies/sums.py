"""Sums of updates. Any grouping of the clients gives the same bits, so each worker can fold its own."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import iadd
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from .changes import Batch, Layout, Received, Vector
from .updates import Payload, Weights, client_order, finite_numbers

_BITS, _BITS_A_LEVEL = 44, 8  # 44 of an integer's 63 bits leave room for half a million terms
# Adding this rounds a float to a whole number, which then stands in its lowest bits.
_ROUNDER = np.float64(1.5 * 2**52)
_ROUNDER_BITS = np.array([_ROUNDER]).view(np.int64)


@dataclass
class Total:
    """What a round's updates come to. For a mean, `weights`, `extra` and `metrics` are means by rows."""

    layout: Layout
    change: Vector
    count: float
    """How many clients are in it."""
    metrics: dict[str, float] = field(default_factory=dict)
    updates: list[Received] = field(default_factory=list)
    """The updates themselves, from a sum that keeps any."""
    notes: dict[str, Any] = field(default_factory=dict)
    """What a sum that wraps another tells its own algorithm."""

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

    def finish(self, layout: Layout, rng: np.random.Generator) -> Total: ...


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
        level = max(-(-math.frexp(size)[1] // _BITS_A_LEVEL) * _BITS_A_LEVEL, -800)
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
    """The mean of the updates by rows."""

    def __init__(self) -> None:
        self._changes, self._rows = ExactSum(), list[float]()
        self._metrics: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self._waiting: dict[Batch, dict[int, float]] = defaultdict(dict)

    def add(self, update: Received) -> None:
        self._rows.append(update.rows)
        for name, value in finite_numbers(update.metrics).items():
            self._metrics[name].append((update.rows * value, update.rows))
        if update.layout.floats < len(update.layout.origin):
            self._changes.add(update.change, update.rows, float(np.abs(update.change).max()))
        elif update.batch:
            self._waiting[update.batch[0]][update.batch[1]] = update.rows * update.factor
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

    def finish(self, layout: Layout, rng: np.random.Generator) -> Total:
        self._settle()
        sums = {name: tuple(map(math.fsum, zip(*values, strict=True))) for name, values in self._metrics.items()}
        change = self._changes.total(len(layout.origin))
        change /= math.fsum(self._rows) or 1
        return Total(layout, change, len(self._rows), {name: sums[name][0] / sums[name][1] for name in sorted(sums)})


class Kept:
    """Keeps the updates themselves, for a rule that is no sum: all in client order, or the `best` few by score."""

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

    def finish(self, layout: Layout, rng: np.random.Generator) -> Total:
        updates = self._updates if self._best else sorted(self._updates, key=lambda each: client_order(each.client))
        return Total(
            layout,
            np.zeros(len(layout.origin)),
            self._count,
            updates=[replace(each, layout=layout) for each in updates],
        )


def _rank(update: Received) -> tuple[list[float], tuple[bool, int, str]]:
    """The highest score comes first, and then the lowest id."""
    return [-part for part in update.score], client_order(update.client)


def mean_of(updates: list[Received]) -> Total:
    mean = Mean()
    for update in updates:
        mean.add(update)
    return mean.finish(updates[0].layout, np.random.default_rng(0))
