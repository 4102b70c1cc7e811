"""The rows that a cohort trains on, kept on the device in tensors whose addresses do not change."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..training import Rows, TrainRequest, dense, existing_rows
from .losses import Tensors
from .torch_trainer import rows_at_once, tensor


def inputs_of(table: Tensors, rows: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Return the table's `rows` as dense inputs, each of this `shape`."""
    values = table["x"][rows]
    if "places" not in table:
        return values
    return values.new_zeros(*rows.shape, *shape).scatter_add(-1, table["places"][rows].long(), values)


class DeviceTable:
    """`tensors` holds `x` and `y`. A sparse `x` has its stored values there, and their columns in `places`.

    A table that all requests share is sent once and kept. Of lazy tables, tables above `most_floats` and tables of
    single clients, the rows in use are sent for each cohort.
    """

    def __init__(self, device: str, most_floats: int) -> None:
        self.tensors: Tensors = {}
        self._device, self._most_floats = device, most_floats
        self._resident: tuple[Rows, Any] = (None, None)

    def holds(self, x: Rows) -> bool:
        return x is self._resident[0]

    def fits_whole(self, requests: Sequence[TrainRequest]) -> bool:
        x, y = requests[0].x, requests[0].y
        if not all(request.x is x and request.y is y for request in requests):
            return False
        if isinstance(x, np.ndarray):
            return x.size <= self._most_floats
        return self.holds(x) or (hasattr(x, "indptr") and 2 * x.shape[0] * _longest_row(x) <= self._most_floats)

    def load(self, requests: Sequence[TrainRequest]) -> torch.Tensor:
        """Return the rows of each request in turn, as rows of `tensors`."""
        rows = [existing_rows(request.x, request.rows) for request in requests]
        x, y = requests[0].x, requests[0].y
        if not self.fits_whole(requests):
            rows = self._send_rows(requests, rows)
        elif not (self.holds(x) and y is self._resident[1]):
            self._send_whole(x, y)
        return tensor(np.concatenate(rows)).to(self._device)

    def _send_whole(self, x: Rows, y: NDArray[Any]) -> None:
        if isinstance(x, np.ndarray):
            self.tensors.pop("places", None)
            self._put("x", dense(x))
        else:
            stored = np.arange(_longest_row(x)) < np.diff((csr := x.tocsr()).indptr)[:, None]
            for name, entries, dtype in (("x", csr.data, np.float32), ("places", csr.indices, np.int32)):
                padded = np.zeros(stored.shape, dtype)
                padded[stored] = entries
                self._put(name, padded)
        self._put("y", dense(y).reshape(len(y), -1))
        self._resident = (x, y)

    def _send_rows(self, requests: Sequence[TrainRequest], rows: list[NDArray[np.int64]]) -> list[NDArray[Any]]:
        """Return where each request's rows now lie."""
        self._resident, top, placed = (None, None), 0, []
        self.tensors.pop("places", None)
        total, step = sum(map(len, rows)), rows_at_once(requests[0].x)
        inputs = self._room("x", (total, *requests[0].x.shape[1:]), torch.float32)
        targets = self._room("y", (total, math.prod(requests[0].y.shape[1:])), torch.float32)
        for request, wanted in zip(requests, rows, strict=True):
            distinct, places = np.unique(wanted, return_inverse=True)
            placed.append(places + top)
            for first in range(0, len(distinct), step):
                block = distinct[first : first + step]
                inputs[top : top + len(block)] = tensor(dense(request.x[block]))
                targets[top : top + len(block)] = tensor(dense(request.y[block]).reshape(len(block), -1))
                top += len(block)
        return placed

    def _put(self, name: str, array: NDArray[Any]) -> None:
        source = tensor(array)
        self._room(name, array.shape, source.dtype)[: len(array)] = source

    def _room(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        held = self.tensors.get(name)
        if held is None or held.shape[1:] != shape[1:] or len(held) < shape[0]:
            rows = shape[0] * 5 // 4 + 1  # room to grow, since a new tensor means compiling again
            held = self.tensors[name] = torch.zeros(rows, *shape[1:], dtype=dtype, device=self._device)
        return held


def _longest_row(x: Rows) -> int:
    return int(np.diff(x.tocsr().indptr).max(initial=0))
