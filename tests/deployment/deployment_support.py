"""A fleet's tables, and a grid that runs the deployment's two apps in this process."""

import copy
import itertools
from types import SimpleNamespace

import numpy as np
import pandas as pd
from flwr.app import Context, Message, RecordDict

from flwr_iot import Results
from flwr_iot.deployment import client_app, server_app
from flwr_iot.deployment.exchange import packed, unpacked
from flwr_iot.engines.private import flower_session, set_message_id, state_from_bytes, state_to_bytes

NAMES = ("pump-1", "pump-2", "pump-3")


def pump(seed, rows=1200, level=0.0, bias=0.0):
    """A synthetic log whose heat is noisy, and higher by `level`. Its faults last, so history helps to find them."""
    rng = np.random.default_rng(seed)
    faulty = (np.arange(rows) + 7 * seed) % 60 >= 45
    load, mode = rng.uniform(0, 100, rows).round(1), rng.choice(["eco", "boost"], rows)
    drift = pd.Series(rng.normal(0, 4, rows)).rolling(20, min_periods=1).mean().to_numpy()
    return pd.DataFrame(
        {
            "time": pd.date_range("2026-01-01", periods=rows, freq="min"),
            "heat": (40 + level + drift + 9 * faulty + rng.normal(0, 2, rows)).round(2),
            "load": load,
            "mode": mode,
            "state": np.where(faulty, "fault", "ok"),
            "watts": (200 + bias + 2 * load + 30 * (mode == "boost") + rng.normal(0, 2, rows)).round(1),
        }
    )


def write_fleet(folder, tables=None, server=None):
    (folder / "devices").mkdir(exist_ok=True)
    for name, table in zip(NAMES, tables or map(pump, range(3)), strict=True):
        table.to_csv(folder / f"devices/{name}.csv", index=False)
    (pump(9) if server is None else server).to_csv(folder / "server.csv", index=False)


def with_plain_test_sums(monkeypatch):
    """Let every test row count once in a device's final tally, so that it can be held to a simulation's scores."""
    monkeypatch.setattr("flwr_iot.deployment.device.weights_in_sums", lambda task, _, rows, owners: np.ones(len(rows)))


class Killed(BaseException):
    """Ends the server as a kill would, with no chance to tidy up."""


class FakeGrid:
    """As on Flower's runtime, all content travels as bytes, and no node has any state but its disk's."""

    def __init__(self, folder, named=True):
        self.folder, self.named, self.ids = folder, named, itertools.count(1000)
        self.nodes, self.silent, self.asked, self.replies, self._arrived = {}, set(), [], [], {}
        self.on_round = self.on_look = lambda number: None
        self.tamper = lambda name, message, reply: reply
        self.looks = 0
        self.start(*NAMES)

    def start(self, *names):
        """A node that has no key gets a new id each time."""
        self.nodes |= {name: 100 + NAMES.index(name) if self.named else next(self.ids) for name in names}

    def stop(self, *names):
        for name in names:
            del self.nodes[name]

    def get_nodes(self):
        self.looks += 1
        self.on_look(self.looks)
        return [SimpleNamespace(node_id=node, name=name * self.named) for name, node in self.nodes.items()]

    def push_messages(self, messages):
        if messages[0].metadata.message_type == "train":
            self.on_round(int(messages[0].metadata.group_id))
        names = {node: name for name, node in self.nodes.items()}
        for message in messages:
            set_message_id(message.metadata, key := str(next(self.ids)))
            if (name := names.get(message.metadata.dst_node_id)) and name not in self.silent:
                self._arrived[key] = self._answer(name, message)
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, keys):
        return [self._arrived.pop(key) for key in keys if key in self._arrived]

    def _answer(self, name, message):
        sent = state_to_bytes(message.content)
        self.asked.append((name, message.metadata.message_type, state_to_bytes(unpacked(message.content))))
        message.content = state_from_bytes(sent)
        config = {"data": str(self.folder / f"devices/{name}.csv"), "out": str(self.folder / "disks" / name)}
        reply = client_app(message, Context(1, message.metadata.dst_node_id, config, RecordDict(), {}))
        if reply.has_content():
            reply = Message(unpacked(state_from_bytes(state_to_bytes(reply.content))), reply_to=message)
        self.replies.append((name, message.metadata.message_type, reply))
        reply = self.tamper(name, message, reply)
        if reply.has_content():  # a copy, so that `replies` keeps the one that is unpacked
            reply = copy.copy(reply)
            reply.content = packed(reply.content)
        return reply

    def run(self, **changes):
        settings = {
            "data": str(self.folder / "server.csv"), "out": str(self.folder / "first"), "clients": 3, "rounds": 4,
            "target": "state", "features": "heat,load,mode", "client_timeout": 0.05,
        } | changes  # fmt: skip
        run_config = {name.replace("_", "-"): value for name, value in settings.items()}
        with flower_session():
            server_app(self, Context(1, 1, {}, RecordDict(), run_config))
        return Results(settings["out"])

    def model_of(self, name, run="first"):
        return self.folder / "disks" / name / run
