"""Carries rounds to devices that come and go."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Error, Message, RecordDict
from numpy.typing import NDArray

from ..clients import Outcome
from ..device.cohort import Counted
from ..device.device import REBALANCING, STEPS
from ..device.reception import Collected
from ..device.scoring import Models
from ..engines.grid import VirtualGrid
from ..engines.private import CLIENT_RAISED
from ..engines.remote import RemoteTransport, is_silence
from ..errors import SettingsError
from ..models.predictor import Predictor
from ..server.couriers import Messages
from ..server.loop import Server
from ..strategies import Payload
from ..strategies.algorithm import overrides
from ..strategies.records import to_record
from ..strategies.refusals import check_without_a_clock
from ..strategies.server_half import Call
from ..strategies.updates import LOG, Weights
from ..tasks.sums import ScoreSums
from .exchange import TO_VALIDATE, AlarmCounts, Ending, Scores, packed, record, unpacked
from .roster import UNREADABLE, Answer, Roster, plain
from .ticket import PLAN_LOST, Ticket

_GRACE_SECONDS = 60.0  # so long it can take Flower to let a node back in
_MOST_STEPS = 1 << 40
_STEPS_THAT_ADDRESS = "broadcast", "client_payload", "choose_clients"


class TicketedTransport(RemoteTransport):
    """Adds the run's ticket to each message, and the plan itself only until the node has it."""

    def __init__(self, roster: Roster, ticket: Ticket) -> None:
        super().__init__(roster.grid, roster.nodes, roster.places, roster.timeout)
        self.ticket, self._have_the_plan = ticket, set[int]()

    def _ticketed(self, message: Message) -> Message:
        asked = message.metadata
        plan = "" if asked.dst_node_id in self._have_the_plan else self.ticket.plan
        content = replace(self.ticket, client=asked.dst_node_id, plan=plan).added_to(packed(message.content))
        return Message(content, asked.dst_node_id, asked.message_type, group_id=asked.group_id)

    def deliver(self, messages: list[Message]) -> list[Message]:
        clients = [message.metadata.dst_node_id for message in messages]
        replies = dict(zip(clients, super().deliver(list(map(self._ticketed, messages))), strict=True))
        lost = [client for client, reply in replies.items() if reply.has_error() and reply.error.reason == PLAN_LOST]
        self._have_the_plan.difference_update(lost)
        again = [self._ticketed(messages[clients.index(client)]) for client in lost]
        replies |= dict(zip(lost, super().deliver(again), strict=True))
        self._have_the_plan.update(client for client, reply in replies.items() if not reply.has_error())
        return [_opened(replies[client], message) for client, message in zip(clients, messages, strict=True)]


def _opened(reply: Message, asked: Message) -> Message:
    try:
        return reply if reply.has_error() else Message(unpacked(reply.content), reply_to=asked)
    except ValueError:
        return Message(Error(CLIENT_RAISED, UNREADABLE), reply_to=asked)


def _fault(reply: Message) -> str | None:
    """A simulation trusts what its clients say of their work, and a real device might say anything."""
    if reply.has_error():
        return plain(reply.error.reason or "") or "it failed"
    for metrics in reply.content.metric_records.values():
        for name, limit in ((STEPS, _MOST_STEPS), (REBALANCING, len(Outcome))):
            if not (isinstance(count := metrics.get(name, 0), int) and 0 <= count < limit):
                return f"its {name!r} is not a count"
    return None


def _query(
    action: str, client: int, models: Models, published: Weights, state_round: int = 0, guess: float = 0.0
) -> Message:
    """`state_round` says which of the device's states goes with the model."""
    ending = Ending(
        best_round=state_round, threshold=models.threshold, debounce=models.debounce, guess=guess,
        normal_quantiles=models.normal_quantiles,
    )  # fmt: skip
    arrays = to_record(Payload(models.shared.weights, extra=published).arrays)
    return Message(RecordDict({"arrays": arrays, **record(ending)}), client, f"query.{action}")


