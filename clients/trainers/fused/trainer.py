"""The fused trainer: a client's whole local training in one compiled call."""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numba.core.event import Listener, install_listener
from numpy.typing import NDArray

from ...training import Arrays, Rows, Trained, Training, TrainRequest, shuffled
from . import kernels
from .layout import Layout, aligned_zeros

_PREDICT_BATCH = 48
_NO_INDICES = np.zeros(0, np.int32)
_STATE_VECTORS = 8  # weights, gradient, mean square, mean, anchor, correction, summed gradient, what may move


@lru_cache(maxsize=8)
def _buffers(widths: tuple[int, ...], batch_size: int, _thread: int) -> tuple[Layout, NDArray[np.float32]]:
    layout = Layout(widths, batch_size)
    return layout, aligned_zeros(_STATE_VECTORS, layout.count)


def _read_only(array: NDArray[Any], dtype: Any) -> NDArray[Any]:
    # Ray hands out read-only arrays, which numba would compile for separately.
    view = np.ascontiguousarray(array, dtype).reshape(-1)
    view.flags.writeable = False
    return view


def _existing(rows: NDArray[Any], x: Rows) -> NDArray[np.int64]:
    if len(rows) and not 0 <= rows.min() <= rows.max() < x.shape[0]:
        raise IndexError("A row that does not exist was asked for.")
    return rows.astype(np.int64)


class FusedTrainer:
    """Trains the ReLU network with these layer widths, inputs first, on one CPU core."""

    at_once = 1

    def __init__(self, widths: Sequence[int]) -> None:
        self.widths = tuple(widths)

    def train(self, requests: Sequence[TrainRequest]) -> list[Trained]:
        return [self._train(request) for request in requests]

    def _train(self, request: TrainRequest) -> Trained:
        x, y, training, count = request.x, request.y, request.training, len(request.rows)
        table, targets = self._rows(x), _read_only(y, np.float32)
        if len(targets) != x.shape[0] * (1 if training.loss == "multiclass" else self.widths[-1]):
            raise ValueError(f"Targets of shape {y.shape} do not fit {x.shape[0]} rows and {self.widths[-1]} outputs.")
        rows = _existing(request.rows, x)
        # Rounding up lets clients smaller than a batch share buffers.
        capacity = min(training.batch_size, max(128, 1 << count.bit_length()))
        layout, state = _buffers(self.widths, capacity, threading.get_ident())
        state[:] = 0
        layout.load(state[0], request.weights)
        layout.load(state[4], request.anchor or request.weights)
        if request.correction:
            layout.load(state[5], request.correction)
        for index, view in enumerate(layout.views(state[7])):
            view[...] = index not in request.frozen
        settings = (
            kernels.LOSSES.index(training.loss), kernels.OPTIMIZERS.index(training.optimizer),
            capacity, layout.count, float(training.lr), float(training.proximal_mu), float(training.clip_norm),
            bool(request.correction), bool(request.frozen),
        )  # fmt: skip
        orders = rows[shuffled(np.arange(count), count, request.seed, np.arange(training.epochs)[:, None])]
        steps = kernels.train(layout.layers, state, layout.work, layout.scratch, table, targets, orders, settings, 0)
        mean = [view.copy() / max(1, steps) for view in layout.views(state[6])] if request.correction else None
        return Trained([view.copy() for view in layout.views(state[0])], mean)

    def predict(self, weights: Arrays, x: Rows, rows: NDArray[Any] | None = None) -> NDArray[np.float32]:
        layout, state = _buffers(self.widths, _PREDICT_BATCH, -threading.get_ident())
        layout.load(state[0], weights)
        order = np.arange(x.shape[0]) if rows is None else _existing(rows, x)
        outputs = np.empty((len(order), self.widths[-1]), np.float32)
        kernels.predict(layout.layers, state[0], layout.work, self._rows(x), order, _PREDICT_BATCH, outputs)
        return outputs

    def _rows(self, x: Rows) -> tuple[NDArray[Any], ...]:
        if x.ndim != 2 or x.shape[1] != self.widths[0]:
            raise ValueError(f"The network takes {self.widths[0]} inputs, but the rows have shape {x.shape}.")
        if isinstance(x, np.ndarray):
            values, columns, starts = x, _NO_INDICES, _NO_INDICES
        else:
            x = x.tocsr()
            values, columns, starts = x.data, x.indices, x.indptr
        return _read_only(values, np.float32), _read_only(columns, np.int32), _read_only(starts, np.int32)


def compile_kernels(announce: Callable[[], None] = lambda: None) -> None:
    """Load the compiled code. If there is none yet, `announce` that, and compile while other processes wait."""
    if kernels.train.signatures and kernels.predict.signatures:
        return
    trainer, x = FusedTrainer([1, 1]), np.zeros((1, 1), np.float32)
    weights = [x, x[0]]
    with (
        FileLock(Path(kernels.train.stats.cache_path, "compiling.lock")),
        install_listener("numba:compile", _Once(announce)),
    ):
        trainer.train([TrainRequest(weights, x, x, np.zeros(1, np.int64), Training(), 0)])
        trainer.predict(weights, x)


class _Once(Listener):  # type: ignore[misc]
    def __init__(self, call: Callable[[], None]) -> None:
        self._calls = [call]

    def on_start(self, event: Any) -> None:
        if self._calls:
            self._calls.pop()()

    def on_end(self, event: Any) -> None:
        pass
