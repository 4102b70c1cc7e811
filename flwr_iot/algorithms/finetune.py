"""Fine-tuning: after the last round, each client trains the global model further on its own rows."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..strategies import Algorithm, Learner, Wrapper, trainable
from ..strategies.updates import Weights

_STAGES, _RATE_KEPT = 8, 0.65
_STRETCHES = 8
_SHRUNK, _STAGES_AFRESH, _RATE_AFRESH = 0.1, 20, 3.0


class FineTuned(Wrapper):
    """Each client keeps the stage of fine-tuning that does best on its own validation rows.

    Args:
        cautious: Also try tuning the last layer alone, and starting nearly afresh, for a client unlike the others.
            Each step away from the global model has to gain more than the noise.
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
        near, losses = min(tuned(client, start, body(start)), tuned(client, start), key=lambda each: each[1].mean())
        if _gains(before, losses, errors=1):
            own, before = near, losses
        far, losses = _best(client, start, _afresh(client, start))
        return far if _gains(before, losses, errors=2) else own


def _gains(before: NDArray[Any], after: NDArray[Any], errors: float) -> bool:
    """Neighbouring rows err alike, so the standard error is measured between stretches of them."""
    if not np.isfinite(after).all():
        return False
    gains = np.array([stretch.mean() for stretch in np.array_split(before - after, _STRETCHES)])
    return bool(gains.mean() > errors * gains.std(ddof=1) / _STRETCHES**0.5)


def body(weights: Weights) -> list[str]:
    """Return the arrays that lie before the last layer."""
    last = trainable(weights)[-1].rpartition(".")[0]
    return [key for key in weights if key.rpartition(".")[0] != last]


def _stages(client: Learner, weights: Weights, frozen: Collection[str]) -> Iterator[Weights]:
    for stage in range(_STAGES):
        yield (weights := client.train(weights, frozen=frozen, lr=client.lr * _RATE_KEPT**stage).weights)


def _afresh(client: Learner, weights: Weights) -> Iterator[Weights]:
    """Shrunk weights forget most of the fleet (Ash and Adams, 2020). Yield a running mean, as training is unsteady."""
    keys = trainable(weights)
    mean = weights = weights | {key: _SHRUNK * weights[key] for key in keys}
    for _ in range(_STAGES_AFRESH):
        weights = client.train(weights, lr=client.lr * _RATE_AFRESH).weights
        yield (mean := weights | {key: (mean[key] + weights[key]) / 2 for key in keys})


def _best(client: Learner, start: Weights, models: Iterable[Weights]) -> tuple[Weights, NDArray[Any]]:
    best = start, np.full(1, np.inf)
    for weights in models:
        if not all(np.isfinite(array).all() for array in weights.values()):
            break
        losses = client.validation_losses(weights)
        if not len(losses) or losses.mean() < best[1].mean():
            best = weights, losses
    return best


def tuned(client: Learner, weights: Weights, frozen: Collection[str] = ()) -> tuple[Weights, NDArray[Any]]:
    """Train in stages at a falling rate. Return the best model and its losses; with no rows to tell, the last."""
    return _best(client, weights, _stages(client, weights, frozen))
