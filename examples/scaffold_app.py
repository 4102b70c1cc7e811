"""SCAFFOLD with compressed updates, in a Flower app with its own NumPy training loop. The data is synthetic."""

from types import SimpleNamespace

import numpy as np
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from flwr_iot.algorithms import Scaffold
from flwr_iot.engines import run_app
from flwr_iot.strategies import AlgorithmStrategy, Compressed, answer

algorithm = Compressed(Scaffold(exact=False), "fp16")  # the same on both sides
client_app, server_app = ClientApp(), ServerApp()


def readings(device):
    x = np.random.default_rng(device).normal(device % 3 - 1, 1, (300, 3))
    return x, x @ [2, -1, 0.5] > 0


class LogisticRegression:
    """All that SCAFFOLD asks of a client: to train with a correction to its gradient."""

    lr, steps = 0.3, 20

    def __init__(self, device):
        self.x, self.y = readings(device)
        self.rows = len(self.y)

    def train(self, weights, correction):
        w, total = weights["0"], 0
        for _ in range(self.steps):
            gradient = self.x.T @ (1 / (1 + np.exp(-self.x @ w)) - self.y) / self.rows
            w, total = w - self.lr * (gradient + correction["0"]), total + gradient
        return SimpleNamespace(weights={"0": w}, steps=self.steps, mean_gradient={"0": total / self.steps})


@client_app.train()
def train(message, context):
    return answer(algorithm, LogisticRegression(context.node_config["partition-id"]), message, context)


@server_app.main()
def main(grid, context):
    result = AlgorithmStrategy(algorithm, fraction_evaluate=0).start(grid, ArrayRecord([np.zeros(3)]), num_rounds=5)
    x, y = readings(100)
    print(f"Accuracy on synthetic data: {np.mean((x @ result.arrays['0'].numpy() > 0) == y):.3f}")


if __name__ == "__main__":
    run_app(server_app, client_app, 3)