class RealDevices(Messages):
    """A silent device drops out of its round. A round that cannot be held waits, and does not count."""

    def __init__(self, server: Server, roster: Roster, transport: RemoteTransport) -> None:
        try:
            check_without_a_clock(server.algorithm)
        except ValueError as error:
            raise SettingsError(str(error)) from None
        super().__init__(server, VirtualGrid(transport, range(roster.places)), roster.timeout)
        self.roster, self.transport, self.least = roster, transport, server.federation.schedule.min_updates
        self.task, self.best_rounds = server.federation.task, dict[Any, int]()
        self.grace, self._failed = min(roster.timeout, _GRACE_SECONDS), set[int]()
        self._loop, self._next_round = server, 0
        self._early: dict[int, Message] = {}
        """The replies to the next round that came with this round's validation."""

    def _replies(self, number: int, messages: list[Message], dropped: set[int]) -> Iterator[tuple[Message, Message]]:
        early, self._early = self._early, {}
        answered = [(each, early[client]) for each in messages if (client := each.metadata.dst_node_id) in early]
        others = [each for each in messages if each.metadata.dst_node_id not in early]
        for message, reply in chain(answered, super()._replies(number, others, dropped)):
            if is_silence(reply):
                dropped.add(message.metadata.dst_node_id)
            elif fault := _fault(reply):
                self._failed.add(message.metadata.dst_node_id)
                yield message, Message(Error(CLIENT_RAISED, fault), reply_to=message)
            else:
                yield message, reply

    def fit(self, call: Call, invited: list[int], counted: Counted) -> tuple[Collected, set[int]]:
        """Each attempt asks the same clients, since drawing again would favour those that are there."""
        self._next_round = call.number + 1
        while True:
            if len(present := self.roster.present()) < self.least:
                present = self.roster.gather(self.least, self.grace)
            self._failed.clear()
            collected, dropped = super().fit(call, invited, counted)
            accepted, asked = len(collected.intake.accepted), dropped.union(visit[0] for visit in collected.visits)
            if accepted >= self.least or not (dropped or self._failed) or self.roster.present() - asked:
                return collected, dropped
            LOG.warning("Round %s has %s of the %s updates needed, and waits.", call.number, accepted, self.least)
            if silent := dropped & present:
                LOG.warning(
                    "No reply came from %s. For a slow device, raise client-timeout.", self.roster.listed(silent)
                )
            for client, cause in collected.intake.rejected.items():
                self.roster.left_out(int(client), plain(cause))
            self.roster.wait_for_a_change(present, self.grace)

    def ask(self, action: str, models: Models, kind: type[Answer], guess: float = 0.0) -> dict[int, Answer]:
        """Send the final model to all that are connected, and return the notes that come back."""
        published, rounds = self.server.state.published, self.best_rounds
        messages = [_query(action, c, models, published, rounds.get(c, 0), guess) for c in self.roster.present()]
        return self.roster.notes_in(self._deliver(messages), kind)

    def _deliver(self, messages: list[Message]) -> dict[int, Message]:
        messages = sorted(messages, key=lambda message: message.metadata.dst_node_id)
        clients = [message.metadata.dst_node_id for message in messages]
        return dict(zip(clients, self.transport.deliver(messages), strict=True))

    def _sums(self, answers: dict[int, Scores]) -> ScoreSums | None:
        parts = []
        for client, scores in answers.items():
            try:
                parts.append(scores.sums(self.task, client))
            except ValueError:
                self.roster.left_out(client, "its sums do not fit this task.")
        return ScoreSums.joined(parts)

    def _validate(self, action: str, model: Predictor, published: Weights, counted: Counted) -> ScoreSums | None:
        while True:
            present, used = self.roster.present(), counted.used
            messages = [_query(action, c, Models(model), published, used.get(c, 0)) for c in present]
            if answers := self.roster.notes_in(self._deliver(messages), Scores):
                return self._sums(answers)
            self.roster.wait_for_a_change(present, self.grace)

    def _starts_the_next_round(self, number: int) -> bool:
        """Tell whether it is already certain that round `number` would send the server's weights to every device."""
        schedule = self.server.federation.schedule
        chooses = any(overrides(self.server.algorithm, step) for step in _STEPS_THAT_ADDRESS)
        return 0 < number <= schedule.rounds and schedule.fraction == 1 and not (chooses or self.strategy)

    def evaluate(self, model: Predictor) -> ScoreSums | None:
        """Where it can, it asks for the next round's updates too, so that a round takes one message and not two."""
        number, self._next_round = self._next_round, 0
        if self._starts_the_next_round(number):
            present, messages = self.roster.present(), []
            training = present.intersection(self.server.federation.active)
            arrays = {"arrays": to_record(self.server.state.weights), TO_VALIDATE: to_record(model.weights)}
            for client in training:
                config: Any = {"server-round": number, **self._loop.counted.config(client)}
                content = RecordDict({**arrays, "config": ConfigRecord(config)})
                messages.append(Message(content, client, "train", group_id=str(number)))
            replies = self._deliver(messages + [_query("validate", c, Models(model), {}) for c in present - training])
            self._early = {client: replies[client] for client in training if not replies[client].has_error()}
            if answers := self.roster.notes_in(replies, Scores):
                return self._sums(answers)
        return self._validate("validate", model, {}, Counted())

    def evaluate_own(self, model: Predictor, published: Weights, counted: Counted) -> ScoreSums | None:
        return self._validate("validate_own", model, published, counted)

    def personalise(
        self, model: Predictor, counted: Counted, scored: bool
    ) -> tuple[dict[int, Predictor], ScoreSums | None]:
        """Each device keeps its own model. Unless it is to be scored now, the device makes it when the run ends."""
        self.best_rounds = dict(counted.best)
        tunes = scored and (self.task.raises_alarms or self.task.has_units)
        return {}, self._sums(self.ask("personalise", Models(model), Scores)) if tunes else None

    def alarm_counts(self, models: Models) -> list[NDArray[np.int64]]:
        answers = self.ask("alarms", models, AlarmCounts).values()
        return [np.array(each.counts) for each in answers if len(each.counts) == len(self.task.alarm_rules)]
