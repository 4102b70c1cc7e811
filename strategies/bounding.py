"""Bounds what one client can do to a round, by the length of its update and by the rows that it claims."""

import numpy as np

from .algorithm import Round, Step, Wrapper
from .changes import Layout, Received
from .sums import Sum, Total
from .updates import ClientId, Weights

SAY = "say"
"""In a total's notes: for each client, the share of its say that bounding left it."""

_FEWEST_CLIENTS = 3  # the median of fewer is no majority's
_MOST_MEDIANS = 2.0


class _BoundedSum:
    def __init__(self, inner: Sum, longest: float | None, most_rows: float) -> None:
        self.inner, self.longest, self.most_rows = inner, longest, most_rows
        self.claims: dict[ClientId, tuple[float, float]] = {}

    def add(self, update: Received) -> None:
        self.claims[update.client] = update.length, update.rows
        if self.longest is None:
            self.inner.add(update.scaled(1 / update.length if update.length else 1.0, rows=1))
        else:
            self.inner.add(update.shortened(self.longest, min(update.rows, self.most_rows)))

    def merge(self, other: "_BoundedSum") -> None:
        self.inner.merge(other.inner)
        self.claims |= other.claims

    def finish(self, layout: Layout, rng: np.random.Generator) -> Total:
        total = self.inner.finish(layout, rng)
        lengths, rows = np.array(list(self.claims.values())).T
        middle = (len(rows) - 1) // 2
        median, most_rows = np.sort(lengths)[middle], _MOST_MEDIANS * np.sort(rows)[middle]
        if self.longest is None:
            total = total.scaled(median)
        longest = self.longest or median
        say = np.minimum(1, longest / np.maximum(lengths, 1e-30)) * np.minimum(1, most_rows / rows)
        total.notes |= {"bounds": (median, most_rows), SAY: dict(zip(self.claims, say.tolist(), strict=True))}
        return total


class Bounded(Wrapper):
    """Shortens each update to the median length, and counts no client for more than twice the median rows.

    The medians are those of the round before, so that workers can fold their clients without waiting for the others.
    In the first round every client counts equally, and every update gets that round's median length.
    """

    def zero(self, state: Weights) -> Sum:
        own = self.apart(state)[0]
        return _BoundedSum(super().zero(state), float(own.get("longest", 0)) or None, float(own.get("rows", 1)))

    def after(self, step: Step, own: Weights, round: Round, total: Total) -> tuple[Step, Weights]:
        if own and total.count < _FEWEST_CLIENTS:
            return step, own
        return step, dict(zip(("longest", "rows"), total.notes["bounds"], strict=True))
