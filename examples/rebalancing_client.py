"""flwr-iot's client, with your own module and sampler, under Flower's own FedAvg. The data is synthetic."""

import numpy as np
import torch
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from imblearn.over_sampling import BorderlineSMOTE
from torch import nn

from flwr_iot.clients import RebalancingClient, Training, reply
from flwr_iot.engines import run_app

client_app, server_app = ClientApp(), ServerApp()


def network():
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))


@client_app.train()
@client_app.evaluate()
def answer(message, context):
    device = context.node_config["partition-id"]
    x = np.random.default_rng(device).normal(size=(600, 4))
    y = x[:, 0] + x[:, 1] > 2  # about one row in twelve
    client = RebalancingClient(network(), x, y, sampler=BorderlineSMOTE(), training=Training(lr=0.01), client_id=device)
    return reply(client, message)


@server_app.main()
def main(grid, context):
    torch.manual_seed(0)
    counts = FedAvg().start(grid, ArrayRecord(network().state_dict()), num_rounds=3).evaluate_metrics_clientapp[3]
    print(f"F1 on synthetic data: {2 * counts['tp'] / (2 * counts['tp'] + counts['fp'] + counts['fn']):.3f}")


if __name__ == "__main__":
    run_app(server_app, client_app, 3)
