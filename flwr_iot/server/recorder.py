"""Writes each round to a run's folder, and brings a run back from it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ..algorithms.flowers import FlowerStrategy
from ..clients import Outcome
from ..engines.host import States
from ..engines.private import state_from_bytes, state_to_bytes
from ..errors import LOG, SettingsError
from ..settings.config import PATHS, Config, flag
from ..settings.derived import WHERE_TO_RUN
from ..settings.files import settings_file
from ..store import migration
from ..store.checkpoint import Checkpoint, CheckpointTimer
from ..store.folder import as_text, write_files
from ..store.layout import CHECKPOINT_FILE, CLIENTS_FILE, CONFIG_FILE, ROUNDS_FILE, clear_results
from ..store.logs import CsvLog
from ..strategies.algorithm import innermost
from ..strategies.updates import Weights
from .loop import Server
from .participation import STATUSES, Participation, last_line
from .state import ServerState

FREE_ON_RESUME = (*PATHS, "rounds", *WHERE_TO_RUN)
"""Settings that change no round's result."""

_CLIENT_COLUMNS = (
    "round", "client", "status", "score", "steps", "simulated_seconds", "rebalancing", "cause", "bytes_down",
    "bytes_up",
)  # fmt: skip
_OUTCOMES = [outcome.name.lower() for outcome in Outcome]


class Recorder:
    def __init__(self, folder: Path, config: Config, server: Server, choices: dict[str, Any], table: Weights) -> None:
        """A resumed run gets back the `choices` that it began with, and any arrays about the rows of its `table`."""
        self.folder, self.config, self.server = folder, config, server
        self.choices, self.table = choices, table
        self.logs = {name: CsvLog(folder / name) for name in (ROUNDS_FILE, CLIENTS_FILE)}
        self.client_states: Callable[[], States] = dict
        self.pace = CheckpointTimer()

    @property
    def _fixed_settings(self) -> dict[str, Any]:
        free = (*FREE_ON_RESUME, "derived")
        fixed = {name: value for name, value in self.config.stored().items() if name not in free}
        profiles = self.server.federation.fault_rates.profiles  # their file may move, but not change
        return fixed | ({"profiles": list(map(list, profiles))} if profiles else {})

    def begin(self) -> None:
        if not self.server.is_over:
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
            taken.bytes_down.tolist(), taken.bytes_up.tolist(), *(column.tolist() for column in taken.more.values()),
        )  # fmt: skip
        self.logs[CLIENTS_FILE].append((*_CLIENT_COLUMNS, *taken.more), zip(*columns, strict=True))
        self.logs[ROUNDS_FILE].append(list(row), [list(row.values())])
        if self.pace.due or self.server.is_over:
            with self.pace.saving():
                self.save()

    def save(self) -> None:
        groups, progress = self.server.state.pack()
        groups |= {"algorithm": self.server.half.state or {}, "table": self.table}
        groups["clients"] = {
            str(node): np.frombuffer(state_to_bytes(state), np.uint8) for node, state in self.client_states().items()
        }
        values = {
            "progress": progress,
            "logs": {name: log.mark() for name, log in self.logs.items()},
            "used": sorted(self.server.half.used.items()),
            "settings": self._fixed_settings,
            "choices": self.choices,
        }
        Checkpoint(groups, values).save(self.folder / CHECKPOINT_FILE)

    def restore(self, saved: Checkpoint | None) -> None:
        """Bring the server back to the checkpoint. Nothing is written unless every check passes."""
        if saved is None:
            if any(log.content() for log in self.logs.values()):
                raise SettingsError(f"The checkpoint {self.folder / CHECKPOINT_FILE} is missing.")
            return
        server, now = self.server, self._fixed_settings
        saved = migration.upgraded(saved, self.logs, server.algorithm, now)
        base, then = innermost(server.algorithm), saved.values["settings"]
        users = base if isinstance(base, FlowerStrategy) else None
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
        if cause := self._cause_to_replay(state, users):
            LOG.warning("%s, so the run is replayed from round 1.", cause)
            marks = {name: [0, 0] for name in marks}
        else:
            server.state, server.half.state, server.half.used = (
                state,
                saved.groups["algorithm"],
                dict(saved.values["used"]),
            )
            states = {int(node): state_from_bytes(data.tobytes()) for node, data in saved.groups["clients"].items()}
            self.client_states = lambda: states
            if users:
                users.restore(saved.groups["algorithm"])
        for name, log in self.logs.items():
            log.check(marks[name])
        self.begin()  # the logs are about to lose rows that the old checkpoint may count on
        for name, log in self.logs.items():
            log.cut_back(marks[name])

    def _cause_to_replay(self, state: ServerState, users: FlowerStrategy | None) -> str | None:
        shapes = [[array.shape for array in each.weights.values()] for each in (state, self.server.state)]
        if shapes[0] != shapes[1]:
            return "The release that began this run encoded its table otherwise, and had not stored how"
        if users and not users.resumable and not state.is_over(self.server.schedule):
            return f"{users.name} has no state_dict and load_state_dict"
        return None
