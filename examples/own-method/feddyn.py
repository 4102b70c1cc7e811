"""FedDyn (Acar et al., 2021), added from outside the package. Run it with `--strategy feddyn:FedDyn`."""

import numpy as np

from flwr_iot.algorithms import Algorithm, Step, Update, trainable


class FedDyn(Algorithm):
    """Each client's loss gains a pull towards the global model, and a linear term that cancels the client's drift."""

    def __init__(self, alpha=0.1):
        self.alpha = alpha

    def init(self, weights):
        return {key: np.zeros_like(weights[key]) for key in trainable(weights)}

    def client_step(self, payload, state, client):
        start, drift = payload.weights, state or self.init(payload.weights)
        local = client.train(start, pull=self.alpha, correction=drift)
        drift = {key: drift[key] + self.alpha * (local.weights[key] - start[key]) for key in drift}
        return Update(local.weights, rows=1), drift

    def server_step(self, round, total):
        share = total.count / round.clients
        drift = {key: old + share * (total.weights[key] - round.weights[key]) for key, old in round.state.items()}
        weights = total.weights | {key: total.weights[key] + drift[key] for key in drift}
        length = np.linalg.norm(np.concatenate(list(drift.values()), axis=None))
        return Step(weights, drift, metrics={"drift": length})
