"""Fits a linear model to one device's rows, and writes it as a network's weights so that it runs wherever those do."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..strategies.updates import Weights
from .blas import one_thread

Matrix = NDArray[np.float64]

_MOST_ROWS, _MOST_INPUTS = 20_000, 300
_STEPS, _RIDGE = 12, 1.0
_SMALL_ERROR = 1e-3  # in deviations of the target


def _pull_and_weight(outputs: Matrix, wanted: Matrix, classes: int) -> tuple[Matrix, Matrix]:
    """Return each row's pull on the outputs, and the curvature of its loss: the absolute error, or cross-entropy."""
    if not classes:
        weight = 1 / np.maximum(np.abs(wanted - outputs), _SMALL_ERROR)
        return (wanted - outputs) * weight, weight
    if outputs.shape[1] == 1:
        chances = (1 + np.tanh(outputs / 2)) / 2
        return wanted - chances, chances * (1 - chances) + 1e-4
    chances = np.exp(outputs - outputs.max(axis=1, keepdims=True))
    chances /= chances.sum(axis=1, keepdims=True)
    return wanted - chances, 2 * (chances * (1 - chances)).max(axis=1, keepdims=True) + 1e-4


def fit_linear(x: NDArray[Any], targets: NDArray[Any], classes: int) -> Matrix:
    """Return a column for each output, with the bias last, by reweighted least squares. Two classes share one."""
    every = 1 + len(x) // _MOST_ROWS
    x, targets = x[::every].astype(np.float64), targets[::every, None].astype(np.float64)
    wanted = (targets == np.arange(classes)).astype(np.float64) if classes > 2 else targets
    with one_thread():
        telling = np.abs(x.T @ (wanted - wanted.mean(axis=0))).max(axis=1) / (x.std(axis=0) + 1e-9)
        used = np.sort(np.argsort(-telling, kind="stable")[:_MOST_INPUTS])
        inputs = np.column_stack([x[:, used], np.ones(len(x))])
        ridge = np.diag(np.append(np.full(len(used), _RIDGE), 1e-3))
        fitted = np.zeros((len(ridge), wanted.shape[1]))
        if not classes:
            fitted = np.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ wanted)
        for _ in range(_STEPS):
            pull, weight = _pull_and_weight(inputs @ fitted, wanted, classes)
            fitted += np.linalg.solve(inputs.T @ (inputs * weight) + ridge, inputs.T @ pull - ridge @ fitted)
    whole = np.zeros((x.shape[1] + 1, wanted.shape[1]))
    whole[np.append(used, -1)] = fitted
    return whole


def can_hold(like: Weights, inputs: int) -> bool:
    """Tell whether these are a stack of layers with two hidden units or more for each output."""
    matrices, biases = list(like.values())[::2], list(like.values())[1::2]
    if len(matrices) != len(biases) or any((m.ndim, b.ndim) != (2, 1) for m, b in zip(matrices, biases, strict=True)):
        return False
    wide = all(min(len(before), after.shape[1]) >= 2 * len(biases[-1]) for before, after in pairwise(matrices))
    return wide and matrices[0].shape[1] == inputs


def as_network(fitted: Matrix, like: Weights) -> Weights:
    """An output passes through ReLU layers unchanged as two units: its positive part, and its negative part."""
    network, same = {key: np.zeros_like(array) for key, array in like.items()}, np.eye(fitted.shape[1])
    arrays, matrix, bias = list(network.values()), fitted[:-1].T, fitted[-1]
    for layer in range(0, len(arrays), 2):
        if layer + 2 < len(arrays):
            matrix, bias = np.vstack([matrix, -matrix]), np.append(bias, -bias)
        arrays[layer][: len(matrix), : matrix.shape[1]], arrays[layer + 1][: len(bias)] = matrix, bias
        matrix, bias = np.hstack([same, -same]), np.zeros(len(same))
    return network
