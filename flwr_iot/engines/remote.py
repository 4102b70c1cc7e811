"""Real nodes behind one of Flower's own grids, under the stable ids that our round loop expects."""

import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial

from flwr.app import Error, Message
from flwr.serverapp import Grid

from .host import Pending, States
from .private import NO_REPLY

_POLL_SECONDS, _PATIENCE_SECONDS, _LAST_LOOK_SECONDS = 0.1, 0.1, 1.0


def exchange(grid: Grid, messages: list[Message], timeout: float) -> dict[int, Message]:
    """Send each node one message. Return the replies of the nodes that answered in time, by their ids."""
    deadline, replies = time.monotonic() + timeout, {}
    for message in messages:
        message.metadata.ttl = timeout  # so that a node which comes back does not work through old rounds
    sent = grid.push_messages(messages) if messages else ()
    waiting = {key: message.metadata.dst_node_id for key, message in zip(sent, messages, strict=False) if key}
    # Flower hands a reply over before it has all been uploaded, and then waits minutes for the rest. So each reply is
    # pulled by itself, on a thread that can be left behind if its device has died.
    threads, pulls = ThreadPoolExecutor(max(1, len(waiting))), dict[str, Future[list[Message]]]()
    try:
        while waiting:
            is_last_look = time.monotonic() > deadline
            for key in [key for key in waiting if key not in pulls]:
                pulls[key] = threads.submit(_pull, grid, key)
                wait([pulls[key]], _PATIENCE_SECONDS)  # one at a time as a rule, to spare the SuperLink
            if is_last_look:
                wait(pulls.values(), _LAST_LOOK_SECONDS)
            for key in [key for key, pull in pulls.items() if pull.done()]:
                for reply in pulls.pop(key).result():
                    # The SuperLink answers in the place of a node that has gone.
                    if (node := waiting.pop(reply.metadata.reply_to_message_id, None)) == reply.metadata.src_node_id:
                        replies[node] = reply
            if not waiting or is_last_look:
                break
            time.sleep(min(_POLL_SECONDS, max(0, deadline - time.monotonic())))
    finally:
        threads.shutdown(wait=False)
    return replies


def _pull(grid: Grid, key: str) -> list[Message]:
    return list(grid.pull_messages([key]))


def is_silence(reply: Message) -> bool:
    return reply.has_error() and reply.error.code == NO_REPLY


class RemoteTransport:
    def __init__(self, grid: Grid, nodes: Mapping[int, int], clients: int, timeout: float) -> None:
        """`nodes` has the node of each client that is connected, and may change between messages."""
        self.grid, self.nodes, self.workers, self.timeout = grid, nodes, clients, timeout

    def deliver(self, messages: list[Message]) -> list[Message]:
        """Return a reply to each message. That of a client which is gone, or too slow, `is_silence`."""
        nodes = [self.nodes.get(each.metadata.dst_node_id) for each in messages]
        readdressed = [
            Message(each.content, node, each.metadata.message_type, group_id=each.metadata.group_id)
            for each, node in zip(messages, nodes, strict=True)
            if node is not None
        ]
        replies = exchange(self.grid, readdressed, self.timeout)
        return [
            _answer(each, None if node is None else replies.get(node))
            for each, node in zip(messages, nodes, strict=True)
        ]

    def submit(self, messages: list[Message], together: bool) -> list[Pending]:
        return [partial(_arrived, reply) for reply in self.deliver(messages)]

    def states(self) -> States:
        return {}  # each node keeps its own

    def restore(self, states: States) -> None:
        pass


def _answer(asked: Message, reply: Message | None) -> Message:
    if reply is None:
        return Message(Error(NO_REPLY, "no reply"), reply_to=asked)
    return Message(reply.error, reply_to=asked) if reply.has_error() else Message(reply.content, reply_to=asked)


def _arrived(reply: Message, _timeout: float | None) -> Message:
    return reply
