"""Bounds-aware fusion: clients train as in FedAvg, and each local model then speaks for the inputs that it knows."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ..strategies import Algorithm, Kept, Learner, Payload, Round, Step, Total, Update
from ..strategies.changes import Received
from ..strategies.sums import Sum, mean_of
from ..strategies.updates import Weights
from .mixture import LOCAL, ROWS

LOW, HIGH, REACH = "fusion.low", "fusion.high", "fusion.reach"
MOST_CLIENTS = 1000
_REACH = 0.05  # of a feature's whole range: this far outside its bounds, a model's say falls to 1/e


class BoundsFusion(Algorithm):
    """Keeps each client's latest model, with the lowest and the highest of each of its readings."""

    needs_readings = True

    def client_step(self, payload: Payload, state: Weights, client: Learner) -> tuple[Update, Weights]:
        update, readings = super().client_step(payload, state, client)[0], client.readings()
        bounds = {name: np.nan_to_num(edge.reduce(readings)) for name, edge in (("low", np.fmin), ("high", np.fmax))}
        return replace(update, metrics=bounds), state

    def zero(self, state: Weights) -> Sum:
        return Kept()

    def server_step(self, round: Round, total: Total) -> Step:
        state = dict(round.state)
        for update in total.updates:
            state |= {f"{update.client}/{key}": array for key, array in _entry(update).items()}
        clients = sorted({key.partition("/")[0] for key in state})
        served = {key: np.stack([state[f"{client}/{key}"] for client in clients]) for key in _entry(total.updates[0])}
        ranges = served[HIGH].max(axis=0) - served[LOW].min(axis=0)
        served[REACH] = np.where(ranges > 0, _REACH * ranges, np.inf)
        return Step(mean_of(total.updates).weights, state, served=served)


def _entry(update: Received) -> Weights:
    bounds = {LOW: update.metrics["low"], HIGH: update.metrics["high"], ROWS: update.rows}
    return {key: np.asarray(value, np.float64) for key, value in bounds.items()} | {
        LOCAL + key: array for key, array in update.weights.items()
    }


def fusion_shares(served: Weights, values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each model's share of each row's prediction: its rows, discounted by how far outside its bounds it is."""
    values = np.ascontiguousarray(values)  # the layout would decide the order of the sums
    logits = np.empty((len(values), len(served[ROWS])))
    for client, (low, high) in enumerate(zip(served[LOW], served[HIGH], strict=True)):
        outside = np.fmax(np.maximum(low - values, values - high), 0) / served[REACH]
        logits[:, client] = np.log(served[ROWS][client]) - np.square(outside).sum(axis=1)
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))
