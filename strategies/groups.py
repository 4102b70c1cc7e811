"""A sum for methods with several global models."""

import math
from typing import Any

import numpy as np

from .changes import Received, VectorLayout
from .sums import Mean, Total


class GroupMeans:
    """A sum that keeps a separate mean, weighted by rows, for each of `count` groups of clients.

    Each update names its group, from 0, in the metric called `by`. An update that names none is left out. The means
    arrive in `total.updates`, one for each group that has members, with the group's number as its `client`.
    """

    def __init__(self, by: str, count: int) -> None:
        self.by = by
        self._means: dict[Any, Mean] = {group: Mean() for group in range(count)}
        self._rows: dict[Any, list[float]] = {group: [] for group in range(count)}

    def add(self, update: Received) -> None:
        if (group := update.metrics.get(self.by)) in range(len(self._means)):
            self._means[group].add(update)
            self._rows[group].append(update.rows)

    def merge(self, other: "GroupMeans") -> None:
        for group, mean in self._means.items():
            mean.merge(other._means[group])
            self._rows[group] += other._rows[group]

    def finish(self, layout: VectorLayout, rng: np.random.Generator) -> Total:
        totals = {group: mean.finish(layout, rng) for group, mean in self._means.items() if self._rows[group]}
        means = [
            Received(group, math.fsum(self._rows[group]), layout, total.metrics, vector=total.change)
            for group, total in totals.items()
        ]
        return Total(layout, np.zeros(len(layout.origin)), sum(map(len, self._rows.values())), updates=means)
