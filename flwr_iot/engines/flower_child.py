"""The child process of the `flower` engine: a Flower simulation whose `ServerApp` passes the parent's messages on."""

import copy
import os
import sys
import threading
import time
from functools import cache
from multiprocessing.connection import Connection
from typing import Any

import ray
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation

from .flower import IDENTIFY, RESTORE, SAVE
from .host import Host
from .private import CLIENT_RAISED, flower_session
from .ray_start import gpu_share, private_ray


@cache
def _host(recipe: Any) -> Host:
    nodes, share = ray.get(recipe)
    return Host(nodes, share())


class HostedApp(ClientApp):
    """The nodes' own app, which also hands over its state for a checkpoint.

    Flower pickles its app for every message, so this holds a reference to the nodes' data, and not the data.
    """

    def __init__(self, recipe: Any, nodes: list[int]) -> None:
        super().__init__()
        self.recipe, self.nodes = recipe, nodes

    def __call__(self, message: Message, context: Context) -> Message:
        node, kind = self.nodes[int(context.node_config["partition-id"])], message.metadata.message_type
        host = _host(self.recipe)
        with flower_session(quiet=True):
            if kind == IDENTIFY:
                return Message(RecordDict({"node": ConfigRecord({"id": node})}), reply_to=message)
            if kind in (SAVE, RESTORE):
                context.state = message.content if kind == RESTORE else context.state
                return Message(context.state, reply_to=message)
            reply, state = host.answer(node, message, copy.deepcopy(context.state))
        context.state = context.state if state is None else state
        return reply


def _relay(connection: Connection, count: int, grid: Grid) -> None:
    while len(registered := list(grid.get_node_ids())) < count:  # Flower may start us first
        time.sleep(0.01)
    greetings = grid.send_and_receive([Message(RecordDict(), node, IDENTIFY) for node in registered])
    flower_id = {reply.content["node"]["id"]: reply.metadata.src_node_id for reply in greetings}
    while True:
        asked, timeout = connection.recv()
        messages = [
            Message(
                each.content,
                flower_id[each.metadata.dst_node_id],
                each.metadata.message_type,
                group_id=each.metadata.group_id,
            )
            for each in asked
        ]
        replies = list(grid.send_and_receive(messages, timeout=timeout)) if messages else []
        bodies = {
            each.metadata.reply_to_message_id: each.error if each.has_error() else each.content for each in replies
        }
        failures = [each.error.reason for each in replies if each.has_error() and each.error.code != CLIENT_RAISED]
        connection.send(failures[0] if failures else [bodies.get(each.metadata.message_id) for each in messages])


def _die_with_parent() -> None:
    sys.stdin.read()
    os._exit(1)


def main() -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    nodes, share, workers, needs_gpu, folder = connection.recv()
    server, ids = ServerApp(), sorted(nodes.ids)
    server.main()(lambda grid, _context: _relay(connection, len(ids), grid))
    with private_ray(workers, folder):
        resources: dict[str, Any] = {"num_cpus": 1, "num_gpus": gpu_share(workers, needs_gpu)}
        run_simulation(
            server, HostedApp(ray.put((nodes, share)), ids), len(ids), backend_config={"client_resources": resources}
        )


if __name__ == "__main__":
    # Under its real name, so that workers import the app's class and share one cache of hosts.
    from flwr_iot.engines.flower_child import main as imported_main

    imported_main()
