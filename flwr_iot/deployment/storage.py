"""What a node keeps on its disk for a run. Each message starts a new process, and a restart loses `context.state`."""

import hashlib
import os
import pickle
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar, cast

from flwr.app import RecordDict

from ..engines.private import state_from_bytes, state_to_bytes
from ..store.folder import replacing, write_files
from ..version import VERSION
from .ticket import Ticket

Kept = TypeVar("Kept")

_PLAN_FILE, _ROWS_FILE = "plan.json", "rows.pickle"


class PlanLostError(Exception):
    """The node has never had the plan that a message refers to, or has lost it."""


def digest_of(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def as_file_name(text: str) -> str:
    return re.sub(r"^\.|[^\w.-]", "_", text)[:60] or "_"


def _stamp(table: Path) -> list[tuple[str, int, int, int]]:
    """Differs when a file, or any in a folder, has been written to or replaced."""
    found = {path: path.stat() for path in (table, *sorted(table.rglob("*"))) if path.is_file()}
    return [(str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in found.items()]


class Storage:
    def __init__(self, home: Path, ticket: Ticket) -> None:
        self.ticket, self.model_folder = ticket, home / as_file_name(ticket.folder)
        self._folder, self._states = self.model_folder / ".work", f"state-{as_file_name(ticket.run)}-"
        self._folder.mkdir(0o700, parents=True, exist_ok=True)  # it holds the readings
        if ticket.plan:
            write_files(self._folder, {_PLAN_FILE: ticket.plan.encode()})

    def plan(self) -> str:
        with suppress(OSError, UnicodeError):
            if digest_of(plan := (self._folder / _PLAN_FILE).read_text("utf-8")) == self.ticket.digest:
                return plan
        raise PlanLostError

    def rows(self, table: Path, encode: Callable[[], Kept]) -> Kept:
        """Return what `encode` makes of the table. It is called again only when the table or the plan has changed."""
        key = self.ticket.digest, self.ticket.client, VERSION, _stamp(table)
        # A damaged file, or one from other versions of the libraries, can raise nearly anything.
        with suppress(Exception), (self._folder / _ROWS_FILE).open("rb") as kept:
            if pickle.load(kept) == key:
                return cast(Kept, pickle.load(kept))
        rows = encode()
        for left_by_a_kill in self._folder.glob(".*.partial"):
            left_by_a_kill.unlink()
        with replacing(self._folder / _ROWS_FILE) as file:
            pickle.dump(key, file)
            pickle.dump(rows, file, pickle.HIGHEST_PROTOCOL)
        return rows

    def _state_file(self, before: float) -> Path | None:
        files = {int(path.name.removeprefix(self._states)): path for path in self._folder.glob(f"{self._states}*")}
        return files.get(max((number for number in files if number < before), default=0))

    def state(self, before: float = float("inf")) -> RecordDict:
        """Return the algorithm's state as it was before a round, which the server may ask for more than once."""
        path = self._state_file(before)
        return state_from_bytes(path.read_bytes()) if path else RecordDict()

    def keep_state(self, number: int, state: RecordDict) -> None:
        needed = self._state_file(before=number), self._folder / f"{self._states}{number}"
        if state:
            write_files(self._folder, {needed[1].name: state_to_bytes(state)})
        for path in set(self._folder.glob("state-*")).difference(needed):
            path.unlink()
