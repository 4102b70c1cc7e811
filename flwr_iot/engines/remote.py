"""Real nodes behind one of Flower's own grids, under the stable ids that our round loop expects."""

import pickle
import time
from functools import partial

from flwr.app import Error, Message, RecordDict
from flwr.serverapp import Grid

from .host import Answer, Job, Pending
from .private import NO_REPLY, restore_message

_POLL_SECONDS = 0.2


class RemoteEngine:
    def __init__(self, grid: Grid, nodes: dict[int, int]) -> None:
        self.grid, self.nodes, self.workers = grid, nodes, len(nodes)

    def submit(self, jobs: list[Job], together: bool) -> list[Pending]:
        messages = [
            Message(
                pickle.loads(job.content),
                self.nodes[job.metadata.dst_node_id],
                job.metadata.message_type,
                group_id=job.metadata.group_id,
            )
            for job in jobs
        ]
        ids = list(self.grid.push_messages(messages)) if messages else []
        return [partial(self._answer, job, sent, time.monotonic()) for job, sent in zip(jobs, ids, strict=True)]

    def _answer(self, job: Job, sent: str, since: float, timeout: float | None) -> Answer:
        """A real device that stays silent is left out of the round, and does not fail the run."""
        asked = restore_message(job.metadata, RecordDict())
        while not (replies := list(self.grid.pull_messages([sent]))):
            if timeout is not None and time.monotonic() > since + timeout:
                return Message(Error(NO_REPLY, f"no reply within {timeout:g} s"), reply_to=asked), None
            time.sleep(_POLL_SECONDS)
        reply = replies[0]
        return Message(reply.error, reply_to=asked) if reply.has_error() else Message(
            reply.content, reply_to=asked
        ), None
