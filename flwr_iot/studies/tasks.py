"""Turns a study's entries into distinct runs, and does one of them."""

import hashlib
import json
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from ..checks import check
from ..config import FORMAT, Config
from ..datasets import DataError, Dataset
from ..engines.private import session_folder
from ..errors import RunFailedError, SettingsError
from ..folder import LOCK
from ..job import prepare
from ..resolve import read_data, reading_arguments, resolve
from ..results import SUMMARY_FILE
from .baselines import WITHOUT_ROUNDS, baseline_config, summary_of
from .plan import QUICK_ROUNDS, Entry


@dataclass(frozen=True)
class Task:
    key: str
    """Names the run's folder. It follows from the data and the settings, so equal runs are done once."""
    config: Config
    data: Dataset
    baseline: str | None

    @property
    def work(self) -> float:
        return len(self.data.y) * (self.config.rounds or 0) * (self.config.local_epochs or 0) * self.config.fraction


class Planner:
    """Reads each table once, however many runs use it."""

    def __init__(self, data: Any, target: str | None, quick: bool) -> None:
        self.data, self.target, self.quick = data, target, quick
        self._read: dict[str, tuple[Dataset, str] | DataError] = {}

    def task(self, entry: Entry) -> Task | None:
        """Return None for an entry whose table is not at hand."""
        settings: dict[str, Any] = entry.settings | {"seed": entry.seed, "engine": "local"}
        if pattern := settings.pop("find", None):
            if (found := self._find(pattern, settings.get("task"))) is None and (
                self.data is not None or "task" not in settings
            ):
                return None
            settings["data"] = found
        elif self.data is not None:
            settings = {name: value for name, value in settings.items() if name != "task"} | {"data": self.data}
        config = Config.checked(settings | ({"target": self.target} if self.target else {}))
        check(config)
        data, fingerprint = self._dataset(config)
        config = resolve(baseline_config(entry.baseline, config, data.target.kind) if entry.baseline else config, data)
        if self.quick:
            config = config.but(rounds=min(config.rounds or 0, QUICK_ROUNDS))
        baseline = entry.baseline if entry.baseline in WITHOUT_ROUNDS else None
        chosen = config.model_dump(mode="json", exclude_defaults=True, exclude={"data", "client_timeout"})
        identity = json.dumps([FORMAT, fingerprint, data.synthetic, baseline, chosen], sort_keys=True)
        return Task(hashlib.sha256(identity.encode()).hexdigest()[:16], config, data, baseline)

    def _find(self, pattern: str, task: str | None) -> Any:
        if self.data is None:
            return None
        if isinstance(self.data, str | Path) and Path(self.data).is_dir():
            return min(Path(self.data).rglob(pattern), default=None)
        named = isinstance(self.data, str | Path) and fnmatch(Path(self.data).name, pattern)
        with suppress(DataError):
            named = named or (task is not None and self._dataset(Config(data=self.data))[0].task == task)
        return self.data if named else None

    def _dataset(self, config: Config) -> tuple[Dataset, str]:
        key = repr((config.data if isinstance(config.data, str) else id(config.data), reading_arguments(config)))
        if key not in self._read:
            try:
                data = read_data(config)
                self._read[key] = data, data.fingerprint()
            except DataError as error:
                self._read[key] = error
        if isinstance(found := self._read[key], DataError):
            raise found
        return found


def perform(config: Config, data: Dataset, baseline: str | None) -> dict[str, bytes] | str:
    """Do one run, perhaps on another machine. Return its folder's files, or the cause of its failure."""
    from ..simulation import Run

    try:
        job = prepare(config, data)
        if baseline:
            return {SUMMARY_FILE: json.dumps(summary_of(baseline, job), allow_nan=False).encode()}
        with tempfile.TemporaryDirectory(dir=session_folder()) as folder:
            with Run(job, Path(folder)) as run:
                run.finish(report=False)
            return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.name != LOCK}
    except (SettingsError, DataError, RunFailedError) as error:
        return str(error)
