"""What travels between the server and a client."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

Weights: TypeAlias = dict[str, NDArray[Any]]
ClientId: TypeAlias = int | str

LOG = logging.getLogger("flwr.iot")  # below Flower's logger, so that it shows in a Flower app's log
EXTRA = "extra:"
"""On the wire, this marks the name of an array that is no part of the model."""

_MOST_ROWS = 2.0**53


class BadReplyError(ValueError):
    """One client's reply cannot be used."""


@dataclass(frozen=True)
class Payload:
    """What the server sends a client: the model's `weights`, and any `extra` arrays."""

    weights: Weights
    extra: Weights = field(default_factory=dict, kw_only=True)

    @property
    def arrays(self) -> Weights:
        return self.weights | {EXTRA + key: array for key, array in self.extra.items()}

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for part in (self.weights, self.extra) for array in part.values())

    @classmethod
    def of(cls, arrays: Weights, *more: Any) -> Self:
        extra, weights = split_off(arrays, EXTRA)
        return cls(weights, *more, extra=extra)


@dataclass(frozen=True)
class Update(Payload):
    """What a client sends back. `rows` is its weight in a mean, and `metrics` are numbers that the server averages."""

    rows: float = 1
    metrics: Mapping[str, Any] = field(default_factory=dict)


def split_off(arrays: Weights, prefix: str) -> tuple[Weights, Weights]:
    """Return the arrays whose names start with `prefix`, without it, and the others."""
    own = {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}
    return own, {key: array for key, array in arrays.items() if not key.startswith(prefix)}


def client_order(client: ClientId) -> tuple[bool, int, str]:
    """Sort ids by value, whether Flower gives them as numbers or as text."""
    return (False, int(client), "") if str(client).isdecimal() else (True, 0, str(client))


def checked_count(rows: Any) -> float:
    if isinstance(rows, bool) or not isinstance(rows, Real) or not 0 < float(rows) < _MOST_ROWS:
        raise BadReplyError(f"its count of examples is {rows!r}, and not a positive number")
    return float(rows)


def finite_numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in metrics.items() if isinstance(value, Real) and math.isfinite(value)}


def like(reference: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
    """Return `values` in the type of `reference`, rounded if that holds whole numbers."""
    values = np.asarray(values)
    if values.dtype == reference.dtype:
        return values
    rounds = reference.dtype.kind in "biu" and values.dtype.kind == "f"
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(np.rint(values) if rounds else values).astype(reference.dtype)


def trainable(weights: Weights) -> list[str]:
    """Return the names of the arrays that training changes by gradient, which leaves out BatchNorm's statistics."""
    return [
        key
        for key, array in weights.items()
        if array.dtype.kind == "f" and not key.endswith(("running_mean", "running_var"))
    ]
