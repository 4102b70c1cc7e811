"""Puts the server's questions to real devices, before round 1 of a run without privacy."""

import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

from flwr.app import Message, RecordDict

from ..datasets.dataset import Reading, Schema
from ..datasets.outlines import Outline
from ..device.probe import Sums
from ..device.questions import Answer, Question
from ..engines.remote import RemoteTransport, is_silence
from ..errors import RunFailedError
from .exchange import record
from .questions import Addressee, HowToRead
from .roster import Roster


def _answers(
    roster: Roster, action: str, content: Callable[[int], RecordDict], kind: Any, devices: Iterable[int] | None = None
) -> dict[int, Any]:
    """A question to all devices waits until one has answered it."""
    transport = RemoteTransport(roster.grid, roster.nodes, 0, roster.timeout)
    while True:
        present = roster.present()
        clients = sorted(present if devices is None else present.intersection(devices))
        replies = transport.deliver([Message(content(client), client, f"query.{action}") for client in clients])
        answers = roster.notes_in(dict(zip(clients, replies, strict=True)), kind)
        if answers or devices is not None:
            return answers
        if len(clients) == roster.places and not any(map(is_silence, replies)):
            raise RunFailedError("No device can use its table. Look in the devices' own logs for the reason.")
        roster.wait_for_a_change(present, roster.timeout)


def outlines(roster: Roster, reading: Reading) -> list[Outline]:
    return list(_answers(roster, "outline", lambda _: record(HowToRead(reading=reading)), Outline).values())


class RemoteLogs:
    """The `Respondents` of a deployment."""

    def __init__(self, roster: Roster, schema: Schema) -> None:
        self.roster, self.schema, self.count = roster, schema, roster.places

    def ask(self, question: Question[Answer], devices: Iterable[int] | None = None) -> dict[int, Answer]:
        def content(client: int) -> RecordDict:
            return record(question, Addressee(table=self.schema, client=client))

        answers = _answers(self.roster, "ask", content, question.answered_by, devices)
        for client in [client for client, answer in answers.items() if not question.accepts(answer)]:
            self.roster.left_out(client, "its statistics do not fit these columns.")
            del answers[client]
        if not answers and devices is None:
            raise RunFailedError("No device sent statistics that can be used.")
        return answers

    def total(self, question: Question[Sums], devices: Iterable[int]) -> Sums | None:
        return reduce(operator.add, answers.values()) if (answers := self.ask(question, devices)) else None
