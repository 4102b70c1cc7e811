"""The child process of the `flower` engine: a Flower simulation whose `ServerApp` passes the parent's jobs on."""

import os
import pickle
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

from .host import Host, Job
from .private import flower_session
from .ray_start import gpu_share, private_ray

_KEY = "flwr-iot"


@cache
def _host(clients: Any) -> Host:
    return Host(ray.get(clients))


def _packed(value: Any) -> RecordDict:
    return RecordDict({_KEY: ConfigRecord({_KEY: pickle.dumps(value)})})


def _unpacked(message: Message) -> Any:
    data: Any = message.content[_KEY][_KEY]
    return pickle.loads(data)


class HostedApp(ClientApp):
    """Flower pickles its app for every message, so this one holds a reference to the clients, not their data."""

    def __init__(self, clients: Any) -> None:
        super().__init__()
        self.clients = clients

    def __call__(self, message: Message, context: Context) -> Message:
        with flower_session(quiet=True):
            return Message(_packed(_host(self.clients).answer(_unpacked(message))), reply_to=message)


def _relay(connection: Connection, nodes: list[int], grid: Grid) -> None:
    while len(registered := sorted(grid.get_node_ids())) < len(nodes):  # Flower may start us first
        time.sleep(0.01)
    flower_id = dict(zip(nodes, registered, strict=True))
    while True:
        jobs: list[Job]
        jobs, timeout = connection.recv()
        messages = [Message(_packed(job), flower_id[job.metadata.dst_node_id], "train") for job in jobs]
        replies = {
            reply.metadata.reply_to_message_id: reply for reply in grid.send_and_receive(messages, timeout=timeout)
        }
        # A client's own error comes back inside its answer, so these are the engine's.
        if failures := [reply.error.reason for reply in replies.values() if reply.has_error()]:
            connection.send(failures[0])
        else:
            ids = [message.metadata.message_id for message in messages]
            connection.send([_unpacked(replies[key]) if key in replies else None for key in ids])


def _die_with_parent() -> None:
    sys.stdin.read()
    os._exit(1)


def main() -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    clients, workers, folder = connection.recv()
    server = ServerApp()
    server.main()(lambda grid, _context: _relay(connection, sorted(clients.data), grid))
    with private_ray(workers, folder):
        resources: dict[str, Any] = {"num_cpus": 1, "num_gpus": gpu_share(workers, clients.needs_gpu)}
        run_simulation(
            server, HostedApp(ray.put(clients)), len(clients.data), backend_config={"client_resources": resources}
        )


if __name__ == "__main__":
    # Under its real name, so that workers import the app's class and share one cache of hosts.
    from flwr_iot.engines.flower_child import main as imported_main

    imported_main()
