"""Real nodes behind one of Flower's own grids, under the stable ids that our round loop expects."""

import time
from functools import partial

from flwr.app import Error, Message
from flwr.serverapp import Grid

from .host import Pending, States
from .private import NO_REPLY

_POLL_SECONDS = 0.2


class RemoteTransport:
    def __init__(self, grid: Grid, nodes: dict[int, int]) -> None:
        self.grid, self.nodes, self.workers = grid, nodes, len(nodes)

    def submit(self, messages: list[Message], together: bool) -> list[Pending]:
        readdressed = [
            Message(
                each.content,
                self.nodes[each.metadata.dst_node_id],
                each.metadata.message_type,
                group_id=each.metadata.group_id,
            )
            for each in messages
        ]
        ids = list(self.grid.push_messages(readdressed)) if messages else []
        return [partial(self._reply, asked, sent, time.monotonic()) for asked, sent in zip(messages, ids, strict=True)]

    def _reply(self, asked: Message, sent: str, since: float, timeout: float | None) -> Message:
        """A real device that stays silent is left out of the round, and does not fail the run."""
        while not (replies := list(self.grid.pull_messages([sent]))):
            if timeout is not None and time.monotonic() > since + timeout:
                return Message(Error(NO_REPLY, f"no reply within {timeout:g} s"), reply_to=asked)
            time.sleep(_POLL_SECONDS)
        reply = replies[0]
        return Message(reply.error, reply_to=asked) if reply.has_error() else Message(reply.content, reply_to=asked)

    def states(self) -> States:
        return {}  # each node keeps its own

    def restore(self, states: States) -> None:
        pass
