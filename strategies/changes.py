"""An update as the server sees it: one vector of changes, which can be measured, scaled and added."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from .updates import BadReplyError, ClientId, Payload, Weights, like

Vector = NDArray[Any]


def norm(vector: Vector) -> float:
    """Return the length. BLAS would give other bits on another number of threads."""
    return math.sqrt(np.einsum("i,i", vector, vector))


class VectorLayout:
    """Lays arrays out as their change from those of `blank`: floats first, then whole numbers such as counters."""

    def __init__(self, blank: Payload) -> None:
        self.blank = blank.arrays
        self._keys = sorted(self.blank, key=lambda key: self.blank[key].dtype.kind != "f")
        self._ends = list(accumulate(self.blank[key].size for key in self._keys))
        self.floats = sum(array.size for array in self.blank.values() if array.dtype.kind == "f")
        self.dtype = np.result_type(np.float32, *(a.dtype for a in self.blank.values() if a.dtype.kind == "f"))
        self.origin = self._flat(self.blank)

    def _flat(self, arrays: Weights) -> Vector:
        return np.concatenate([arrays[key] for key in self._keys] or [np.zeros(0)], axis=None, dtype=self.dtype)

    def change(self, arrays: Weights) -> Vector:
        change = self._flat(arrays)
        with np.errstate(over="ignore", invalid="ignore"):
            change -= self.origin
        return change

    def arrays(self, change: Vector) -> Weights:
        flat, ends = self.origin + change, dict(zip(self._keys, self._ends, strict=True))
        return {key: like(a, flat[ends[key] - a.size : ends[key]].reshape(a.shape)) for key, a in self.blank.items()}

    def conform(self, arrays: Weights) -> Weights:
        """Return `arrays` in the blank's order and types, or say why they do not fit."""
        if arrays.keys() != self.blank.keys():
            raise BadReplyError(f"its arrays differ from the model's in {sorted(arrays.keys() ^ self.blank)[:5]}")
        for key, expected in self.blank.items():
            array, kind = arrays[key], arrays[key].dtype.kind
            if array.shape != expected.shape:
                raise BadReplyError(f"array {key!r} has shape {array.shape}, not {expected.shape}")
            must_be_whole = kind == "f" and expected.dtype.kind != "f"
            if kind not in "biuf" or (must_be_whole and (array % 1).any()):
                raise BadReplyError(f"array {key!r} holds {array.dtype}, not {expected.dtype}")
        return {key: like(expected, arrays[key]) for key, expected in self.blank.items()}


class ModelStack(Protocol):
    """Several clients' models that stay where they were trained, such as on a GPU."""

    def __len__(self) -> int: ...

    def weighted_sum(self, factors: Vector) -> Vector: ...

    def weights(self, index: int) -> list[NDArray[Any]]: ...


@dataclass(eq=False)
class Received:
    """A valid update. It is given as `sent` arrays, as a `vector` of changes or as a place in a `batch`."""

    client: ClientId
    rows: float
    layout: VectorLayout
    metrics: Mapping[str, Any] = field(default_factory=dict)
    sent: Weights | None = None
    vector: Vector | None = None
    batch: tuple[ModelStack, int] | None = None
    factor: float = 1.0
    """How much of the change that was sent still counts."""
    sent_length: float | None = None
    score: tuple[float, ...] = ()
    source: Any = None
    """The reply as Flower delivered it."""

    @property
    def unscaled(self) -> Vector:
        if self.vector is None:
            self.vector = self.layout.change(self._as_sent())
        return self.vector

    @property
    def change(self) -> Vector:
        if self.factor == 1:
            return self.unscaled
        change = self.unscaled.copy()
        change[: self.layout.floats] *= self.factor
        return change

    @property
    def length(self) -> float:
        """The length of the change to the floating-point arrays."""
        if self.sent_length is None:
            with np.errstate(over="ignore", invalid="ignore"):
                self.sent_length = norm(self.unscaled[: self.layout.floats])
        return abs(self.factor) * self.sent_length

    @property
    def weights(self) -> Weights:
        return self.payload.weights

    @property
    def extra(self) -> Weights:
        return self.payload.extra

    @cached_property
    def payload(self) -> Payload:
        untouched = self.factor == 1 and (self.sent is not None or self.batch is not None)
        return Payload.of(self._as_sent() if untouched else self.layout.arrays(self.change))

    def _as_sent(self) -> Weights:
        if self.batch is None:
            return self.sent or {}
        return dict(zip(self.layout.blank, self.batch[0].weights(self.batch[1]), strict=True))

    def scaled(self, factor: float, rows: float | None = None) -> "Received":
        return replace(self, factor=self.factor * factor, rows=self.rows if rows is None else rows)

    def shortened(self, longest: float, rows: float | None = None) -> "Received":
        return self.scaled(longest / self.length if self.length > longest else 1.0, rows)

    def kept(self) -> "Received":
        """Return the same in one form alone, to hold on to or to send to another process."""
        if self.sent is None and self.batch is None:
            return self
        return replace(self, sent=self._as_sent(), vector=None, batch=None)
