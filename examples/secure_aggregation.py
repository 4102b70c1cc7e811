"""Flower's SecAgg+ on flwr-iot's engine: the server sees only the sum of the updates. The data is synthetic."""

import numpy as np
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp

from flwr_iot.engines import run_app
from flwr_iot.strategies import classic

DEVICES = 5


def readings(device):
    x = np.random.default_rng(device).normal(size=(300, 3))
    return x, x @ [2, -1, 0.5] > 0


class Device(NumPyClient):
    def __init__(self, number):
        self.x, self.y = readings(number)

    def fit(self, parameters, config):
        (w,) = parameters
        return [w - self.x.T @ (1 / (1 + np.exp(-self.x @ w)) - self.y) / len(self.y)], len(self.y), {}


def evaluate(number, parameters, config):
    x, y = readings(100)
    print(f"Round {number}, accuracy on synthetic data: {np.mean((x @ parameters[0] > 0) == y):.3f}")


client_app = ClientApp(lambda context: Device(context.node_config["partition-id"]).to_client(), mods=[secaggplus_mod])
server_app = ServerApp()


@server_app.main()
def main(grid, context):
    start = ndarrays_to_parameters([np.zeros(3)])
    strategy = classic.FedAvg(initial_parameters=start, fraction_evaluate=0, evaluate_fn=evaluate)
    workflow = DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(num_shares=3, reconstruction_threshold=2))
    workflow(grid, LegacyContext(context, ServerConfig(num_rounds=3), strategy))


if __name__ == "__main__":
    run_app(server_app, client_app, DEVICES)
