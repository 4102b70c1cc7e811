"""Histogram gradient boosting, as scikit-learn does it.

Each device of a fleet grows trees of its own on a short log. There, scikit-learn's import and its Python for each node
would take several times as long as the arithmetic.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..clients.trainers.fused.compiling import inner
from ..models.kernels import kernel

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Bins = NDArray[np.uint8]

_PULL, _CURVATURE, _ROWS = range(3)  # the sums in a bin of a histogram
_COLUMN, _CUT, _LEFT = range(3)  # a node's fields. Its right child follows its left one, and a leaf has 0 for that.
_LEAST_CURVATURE = 1e-3


class Boosting(NamedTuple):
    steps: int
    rate: float
    leaves: int
    rows_a_leaf: int
    bins: int
    ridge: float


@dataclass(frozen=True)
class Trees:
    start: Floats
    """The outputs before any tree. The trees take the outputs in turn."""
    nodes: Integers
    values: Floats
    """For each tree and node: a leaf's value, or the highest input that goes left."""

    def outputs(self, x: NDArray[Any]) -> Floats:
        """Return a regression's value, one logit for two classes, or a logit for each class."""
        outputs = np.tile(self.start, (len(x), 1))
        walk = kernel(_walk, "float32[:,:]", "int64[:,:,:]", "float64[:,:]", "!float64[:,:]")
        walk(np.asarray(x, np.float32), self.nodes, self.values, outputs)
        return outputs


def fit_trees(x: NDArray[Any], targets: NDArray[Any], classes: int, boosting: Boosting) -> Trees:
    """Lower the cross-entropy, or with no `classes` the absolute error."""
    wanted = (targets[:, None] == np.arange(classes) if classes > 2 else targets[:, None]).astype(np.float64)
    bins, edges = _binned(np.asarray(x, np.float32), boosting.bins)
    start, count = _constant(wanted, classes), 2 * boosting.leaves - 1
    outputs, trees = np.tile(start, (len(x), 1)), boosting.steps * len(start)
    nodes, values = np.zeros((trees, count, 3), np.int64), np.zeros((trees, count))
    histograms, leaf = np.empty((count, x.shape[1], boosting.bins, 3)), np.empty(len(x), np.uint8)
    limits, gains = np.array([boosting.rows_a_leaf, boosting.ridge], np.float64), np.empty(count)
    grow = kernel(
        _grow, "uint8[:,::1]", "float64[:]", "float64[:]", "float64[:]", "!float64[:,:,:,::1]", "!float64[::1]",
        "!int64[:,::1]", "!uint8[::1]",
    )  # fmt: skip
    for step in range(boosting.steps):
        pulls, curvatures = _pulls_and_curvatures(outputs, wanted, classes)
        for output, (pull, curvature) in enumerate(zip(pulls.T, curvatures.T, strict=True)):
            tree = step * len(start) + output
            grow(bins, pull, curvature, limits, histograms, gains, nodes[tree], leaf)
            if classes:
                sizes = np.bincount(leaf, curvature, count) + boosting.ridge + 1e-15
                values[tree] = boosting.rate * np.bincount(leaf, pull, count) / sizes
            else:
                values[tree] = boosting.rate * _medians(wanted[:, 0] - outputs[:, 0], leaf, count)
            outputs[:, output] += values[tree, leaf]
    return Trees(start, nodes, np.where(nodes[..., _LEFT], edges[nodes[..., _COLUMN], nodes[..., _CUT]], values))


def _binned(x: NDArray[np.float32], most: int) -> tuple[Bins, Floats]:
    """Return each input's bin, and each column's upper edges. A column of few values has a bin for each."""
    bins, edges = np.empty(x.shape, np.uint8), np.full((x.shape[1], most), np.inf)
    for place, column in enumerate(np.ascontiguousarray(x.T, np.float64)):
        ordered = column[order := np.argsort(column)]
        above = np.flatnonzero(np.diff(ordered)) + 1
        above = above if len(above) < most else np.arange(1, most) * len(ordered) // most
        edges[place, : len(above)] = (ordered[above - 1] + ordered[above]) / 2
        bins[order, place] = np.searchsorted(edges[place, : len(above)], ordered)
    return bins, edges


def _constant(wanted: Floats, classes: int) -> Floats:
    if not classes:
        return np.asarray(np.median(wanted, axis=0))
    shares = np.clip(wanted.mean(axis=0), 1e-15, 1 - 1e-15)
    return np.asarray(np.log(shares if classes > 2 else shares / (1 - shares)))


