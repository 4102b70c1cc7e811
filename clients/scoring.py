"""Losses and counts that a network's raw outputs come to."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .training import Loss


def row_losses(outputs: NDArray[Any], y: NDArray[Any], loss: Loss) -> NDArray[Any]:
    if loss == "multiclass":
        shifted = outputs - outputs.max(axis=1, keepdims=True)
        return np.asarray(np.log(np.exp(shifted).sum(axis=1)) - shifted[np.arange(len(y)), y.astype(np.intp)])
    y = y.reshape(outputs.shape).astype(outputs.dtype, copy=False)
    if loss == "binary":
        each = np.maximum(outputs, 0) - outputs * y + np.log1p(np.exp(-np.abs(outputs)))
    else:
        each = np.square(outputs - y) if loss == "mse" else np.abs(outputs - y)
    return np.asarray(each[:, 0] if each.shape[1] == 1 else each.mean(axis=1))


def mean_loss(outputs: NDArray[Any], y: NDArray[Any], loss: Loss) -> float:
    return float(row_losses(outputs, y, loss).mean(dtype=np.float64))


def confusion(y: NDArray[Any], predicted: NDArray[Any], classes: int) -> NDArray[np.int64]:
    """Count rows by true class (down) and predicted class (across). Counts from several clients add up."""
    return np.bincount(y.astype(np.int64) * classes + predicted, minlength=classes**2).reshape(classes, classes)
