"""Fine-tuning: after the last round, each client trains the global model further on its own rows."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..strategies import Algorithm, Learner, Served, Wrapper, trainable
from ..strategies.algorithm import OwnModel
from ..strategies.updates import Weights, split_off
from .linear_fit import as_network, can_hold, fit_linear

SECOND = "second/"
"""Before the names of a second model in a client's state, where one has been trained already."""

_STAGES, _RATE_KEPT = 8, 0.65
STRETCHES = 8
_ERRORS = 1.5  # a gain within one stretch alone, such as one incident, comes to 1 standard error
_WELL_BELOW = 0.95  # a second model whose loss is lower by this much counts, however uneven its gain
_MOST_LINEAR_CELLS = 50_000_000
_SIZE_AFRESH, _STAGES_AFRESH, _RATE_AFRESH, _DECAY_AFRESH = 0.5, 20, 3.0, 3e-3


class FineTuned(Wrapper):
    """After the last round, each client trains the global model further, in stages with a falling learning rate.

    It keeps the stage that does best on its own validation rows.

    Args:
        cautious: Do as `--personal auto` does. Keep the tuned model only if it is clearly better, and also try tuning
            just the last layer. Then train a second model on the client's rows alone, and use it, or the mean of the
            two, if that does better.
    """

    def __init__(self, inner: Algorithm, cautious: bool = False) -> None:
        super().__init__(inner)
        self.cautious = cautious

    def client_model(self, weights: Served, state: Weights, client: Learner) -> OwnModel:
        own = super().client_model(weights, state, client)
        if isinstance(own, list):
            return own
        start = own or weights
        if not self.cautious:
            return tuned(client, start)[0]
        if len(before := client.validation_losses(start)) < STRETCHES:
            return own
        # First, so that its random draws are the same whatever the global model.
        network = split_off(state, SECOND)[0] or own_network(client, start)
        second, second_losses = _best(client, start, [network, *_own_linear(client, start)])
        tunings = tuned(client, start, body(start)), tuned(client, start)
        best_tuned, tuned_losses = min(tunings, key=lambda tuning: tuning[1].mean())
        if _gains(before, tuned_losses):
            own, before = best_tuned, tuned_losses
        both = [own or weights, second]
        both_losses = client.validation_losses(*both)
        if second_losses.mean() < _WELL_BELOW * before.mean() or _gains(before, both_losses):
            return second if _gains(both_losses, second_losses) else both
        return own


def _gains(before: NDArray[Any], after: NDArray[Any]) -> bool:
    """Neighbouring rows err alike, so the standard error is measured between stretches of them."""
    if not np.isfinite(after).all():
        return False
    return beyond_noise(np.array([stretch.mean() for stretch in np.array_split(before - after, STRETCHES)]))


def beyond_noise(gains: NDArray[Any]) -> bool:
    """Tell whether the `gains` in some stretches of rows are more than luck."""
    return bool(gains.mean() > _ERRORS * gains.std(ddof=1) / len(gains) ** 0.5)


def own_network(client: Learner, like: Weights) -> Weights:
    """Train a network on the client's rows alone. Later draws are the same as if it had been at hand."""
    before = client.rng.bit_generator.state
    network = _best(client, like, _afresh(client, like))[0]
    client.rng.bit_generator.state = before
    return network


def _own_linear(client: Learner, like: Weights) -> list[Weights]:
    """Return a linear model of the client's rows, if the network can hold one."""
    first, last = next(iter(like.values())), next(reversed(like.values()))
    if first.ndim != 2 or client.rows * first.shape[1] > _MOST_LINEAR_CELLS:
        return []
    x, targets = client.inputs(), client.labels()
    if (x.ndim, targets.ndim) != (2, 1) or not can_hold(like, x.shape[1]):
        return []
    classes = len(last)
    if classes == 1:  # one output is a detector's or a regression's
        classes = 2 if np.isin(targets, (0, 1)).all() else 0
    return [as_network(fit_linear(x, targets, classes), like)]


def body(weights: Weights) -> list[str]:
    """Return the arrays that lie before the last layer."""
    last = trainable(weights)[-1].rpartition(".")[0]
    return [key for key in weights if key.rpartition(".")[0] != last]


def _stages(client: Learner, weights: Weights, frozen: Collection[str]) -> Iterator[Weights]:
    for stage in range(_STAGES):
        yield (weights := client.train(weights, frozen=frozen, lr=client.lr * _RATE_KEPT**stage).weights)


def _drawn(weights: Weights, rng: np.random.Generator) -> Weights:
    """Return small random matrices and zero biases. The scales of normalising layers stay."""
    drawn = dict(weights)
    for key in trainable(weights):
        if (array := weights[key]).ndim > 1:
            limit = _SIZE_AFRESH * (6 / (len(array) + array[0].size)) ** 0.5
            drawn[key] = rng.uniform(-limit, limit, array.shape).astype(array.dtype)
        elif "bias" in key:
            drawn[key] = np.zeros_like(array)
    return drawn


def _afresh(client: Learner, weights: Weights) -> Iterator[Weights]:
    """Train from a small start with weight decay, for a plain model. Yield a running mean, as training is unsteady."""
    keys = trainable(weights)
    mean = weights = _drawn(weights, client.rng)
    origin = {key: np.zeros_like(weights[key]) for key in keys}
    for _ in range(_STAGES_AFRESH):
        weights = client.train(weights, lr=client.lr * _RATE_AFRESH, pull=_DECAY_AFRESH, anchor=origin).weights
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
