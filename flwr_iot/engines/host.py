"""Runs a `ClientApp` for virtual nodes on a pool's workers, a message at a time."""

import pickle
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeAlias

from flwr.app import Context, Error, Message, Metadata, RecordDict
from flwr.clientapp import ClientApp

from .pool import Future, Pool
from .private import CLIENT_RAISED, RUN_ID, flower_session, restore_message

Pending: TypeAlias = Callable[[float | None], Message | None]
"""Waits up to so many seconds for a reply."""
States: TypeAlias = dict[int, RecordDict]
"""The `Context.state` of each node that has any."""

_BATCHES_A_CHUNK = 2  # the server works on one batch while the next trains; more would only add calls


class Transport(Protocol):
    """Carries messages to nodes, whose ids are 0, 1, 2…"""

    workers: int

    def submit(self, messages: list[Message], together: bool) -> list[Pending]:
        """Send messages. With `together`, a reply may be held back to travel with others."""

    def states(self) -> States: ...

    def restore(self, states: States) -> None: ...


@dataclass(frozen=True)
class Nodes:
    make_app: Callable[[Any], ClientApp]
    """Builds the `ClientApp` in a process, from whatever the nodes share."""
    ids: Sequence[int]
    partitions: int
    run_config: Mapping[str, Any] = field(default_factory=dict)


class Host:
    def __init__(self, nodes: Nodes, shared: Any) -> None:
        self.nodes, self.app = nodes, nodes.make_app(shared)

    def answer(self, node: int, message: Message, state: RecordDict) -> tuple[Message, RecordDict | None]:
        """Return the reply, and the node's state unless it failed."""
        node_config: dict[str, Any] = {"partition-id": node, "num-partitions": self.nodes.partitions}
        context = Context(RUN_ID, node, node_config, state, dict(self.nodes.run_config))
        try:
            reply = self.app(message, context)
            if not isinstance(reply, Message):
                raise TypeError(f"The ClientApp returned {type(reply).__name__}, not a Message.")
        except (Exception, SystemExit):
            return Message(Error(CLIENT_RAISED, traceback.format_exc()), reply_to=message), None
        return reply, context.state


def _answer_all(host: Host, deliveries: list[tuple[Metadata, int, bytes]], *contents: bytes) -> list[Any]:
    """Contents and states are pickled, so that each client gets a copy of its own."""
    with flower_session():
        return [
            host.answer(
                metadata.dst_node_id, restore_message(metadata, pickle.loads(contents[place])), pickle.loads(state)
            )
            for metadata, place, state in deliveries
        ]


class PoolTransport:
    """A node stays with one worker. The server keeps its state, so the worker may die at any time."""

    def __init__(self, pool: Pool, nodes: Nodes, shares: list[list[int]], shared: list[Any]) -> None:
        """Each worker has its entry of `shares` as nodes, and builds their app from its entry of `shared`."""
        self.pool, self.workers, self._hosts = pool, pool.workers, [pool.resident(Host, nodes, own) for own in shared]
        self._worker_of = {node: worker for worker, share in enumerate(shares) for node in share}
        self._states: States = {}
        pool.results([pool.call(worker, bool, host) for worker, host in enumerate(self._hosts)])

    def states(self) -> States:
        return self._states

    def restore(self, states: States) -> None:
        self._states = dict(states)

    def submit(self, messages: list[Message], together: bool) -> list[Pending]:
        contents = {id(message.content): message.content for message in messages}
        stored = {key: self.pool.put(pickle.dumps(content)) for key, content in contents.items()}
        queues, pending = defaultdict(list), dict[int, Pending]()
        for index, message in enumerate(messages):
            queues[self._worker_of[message.metadata.dst_node_id]].append(index)
        turns = _BATCHES_A_CHUNK if together else max(map(len, queues.values()), default=0)
        for turn in range(turns):
            for worker, queue in queues.items():
                # Batches shrink, so that little is left for the server to do after the last.
                first, last = (
                    round(len(queue) * (1 - (1 - end / turns) ** 2)) if together else end for end in (turn, turn + 1)
                )
                batches = [[index] for index in queue[first:last]] if self.workers == 1 else [queue[first:last]]
                for batch in filter(None, batches):
                    replies = self._send(worker, [messages[index] for index in batch], stored)
                    pending |= dict(zip(batch, replies, strict=True))
        return [pending[index] for index in range(len(messages))]

    def _send(self, worker: int, messages: list[Message], stored: dict[int, Any]) -> list[Pending]:
        places = {key: place for place, key in enumerate(dict.fromkeys(id(each.content) for each in messages))}
        deliveries = [
            (
                each.metadata,
                places[id(each.content)],
                pickle.dumps(self._states.get(each.metadata.dst_node_id, RecordDict())),
            )
            for each in messages
        ]
        batch = self.pool.call(worker, _answer_all, self._hosts[worker], deliveries, *map(stored.get, places))
        answers: list[Any] = []
        return [partial(self._reply, batch, answers, index) for index in range(len(messages))]

    def _reply(self, batch: Future, answers: list[Any], index: int, timeout: float | None) -> Message | None:
        try:
            answers[:] = answers or batch.result(timeout)
        except TimeoutError:
            return None
        reply: Message = answers[index][0]
        state = answers[index][1]
        if state or (state is not None and reply.metadata.src_node_id in self._states):
            self._states[reply.metadata.src_node_id] = state
        return reply
