"""What a plain NumPy transcription of a paper needs of a run."""

import numpy as np
from helpers import flat, prepared

from flwr_iot.clients.training import dense
from flwr_iot.seeds import generator

RATE, EPOCHS = 0.05, 3
# One batch holds a whole client, so the transcriptions need not know the order of the rows.
PLAIN = {
    "target": "watts", "features": "heat,load", "partition": "sorted", "hidden": "5", "optimizer": "sgd", "lr": RATE,
    "local_epochs": EPOCHS, "batch_size": 999, "rounds": 4,
}  # fmt: skip


class Paper:
    """The same clients and starting weights, with the squared error's gradient written out."""

    def __init__(self, results):
        setup = prepared(results.config)
        self.family = setup.federation.family
        start = self.family.initial_weights(generator(0, "weights"))
        self.shapes, self.start = [array.shape for array in start.values()], flat(start).astype(float)
        self.data = [(dense(setup.rows.x)[rows], setup.rows.targets[rows]) for rows in setup.rows.trained.values()]
        self.shares = np.array([len(y) for _, y in self.data]) / sum(len(y) for _, y in self.data)
        self.asked = results.clients.groupby("round")["client"].apply(list).tolist()

    def layers(self, vector):
        return map(np.reshape, np.split(vector, np.cumsum([np.prod(shape) for shape in self.shapes])[:-1]), self.shapes)

    def losses(self, vector, client):
        (first, bias, second, last), (x, y) = self.layers(vector), self.data[client]
        return (np.maximum(x @ first.T + bias, 0) @ second[0] + last - y) ** 2

    def gradient(self, vector, client):
        (first, bias, second, last), (x, y) = self.layers(vector), self.data[client]
        hidden = np.maximum(x @ first.T + bias, 0)
        error = 2 * (hidden @ second.T + last - y[:, None]) / len(y)
        back = (error @ second) * (hidden > 0)
        return np.concatenate([back.T @ x, back.sum(axis=0), error.T @ hidden, error.sum(axis=0)], axis=None)

    def descend(self, vector, client, steps=EPOCHS, more=lambda vector: 0):
        for _ in range(steps):
            vector = vector - RATE * (self.gradient(vector, client) + more(vector))
        return vector


def assert_same(weights, expected, paper):
    assert np.linalg.norm(flat(weights) - expected) < 1e-4 * np.linalg.norm(expected - paper.start)
