"""A user's own models, mods and strategies."""

import os
import signal
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp.strategy import FedAvg, FedAvgM

from flwr_iot.algorithms import Algorithm, Scaffold, Step, Update
from flwr_iot.strategies import RuleStrategy
from flwr_iot.strategies.rules import RoundReport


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


def idle(message, context, call_next):
    return call_next(message, context)


def half_precision(message, context, call_next):
    reply = call_next(message, context)
    arrays = reply.content["arrays"]
    reply.content["arrays"] = ArrayRecord({key: type(a)(a.numpy().astype(np.float16)) for key, a in arrays.items()})
    return reply


class _Drawing:
    def __init__(self):
        self.state = {}

    def combine(self, updates):
        weights = None
        for update in updates:
            weights = update.weights if weights is None or np.random.random() < 0.5 else weights
        return RoundReport(weights)


def drawing_rule(**sampling):
    return RuleStrategy(_Drawing(), **sampling)


class Noisy(Algorithm):
    """Draws from the global generator on both sides, and has a metric of its own from round 2 on."""

    def client_step(self, payload, state, client):
        trained = client.train(payload.weights, lr=client.lr * np.random.uniform(0.5, 1))
        return Update(trained.weights, client.rows, {"rate": client.lr}), state

    def server_step(self, round, total):
        weights = {key: array * np.random.uniform(0.99, 1) for key, array in total.weights.items()}
        return Step(weights, metrics=total.metrics | ({"steps": 7, "late comer": 1.5} if round.number > 1 else {}))


class Twins(Algorithm):
    def client_model(self, weights, state, client):
        return [weights, client.train(weights).weights]


class MortalScaffold(Scaffold):
    def client_step(self, payload, state, client):
        marker = Path(os.environ["DEATH_MARKER"])
        if state and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().client_step(payload, state, client)


class Broken(Algorithm):
    def server_step(self, round, total):
        raise KeyError("the variate")


def convolution(inputs, outputs):
    from torch import nn

    class OverTime(nn.Module):
        def __init__(self):
            super().__init__()
            self.across, self.out = nn.Conv1d(inputs, 6, 2), nn.Linear(6, outputs)

        def forward(self, windows):
            return self.out(self.across(windows.transpose(1, 2)).relu().mean(dim=2))

    return OverTime()


OVERHEARD = []


def overhearing(message, context, call_next):
    reply = call_next(message, context)
    OVERHEARD.append((message.content, reply.content))
    return reply
