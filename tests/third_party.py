"""A Flower app that knows nothing of flwr-iot, with a mod and client state. Run with the engine's name."""

import json
import os
import sys

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg


def doubling_mod(message, context, call_next):
    message.content["config"]["gain"] = 2 * message.content["config"].get("gain", 1)
    return call_next(message, context)


client_app, server_app = ClientApp(mods=[doubling_mod]), ServerApp()


@client_app.train()
def train(message, context):
    place, seen = context.node_config["partition-id"], context.state.setdefault("seen", MetricRecord({"rounds": 0}))
    seen["rounds"] += 1
    if place == context.node_config["num-partitions"] - 1:
        raise ValueError("the last client is broken")
    (weights,) = message.content["arrays"].to_numpy_ndarrays()
    weights = weights + message.content["config"]["gain"] * (place + 1) * seen["rounds"]
    return Message(
        RecordDict({"arrays": ArrayRecord([weights]), "metrics": MetricRecord({"num-examples": place + 1})}),
        reply_to=message,
    )


@client_app.evaluate()
def evaluate(message, context):
    return Message(
        RecordDict({"metrics": MetricRecord({"num-examples": 1, "rounds": context.state["seen"]["rounds"]})}),
        reply_to=message,
    )


@server_app.main()
def main(grid, context):
    result = FedAvg(min_available_nodes=4, min_train_nodes=4).start(grid, ArrayRecord([np.zeros(1)]), num_rounds=3)
    print("RESULT", json.dumps([result.arrays["0"].numpy().item(), result.evaluate_metrics_clientapp[3]["rounds"]]))


if __name__ == "__main__":
    if sys.argv[1] == "stock":
        from flwr.simulation import run_simulation

        os.environ["RAY_ADDRESS"] = "local"  # or it would wait for any cluster that `ray start` once noted
        run_simulation(server_app, client_app, 4)
    else:
        from flwr_iot.engines import run_app

        run_app(server_app, client_app, 4, engine=sys.argv[1])
