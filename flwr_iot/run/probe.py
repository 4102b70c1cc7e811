"""Settles `--window auto` and a device's own scale before training, on validation rows.

A quick stand-in for the network judges each choice: ridge regression on the inputs and on random ReLU features of
them. It is fitted from sums of products, which clients could share.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from ..clients.training import dense
from ..datasets.streams import Indices
from ..model.blueprint import Inputs

WINDOWS = (12, 36, 108)
WORTHWHILE = 0.98
"""A choice has to bring the loss down to this share of the plainer one's."""

_MOST_ROWS, _MOST_INPUTS, _RANDOM_FEATURES = 12_000, 400, 128
_RIDGES = (1e-3, 3e-2)
_WARY = 30.0  # times the ridge, on what holds history


def sampled(rows: Indices) -> Indices:
    return rows[:: 1 + len(rows) // _MOST_ROWS]


def _random_features(width: int) -> Callable[[NDArray[Any]], list[NDArray[Any]]]:
    """Return a function from rows to two blocks of columns: their inputs, narrowed if many, and random features."""
    rng = np.random.default_rng(0)
    narrowing = rng.normal(size=(width, _MOST_INPUTS)).astype(np.float32) / width**0.5 if width > _MOST_INPUTS else None
    width = min(width, _MOST_INPUTS)
    turn = (rng.normal(size=(width, _RANDOM_FEATURES)) / width**0.5).astype(np.float32)
    shift = rng.normal(0, 0.5, _RANDOM_FEATURES).astype(np.float32)

    def blocks(plain: NDArray[Any]) -> list[NDArray[Any]]:
        plain = plain if narrowing is None else plain @ narrowing
        return [plain, np.maximum(plain @ turn + shift, 0)]

    return blocks


def _penalties(columns: int, present: int, usual: int) -> list[NDArray[np.float64]]:
    """Return each fit's ridge on the columns, with infinity for those that it leaves out.

    Among history's many inputs, random features lose sight of the row's own. So two more fits also get the features
    that they would have without history, which come after the `usual` columns. The first `present` hold no history.
    """
    place = np.arange(columns)
    shapes = [np.where(place < usual, 1, np.inf)]
    if columns > usual:
        shapes += [np.ones(columns), np.where((present <= place) & (place < usual), _WARY, 1)]
    return [ridge * shape for ridge in _RIDGES for shape in shapes]


def probe_loss(
    inputs: Inputs, y: NDArray[Any], classes: int, train: Indices, validation: Indices, device: NDArray[Any] | None
) -> float:
    """Return the validation loss. With `device`, each device also gets a level of its own, as fine-tuning would."""
    width = inputs.x.shape[1]
    present = width - (0 if inputs.past is None or width > _MOST_INPUTS else inputs.past.shape[1])
    of_all, of_the_present = _random_features(width), _random_features(present)

    def features(rows: Indices) -> NDArray[np.float32]:
        plain = np.clip(dense(inputs.x[rows]), -6, 6)
        more = of_the_present(plain[:, :present])[1:] if present < width else []
        return np.column_stack([np.ones(len(rows), np.float32), *of_all(plain), *more])

    def targets(rows: Indices) -> NDArray[Any]:
        centre, spread = inputs.units.at(rows)
        return np.asarray(y[rows, None] == np.arange(classes) if classes else ((y[rows] - centre) / spread)[:, None])

    with threadpool_limits(1):
        known, wanted, asked = features(train), targets(train).astype(np.float32), features(validation)
        gram, products, losses = known.T @ known, known.T @ wanted, []
        for penalty in _penalties(len(gram), 1 + present, len(gram) - _RANDOM_FEATURES * (present < width)):
            used, weights = np.isfinite(penalty), np.zeros_like(products)
            weights[used] = np.linalg.solve(gram[used][:, used] + len(train) * np.diag(penalty[used]), products[used])
            guesses = (asked @ weights).astype(float)
            if device is not None:
                levels = np.zeros((device.max() + 1, wanted.shape[1]))
                np.add.at(levels, device[train], wanted - known @ weights)
                guesses += (levels / np.maximum(np.bincount(device[train], None, len(levels)), 1)[:, None])[
                    device[validation]
                ]
            if classes:
                losses.append(np.square(np.clip(guesses, 0, 1) - targets(validation)).sum(axis=1).mean())
            else:
                losses.append(np.mean(np.abs(guesses - targets(validation))[:, 0] * inputs.units.at(validation)[1]))
    return float(min(losses))
