"""Writes each round to a run's folder, and brings a run back from it."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from . import checkpoint
from .attendance import Attendance
from .checkpoint import Checkpoint
from .config import FORMAT, flag
from .engines.private import state_from_bytes, state_to_bytes
from .errors import LOG, SettingsError
from .folder import Log, write_files
from .progress import Progress
from .server import Server

CONFIG_FILE, ROUNDS_FILE, CLIENTS_FILE = "config.toml", "rounds.csv", "clients.csv"
FREE_ON_RESUME = ("data", "rounds", "engine", "workers", "ray_address", "client_timeout")
"""Settings that change no round's result."""

_WORK_A_CHECKPOINT = 50  # times its cost, so that checkpoints take 2% of a run at most


class Recorder:
    def __init__(self, folder: Path, server: Server, fingerprint: str) -> None:
        self.folder, self.server, self.fingerprint = folder, server, fingerprint
        self.logs = {name: Log(folder / name) for name in (ROUNDS_FILE, CLIENTS_FILE)}
        self.client_states: dict[int, Any] = {}
        self._next_checkpoint = 0.0

    @property
    def _fixed_settings(self) -> dict[str, Any]:
        return {name: value for name, value in self.server.config.stored().items() if name not in FREE_ON_RESUME}

    def begin(self) -> None:
        settings = tomli_w.dumps({"format": FORMAT, **self.server.config.stored()})
        write_files(self.folder, {CONFIG_FILE: settings.encode()})
        self.save()
        self._next_checkpoint = 0.0

    def record(self, row: dict[str, Any], attendance: Attendance) -> None:
        self.logs[CLIENTS_FILE].append(
            [
                {
                    "round": row["round"],
                    "client": client,
                    "status": visit.status,
                    "score": visit.score,
                    "steps": visit.steps,
                    "simulated_seconds": round(visit.simulated_seconds, 4),
                    "rebalancing": visit.rebalancing.name.lower(),
                    "cause": visit.cause,
                }
                for client, visit in attendance.visits.items()
            ]
        )
        self.logs[ROUNDS_FILE].append([row])
        if time.monotonic() >= self._next_checkpoint or self.server.progress.is_over(self.server.config):
            self.save()

    def save(self) -> None:
        began = time.monotonic()
        groups, progress = self.server.progress.pack()
        state: dict[str, Any] = getattr(self.server.stateful, "state_dict", dict)()
        groups["strategy"] = {key: np.asarray(array) for key, array in state.items()}
        groups["clients"] = {
            str(node): np.frombuffer(state_to_bytes(state), np.uint8) for node, state in self.client_states.items()
        }
        values = {
            "progress": progress,
            "logs": {name: log.mark() for name, log in self.logs.items()},
            "data": self.fingerprint,
            "settings": self._fixed_settings,
        }
        Checkpoint(groups, values).save(self.folder)
        self._next_checkpoint = began + _WORK_A_CHECKPOINT * (time.monotonic() - began)

    def restore(self) -> None:
        """Bring the server back to the checkpoint. Nothing is written unless every check passes."""
        server, config = self.server, self.server.config
        if not (self.folder / checkpoint.FILE).exists():
            if any(log.path.exists() and log.path.stat().st_size for log in self.logs.values()):
                raise SettingsError(f"The checkpoint {self.folder / checkpoint.FILE} is missing.")
            return
        saved = Checkpoint.load(self.folder)
        if saved.values["data"] != self.fingerprint:
            raise SettingsError(f"The data has changed since the run in {self.folder} began, so it cannot carry on.")
        then, now = saved.values["settings"], self._fixed_settings
        if changed := sorted(name for name in then.keys() | now.keys() if then.get(name) != now.get(name)):
            raise SettingsError(
                f"The run began with {flag(changed[0])} {then.get(changed[0])}, which cannot change on --resume."
            )
        progress, marks = Progress.unpack(saved.groups, saved.values["progress"]), saved.values["logs"]
        if progress.rounds > (config.rounds or 0):
            raise SettingsError(
                f"The run has done {progress.rounds} rounds already, so it cannot end after {config.rounds}."
            )
        for name, log in self.logs.items():
            log.check(marks[name])
        if ":" in config.strategy and not hasattr(server.stateful, "load_state_dict"):
            LOG.warning(
                "%s has no state_dict and load_state_dict, so the run is replayed from round 1.", config.strategy
            )
            marks = {name: [0, 0] for name in marks}
            self.save()  # the logs are about to lose rounds that the old checkpoint counts on
        else:
            server.progress = progress
            getattr(server.stateful, "load_state_dict", dict)(saved.groups["strategy"])
            self.client_states = {
                int(node): state_from_bytes(data.tobytes()) for node, data in saved.groups["clients"].items()
            }
        for name, log in self.logs.items():
            log.cut_back(marks[name])
