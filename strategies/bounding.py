"""Bounds what one client can do to a round, by the length of its update and by the rows that it claims."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .algorithm import Algorithm, Wrapper
from .changes import Received, Vector, VectorLayout, norm
from .rounds import Round, Step
from .sums import Mean, Sum, Total
from .updates import ClientId, Payload, Weights

Guide: TypeAlias = Callable[[Weights, np.random.Generator], Weights]

KEPT_SHARES = "kept shares"
"""In a total's notes: for each client, the share of its weight in the round that bounding left it."""

_FEWEST_CLIENTS = 3  # the median of fewer is no majority's
_MOST_ROWS, _LONG, _LONGEST = 2.0, 1.5, 3.0  # in medians
_AGAINST, _ALONG = -0.02, 0.02  # cosines with a guide
_SLOWEST_FALL = 0.8  # of the limit, from one round to the next
_AT_REST = 0.1  # the share of the limit below which the majority has nothing to learn or to undo
_OPPOSED = -0.5  # the cosine at which long updates count as wholly against the short ones
_CONTRARY, _MEMORY = -0.15, 0.7  # a running mean of cosines, and how much of it a round keeps


class _Claim(NamedTuple):
    """What a client sent, and the share of its weight that bounding left it."""

    length: float
    rows: float
    kept: float


@dataclass(frozen=True)
class _LongUpdates:
    clients: list[ClientId]
    share: float
    """Their share of the rows that count in the round."""
    mean: Vector
    limit: float
    """The length to which they were shortened."""


class _BoundedSum:
    def __init__(self, inner: Sum, own: Weights, guided: bool) -> None:
        self.inner, self.way = inner, own.get("way")
        self.length, self.rows = (float(own.get(name, 0)) for name in ("length", "rows"))
        self.limit = float(own.get("limit", _LONG * self.length))
        self.claims: dict[ClientId, _Claim] = {}
        # The long updates are also added up apart, since only from a mean can they be taken out again.
        self.long = Mean() if isinstance(inner, Mean) and not guided else None

    def _longest(self, update: Received) -> float:
        if self.way is None or update.length <= self.limit:
            return self.limit
        cosine = np.einsum("i,i", update.unscaled[: len(self.way)], self.way) * update.factor / update.length
        if cosine < _AGAINST:
            return 0.0
        return self.length * (_LONGEST if cosine > _ALONG else _LONG)

    def _counted(self, rows: float) -> float:
        return min(rows, _MOST_ROWS * self.rows)

    def _is_long(self, length: float) -> bool:
        return self.limit > 0 and length > _LONG * self.length

    def add(self, update: Received) -> None:
        if self.limit:
            bounded = update.shortened(self._longest(update), self._counted(update.rows))
            kept = bounded.factor / update.factor * bounded.rows / update.rows
        else:  # round 1 has no medians yet, so all get one length, which `finish` scales to the median
            bounded, kept = update.scaled(1 / update.length if update.length else 1.0, rows=1), 1.0
        self.claims[update.client] = _Claim(update.length, update.rows, kept)
        self.inner.add(bounded)
        if self.long and self._is_long(update.length):
            self.long.add(bounded)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({"way": None} if self.claims else {})  # it need not travel back

    def merge(self, other: "_BoundedSum") -> None:
        self.inner.merge(other.inner)
        self.claims |= other.claims
        if self.long and other.long:
            self.long.merge(other.long)

    def finish(self, layout: VectorLayout, rng: np.random.Generator) -> Total:
        total = self.inner.finish(layout, rng)
        length, rows, _ = np.quantile(list(self.claims.values()), 0.5, axis=0, method="lower")
        total = total if self.limit else total.scaled(length)
        total.notes["medians"] = length, rows
        total.notes[KEPT_SHARES] = {client: claim.kept for client, claim in self.claims.items()}
        if self.long:
            fall = 1.0 if _LONG * length < _AT_REST * self.limit else _SLOWEST_FALL
            total.notes |= {"least limit": fall * self.limit, "long": self._long(self.long, layout, rng)}
        return total

    def _long(self, mean: Mean, layout: VectorLayout, rng: np.random.Generator) -> _LongUpdates | None:
        """Return the long updates, if there are both long and short ones."""
        clients = [client for client, claim in self.claims.items() if self._is_long(claim.length)]
        rows = {client: self._counted(claim.rows) for client, claim in self.claims.items()}
        share = math.fsum(rows[client] for client in clients) / math.fsum(rows.values()) if clients else 0
        if not 0 < share < 1:
            return None
        return _LongUpdates(clients, share, mean.finish(layout, rng).change[: layout.floats], self.limit)


