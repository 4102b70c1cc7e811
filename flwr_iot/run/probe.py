"""Settles `--window auto` and a device's own scale before training, on validation rows.

A quick stand-in for the network judges each choice: ridge regression on the inputs and on random ReLU features of
them. It is fitted from sums of products, which clients could share.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from ..clients.training import dense
from ..datasets.streams import Indices
from ..models.blueprint import Inputs

WINDOWS = (12, 36, 108)
WORTHWHILE = 0.98
"""A choice has to bring the loss down to this share of the plainer one's."""

_MOST_ROWS, _MOST_INPUTS, _RANDOM_FEATURES = 12_000, 400, 128
_RIDGES = (1e-3, 3e-2)


def sampled(rows: Indices) -> Indices:
    return rows[:: 1 + len(rows) // _MOST_ROWS]


def probe_loss(
    inputs: Inputs, y: NDArray[Any], classes: int, train: Indices, validation: Indices, device: NDArray[Any] | None
) -> float:
    """Return the validation loss. With `device`, each device also gets a level of its own, as fine-tuning would."""
    rng, width = np.random.default_rng(0), inputs.x.shape[1]
    narrowing = rng.normal(size=(width, _MOST_INPUTS)).astype(np.float32) / width**0.5 if width > _MOST_INPUTS else None
    width = min(width, _MOST_INPUTS)
    turn = (rng.normal(size=(width, _RANDOM_FEATURES)) / width**0.5).astype(np.float32)
    shift = rng.normal(0, 0.5, _RANDOM_FEATURES).astype(np.float32)

    def features(rows: Indices) -> NDArray[np.float64]:
        plain = np.clip(dense(inputs.x[rows]), -6, 6)
        plain = plain if narrowing is None else plain @ narrowing
        return np.column_stack([np.ones(len(rows)), plain, np.maximum(plain @ turn + shift, 0)])

    def targets(rows: Indices) -> NDArray[Any]:
        centre, spread = inputs.units.at(rows)
        return np.asarray(y[rows, None] == np.arange(classes) if classes else ((y[rows] - centre) / spread)[:, None])

    with threadpool_limits(1):
        known, wanted, asked = features(train), targets(train).astype(float), features(validation)
        gram, products, losses = known.T @ known, known.T @ wanted, []
        for ridge in _RIDGES:
            weights = np.linalg.solve(gram + ridge * len(train) * np.eye(len(gram)), products)
            guesses = asked @ weights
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
