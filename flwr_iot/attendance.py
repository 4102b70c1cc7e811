"""Sends a round's messages, applies the simulated faults, and records what became of each client."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from flwr.app import Message

from .clients import Outcome
from .engines import VirtualGrid
from .errors import RunFailedError
from .faults import Faults

STATUSES = TOOK_PART, DROPPED, LATE, REJECTED = ("took part", "dropped out", "late", "rejected")


@dataclass
class Visit:
    """One client's round."""

    status: str = TOOK_PART
    steps: int = 0
    simulated_seconds: float = 0.0
    rebalancing: Outcome = Outcome.AS_ASKED
    score: float | None = None
    cause: str = ""


@dataclass
class Attendance:
    faults: Faults
    server_round: int
    model_bytes: int
    visits: dict[int, Visit] = field(default_factory=dict)

    def replies(self, grid: VirtualGrid, messages: list[Message]) -> Iterator[Message]:
        """Yield, in client order, the replies that reach the server in time."""
        config, dropped = self.faults.config, self.faults.dropped(self.server_round)
        messages = sorted(messages, key=lambda message: message.metadata.dst_node_id)
        for message in messages:
            message.metadata.group_id = str(self.server_round)
            client = message.metadata.dst_node_id
            self.visits[client] = Visit(DROPPED if dropped[client] else TOOK_PART)
        present = [message for message in messages if not dropped[message.metadata.dst_node_id]]
        for client, reply in grid.stream(present, config.client_timeout):
            if reply is None:
                raise RunFailedError(
                    f"Client {client} gave no reply within {config.client_timeout:g} s in round {self.server_round}. "
                    "If it needs longer, raise --client-timeout."
                )
            visit = self.visits[client]
            if reply.has_content() and (metrics := reply.content.metric_records.get("metrics")):
                visit.steps = int(metrics.get("steps", 0))  # type: ignore[arg-type]
                visit.rebalancing = Outcome(metrics.get("rebalancing", 0))  # type: ignore[arg-type]
            visit.simulated_seconds = self.faults.seconds(client, visit.steps, self.model_bytes)
            if config.round_timeout and visit.simulated_seconds > config.round_timeout:
                visit.status = LATE
            else:
                yield reply

    def count(self, status: str) -> int:
        return sum(visit.status == status for visit in self.visits.values())

    @property
    def simulated_seconds(self) -> float:
        """The server waits for the slowest client, or until the timeout if one never answers in time."""
        timeout = self.faults.config.round_timeout
        if timeout and self.count(LATE) + self.count(DROPPED):
            return timeout
        return max((visit.simulated_seconds for visit in self.visits.values()), default=0.0)

    @property
    def bytes_sent(self) -> int:
        return 2 * self.model_bytes * (len(self.visits) - self.count(DROPPED))
