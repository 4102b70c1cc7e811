"""Asks the devices for statistics of their rows, before round 1 of a run without privacy."""

from flwr.app import Message

from ..datasets.statistics import Numbers, Words, merge
from ..engines.remote import RemoteTransport, is_silence
from ..errors import RunFailedError
from ..strategies.updates import LOG
from .exchange import Description, Question
from .roster import Roster, answer_in


def _is_sound(column: Numbers | Words) -> bool:
    if isinstance(column, Words):
        return min([column.missing, *column.counts.values()]) >= 0
    bounded = all(abs(value) < 1e100 for value in (column.mean, column.variance, *column.quantiles))
    return bounded and min(column.count, column.variance) >= 0 and bool(column.quantiles) == bool(column.count)


def _fits(described: Description, question: Question) -> bool:
    numeric = {name: isinstance(column, Numbers) for name, column in described.features.items()}
    asked = {column.name: column.numeric for column in question.table.columns}
    return numeric == asked and all(map(_is_sound, (*described.features.values(), described.y)))


def survey(roster: Roster, question: Question) -> Description | None:
    """Return the statistics of all that answer together."""
    clients, transport = sorted(roster.present()), RemoteTransport(roster.grid, roster.nodes, 0, roster.timeout)
    replies = transport.deliver([Message(question.record(), client, "query.describe") for client in clients])
    parts = []
    for client, reply in zip(clients, replies, strict=True):
        if (described := answer_in(reply, Description, roster.listed([client]))) and _fits(described, question):
            parts.append(described)
        elif described:
            LOG.warning("%s is left out: its statistics are not those of these columns.", roster.listed([client]))
    if parts:
        return Description(
            features=merge([each.features for each in parts]), y=Numbers.merge([each.y for each in parts])
        )
    if len(clients) == roster.places and not any(map(is_silence, replies)):
        raise RunFailedError("No device can use its table. Their own logs say why.")
    return None
