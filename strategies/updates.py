"""Screens a round's replies, so that a rule sees only sound updates, one at a time and in client order."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Weights: TypeAlias = dict[str, NDArray[Any]]
ClientId: TypeAlias = int | str

LOG = logging.getLogger("flwr.iot")  # below Flower's logger, so that it shows in a Flower app's log


class BadReplyError(ValueError):
    """One client's reply cannot be used."""


class TooFewUpdatesError(RuntimeError):
    """The round has too few sound updates to change the model."""


@dataclass(frozen=True)
class Update:
    client: ClientId
    weights: Weights
    rows: float
    metrics: Mapping[str, Any] = field(default_factory=dict)
    source: Any = None
    """The reply as Flower delivered it."""


Reply: TypeAlias = tuple[ClientId, Callable[[], Update]]
"""A client, and a function that decodes its reply or raises `BadReplyError`."""


def client_order(client: ClientId) -> tuple[bool, int, str]:
    """Sort ids by value, whether Flower gives them as numbers or as text."""
    return (False, int(client), "") if str(client).isdecimal() else (True, 0, str(client))


def checked_count(rows: Any) -> float:
    if isinstance(rows, bool) or not isinstance(rows, Real) or not 0 < float(rows) < math.inf:
        raise BadReplyError(f"its count of examples is {rows!r}")
    return float(rows)


def like(reference: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
    """Return `values` in the type of `reference`, rounded if that holds whole numbers."""
    rounds = reference.dtype.kind in "biu" and values.dtype.kind == "f"
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(np.rint(values) if rounds else values).astype(reference.dtype, copy=False)


def _conform(weights: Weights, reference: Weights) -> Weights:
    if weights.keys() != reference.keys():
        raise BadReplyError(f"its arrays differ from the model's in {sorted(weights.keys() ^ reference.keys())[:5]}")
    conformed = {}
    for key, expected in reference.items():
        array = weights[key]
        if array.shape != expected.shape:
            raise BadReplyError(f"array {key!r} has shape {array.shape}, not {expected.shape}")
        if array.dtype.kind not in "biuf" or (array.dtype.kind == "f" != expected.dtype.kind and (array % 1).any()):
            raise BadReplyError(f"array {key!r} holds {array.dtype}, not {expected.dtype}")
        conformed[key] = array if array.dtype == expected.dtype else like(expected, array)
        if not np.isfinite(conformed[key]).all():
            raise BadReplyError(f"array {key!r} holds NaN or infinity")
    return conformed


class Updates:
    """The sound updates among `replies`, which must come in client order. Iterate over it once.

    Without the `current` model to compare with, the commonest layout among the replies counts as right.
    """

    def __init__(self, replies: Iterable[Reply], current: Weights | None, min_updates: int = 1) -> None:
        self._replies, self.current, self.min_updates = replies, current, max(1, min_updates)
        self.accepted: dict[ClientId, Mapping[str, Any]] = {}
        """Each sound client's metrics."""
        self.rejected: dict[ClientId, str] = {}
        self.on_update: Callable[[Update], None] = lambda update: None

    def __iter__(self) -> Iterator[Update]:
        updates, reference = self._decoded(), self.current
        if not reference:
            held = list(updates)
            layouts = [str(sorted((key, a.shape, a.dtype.str) for key, a in each.weights.items())) for each in held]
            reference = held[layouts.index(Counter(layouts).most_common(1)[0][0])].weights if held else {}
            updates = iter(held)
        for update in updates:
            try:
                if update.client in self.accepted:
                    LOG.warning("Left out a second reply from client %s.", update.client)
                    continue
                rows = checked_count(update.rows)
                update = Update(update.client, _conform(update.weights, reference), rows, update.metrics, update.source)
            except BadReplyError as error:
                self.reject(update.client, str(error))
                continue
            self.accepted[update.client] = update.metrics
            self.on_update(update)
            yield update
        # Raising here stops a rule before it has changed any state of its own.
        if len(self.accepted) < self.min_updates:
            raise TooFewUpdatesError(f"{len(self.accepted)} sound updates arrived, and {self.min_updates} are needed")

    def reject(self, client: ClientId, cause: str) -> None:
        self.accepted.pop(client, None)
        self.rejected[client] = cause
        LOG.warning("Left out client %s: %s", client, cause)

    def _decoded(self) -> Iterator[Update]:
        for client, decode in self._replies:
            try:
                update = decode()
            except (ValueError, TypeError, EOFError) as error:
                self.reject(client, str(error) if isinstance(error, BadReplyError) else f"it is unreadable: {error}")
            else:
                yield update
