"""Flower's `Grid` over any of our engines."""

import itertools
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from ..errors import RunFailedError
from .host import Pending, Transport
from .private import RUN_ID, Run, set_message_id

_CHUNK_BYTES = 32 << 20
_LARGEST_CHUNK = 512
_FUTILE_LOOKS, _FUTILE_SECONDS = 5, 4.0


class VirtualGrid(Grid):
    """Safe to call from several threads, as classic strategies do."""

    def __init__(self, transport: Transport, nodes: Iterable[int]) -> None:
        self.transport = transport
        self._nodes = dict.fromkeys(sorted(nodes))
        self._run = Run.create_empty(RUN_ID)
        self._pending: dict[str, Pending] = {}
        self._ids = itertools.count(1)
        self._server_thread = threading.get_ident()
        self._looks: tuple[Any, int, float] = (None, 0, 0.0)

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
        if threading.get_ident() == self._server_thread:
            self._refuse_to_wait(sys._getframe(1))
        return list(self._nodes)

    def _refuse_to_wait(self, caller: Any) -> None:
        """All nodes are here from the start, so a line that keeps looking and sends nothing waits in vain."""
        line = caller.f_code, caller.f_lineno
        _, count, since = self._looks if self._looks[0] == line else (line, 0, time.monotonic())
        self._looks = line, count + 1, since
        if count >= _FUTILE_LOOKS and time.monotonic() - since > _FUTILE_SECONDS:
            raise too_few_nodes(len(self._nodes))

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        messages = self._numbered(messages)
        ids = [message.metadata.message_id for message in messages]
        self._pending.update(zip(ids, self.transport.submit(messages, together=False), strict=True))
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        replies = {key: self._pending[key](0) for key in list(message_ids) if key in self._pending}
        for key in filter(replies.get, replies):
            del self._pending[key]
        return list(filter(None, replies.values()))

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        deadline = None if timeout is None else time.monotonic() + timeout
        replies = [
            self._pending.pop(key)(None if deadline is None else max(0, deadline - time.monotonic()))
            for key in self.push_messages(messages)
        ]
        return list(filter(None, replies))

    def stream(self, messages: list[Message], timeout: float) -> Iterator[tuple[Message, Message | None]]:
        """Yield each message with its reply, or with None after `timeout` seconds, in the order given.

        Two chunks are under way at a time, so memory does not grow with the number of clients.
        """
        if not (messages := self._numbered(messages)):
            return
        heft = 1 + sum(record.count_bytes() for record in messages[0].content.values())
        size = max(2 * self.transport.workers, min(_LARGEST_CHUNK, _CHUNK_BYTES // heft))
        under_way: deque[tuple[Message, Pending]] = deque()
        for top in range(0, len(messages), size):
            chunk = messages[top : top + size]
            under_way.extend(zip(chunk, self.transport.submit(chunk, together=True), strict=True))
            while len(under_way) > (size if top + size < len(messages) else 0):
                message, pending = under_way.popleft()
                yield message, pending(timeout)

    def _numbered(self, messages: Iterable[Message]) -> list[Message]:
        messages, self._looks = list(messages), (None, 0, 0.0)
        for message in messages:
            if message.metadata.dst_node_id not in self._nodes:
                raise ValueError(f"There is no node {message.metadata.dst_node_id}.")
            set_message_id(message.metadata, str(next(self._ids)))
        return messages


def too_few_nodes(nodes: int) -> RunFailedError:
    return RunFailedError(
        f"The server is waiting for more nodes than the {nodes} that there are, and would for ever. Raise "
        "num_supernodes, or lower the strategy's minimum of nodes or clients."
    )
