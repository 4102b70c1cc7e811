"""Runs a job from its first round to its report."""

import errno
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from .attendance import Attendance
from .client_app import expected_rows, simulated_app
from .clients.trainers.fused import compile_kernels
from .config import Config, flag, read_settings
from .engines import Clients, open_grid, serve
from .engines.private import flower_session
from .errors import LOG, RunFailedError, SettingsError
from .folder import new_folder, owned, refuse_used, write_files
from .job import Job, prepare
from .judge import Judge
from .model import Model
from .recorder import CONFIG_FILE, FREE_ON_RESUME, Recorder
from .results import SUMMARY_FILE, Results
from .server import Server
from .summary import HOLDOUT_FILE, Assessment

OnRound = Callable[[dict[str, Any]], object]

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)


def simulate(config: Config | None = None, on_round: OnRound | None = None) -> Results:
    """Run a simulation, and write its folder. `on_round` gets each row of `rounds.csv` as its round ends."""
    with Run.new(config or Config()) as run:
        return run.finish(on_round)


def resume(folder: str | Path, on_round: OnRound | None = None, **changes: Any) -> Results:
    """Carry a run on from its checkpoint. `changes` may set more `rounds`, the `data`'s new place, or where to run."""
    with Run.resumed(Path(folder), changes) as run:
        return run.finish(on_round)


def announce_compiling() -> None:
    LOG.warning("Compiling the trainer for this processor. That happens once, and takes a few seconds.")


class Run(AbstractContextManager["Run"]):
    """A checked job, and the folder that it owns until the `with` block ends."""

    def __init__(self, job: Job, folder: Path | None, resuming: bool = False) -> None:
        self.job, config, test = job, job.config, job.split.global_test
        self.shards = job.shards()
        judge = Judge(config, job.blueprint, job.values[test], job.data.y[test])
        with flower_session(quiet=True):
            self.server = Server(config, job.blueprint, judge, len(self.shards))
        self.folder = folder or new_folder(f"{config.task or 'table'}-{config.strategy}")
        self.recorder = Recorder(self.folder, self.server, job.data.fingerprint())
        with ExitStack() as stack:
            stack.enter_context(owned(self.folder))
            if resuming:
                self.recorder.restore()
            else:
                refuse_used(self.folder)
            self._held = stack.pop_all()

    def __exit__(self, *_error: object) -> None:
        self._held.close()

    @classmethod
    def new(cls, config: Config) -> "Run":
        if config.out:
            refuse_used(config.out)
        return cls(prepare(config), config.out)

    @classmethod
    def resumed(cls, folder: Path, changes: dict[str, Any]) -> "Run":
        if not (folder / CONFIG_FILE).is_file():
            raise SettingsError(f"{folder} holds no run to resume: it has no {CONFIG_FILE}.")
        settings = read_settings(folder / CONFIG_FILE)
        config, before = Config.checked(settings | changes), Config(**settings)
        for name in changes:
            if name not in FREE_ON_RESUME and getattr(config, name) != (
                folder if name == "out" else getattr(before, name)
            ):
                free = ", ".join(map(flag, FREE_ON_RESUME))
                raise SettingsError(
                    f"--resume keeps the run's own settings, so {flag(name)} cannot change. These can: {free}."
                )
        return cls(prepare(config if config.engine == "ray" else config.but(ray_address=None)), folder, resuming=True)

    def finish(self, on_round: OnRound | None = None, report: bool = True) -> Results:
        try:
            self.recorder.begin()
            self._train(on_round)
            self._write_results(report)
        except OSError as error:
            if error.errno not in _DISK_ERRORS:
                raise
            raise RunFailedError(
                f"Cannot write: {error.strerror}. Make room, then carry on with --resume {self.folder}"
            ) from None
        return Results(self.folder)

    def _train(self, on_round: OnRound | None) -> None:
        def listener(row: dict[str, Any], attendance: Attendance) -> None:
            self.recorder.record(row, attendance)
            if on_round:
                on_round(row)

        config = self.job.config
        clients = Clients(
            partial(simulated_app, config.but(data=None), self.job.blueprint), self.shards, len(self.job.parts),
            loads={client: expected_rows(config, shard) for client, shard in self.shards.items()},
            needs_gpu=config.device == "cuda",
        )  # fmt: skip
        engine = "local" if self.server.progress.is_over(config) else config.engine
        with ThreadPoolExecutor(1) as background:
            # The compiled code loads while Ray starts. Workers that need it wait for this process to compile it.
            loading = background.submit(compile_kernels, announce_compiling) if not config.model else None
            if loading and engine == "local":
                loading.result()
            with open_grid(engine, clients, config.workers, config.ray_address) as grid:
                if loading:
                    loading.result()
                grid.states = self.recorder.client_states
                serve(self.server.app(listener), grid)

    def _write_results(self, report: bool) -> None:
        progress = self.server.progress
        assessment = Assessment(self.job, Model(self.job.blueprint, progress.final or {}, progress.threshold))
        results = Results(self.folder)
        summary = assessment.summary(progress, results.rounds)
        files = assessment.model.files() | {HOLDOUT_FILE: assessment.holdout_file()}
        write_files(self.folder, files)
        if report:
            from .reports.run import run_report

            write_files(self.folder, run_report(assessment, summary, results))
        # Last, because a summary marks a run as finished.
        write_files(self.folder, {SUMMARY_FILE: json.dumps(summary, indent=1, allow_nan=False).encode()})
