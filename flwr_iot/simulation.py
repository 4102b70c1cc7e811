"""Runs a federation from its first round to its report."""

import errno
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .engines import open_pool
from .engines.private import flower_session
from .errors import LOG, RunFailedError, SettingsError
from .models.model import Model
from .run.answers import Exam
from .run.cohort import Cohort
from .run.comparison import Comparison, OnPiece
from .run.participation import Participation
from .run.recorder import FREE_ON_RESUME, Recorder
from .run.server import Server
from .run.setup import Setup, prepare
from .run.summary import Assessment
from .run.training import Engaged, Fitted
from .settings.config import Config, flag
from .settings.files import read_settings
from .store import format1
from .store.folder import new_folder, owned, refuse_used, write_files
from .store.layout import COMPARISON_FILE, CONFIG_FILE, HOLDOUT_FILE, SUMMARY_FILE
from .store.model_files import model_files
from .store.results import Results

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


def load_kernels() -> None:
    from .clients.trainers.fused import compile_kernels

    compile_kernels(
        lambda: LOG.warning("Compiling the trainer for this processor. That happens once, and takes a moment.")
    )


def _preload_reports() -> None:
    from . import reports

    reports.preload()


class Run(AbstractContextManager["Run"]):
    """A checked setup, and the folder that it owns until the `with` block ends."""

    def __init__(self, setup: Setup, folder: Path | None, resuming: bool = False) -> None:
        self.setup, config, data = setup, setup.settings.config, setup.data
        with flower_session(quiet=True):
            self.here = Cohort(setup.federation)
            self.server = Server(self.here)
        self.folder = folder or new_folder(f"{config.task or 'table'}-{config.strategy}")
        choices = {"split": setup.division.explanation}
        self.recorder = Recorder(self.folder, config, self.server, data.fingerprint(), choices)
        with ExitStack() as stack:
            stack.enter_context(owned(self.folder))
            if resuming:
                self.recorder.restore(lambda: format1.fingerprints(data, timed=config.split == "time"))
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
        before = Config(**read_settings(folder / CONFIG_FILE))
        config = before.but(**changes)
        for name in (name.replace("-", "_") for name in changes):
            if name not in FREE_ON_RESUME and getattr(config, name) != (
                folder if name == "out" else getattr(before, name)
            ):
                free = ", ".join(map(flag, FREE_ON_RESUME))
                raise SettingsError(
                    f"--resume keeps the run's own settings, so {flag(name)} cannot change. These can: {free}."
                )
        if config.began_in_format == 1 and not (config.features or config.task):
            config = config.but(features=format1.stored_features(folder))
        return cls(prepare(config if config.engine == "ray" else config.but(ray_address=None)), folder, resuming=True)

    def finish(self, on_round: OnRound | None = None, report: bool = True, on_piece: OnPiece | None = None) -> Results:
        try:
            self.recorder.begin()
            self._write_results(self._train(on_round, on_piece or (lambda done, total: None), report), report)
        except OSError as error:
            if error.errno not in _DISK_ERRORS:
                raise
            raise RunFailedError(
                f"Cannot write: {error.strerror}. Make room, then carry on with --resume {self.folder}"
            ) from None
        return Results(self.folder)

    def _train(self, on_round: OnRound | None, on_piece: OnPiece, report: bool) -> Assessment:
        def listener(row: dict[str, Any], participation: Participation) -> None:
            self.recorder.record(row, participation)
            if on_round:
                on_round(row)

        setup, server, settings = self.setup, self.server, self.setup.settings
        rotates = bool(setup.division.folds)
        arms = ["federated"] * rotates + ["alone", "pooled"] * settings.compare
        comparison, running = Comparison(setup, arms, self.folder / COMPARISON_FILE), settings.running
        if server.state.is_over(settings.schedule) and comparison.is_over:
            running = replace(running, engine="local")
        most = max(len(server.clients), len(comparison.pieces))
        with ThreadPoolExecutor(1) as background, ExitStack() as stack:
            # The compiled code loads while Ray starts. Workers that need it wait for this process to compile it.
            loading = background.submit(bool if setup.blueprint.module else load_kernels)
            gpu, modules = running.device != "cpu", [Cohort.__module__]
            pool = stack.enter_context(
                open_pool(running.engine, running.workers, most, running.ray_address, gpu, modules)
            )
            loading.result()
            background.submit(_preload_reports if report else bool)
            engaged = Engaged(self.here, pool, running)
            with engaged.courier() as courier:
                courier.restore(self.recorder.client_states())
                self.recorder.client_states = courier.states
                server.run(courier, listener)
                fitted = engaged.fitted(server.state.final, server.state.threshold, courier)
            answers = comparison.run(pool, engaged.resident, on_piece) if arms else {}
        model, ours = self._model(fitted, comparison.exams[0] if arms and not rotates else Exam.of(setup))
        return Assessment(setup, model, {"federated": ours} | answers)

    def _model(self, fitted: Fitted, exam: Exam) -> tuple[Model, Any]:
        setup, questions = self.setup, exam.questions
        scores = chosen_on = fitted.scores(self.here, questions.rows, questions.owners)
        if fitted.personal and setup.settings.method.privacy.dp_clip:  # personal models are outside the budget
            chosen_on = self.here.evaluator.scores(self.here.evaluator.served(fitted.weights), questions.rows)
        rule = exam.debounce(chosen_on, fitted.threshold)
        personal = {setup.clients[client].name: weights for client, weights in fitted.personal.items()}
        named, own_scales = setup.data.owners is not None, setup.plan.scales
        trained = {
            setup.division.devices[each]: each for each in np.unique(setup.plan.streams.device[setup.split.train])
        }
        scales = {} if own_scales is None else {name: own_scales[device] for name, device in trained.items()}
        # Only a model that tells devices apart has any use for their names.
        devices = (list(trained) if named else [each.name for each in setup.clients]) if personal or scales else []
        blueprint = setup.blueprint.model_copy(update={"devices": tuple(devices)})
        model = Model(blueprint, self.here.evaluator.served(fitted.weights), fitted.threshold, rule, personal, scales)
        return model, exam.answers(scores, np.full(len(scores), fitted.threshold), rule)

    def _write_results(self, assessment: Assessment, report: bool) -> None:
        results = Results(self.folder)
        summary = assessment.summary(self.server.state, results.rounds, self.recorder.choices["split"])
        write_files(self.folder, model_files(assessment.model) | {HOLDOUT_FILE: assessment.holdout_file()})
        if report:
            from .reports.run import run_report

            write_files(self.folder, run_report(summary, results, assessment))
        # Last, because a summary marks a run as finished.
        write_files(self.folder, {SUMMARY_FILE: json.dumps(summary, indent=1, allow_nan=False).encode()})