def _cosine(first: Vector, second: Vector) -> float:
    lengths = norm(first) * norm(second)
    return float(np.einsum("i,i", first, second)) / lengths if 0 < lengths < math.inf else 0.0


def _judged(total: Total, long: _LongUpdates, own: Weights) -> tuple[Total, Weights]:
    """Turn the long updates down if they go against the short ones. Return the total, and what to remember.

    Going against the others proves no attack: so does a device with a rare fault to teach. But when the model moves,
    all who descend a loss change their updates in a like way, and those who climb it in the opposite way.
    """
    floats = total.layout.floats
    short = (total.change[:floats] - long.share * long.mean) / (1 - long.share)
    direction = long.mean / long.limit
    memory = {"long": direction.astype(np.float32), "short": short.astype(np.float32)}
    if "long" in own:
        latest = _cosine(direction - own["long"], short - own["short"])
        memory["agreement"] = np.asarray(_MEMORY * own.get("agreement", latest) + (1 - _MEMORY) * latest)
    if (cosine := _cosine(long.mean, short)) >= 0:
        return total, memory
    are_reversed = memory.get("agreement", 0) < _CONTRARY
    majority_pace = _LONG * float(own["length"]) / long.limit  # 1 while it is learning, and near 0 once it is done
    kept = 0.0 if are_reversed else 1 - min(1, cosine / _OPPOSED) * majority_pace
    total.notes[KEPT_SHARES] |= {client: kept * total.notes[KEPT_SHARES][client] for client in long.clients}
    change = (1 - long.share) * short + kept * long.share * long.mean
    return replace(total, change=np.concatenate([change, total.change[floats:]])), memory


class Bounded(Wrapper):
    """Limits what one client can do to a round, so that a minority of bad clients cannot ruin the model.

    An update that is longer than 1.5 times the median is shortened to that limit, and no client counts for more than
    twice the median rows. The medians come from the round before, so that workers can add up their clients without
    waiting for each other. In round 1, all clients count equally, and every update is scaled to the median length.

    If `inner` takes a mean, more rules tell an attack from a device with a rare fault to teach. The limit falls by at
    most a fifth a round, and stops falling once the other clients have nothing left to learn. Until then, long updates
    that point against the short ones get less weight. They get none if they also react to each new model in the
    opposite way, as reversed updates do.

    Args:
        guide: A function `guide(weights, rng)` that trains the model a little on the server's own rows. It replaces the
            rules of the last paragraph: a long update is dropped if it points against the guide's change, and may be
            three medians long if it points the same way.
    """

    def __init__(self, inner: Algorithm, guide: Guide | None = None) -> None:
        super().__init__(inner)
        self.guide = guide

    def zero(self, state: Weights) -> Sum:
        return _BoundedSum(super().zero(state), self.apart(state)[0], guided=self.guide is not None)

    def _way(self, weights: Weights, rng: np.random.Generator) -> dict[str, Vector]:
        if self.guide is None:
            return {}
        layout = VectorLayout(Payload(weights))
        way = layout.change(self.guide(weights, rng))[: layout.floats]
        return {"way": way / length} if 0 < (length := norm(way)) < np.inf else {}

    def server_step(self, round: Round, total: Total) -> Step:
        if long := total.notes.pop("long", None):
            own, inner = self.apart(round.state)
            total, memory = _judged(total, long, own)
            round = replace(round, state=self.together(own | memory, inner))
        return super().server_step(round, total)

    def after(self, step: Step, own: Weights, round: Round, total: Total) -> tuple[Step, Weights]:
        keeps_old_medians = own and total.count < _FEWEST_CLIENTS
        length, rows = (own["length"], own["rows"]) if keeps_old_medians else total.notes["medians"]
        limit = max(_LONG * length, total.notes.get("least limit", 0.0))
        memory = {name: array for name, array in own.items() if name != "way"}
        latest = {"length": length, "rows": rows, "limit": np.asarray(limit)}
        return step, memory | latest | self._way(step.weights or {}, round.rng)
