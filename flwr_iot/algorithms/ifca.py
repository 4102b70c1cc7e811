"""IFCA (Ghosh et al., 2020), with model averaging: each client trains whichever of k models suits its rows best."""

import numpy as np

from ..strategies import Algorithm, GroupMeans, Learner, Payload, Round, Served, Start, Step, Total, Update, Weights


class IFCA(Algorithm):
    """Keeps k models. Each client trains, and predicts with, the one that has the lowest loss on its rows.

    A new device gets the model of the cluster with the most rows.

    Args:
        k: The number of clusters. Each client is sent all of their models, and sends one back.
    """

    one_model = False

    def __init__(self, k: int = 2) -> None:
        if not (isinstance(k, int) and 1 <= k <= 100):
            raise ValueError("IFCA needs a whole number k from 1 to 100.")
        self.k = k

    def init(self, weights: Start) -> Weights:
        return _stacked([weights, *(weights.fresh() for _ in range(1, self.k))])

    def broadcast(self, weights: Weights, state: Weights) -> Payload:
        return Payload(weights, extra={key: stack[1:] for key, stack in state.items()})  # `weights` are the first

    def client_step(self, payload: Payload, state: Weights, client: Learner) -> tuple[Update, Weights]:
        models = [payload.weights, *_unstacked(payload.extra)]
        cluster = _nearest(models, client)
        moved = _moved(payload.weights, models[cluster], client.train(models[cluster]).weights)
        return Update(moved, client.rows, {"cluster": cluster}), state

    def zero(self, state: Weights) -> GroupMeans:
        return GroupMeans("cluster", self.k)

    def server_step(self, round: Round, total: Total) -> Step:
        models, rows = _unstacked(round.state), np.zeros(self.k)
        for mean in total.updates:
            cluster = int(mean.client)
            models[cluster], rows[cluster] = _moved(models[cluster], round.weights, mean.weights), mean.rows
        return Step(models[0], _stacked(models), {"clusters": len(total.updates)}, served=models[rows.argmax()])

    def publish(self, state: Weights) -> Weights:
        return state

    def client_model(self, weights: Served, state: Weights, client: Learner) -> Weights:
        models = _unstacked(weights.published)
        return models[_nearest(models, client)]


def _nearest(models: list[Weights], client: Learner) -> int:
    return int(np.argmin([np.nan_to_num(client.training_losses(model).mean(), nan=np.inf) for model in models]))


def _moved(model: Weights, start: Weights, end: Weights) -> Weights:
    """The server measures each update from the first model, so a cluster's change travels as a change to that one."""
    return {key: end[key] + (model[key] - start[key]) for key in model}


def _stacked(models: list[Weights]) -> Weights:
    return {key: np.stack([model[key] for model in models]) for key in models[0]}


def _unstacked(stacks: Weights) -> list[Weights]:
    return [dict(zip(stacks, map(np.asarray, arrays), strict=True)) for arrays in zip(*stacks.values(), strict=True)]
