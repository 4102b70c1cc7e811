"""Which devices belong to a run, and which of them are connected."""

import time
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict, TypeVar

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid
from pydantic import BaseModel

from ..engines.remote import exchange, is_silence
from ..reports.tables import printable
from ..strategies.updates import LOG
from .exchange import Name, read

Answer = TypeVar("Answer", bound=BaseModel)

LOOK_SECONDS = 1.0
UNREADABLE = "its reply cannot be read. Check that it has the same version of flwr-iot as the server."
_LONGEST_TEXT = 200


class Member(TypedDict):
    name: str
    node: int
    """Flower's id for it, which changes with each restart unless the node has a key."""


def plain(text: str) -> str:
    """Make a node's words fit for a log."""
    return printable(text)[:_LONGEST_TEXT]


def _note_in(reply: Message, kind: type[Answer], who: str) -> Answer | None:
    """Return the note in a reply, or log why there is none."""
    try:
        if not reply.has_error():
            return read(kind, reply.content)
        cause = "it did not reply" if is_silence(reply) else plain(reply.error.reason or "")
    except ValueError:
        cause = UNREADABLE
    LOG.warning("%s is left out: %s", who, cause)
    return None


class Roster:
    """A device's client number is its place in `devices`, which it keeps through restarts of either side."""

    def __init__(self, grid: Grid, places: int, timeout: float, devices: list[Member]) -> None:
        self.grid, self.places, self.timeout, self.devices = grid, places, timeout, devices
        self.nodes: dict[int, int] = {}
        """The node of each client that was connected at the last look."""
        self._names: dict[int, str | None] = {}
        self._turned_away: set[int] = set()

    @property
    def names(self) -> list[str]:
        """One for each place, and no two alike."""
        names: dict[str, None] = {}
        for client, device in enumerate(self.devices):
            names[f"{device['name']} ({client})" if device["name"] in names else device["name"]] = None
        return [*names, *(f"never joined ({client})" for client in range(len(names), self.places))]

    def listed(self, clients: Iterable[int]) -> str:
        names = self.names
        return ", ".join(names[client] for client in sorted(clients))

    def left_out(self, client: int, cause: str) -> None:
        LOG.warning("%s is left out: %s", self.listed([client]), cause)

    def notes_in(self, replies: Mapping[int, Message], kind: type[Answer]) -> dict[int, Answer]:
        """Return the notes in the clients' replies, and log why any client has none."""
        notes = {client: _note_in(reply, kind, self.listed([client])) for client, reply in replies.items()}
        return {client: note for client, note in notes.items() if note}

    def present(self) -> set[int]:
        """Look who is connected, and give new nodes their places."""
        online: dict[int, Any] = {node.node_id: node.name for node in self.grid.get_nodes()}
        strangers = online.keys() - {device["node"] for device in self.devices}
        self._names |= {node: plain(online[node]) for node in strangers if online[node]}
        questions = [Message(RecordDict(), node, "query.name") for node in strangers - self._names.keys()]
        for node, reply in exchange(self.grid, questions, self.timeout).items():
            answer = _note_in(reply, Name, f"Node {node}")
            self._names[node] = plain(answer.name) if answer else None
        for name, node in sorted((name, node) for node in strangers if (name := self._names.get(node))):
            self._admit(name, node, online)

        before = set(self.nodes)
        self.nodes.clear()
        self.nodes |= {client: device["node"] for client, device in enumerate(self.devices) if device["node"] in online}
        for what, clients in (("Connected", self.nodes.keys() - before), ("Gone", before - self.nodes.keys())):
            if clients:
                LOG.info("%s: %s", what, self.listed(clients))
        return set(self.nodes)

    def _admit(self, name: str, node: int, online: dict[int, Any]) -> None:
        if former := [device for device in self.devices if device["name"] == name and device["node"] not in online]:
            former[0]["node"] = node
        elif len(self.devices) < self.places:
            self.devices.append({"name": name, "node": node})
        elif node not in self._turned_away:
            self._turned_away.add(node)
            LOG.warning("%s is left out: the run has its %s clients.", name, self.places)

    def sort(self) -> None:
        """Number the devices by name, as a simulation of their files would, and not by who came first."""
        self.devices.sort(key=lambda device: device["name"] + ".")  # as if an extension followed
        self.nodes.clear()
        self.nodes |= {client: device["node"] for client, device in enumerate(self.devices)}

    def gather(self, least: int, patience: float) -> set[int]:
        """Wait for `least` devices however long that takes, and then for up to `patience` seconds for the others."""
        if len(present := self.present()) < self.places:
            LOG.info("Waiting for devices: %s of %s are connected.", len(present), self.places)
        deadline = time.monotonic() + patience
        while len(present) < least or (len(present) < self.places and time.monotonic() < deadline):
            time.sleep(LOOK_SECONDS)
            if len(present) < least:
                deadline = time.monotonic() + patience
            present = self.present()
        return present

    def wait_for_a_change(self, present: set[int], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.present() == present and time.monotonic() < deadline:
            time.sleep(LOOK_SECONDS)
