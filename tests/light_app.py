"""A Flower app that needs only the light install. It prints the error that each algorithm ends with."""

from contextlib import suppress
from types import SimpleNamespace

import numpy as np
from flwr.app import ArrayRecord, Context, RecordDict

from flwr_iot.algorithms import Algorithm, FedNova, Scaffold
from flwr_iot.strategies import AlgorithmStrategy, Bounded, Compressed, Private, answer

TRUTH, NODES = np.array([2.0, -1.0]), range(1, 6)


def identify():
    """Outside its runtime, newer Flower makes no message until it is told whose it is."""
    with suppress(ImportError):
        from flwr.supercore.task_identity import TaskIdentity

        TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1


class LeastSquares:
    lr, rows = 0.1, 100

    def __init__(self, node):
        self.x, self.steps = np.random.default_rng(node).normal(size=(self.rows, 2)), 3 + node

    def train(self, weights, correction=None):
        w, total = weights["0"], 0
        for _ in range(self.steps):
            gradient = self.x.T @ self.x @ (w - TRUTH) / self.rows
            w, total = w - self.lr * (gradient + (correction["0"] if correction else 0)), total + gradient
        return SimpleNamespace(weights={"0": w}, steps=self.steps, mean_gradient={"0": total / self.steps})


def error_of(algorithm):
    contexts = {node: Context(1, node, {}, RecordDict(), {}) for node in NODES}

    def replies(messages, timeout):
        nodes = {message.metadata.dst_node_id: message for message in messages}
        return [answer(algorithm, LeastSquares(node), message, contexts[node]) for node, message in nodes.items()]

    grid = SimpleNamespace(get_node_ids=lambda: list(NODES), send_and_receive=replies)
    result = AlgorithmStrategy(algorithm, fraction_evaluate=0).start(grid, ArrayRecord([np.zeros(2)]), num_rounds=25)
    return np.abs(result.arrays["0"].numpy() - TRUTH).max()


if __name__ == "__main__":
    identify()
    wrapped = Bounded(Compressed(Algorithm(), "topk", share=0.5)), Private(Algorithm(), 0.01, len(NODES), clip=1)
    print(*map(error_of, (Scaffold(), FedNova(), *wrapped)))
