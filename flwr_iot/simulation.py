"""Runs a simulation from its first round to its report."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from .device.cohort import load_kernels
from .device.scoring import Models
from .engines import open_pool
from .engines.memory import give_back_memory
from .engines.pool import Pool
from .engines.private import flower_session
from .errors import SettingsError
from .evaluation.assessment import Assessment, Beside
from .evaluation.comparison import Comparison, OnPiece, exam_of, kept_alone, pooled_share
from .evaluation.sample import audit_of
from .evaluation.summary import OldAndNew, describe_clients, describe_plan, describe_rounds, summed_up
from .evaluation.verdict import Tested
from .models.health import Habits
from .models.model import FLEET, Model
from .server.couriers import simulated_devices
from .server.loop import Server
from .server.participation import Participation
from .server.recorder import FREE_ON_RESUME, Recorder
from .server.setup import Setup, prepare
from .server.table import FleetTable, read
from .settings.config import Config, flag
from .settings.resolved import Running
from .store import migration
from .store.checkpoint import Checkpoint
from .store.folder import new_folder, owned, refuse_used
from .store.layout import CHECKPOINT_FILE, COMPARISON_FILE, CONFIG_FILE, HOLDOUT_FILE
from .store.model_files import model_files
from .store.results import Results
from .store.settings_file import read_settings
from .store.writing import disk_errors_explained, write_results

OnRound = Callable[[dict[str, Any]], object]


def simulate(config: Config | None = None, on_round: OnRound | None = None) -> Results:
    """Run a simulation and write its folder. After each round, `on_round` is called with its row of `rounds.csv`."""
    with Run.new(config or Config()) as run:
        return run.finish(on_round)


def resume(folder: str | Path, on_round: OnRound | None = None, **changes: Any) -> Results:
    """Continue the run in `folder`. You may give it more `rounds`, a new path to its `data`, or another engine."""
    with Run.resumed(Path(folder), changes) as run:
        return run.finish(on_round)


def _preload_reports() -> None:
    from . import reports

    reports.preload()


class Run(AbstractContextManager["Run"]):
    """A simulation that is ready to train. It owns its workers and its folder until the `with` block ends."""

    def __init__(self, config: Config, table: FleetTable | None = None, resumes: Path | None = None) -> None:
        with ExitStack() as stack:
            self._workers = stack.enter_context(ExitStack())
            self._background = stack.enter_context(ThreadPoolExecutor(1))  # ends first: it may be closing the workers
            saved, choices, arrays = None, None, {}
            if resumes:
                stack.enter_context(owned(resumes))
                if (resumes / CHECKPOINT_FILE).exists():
                    config, saved = migration.with_split_and_encoding(
                        resumes, config, Checkpoint.load(resumes / CHECKPOINT_FILE)
                    )
                    arrays = saved.groups["table"]
                    table = replace(read(config), parts=arrays["parts"]) if arrays else None
                choices = saved.values["choices"] if saved else {}
            changed = partial(migration.data_has_changed, resumes or Path())
            self.setup = setup = prepare(config, table, self._open_pool, choices, changed)
            # Where the workers hold all rows, this process never runs the network.
            scores_here = bool(setup.servers or setup.fleet.whole) and not config.model
            self._loading = self._background.submit(load_kernels if scores_here else bool)
            with flower_session(quiet=True):
                self.server = Server(setup.federation, setup.servers)
            resolved = setup.settings.config
            self.folder = resumes or config.out or new_folder(f"{resolved.task or 'table'}-{resolved.strategy}")
            blueprint = setup.plan.blueprint.model_dump(mode="json")
            choices = {"split": setup.division.explanation, "data": setup.fingerprint, "blueprint": blueprint}
            self.recorder = Recorder(self.folder, resolved, self.server, choices, arrays)
            if resumes:
                self.recorder.restore(saved)
            else:
                stack.enter_context(owned(self.folder))
                refuse_used(self.folder)
            self._held = stack.pop_all()

    def __exit__(self, *_error: object) -> None:
        self._held.close()

    def _open_pool(self, running: Running, most: int) -> Pool:
        gpu, modules = running.device != "cpu", [Setup.__module__]
        pool = open_pool(running.engine, running.workers, most, running.ray_address, gpu, modules)
        if running.engine == "ray":  # it is imported by now, and the rest of its start is mostly waiting
            self._background.submit(_preload_reports)
        return self._workers.enter_context(pool)

    @classmethod
    def new(cls, config: Config) -> "Run":
        if config.out:
            refuse_used(config.out)
        return cls(config)

    @classmethod
    def resumed(cls, folder: Path, changes: dict[str, Any]) -> "Run":
        if not (folder / CONFIG_FILE).is_file():
            raise SettingsError(f"{folder} holds no run to resume: it has no {CONFIG_FILE}.")
        before = Config(**read_settings(folder / CONFIG_FILE))
        config = before.but(**changes)
        for name in (name.replace("-", "_") for name in changes):
            kept = folder if name == "out" else getattr(before, name)
            if name not in (*FREE_ON_RESUME, "derived") and getattr(config, name) != kept:
                free = ", ".join(map(flag, FREE_ON_RESUME))
                raise SettingsError(
                    f"--resume keeps the run's own settings, so {flag(name)} cannot change. These can: {free}."
                )
        return cls(config if config.engine == "ray" else config.but(ray_address=None), resumes=folder)

    def finish(self, on_round: OnRound | None = None, report: bool = True, on_piece: OnPiece | None = None) -> Results:
        with disk_errors_explained(self.folder):
            self.recorder.begin()
            self._loading.result()
            self._background.submit(_preload_reports if report else bool)
            self._write_results(self._assess(self._train(on_round), on_piece or (lambda done, total: None)), report)
        return Results(self.folder)

    def _train(self, on_round: OnRound | None) -> Models:
        def listener(row: dict[str, Any], participation: Participation) -> None:
            self.recorder.record(row, participation)
            if on_round:
                on_round(row)

        with simulated_devices(self.server, self.setup.fleet, self.setup.settings.running) as devices:
            devices.restore(self.recorder.client_states())
            self.recorder.client_states = devices.states
            self.server.run(devices, listener)
            return self.server.finish(devices)

    def _assess(self, models: Models, on_piece: OnPiece) -> Assessment:
        setup, rotates = self.setup, bool(self.setup.division.folds)
        exam = None if rotates else exam_of(setup)
        keeps_own = setup.settings.method.personal == "alone"
        models, global_model = kept_alone(setup, models) if keeps_own else models, replace(models, personal={})
        arms = {"federated": exam.answers(exam.scored(models))} if exam else {}
        # Models that owe nothing to the fleet are no side of a comparison with it.
        compares = setup.settings.compare and (rotates or not keeps_own)
        comparison = Comparison(setup, self.folder / COMPARISON_FILE, exam)
        arms |= comparison.run(["federated"] * rotates + ["alone", "pooled"] * compares, on_piece)
        beside = Beside(comparison.rivals(), again=comparison.again) if compares else Beside()
        if exam and (keeps_own or setup.settings.method.privacy.dp_clip):
            beside = beside._replace(global_model=exam.measure(global_model))
        if exam and setup.earlier:
            beside = beside._replace(earlier=exam.measure(setup.earlier.models(setup.names)))
        owners = setup.head.owners
        devices = setup.logs.shelves[0].log(0).stream_names if owners is None else list(map(str, owners.categories))
        new_devices = rotates or not any(size.train and size.test + size.validation for size in self._tested_sizes())
        tested = Tested(setup.division.in_order, new_devices, setup.division.shared and setup.division.in_order)
        return Assessment(setup, setup.logs, devices, setup.names, self._model(models, devices), arms, tested, beside)

    def _tested_sizes(self) -> list[Any]:
        sizes = list(self.setup.fleet.sizes.values())
        return [size for size in sizes if size.test] or sizes

    def _model(self, models: Models, devices: list[str]) -> Model:
        setup = self.setup
        personal = {setup.names[client]: own for client, own in models.personal.items()}
        trained = [device for device, each in setup.described.items() if each.train]
        own = {device: scale for part in setup.fleet.on_streams(attrgetter("scales")) for device, scale in part.items()}
        scales = {devices[device]: own[device] for device in trained if device in own}
        names = setup.names if setup.head.owners is None else [devices[device] for device in trained]
        # Only a model that tells devices apart has any use for their names.
        blueprint = setup.plan.blueprint.model_copy(update={"devices": tuple(names) if personal or scales else ()})
        thresholds = {setup.names[client]: threshold for client, threshold in models.thresholds.items()}
        return Model(
            blueprint, models.shared, models.threshold, models.debounce, personal, scales, thresholds,
            models.normal_quantiles, self._habits(devices), self.server.left_untrained(models.shared),
        )  # fmt: skip

    def _habits(self, devices: list[str]) -> dict[str, Habits]:
        setup, parts = self.setup, self.setup.fleet.on_streams(attrgetter("habits"))
        own = {
            device: Habits.from_flat(flat) for device, flat in sorted(item for part in parts for item in part.items())
        }
        named = {} if setup.head.owners is None else {devices[device]: habits for device, habits in own.items()}
        if setup.settings.method.privacy.dp_clip or not own:  # the fleet's would be shared, outside the budget
            return named
        return named | {FLEET: Habits.of_fleet(list(own.values()))}

    def _write_results(self, assessment: Assessment, report: bool) -> None:
        setup, results, choices = self.setup, Results(self.folder), self.recorder.choices
        plan, clients = describe_plan(setup), describe_clients(setup)
        plan["split_explanation"] = choices["split"]
        if "pooled" in assessment.arms and (every := pooled_share(setup)) > 1:
            plan["notes"].append(f"The pooled baseline was trained on one in {every} of the training rows.")
        rounds = describe_rounds(setup, self.server.state, results.rounds, choices.get("accounted", True))
        parts = plan, clients, rounds, assessment.scores(bool(clients["rows"]["holdout"])), assessment.verdict()
        setup.fleet.forget()  # the audit and the report need the memory, and not the encoded rows
        both = OldAndNew(setup.settings.task.headline, assessment.beside.earlier or {}, parts[3]["holdout"])
        # The audit asks what a row's readings tell of its own target, and a forecast's readings hold that target.
        audit = None if setup.plan.blueprint.lags else asdict(audit_of(setup))
        summary = summed_up(setup, parts, audit, results.rounds, both)
        files = model_files(assessment.model) | {HOLDOUT_FILE: assessment.holdout_file()}
        if report:
            from .reports.run import run_report

            give_back_memory()
            files |= run_report(summary, results, assessment, partial(self._background.submit, self._workers.close))
        write_results(self.folder, files, summary)
