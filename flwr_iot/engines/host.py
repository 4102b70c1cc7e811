"""Runs virtual clients in the current process, and defines what an engine is."""

import pickle
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from flwr.app import Context, Error, Message, Metadata, RecordDict
from flwr.clientapp import ClientApp

from .private import CLIENT_RAISED, RUN_ID, restore_message


@dataclass
class Clients:
    """A federation's virtual clients. Node ids are partition ids."""

    make_app: Callable[[Mapping[int, Any]], ClientApp]
    """Builds the `ClientApp` for a process, from the data of the nodes that the process hosts."""
    data: Mapping[int, Any]
    """Each node's data."""
    partitions: int
    loads: Mapping[int, float] = field(default_factory=dict)
    """How much work each node is, to balance workers by."""
    run_config: Mapping[str, Any] = field(default_factory=dict)
    needs_gpu: bool = False


@dataclass(frozen=True)
class Job:
    """A message for one node, with the node's state. The server keeps the state, so a worker may die at any time."""

    metadata: Metadata
    content: bytes
    """Pickled, so that it is shared on the way and each client still gets a copy of its own."""
    state: RecordDict | None


Answer: TypeAlias = tuple[Message, RecordDict | None]
Pending: TypeAlias = Callable[[float | None], Answer | None]
"""Waits up to so many seconds for a job's answer."""


class Engine(Protocol):
    workers: int

    def submit(self, jobs: list[Job], together: bool) -> list[Pending]:
        """Start jobs. With `together`, a job's answer may be held back to travel with others."""


class Host:
    def __init__(self, clients: Clients) -> None:
        self.clients = clients
        self.app = clients.make_app(clients.data)

    def answer(self, job: Job) -> Answer:
        node, state = job.metadata.dst_node_id, RecordDict() if job.state is None else job.state
        message = restore_message(job.metadata, pickle.loads(job.content))
        node_config: dict[str, Any] = {"partition-id": node, "num-partitions": self.clients.partitions}
        context = Context(RUN_ID, node, node_config, state, dict(self.clients.run_config))
        try:
            reply = self.app(message, context)
            if not isinstance(reply, Message):
                raise TypeError(f"The ClientApp returned {type(reply).__name__}, not a Message.")
        except (Exception, SystemExit):
            return Message(Error(CLIENT_RAISED, traceback.format_exc()), reply_to=message), None
        return reply, context.state
