"""What a node keeps on its disk for a run. Each message starts a new process, and a restart loses `context.state`."""

import hashlib
import itertools
import json
import os
import pickle
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from flwr.app import RecordDict

from ..engines.private import state_from_bytes, state_to_bytes
from ..store.folder import replacing, write_files
from ..strategies.client_state import Versions
from ..strategies.records import to_record, to_weights
from ..strategies.updates import Weights
from ..version import VERSION
from .ticket import Ticket

Kept = TypeVar("Kept")

_PLAN_FILE, _ROWS_FILE, _PERSONAL_FILE, _ORIGIN_FILE = "plan.json", "rows.pickle", "personal.pickle", ".origin"
_STATE_KEY = "flwr-iot"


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


def _has_the_plans_model(folder: Path, ticket: Ticket) -> bool:
    """An earlier release did not mark its folders. A run that it began has kept its target and its encoding."""

    def traits(blueprint: Any) -> Any:
        features = [(each["name"], each.get("mean")) for each in blueprint["encoder"]["features"]]
        return (blueprint["table"]["target"] or {}).get("name"), features

    with suppress(ValueError, KeyError):
        stored = json.loads((folder / "model.json").read_bytes())
        return bool(traits(stored) == traits(json.loads(ticket.plan)["plan"]["blueprint"]))
    return False


def _folder_of(home: Path, ticket: Ticket) -> Path:
    """Return the run's folder: named as the server's, or with a number where another server's folder had that name."""
    for number in itertools.count(1):
        folder = home / (as_file_name(ticket.folder) + f"-{number}" * (number > 1))
        if (folder / _ORIGIN_FILE).is_file():
            is_ours = (folder / _ORIGIN_FILE).read_text() == ticket.origin
        else:
            is_ours = not (folder / "model.json").exists() or _has_the_plans_model(folder, ticket)
            if is_ours:
                write_files(folder, {_ORIGIN_FILE: ticket.origin.encode()})
        if is_ours:
            break
    return folder


class Storage:
    def __init__(self, home: Path, ticket: Ticket) -> None:
        self.ticket, self.model_folder = ticket, _folder_of(home, ticket)
        self._folder, self._states = self.model_folder / ".work", f"state-{as_file_name(ticket.run)}-"
        self._folder.mkdir(0o700, exist_ok=True)  # it holds the readings
        if ticket.plan:
            write_files(self._folder, {_PLAN_FILE: ticket.plan.encode()})

    def plan(self) -> str:
        with suppress(OSError, UnicodeError):
            if digest_of(plan := (self._folder / _PLAN_FILE).read_text("utf-8")) == self.ticket.digest:
                return plan
        raise PlanLostError

    def _remembered(self, name: str, key: object, make: Callable[[], Kept]) -> Kept:
        """Return what `make` does. It is called again only when the key or the plan has changed."""
        key = key, self.ticket.digest, self.ticket.client, VERSION
        # A damaged file, or one from other versions of the libraries, can raise nearly anything.
        with suppress(Exception), (self._folder / name).open("rb") as kept:
            if pickle.load(kept) == key:
                return cast(Kept, pickle.load(kept))
        made = make()
        for left_by_a_kill in self._folder.glob(".*.partial"):
            left_by_a_kill.unlink()
        with replacing(self._folder / name) as file:
            pickle.dump(key, file)
            pickle.dump(made, file, pickle.HIGHEST_PROTOCOL)
        return made

    def rows(self, table: Path, prepare: Callable[[], Kept]) -> Kept:
        return self._remembered(_ROWS_FILE, _stamp(table), prepare)

    def personal(self, weights: Weights, personalise: Callable[[], Kept]) -> Kept:
        digest = hashlib.sha256(b"".join(array.tobytes() for array in weights.values())).digest()
        return self._remembered(_PERSONAL_FILE, digest, personalise)

    def versions(self) -> Versions:
        files = {int(path.name.removeprefix(self._states)): path for path in self._folder.glob(f"{self._states}*")}
        records = {number: state_from_bytes(path.read_bytes()).array_records for number, path in files.items()}
        return {number: to_weights(held[_STATE_KEY]) for number, held in records.items()}

    def keep_versions(self, versions: Versions, newest: int) -> None:
        if newest in versions:
            content = state_to_bytes(RecordDict({_STATE_KEY: to_record(versions[newest])}))
            write_files(self._folder, {f"{self._states}{newest}": content})
        for path in set(self._folder.glob("state-*")) - {self._folder / f"{self._states}{each}" for each in versions}:
            path.unlink()
