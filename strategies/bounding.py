"""Bounds what one client can do to a round, by the length of its update and by the rows that it claims."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from .algorithm import Algorithm, Round, Step, Wrapper
from .changes import Layout, Received, Vector, norm
from .sums import Sum, Total
from .updates import ClientId, Payload, Weights

Guide: TypeAlias = Callable[[Weights, np.random.Generator], Weights]

SAY = "say"
"""In a total's notes: for each client, the share of its say that bounding left it."""

_FEWEST_CLIENTS = 3  # the median of fewer is no majority's
_MOST_ROWS, _LONG, _LONGEST = 2.0, 1.5, 3.0  # in medians
_AGAINST, _ALONG = -0.02, 0.02  # cosines


class _BoundedSum:
    def __init__(self, inner: Sum, own: Weights) -> None:
        self.inner, self.way = inner, own.get("way")
        self.length, self.rows = (float(own.get(name, 0)) for name in ("length", "rows"))
        self.claims: dict[ClientId, tuple[float, float, float]] = {}

    def _longest(self, update: Received) -> float:
        if self.way is None or update.length <= _LONG * self.length:
            return _LONG * self.length
        cosine = np.einsum("i,i", update.unscaled[: len(self.way)], self.way) * update.factor / update.length
        return self.length * (0 if cosine < _AGAINST else _LONGEST if cosine > _ALONG else _LONG)

    def add(self, update: Received) -> None:
        if self.length:
            bounded = update.shortened(self._longest(update), min(update.rows, _MOST_ROWS * self.rows))
            say = bounded.factor / update.factor * bounded.rows / update.rows
        else:
            bounded, say = update.scaled(1 / update.length if update.length else 1.0, rows=1), 1.0
        self.claims[update.client] = update.length, update.rows, say
        self.inner.add(bounded)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({"way": None} if self.claims else {})  # it need not travel back

    def merge(self, other: "_BoundedSum") -> None:
        self.inner.merge(other.inner)
        self.claims |= other.claims

    def finish(self, layout: Layout, rng: np.random.Generator) -> Total:
        total = self.inner.finish(layout, rng)
        length, rows, _ = np.quantile(list(self.claims.values()), 0.5, axis=0, method="lower")
        total = total if self.length else total.scaled(length)
        total.notes |= {"medians": (length, rows), SAY: {client: claim[2] for client, claim in self.claims.items()}}
        return total


class Bounded(Wrapper):
    """Shortens each update to 1.5 times the median length, and counts no client for more than twice the median rows.

    The medians are those of the round before, so that workers can fold their clients without waiting for the others.
    In the first round every client counts equally, and every update gets that round's median length.

    Args:
        guide: Trains a model a little on the server's own rows. A long update then counts for nothing if it goes
            against that change, and for up to three medians if it goes along, as one with a rare fault to teach does.
    """

    def __init__(self, inner: Algorithm, guide: Guide | None = None) -> None:
        super().__init__(inner)
        self.guide = guide

    def zero(self, state: Weights) -> Sum:
        return _BoundedSum(super().zero(state), self.apart(state)[0])

    def _way(self, weights: Weights, rng: np.random.Generator) -> dict[str, Vector]:
        if self.guide is None:
            return {}
        layout = Layout(Payload(weights))
        way = layout.change(self.guide(weights, rng))[: layout.floats]
        return {"way": way / length} if 0 < (length := norm(way)) < np.inf else {}

    def after(self, step: Step, own: Weights, round: Round, total: Total) -> tuple[Step, Weights]:
        medians = (own["length"], own["rows"]) if own and total.count < _FEWEST_CLIENTS else total.notes["medians"]
        return step, dict(zip(("length", "rows"), medians, strict=True)) | self._way(step.weights or {}, round.rng)
