"""Writes each round to a run's folder, and brings a run back from it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ..algorithms.flowers import OWN, FlowerStrategy
from ..clients import Outcome
from ..engines.host import States
from ..engines.private import state_from_bytes, state_to_bytes
from ..errors import LOG, SettingsError
from ..settings.config import Config, flag
from ..settings.files import settings_file
from ..store import format1
from ..store.checkpoint import Checkpoint, Pace
from ..store.folder import as_text, write_files
from ..store.layout import CHECKPOINT_FILE, CLIENTS_FILE, CONFIG_FILE, ROUNDS_FILE, clear_results
from ..store.logs import Log
from ..strategies import AlgorithmStrategy, Smoothed, Stepped
from ..strategies.algorithm import innermost
from .participation import STATUSES, Participation, last_line
from .server import Server
from .state import ServerState

FREE_ON_RESUME = ("data", "test_data", "rounds", "engine", "workers", "ray_address", "client_timeout")
"""Settings that change no round's result."""

_CLIENT_COLUMNS = (
    "round", "client", "status", "score", "steps", "simulated_seconds", "rebalancing", "cause", "bytes_down",
    "bytes_up",
)  # fmt: skip
_OUTCOMES = [outcome.name.lower() for outcome in Outcome]


class Recorder:
    def __init__(self, folder: Path, config: Config, server: Server, fingerprint: str, choices: dict[str, Any]) -> None:
        """`choices` are what the run decided as it began, which a resumed run gets back."""
        self.folder, self.config, self.server = folder, config, server
        self.fingerprint, self.choices = fingerprint, choices
        self.logs = {name: Log(folder / name) for name in (ROUNDS_FILE, CLIENTS_FILE)}
        self.client_states: Callable[[], States] = dict
        self.pace = Pace()

    @property
    def _fixed_settings(self) -> dict[str, Any]:
        return {name: value for name, value in self.config.stored().items() if name not in FREE_ON_RESUME}

    def begin(self) -> None:
        if not self.server.state.is_over(self.server.schedule):
            clear_results(self.folder)
        write_files(self.folder, {CONFIG_FILE: settings_file(self.config)})
        self.save()

    def record(self, row: dict[str, Any], taken: Participation) -> None:
        clients = taken.client.tolist()
        causes = {client: as_text(last_line(why)) for client, why in taken.causes.items()}
        columns = (
            [row["round"]] * len(clients), clients, map(STATUSES.__getitem__, taken.status.tolist()),
            map(taken.scores.get, clients), taken.steps.tolist(), taken.seconds.round(4).tolist(),
            map(_OUTCOMES.__getitem__, taken.rebalancing.tolist()), map(causes.get, clients),
            taken.bytes_down.tolist(), taken.bytes_up.tolist(),
        )  # fmt: skip
        self.logs[CLIENTS_FILE].append(_CLIENT_COLUMNS, zip(*columns, strict=True))
        self.logs[ROUNDS_FILE].append(list(row), [list(row.values())])
        if self.pace.due or self.server.state.is_over(self.server.schedule):
            with self.pace.saving():
                self.save()

    def save(self) -> None:
        groups, progress = self.server.state.pack()
        groups["clients"] = {
            str(node): np.frombuffer(state_to_bytes(state), np.uint8) for node, state in self.client_states().items()
        }
        values = {
            "progress": progress,
            "logs": {name: log.mark() for name, log in self.logs.items()},
            "data": self.fingerprint,
            "settings": self._fixed_settings,
            "choices": self.choices,
        }
        Checkpoint(groups, values).save(self.folder / CHECKPOINT_FILE)

    def restore(self, format_1_fingerprints: Callable[[], set[str]] = set) -> None:
        """Bring the server back to the checkpoint. Nothing is written unless every check passes."""
        server, path = self.server, self.folder / CHECKPOINT_FILE
        if not path.exists():
            if any(log.content() for log in self.logs.values()):
                raise SettingsError(f"The checkpoint {path} is missing.")
            return
        saved, base = Checkpoint.load(path), innermost(server.algorithm)
        users = base if isinstance(base, FlowerStrategy) else None
        then, now = saved.values["settings"], self._fixed_settings
        if saved.format == 1:
            ours = (
                users.strategy.algorithm
                if users and isinstance(users.strategy, AlgorithmStrategy)
                else server.algorithm
            )
            saved = format1.upgraded(saved, self.logs, isinstance(ours, Stepped | Smoothed), OWN if users else "")
            # Format 1 also stored settings that had no effect, and those are now at their defaults.
            defaults = Config().stored()
            then = {name: new if new == defaults.get(name) else then.get(name, new) for name, new in now.items()}
        if saved.values["data"] not in (format_1_fingerprints() if saved.format == 1 else {self.fingerprint}):
            raise SettingsError(
                f"The data has changed since the run in {self.folder} began, or was misread then. It cannot go on."
            )
        if changed := sorted(name for name in then.keys() | now.keys() if then.get(name) != now.get(name)):
            raise SettingsError(
                f"The run began with {flag(changed[0])} {then.get(changed[0])}, which cannot change on --resume."
            )
        state, marks = ServerState.unpack(saved.groups, saved.values["progress"]), saved.values["logs"]
        if state.rounds > server.schedule.rounds:
            raise SettingsError(
                f"The run has done {state.rounds} rounds already, so it cannot end after {server.schedule.rounds}."
            )
        for name, log in self.logs.items():
            log.check(marks[name])
        self.choices |= saved.values["choices"]
        if users and not users.resumable and not state.is_over(server.schedule):
            LOG.warning("%s has no state_dict and load_state_dict, so the run is replayed from round 1.", users.name)
            marks = {name: [0, 0] for name in marks}
        else:
            server.state = state
            states = {int(node): state_from_bytes(data.tobytes()) for node, data in saved.groups["clients"].items()}
            self.client_states = lambda: states
            if users:
                users.restore(state.algorithm)
        for name, log in self.logs.items():
            log.check(marks[name])
        self.begin()  # the logs are about to lose rows that the old checkpoint may count on
        for name, log in self.logs.items():
            log.cut_back(marks[name])
