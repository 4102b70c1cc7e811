"""Fine-tuning: after the last round, each client trains the global model further on its own rows."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..strategies import Algorithm, Learner, Wrapper, trainable
from ..strategies.updates import Weights

_STAGES, _RATE_KEPT = 8, 0.65
_STRETCHES = 8


class FineTuned(Wrapper):
    """Each client keeps the stage of fine-tuning that does best on its own validation rows.

    Args:
        cautious: Also try tuning the last layer alone, and keep the global model unless the gain is beyond the noise.
    """

    def __init__(self, inner: Algorithm, cautious: bool = False) -> None:
        super().__init__(inner)
        self.cautious = cautious

    def client_model(self, weights: Weights, state: Weights, client: Learner) -> Weights | None:
        own = super().client_model(weights, state, client)
        start = own or weights
        if not self.cautious:
            return tuned(client, start)[0]
        if len(before := client.validation_losses(start)) < _STRETCHES:
            return own
        best, losses = min(tuned(client, start, body(start)), tuned(client, start), key=lambda each: each[1].mean())
        # Neighbouring rows err alike, so the noise is measured between stretches of them.
        gains = np.array([stretch.mean() for stretch in np.array_split(before - losses, _STRETCHES)])
        return best if gains.mean() > gains.std(ddof=1) / _STRETCHES**0.5 else own


def body(weights: Weights) -> list[str]:
    """Return the arrays that lie before the last layer."""
    last = trainable(weights)[-1].rpartition(".")[0]
    return [key for key in weights if key.rpartition(".")[0] != last]


def tuned(client: Learner, weights: Weights, frozen: Collection[str] = ()) -> tuple[Weights, NDArray[Any]]:
    """Train in stages at a falling rate. Return the best model and its losses; with no rows to tell, the last."""
    best = weights, np.full(1, np.inf)
    for stage in range(_STAGES):
        weights = client.train(weights, frozen=frozen, lr=client.lr * _RATE_KEPT**stage).weights
        if not all(np.isfinite(array).all() for array in weights.values()):
            break
        losses = client.validation_losses(weights)
        if not len(losses) or losses.mean() < best[1].mean():
            best = weights, losses
    return best
