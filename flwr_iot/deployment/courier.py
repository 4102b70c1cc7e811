"""Carries rounds to devices that come and go."""

from collections.abc import Iterator
from dataclasses import replace

from flwr.app import Error, Message

from ..clients import Outcome
from ..engines.grid import VirtualGrid
from ..engines.private import CLIENT_RAISED
from ..engines.remote import RemoteTransport, is_silence
from ..run.client_app import REBALANCING, STEPS
from ..run.cohort import Cohort
from ..run.couriers import MessageCourier
from ..run.reception import Call, Collected
from ..strategies.updates import LOG
from .roster import Roster, plain
from .ticket import PLAN_LOST, Ticket

_GRACE_SECONDS = 60.0  # so long it can take Flower to let a node back in
_MOST_STEPS = 1 << 40


class TicketedTransport(RemoteTransport):
    """Adds the run's ticket to each message, and the plan itself only until the node has it."""

    def __init__(self, roster: Roster, ticket: Ticket) -> None:
        super().__init__(roster.grid, roster.nodes, roster.places, roster.timeout)
        self.ticket, self._have_the_plan = ticket, set[int]()

    def _ticketed(self, message: Message) -> Message:
        asked = message.metadata
        plan = "" if asked.dst_node_id in self._have_the_plan else self.ticket.plan
        content = replace(self.ticket, client=asked.dst_node_id, plan=plan).added_to(message.content)
        return Message(content, asked.dst_node_id, asked.message_type, group_id=asked.group_id)

    def deliver(self, messages: list[Message]) -> list[Message]:
        clients = [message.metadata.dst_node_id for message in messages]
        replies = dict(zip(clients, super().deliver(list(map(self._ticketed, messages))), strict=True))
        lost = [client for client, reply in replies.items() if reply.has_error() and reply.error.reason == PLAN_LOST]
        self._have_the_plan.difference_update(lost)
        again = [self._ticketed(messages[clients.index(client)]) for client in lost]
        replies |= dict(zip(lost, super().deliver(again), strict=True))
        self._have_the_plan.update(client for client, reply in replies.items() if not reply.has_error())
        return list(replies.values())


def _fault(reply: Message) -> str | None:
    """A simulation trusts what its clients say of their work, and a real device might say anything."""
    if reply.has_error():
        return plain(reply.error.reason or "") or "it failed"
    for metrics in reply.content.metric_records.values():
        for name, limit in ((STEPS, _MOST_STEPS), (REBALANCING, len(Outcome))):
            if not (isinstance(count := metrics.get(name, 0), int) and 0 <= count < limit):
                return f"its {name!r} is not a count"
    return None


class PatientCourier(MessageCourier):
    """A silent device drops out of its round. A round that cannot be held waits, and does not count."""

    def __init__(self, here: Cohort, roster: Roster, transport: RemoteTransport) -> None:
        super().__init__(here, VirtualGrid(transport, range(roster.places)), roster.timeout)
        self.roster, self.least = roster, here.federation.schedule.min_updates
        self.grace, self._failed = min(roster.timeout, _GRACE_SECONDS), set[int]()

    def _replies(self, number: int, messages: list[Message], dropped: set[int]) -> Iterator[tuple[Message, Message]]:
        for message, reply in super()._replies(number, messages, dropped):
            if is_silence(reply):
                dropped.add(message.metadata.dst_node_id)
            elif fault := _fault(reply):
                self._failed.add(message.metadata.dst_node_id)
                yield message, Message(Error(CLIENT_RAISED, fault), reply_to=message)
            else:
                yield message, reply

    def collect(self, call: Call, invited: list[int]) -> tuple[Collected, set[int]]:
        """Each attempt asks the same clients, since drawing again would favour those that are there."""
        while True:
            if len(present := self.roster.present()) < self.least:
                present = self.roster.gather(self.least, self.grace)
            self._failed.clear()
            collected, dropped = super().collect(call, invited)
            accepted, asked = collected.intake.accepted, dropped.union(visit[0] for visit in collected.visits)
            if accepted >= self.least or not (dropped or self._failed) or self.roster.present() - asked:
                return collected, dropped
            LOG.warning("Round %s has %s of the %s updates needed, and waits.", call.number, accepted, self.least)
            if silent := dropped & present:
                LOG.warning("No reply from %s. A slow one needs a longer client-timeout.", self.roster.listed(silent))
            for client, cause in collected.intake.rejected.items():
                LOG.warning("%s is left out: %s", self.roster.listed([int(client)]), plain(cause))
            self.roster.wait_for_a_change(present, self.grace)
