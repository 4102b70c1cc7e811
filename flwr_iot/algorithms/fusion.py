"""Bounds-aware fusion: clients train as in FedAvg, and each local model then speaks for the inputs that it knows."""

from dataclasses import replace

import numpy as np

from ..strategies import Algorithm, Kept, Learner, Payload, Round, Step, Total, Update
from ..strategies.changes import Received
from ..strategies.sums import Sum, mean_of
from ..strategies.updates import Weights

LOW, HIGH, REACH, ROWS = "fusion.low", "fusion.high", "fusion.reach", "fusion.rows"
LOCAL = "local."
"""In front of the name of each array that stacks the local models' arrays."""
MOST_CLIENTS = 1000
_REACH = 0.05  # of a feature's whole range: this far outside its bounds, a model's weight falls to 1/e


class BoundsFusion(Algorithm):
    """Keeps each client's latest model, with the lowest and the highest of each of its readings."""

    needs_readings = True
    serves = "fusion"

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
