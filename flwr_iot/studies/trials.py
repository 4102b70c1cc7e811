"""Turns a study's entries into distinct runs, and does one of them."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from ..engines.private import session_folder
from ..errors import DataError, RunFailedError, SettingsError
from ..server.setup import prepare
from ..server.table import Fingerprint, FleetTable, read
from ..settings.config import PATHS, Config
from ..settings.resolve import Draft, reading_of
from ..store.folder import read_files
from ..store.layout import SUMMARY_FILE
from ..store.scratch import scratch_folder
from .baselines import baseline_summary
from .code import code_digest
from .plan import FINDERS, QUICK_ROUNDS, Entry


@dataclass(frozen=True)
class Trial:
    key: str
    """Names the run's folder. It follows from the data, the settings and the code, so equal runs are done once."""
    config: Config
    loaded: FleetTable
    baseline: str | None
    work: float


class TrialPlanner:
    """Reads each table once, however many runs use it."""

    def __init__(self, data: Any, target: str | None, quick: bool) -> None:
        self.data, self.target, self.quick = data, target, quick
        self._read: dict[str, tuple[FleetTable, str] | DataError] = {}
        self._code: dict[tuple[str, ...], str] = {}

    def trial(self, entry: Entry) -> Trial | None:
        """Return None for an entry whose table is not at hand."""
        settings: dict[str, Any] = {"compare": False} | entry.settings | {"seed": entry.seed, "engine": "local"}
        if "find" not in settings and self.data is not None:
            settings = {name: value for name, value in settings.items() if name != "task"} | {"data": self.data}
        for finder, name in FINDERS.items():
            if pattern := settings.pop(finder, None):
                settings[name] = self._find(pattern, settings.get("task"))
                if settings[name] is None and (self.data is not None or "task" not in settings):
                    return None
        config = Config.checked(settings | ({"target": self.target} if self.target else {}))
        draft = Draft(config)
        loaded, fingerprint = self._table(config)
        draft.read(loaded.facts)
        draft.note_rows(loaded.rows / draft["clients"])
        if self.quick and draft["rounds"] > QUICK_ROUNDS:
            config = config.but(rounds=QUICK_ROUNDS)
            draft.settle(rounds=QUICK_ROUNDS)
        code = tuple(config.user_code())
        if code not in self._code:
            self._code[code] = code_digest(code)
        chosen = {name: draft[name] for name in Config.model_fields if name not in (*PATHS, "client_timeout")}
        chosen["profiles"] = draft.profiles
        identity = [self._code[code], fingerprint, loaded.own_rows, loaded.head.synthetic, entry.baseline, chosen]
        key = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]
        work = loaded.rows * draft["rounds"] * (draft["local_epochs"] or 1) * config.fraction
        return Trial(key, config, loaded, entry.baseline, work)

    def _find(self, pattern: str, task: str | None) -> Any:
        if self.data is None:
            return None
        if isinstance(self.data, str | Path):
            if fnmatch(Path(self.data).name, pattern):
                return self.data
            if Path(self.data).is_dir():
                return min(Path(self.data).rglob(pattern), default=None)
        with suppress(DataError):  # under another name, a known table is still told by its columns
            if task is not None and self._table(Config(data=self.data))[0].head.task == task:
                return self.data
        return None

    def _table(self, config: Config) -> tuple[FleetTable, str]:
        paths = [path if isinstance(path := getattr(config, name), str | None) else id(path) for name in PATHS]
        if (key := repr((paths, reading_of(config)))) not in self._read:
            try:
                fingerprint = Fingerprint(loaded := read(config).held())
                for block in loaded.blocks():
                    fingerprint.add(block)
                self._read[key] = loaded, fingerprint.digest
            except DataError as error:
                self._read[key] = error
        if isinstance(found := self._read[key], DataError):
            raise found
        return found


def perform(config: Config, loaded: FleetTable, baseline: str | None) -> dict[str, bytes] | str:
    """Do one run, perhaps on another machine. Return its folder's files, or the cause of its failure."""
    from ..simulation import Run

    try:
        if baseline:
            summary = baseline_summary(baseline, prepare(config, loaded))
            return {SUMMARY_FILE: json.dumps(summary, allow_nan=False).encode()}
        with scratch_folder(session_folder()) as folder:
            with Run(config.but(out=folder), loaded) as run:
                run.finish(report=False)
            return read_files(folder)
    except (SettingsError, DataError, RunFailedError) as error:
        return str(error)
