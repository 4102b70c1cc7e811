"""The fused trainer: a client's whole local training in one compiled call."""

import math
import threading
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...network import weight_names
from ...training import Arrays, Rows, Trained, Trainer, TrainRequest, dense, existing_rows
from .forward import LOSSES
from .kernels import ANCHOR, CORRECTION, WEIGHTS, load_kernels
from .layout import Layout
from .optimizer import OPTIMIZERS

_PREDICT_BATCH = 144
_MOST_FLOATS_FLATTENED = 1 << 26
_NO_INDICES = np.zeros(0, np.int32)


class FusedTrainer:
    """Trains the ReLU network with these layer widths, inputs first, on one CPU core.

    The arrays of a result are consecutive views of one flat array.

    Args:
        general: Makes a torch trainer of the same network, for an algorithm's own loss and other work beyond this one.
        flattens: Whether rows of more dimensions, such as windows, are laid out flat.
        names: Of the arrays, if not those of `mlp(widths)`.
    """

    at_once = 1

    def __init__(
        self, widths: Sequence[int], general: Callable[[], Trainer] | None = None, flattens: bool = False,
        names: Sequence[str] = (),
    ) -> None:  # fmt: skip
        self.names = list(names or weight_names(widths))
        self.widths, self._make_general, self._flattens = tuple(widths), general, flattens
        self._shapes = [shape for fan_in, fan_out in pairwise(widths) for shape in ((fan_out, fan_in), (fan_out,))]
        self._parts = [slice(*ends) for ends in pairwise(accumulate(map(math.prod, self._shapes), initial=0))]

    def train(self, requests: Sequence[TrainRequest]) -> list[Trained]:
        return [self._train(request) for request in requests]

    def predict(self, weights: Arrays, x: Rows, rows: NDArray[Any] | None = None) -> NDArray[np.float32]:
        rows = existing_rows(x, rows)
        if not self._reads(x, rows):
            return self._general.predict(weights, x, rows)
        if _needs_converting(x):
            x, rows = _picked(x, rows), np.arange(len(rows))
        layout = _layout(self.widths, _PREDICT_BATCH, threading.get_ident())
        self._pack(layout, WEIGHTS, weights)
        outputs = np.empty((len(rows), self.widths[-1]), np.float32)
        load_kernels().predict(layout.record, *self._table(x), rows, _PREDICT_BATCH, outputs)
        return outputs

    def embeddings(self, weights: Arrays, x: Rows, rows: NDArray[Any]) -> NDArray[np.float32]:
        return self._general.embeddings(weights, x, rows)

    @cached_property
    def _general(self) -> Trainer:
        if self._make_general is None:
            raise ValueError("This trainer takes only flat rows and the usual losses. Get one from `trainer_for`.")
        return self._make_general()

    def _reads(self, x: Rows, rows: NDArray[Any]) -> bool:
        return len(x.shape) == 2 or (self._flattens and len(rows) * self.widths[0] <= _MOST_FLOATS_FLATTENED)

    def _train(self, request: TrainRequest) -> Trained:
        if request.own_loss or not self._reads(request.x, request.rows):
            return self._general.train([request])[0]
        x, y, rows, training = request.x, request.y, existing_rows(request.x, request.rows), request.training
        if y.size != x.shape[0] * (1 if training.loss == "multiclass" else self.widths[-1]):
            raise ValueError(f"Targets of shape {y.shape} do not fit {x.shape[0]} rows and {self.widths[-1]} outputs.")
        if _needs_converting(x):
            x, y, rows = _picked(x, rows), y[rows], np.arange(len(rows))
        # Rounding up lets clients smaller than a batch share memory.
        batch_size = min(training.batch_size, max(128, 1 << len(rows).bit_length()))
        layout = _layout(self.widths, batch_size, threading.get_ident())
        self._pack(layout, WEIGHTS, request.weights)
        if training.proximal_mu:
            self._pack(layout, ANCHOR, request.anchor or request.weights)
        if request.correction:
            self._pack(layout, CORRECTION, request.correction)
        results = np.empty((2 if request.correction else 1, self._parts[-1].stop), np.float32)
        load_kernels().train(
            layout.record, *self._table(x), _flat(y), rows, np.empty(len(rows), np.int64),
            _moves(len(self._shapes), request.frozen), results, batch_size, training.epochs, request.seed,
            LOSSES.index(training.loss), OPTIMIZERS.index(training.optimizer),
            training.lr, training.proximal_mu, training.clip_norm, training.momentum, training.weight_decay,
        )  # fmt: skip
        if not request.correction:
            return Trained(self._split(results[0]))
        for index in request.frozen:
            results[1, self._parts[index]] = 0
        return Trained(self._split(results[0]), self._split(results[1]))

    def _split(self, flat: NDArray[np.float32]) -> Arrays:
        return [flat[part].reshape(shape) for part, shape in zip(self._parts, self._shapes, strict=True)]

    def _pack(self, layout: Layout, vector: int, arrays: Arrays) -> None:
        if (shapes := [array.shape for array in arrays]) != self._shapes:
            raise ValueError(f"The network expects weights of shapes {self._shapes}, not {shapes}.")
        pack = load_kernels().pack
        for index, array in enumerate(arrays):
            pack(layout.record, vector, index, _flat(array))

    def _table(self, x: Rows) -> tuple[NDArray[Any], ...]:
        if x.shape[1:] != self.widths[:1]:
            raise ValueError(f"The network takes {self.widths[0]} inputs, but the rows have shape {x.shape}.")
        if isinstance(x, np.ndarray):
            return _flat(x), _NO_INDICES, _NO_INDICES
        x = x.tocsr()
        return _flat(x.data), _flat(x.indices, np.int32), _flat(x.indptr, np.int32)


def compile_kernels(announce: Callable[[], None] = lambda: None) -> None:
    """Load the compiled code. If there is none yet, `announce` that, and compile while other processes wait."""
    load_kernels(announce)


@lru_cache(maxsize=8)
def _layout(widths: tuple[int, ...], batch_size: int, _thread: int) -> Layout:
    return Layout(widths, batch_size)


@lru_cache(maxsize=8)
def _moves(arrays: int, frozen: frozenset[int]) -> NDArray[np.int64]:
    return np.array([index not in frozen for index in range(arrays)], np.int64)


def _flat(array: NDArray[Any], dtype: Any = np.float32) -> NDArray[Any]:
    return np.asarray(array, dtype).ravel()


def _picked(x: Rows, rows: NDArray[Any]) -> Rows:
    return x[rows] if len(x.shape) == 2 else dense(x[rows]).reshape(len(rows), math.prod(x.shape[1:]))


def _needs_converting(x: Rows) -> bool:
    """Then only the rows in use are converted, since the table may be far larger."""
    if len(x.shape) > 2:
        return True
    if isinstance(x, np.ndarray):
        return x.dtype != np.float32 or not x.flags.c_contiguous
    return bool(x.format == "csr" and (x.data.dtype != np.float32 or x.indptr.dtype != np.int32))
