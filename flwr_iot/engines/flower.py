"""Runs clients on Flower's own simulation engine.

That engine lives in a child process, because it reads its telemetry setting on import and shuts down any Ray it finds.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
from flwr.app import Message, RecordDict
from ray import cloudpickle

from .. import plugins
from ..errors import RunFailedError
from .host import Nodes, Pending, States, Transport
from .processes import end, temporary_folder, uninterrupted, with_descendants
from .ray_start import child_environment, usable_workers

SAVE, RESTORE, IDENTIFY = "query.flwr_iot_save", "query.flwr_iot_restore", "query.flwr_iot_identify"


class FlowerTransport:
    """Passes messages to the child's `ServerApp`, which sends them on. Flower keeps the nodes' state."""

    def __init__(self, connection: Connection, nodes: list[int], workers: int, log: Path) -> None:
        self.workers, self._nodes = workers, nodes
        self._connection, self._log = connection, log
        self._lock = threading.Lock()

    def submit(self, messages: list[Message], together: bool) -> list[Pending]:
        replies: list[list[Message | None]] = []

        def reply(index: int, timeout: float | None) -> Message | None:
            with self._lock:
                if not replies:
                    replies.append(self.exchange(messages, timeout or None))
            return replies[0][index]

        return [partial(reply, index) for index in range(len(messages))]

    def exchange(self, messages: list[Message], timeout: float | None) -> list[Message | None]:
        try:
            self._connection.send((messages, timeout))
            bodies: list[Any] | str = self._connection.recv()
        except (EOFError, OSError):
            bodies = self._log.read_text(errors="replace")[-2000:]
        if isinstance(bodies, str):
            raise RunFailedError(f"Flower's engine failed, and does not restart its workers: {bodies}")
        return [
            None if body is None else Message(body, reply_to=asked)
            for asked, body in zip(messages, bodies, strict=True)
        ]

    def states(self) -> States:
        replies = self.exchange([Message(RecordDict(), node, SAVE) for node in self._nodes], None)
        return {
            node: reply.content for node, reply in zip(self._nodes, replies, strict=True) if reply and reply.content
        }

    def restore(self, states: States) -> None:
        self.exchange([Message(state, node, RESTORE) for node, state in states.items()], None)


@contextmanager
def flower_engine(nodes: Nodes, share: Callable[[], Any], workers: int, needs_gpu: bool) -> Iterator[Transport]:
    """`share` makes, in each of Flower's workers, what the nodes share."""
    count = min(workers or usable_workers(), len(nodes.ids))
    ours, theirs = Pipe()
    with ours, temporary_folder() as folder, (folder / "engine.log").open("wb") as log:
        command = [sys.executable, "-m", f"{__package__}.flower_child", str(theirs.fileno())]
        environment = {**os.environ, **child_environment(), "FLWR_HOME": str(folder)}
        with theirs:
            child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, pass_fds=[theirs.fileno()], env=environment,
                start_new_session=True,
            )  # fmt: skip
        with child:
            try:
                share = partial(plugins.with_objects, plugins.objects(), share)
                ours.send_bytes(cloudpickle.dumps((nodes, share, count, needs_gpu, folder)))
                engine = FlowerTransport(ours, sorted(nodes.ids), count, folder / "engine.log")
                engine.exchange([], None)  # returns once the engine is up
                yield engine
            finally:
                with uninterrupted():
                    end(with_descendants([psutil.Process(child.pid)]))