def _pulls_and_curvatures(outputs: Floats, wanted: Floats, classes: int) -> tuple[Floats, Floats]:
    if not classes:
        return np.sign(wanted - outputs), np.ones(wanted.shape)
    if classes > 2:
        chances = np.exp(outputs - outputs.max(axis=1, keepdims=True))
        chances /= chances.sum(axis=1, keepdims=True)
    else:
        chances = (1 + np.tanh(outputs / 2)) / 2
    return wanted - chances, chances * (1 - chances)


def _medians(errors: Floats, leaf: Bins, count: int) -> Floats:
    """Return the median of each node's errors. A node with no rows gets any value."""
    order, sizes = np.argsort(errors), np.bincount(leaf, None, count)
    ordered, firsts = errors[order[np.argsort(leaf[order], kind="stable")]], np.cumsum(sizes) - sizes
    return np.asarray(ordered.take([firsts + (sizes - 1) // 2, firsts + sizes // 2], mode="clip").mean(axis=0))


def _grow(
    bins: Bins, pulls: Floats, curvatures: Floats, limits: Floats, histograms: Floats, gains: Floats, nodes: Integers,
    leaf: Bins,
) -> None:  # fmt: skip
    """Split the leaf that gains most, until the `nodes` are used up. `leaf` gets each row's."""
    for row in range(len(bins)):
        leaf[row] = 0
    _add_up(bins, pulls, curvatures, leaf, 0, histograms[0])
    gains[0] = _best_split(histograms[0], limits, nodes[0])
    for left in range(1, len(nodes), 2):
        parent = 0
        for node in range(left):
            parent = node if gains[node] > gains[parent] else parent
        if gains[parent] <= 0:
            return
        column, cut, lead_of_the_right = nodes[parent, _COLUMN], nodes[parent, _CUT], 0
        nodes[parent, _LEFT], gains[parent] = left, 0
        for row in range(len(bins)):
            if leaf[row] == parent:
                goes_right = bins[row, column] > cut
                leaf[row] = left + goes_right
                lead_of_the_right += 2 * goes_right - 1
        smaller, larger = (left, left + 1) if lead_of_the_right > 0 else (left + 1, left)
        _add_up(bins, pulls, curvatures, leaf, smaller, histograms[smaller])
        _subtract(histograms[parent], histograms[smaller], histograms[larger])
        for child in (left, left + 1):
            gains[child] = _best_split(histograms[child], limits, nodes[child])


@inner
def _add_up(bins: Bins, pulls: Floats, curvatures: Floats, leaf: Bins, node: int, histogram: Floats) -> None:
    for place in range(histogram.size):
        histogram.flat[place] = 0
    for row in range(len(bins)):
        if leaf[row] == node:
            pull, curvature = pulls[row], curvatures[row]
            for column in range(bins.shape[1]):
                place = bins[row, column]
                histogram[column, place, _PULL] += pull
                histogram[column, place, _CURVATURE] += curvature
                histogram[column, place, _ROWS] += 1


@inner
def _subtract(whole: Floats, part: Floats, rest: Floats) -> None:
    for place in range(whole.size):
        rest.flat[place] = whole.flat[place] - part.flat[place]


@inner
def _best_split(histogram: Floats, limits: Floats, node: Integers) -> float:
    """Note the best column and cut in `node`, and return their gain, or 0 if no split is allowed."""
    fewest, ridge = limits[0], limits[1]
    all_pull = all_curvature = all_rows = 0.0
    for place in range(histogram.shape[1]):
        all_pull += histogram[0, place, _PULL]
        all_curvature += histogram[0, place, _CURVATURE]
        all_rows += histogram[0, place, _ROWS]
    best = unsplit = all_pull**2 / (all_curvature + ridge + 1e-15)
    for column in range(histogram.shape[0]):
        pull = curvature = rows = 0.0
        for place in range(histogram.shape[1]):
            pull += histogram[column, place, _PULL]
            curvature += histogram[column, place, _CURVATURE]
            rows += histogram[column, place, _ROWS]
            if all_rows - rows < fewest:
                break
            if rows >= fewest and min(curvature, all_curvature - curvature) >= _LEAST_CURVATURE:
                merit = pull**2 / (curvature + ridge) + (all_pull - pull) ** 2 / (all_curvature - curvature + ridge)
                if merit > best:
                    best, node[_COLUMN], node[_CUT] = merit, column, place
    return float(best - unsplit)


def _walk(x: NDArray[np.float32], nodes: Integers, values: Floats, outputs: Floats) -> None:
    for tree in range(len(nodes)):
        output = tree % outputs.shape[1]
        for row in range(len(x)):
            node = 0
            while nodes[tree, node, _LEFT]:
                node = nodes[tree, node, _LEFT] + (x[row, nodes[tree, node, _COLUMN]] > values[tree, node])
            outputs[row, output] += values[tree, node]
