"""A user's own models, mods and strategies."""

import os
import signal
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp.strategy import FedAvg, FedAvgM


def normalised(inputs, outputs):
    from torch import nn

    return nn.Sequential(nn.Linear(inputs, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.2), nn.Linear(12, outputs))


def too_wide(inputs, outputs):
    return normalised(inputs, outputs + 2)


def counting(message, context, call_next):
    """Shifts the update by a count kept in the client's state and by global noise, so that losing either shows."""
    count = context.state.setdefault("visits", MetricRecord({"count": 0}))
    count["count"] += 1
    reply = call_next(message, context)
    shift = np.float32(1e-3 * (count["count"] + np.random.random()))
    for key, array in reply.content["arrays"].items():
        if array.dtype == "float32":
            reply.content["arrays"][key] = type(array)(array.numpy() + shift)
    return reply


def second_raises(message, context, call_next):
    if context.node_id == 1:
        raise OSError("the sensor is on fire")
    return call_next(message, context)


def all_raise(message, context, call_next):
    raise OSError("the sensor is on fire")


def hangs(message, context, call_next):
    time.sleep(600)


def dies_once(message, context, call_next):
    marker = Path(os.environ["DEATH_MARKER"])
    if (context.node_id, message.metadata.group_id) == (2, "2") and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return call_next(message, context)


def slow(message, context, call_next):
    time.sleep(0.02)
    return call_next(message, context)


class Halving(FedAvg):
    """Takes ever smaller steps, and offers its state."""

    rate = 1.0

    def configure_train(self, server_round, arrays, config, grid):
        self.before = arrays
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        mean, metrics = super().aggregate_train(server_round, replies)
        self.rate /= 2
        stepped = {
            key: type(old)(old.numpy() + self.rate * (mean[key].numpy() - old.numpy()))
            for key, old in self.before.items()
        }
        return ArrayRecord(stepped), metrics

    def state_dict(self):
        return {"rate": np.array(self.rate)}

    def load_state_dict(self, state):
        self.rate = float(state["rate"])


without_hook = FedAvgM(server_momentum=0.5)
waits_for_ever = FedAvg(min_available_nodes=50)
