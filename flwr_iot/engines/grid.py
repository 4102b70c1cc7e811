"""Flower's `Grid` over any of our engines."""

import itertools
import pickle
import time
from collections import deque
from collections.abc import Iterable, Iterator

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from .host import Engine, Job, Pending
from .private import RUN_ID, Run, set_message_id

_CHUNK_BYTES = 32 << 20
_LARGEST_CHUNK = 512


class VirtualGrid(Grid):
    """Safe to call from several threads, as classic strategies do."""

    def __init__(self, engine: Engine, nodes: Iterable[int]) -> None:
        self.engine = engine
        self.states: dict[int, RecordDict] = {}
        """The `Context.state` of each node that has any."""
        self._nodes = dict.fromkeys(sorted(nodes))
        self._run = Run.create_empty(RUN_ID)
        self._pending: dict[str, Pending] = {}
        self._ids = itertools.count(1)

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        return list(self._nodes)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        jobs = self._jobs(messages, {})
        ids = [job.metadata.message_id for job in jobs]
        self._pending.update(zip(ids, self.engine.submit(jobs, together=False), strict=True))
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        replies = [self._collect(self._pending[key], 0) for key in list(message_ids) if key in self._pending]
        for reply in filter(None, replies):
            del self._pending[reply.metadata.reply_to_message_id]
        return list(filter(None, replies))

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        deadline = None if timeout is None else time.monotonic() + timeout
        replies = [
            self._collect(self._pending.pop(key), None if deadline is None else max(0, deadline - time.monotonic()))
            for key in self.push_messages(messages)
        ]
        return list(filter(None, replies))

    def stream(self, messages: list[Message], timeout: float) -> Iterator[tuple[int, Message | None]]:
        """Yield each message's node with its reply, or with None after `timeout` seconds, in the order given.

        Two chunks are under way at a time, so memory does not grow with the number of clients.
        """
        if not messages:
            return
        first = messages[0].content
        pickled = {id(first): pickle.dumps(first)}
        size = max(2 * self.engine.workers, min(_LARGEST_CHUNK, _CHUNK_BYTES // len(pickled[id(first)])))
        under_way: deque[tuple[int, Pending]] = deque()
        for top in range(0, len(messages), size):
            jobs = self._jobs(messages[top : top + size], dict(pickled))
            nodes = [job.metadata.dst_node_id for job in jobs]
            under_way.extend(zip(nodes, self.engine.submit(jobs, together=True), strict=True))
            while len(under_way) > (size if top + size < len(messages) else 0):
                node, pending = under_way.popleft()
                yield node, self._collect(pending, timeout)

    def _jobs(self, messages: Iterable[Message], pickled: dict[int, bytes]) -> list[Job]:
        jobs = []
        for message in list(messages):
            node = message.metadata.dst_node_id
            if node not in self._nodes:
                raise ValueError(f"There is no node {node}.")
            if id(message.content) not in pickled:
                pickled[id(message.content)] = pickle.dumps(message.content)
            set_message_id(message.metadata, str(next(self._ids)))
            jobs.append(Job(message.metadata, pickled[id(message.content)], self.states.get(node)))
        return jobs

    def _collect(self, pending: Pending, timeout: float | None) -> Message | None:
        if (answer := pending(timeout)) is None:
            return None
        reply, state = answer
        if state or (state is not None and reply.metadata.src_node_id in self.states):
            self.states[reply.metadata.src_node_id] = state
        return reply
