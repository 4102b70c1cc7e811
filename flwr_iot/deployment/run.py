"""A run on real devices: the simulation's own plan and rounds, with another way to its devices."""

import secrets
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any, TypedDict

from flwr.serverapp import Grid

from ..algorithms.catalogue import client_half
from ..device.scoring import Models
from ..errors import SettingsError
from ..evaluation.assessment import Assessment, Beside
from ..evaluation.forecasts import exam_for
from ..evaluation.summary import OldAndNew, describe_plan, describe_rounds, summed_up
from ..evaluation.summary_keys import Summary
from ..evaluation.verdict import NO_VERDICT, Tested
from ..models.model import Model
from ..reports.run import run_report
from ..reports.tables import number
from ..server import warm_start
from ..server.loop import Server
from ..server.participation import Participation
from ..server.recorder import Recorder
from ..settings.applicable import check_quorum
from ..settings.config import NAMING_CLIENTS, Config
from ..settings.resolve import Draft
from ..store import migration
from ..store.checkpoint import Checkpoint
from ..store.folder import owned, refuse_unwritable, refuse_used, write_files
from ..store.layout import CHECKPOINT_FILE, CONFIG_FILE, HOLDOUT_FILE, REPORT_FILE
from ..store.model_files import model_files
from ..store.results import Results
from ..store.settings_file import read_settings
from ..store.writing import disk_errors_explained, write_results
from ..strategies.updates import LOG
from ..tasks.metrics import LABELS
from ..tasks.sums import evaluation_of
from . import planning
from .courier import RealDevices, TicketedTransport
from .devices_summary import by_device, describe_devices, fleets_scores, scores_from
from .exchange import Counts
from .questions import DevicePlan
from .reference import Reference
from .roster import Member, Roster
from .run_config import SIMULATION_ONLY
from .storage import digest_of
from .ticket import Ticket

_KEY = "deployment"


class _Memory(TypedDict):
    """What a deployment adds to a checkpoint."""

    run: str
    origin: str
    devices: list[Member]
    counts: dict[str, dict[str, Any]]
    """By client, about the model of the latest round."""


def _saved(folder: Path) -> Checkpoint | None:
    """Return the checkpoint of a deployment that began in this folder."""
    if not (folder / CHECKPOINT_FILE).exists():
        refuse_used(folder)
        refuse_unwritable(folder / CHECKPOINT_FILE)
        return None
    saved = Checkpoint.load(folder / CHECKPOINT_FILE)
    if _KEY not in saved.values.get("choices", ()):
        raise SettingsError(f"{folder} holds a run that cannot be resumed as a deployment. Give another folder as out.")
    return saved


def _carried_on(config: Config, folder: Path) -> Config:
    """What the run config leaves open stays as the run began with it."""
    if not (folder / CONFIG_FILE).is_file():
        return config
    given = {name: value for name in config.model_fields_set if (value := getattr(config, name)) != "auto"}
    return Config(**read_settings(folder / CONFIG_FILE)).but(**given)


class Deployment(AbstractContextManager["Deployment"]):
    """It carries on by itself if its folder holds a checkpoint."""

    def __init__(self, config: Config, grid: Grid) -> None:
        assert config.out and config.clients
        self.folder, saved = config.out, _saved(config.out)
        self.roster, self.resuming = Roster(grid, config.clients, config.client_timeout, []), saved is not None
        check_quorum(config, config.clients)
        own = {"task", "data", "test_data", *SIMULATION_ONLY, *(() if config.data else NAMING_CLIENTS)}
        config, self.earlier = warm_start.opened(_carried_on(config, self.folder), self.resuming, own)
        draft = Draft(config, resuming=self.resuming)
        self.reference = Reference(draft) if draft.config.data is not None else None
        saved = saved and migration.with_encoding(self.folder, draft.config, saved, digest_of(str(self.folder)))
        choices = self._choices(draft, saved.values["choices"] if saved else {})
        self.planned, self.own_rows = planning.planned_by(choices, draft, self.reference)
        self.planned.begin_with(self.earlier)
        self.server = Server(self.planned.federation, self.planned.servers)
        self.recorder = Recorder(self.folder, self.planned.settings.config, self.server, choices, {})
        with ExitStack() as stack:
            stack.enter_context(owned(self.folder))
            if saved:
                self.recorder.restore(saved)
            self._held = stack.pop_all()
        new = _Memory(
            run=secrets.token_hex(8), origin=digest_of(str(self.folder)), devices=self.roster.devices, counts={}
        )
        self.memory: _Memory = self.recorder.choices.setdefault(_KEY, new)
        self.roster.devices = self.memory["devices"]
        self.devices = RealDevices(self.server, self.roster, TicketedTransport(self.roster, self._ticket()))

    def __exit__(self, *_error: object) -> None:
        self._held.close()

    def _choices(self, draft: Draft, saved: dict[str, Any]) -> dict[str, Any]:
        reference, fingerprint = self.reference, self.reference.fingerprint if self.reference else ""
        if saved.get("data", fingerprint) != fingerprint:
            raise migration.data_has_changed(self.folder)
        if "blueprint" in saved:
            return saved | {"data": fingerprint}
        if reference:
            choices = planning.from_the_server(draft, reference, self.earlier)
            planned = planning.planned_by(choices, draft, reference)[0]
            planned.federation.algorithm()  # by now, any fault in the settings has shown
        else:
            planning.refuse_without_rows(draft)
        if not self.resuming:
            self.roster.gather(draft.config.min_updates, draft.config.client_timeout)
            self.roster.sort()
            if not draft.private:
                choices = planning.from_the_devices(draft, self.roster, reference, self.earlier)
        return choices | {"data": fingerprint}

    def _ticket(self) -> Ticket:
        federation = self.planned.federation
        plan = DevicePlan(
            plan=self.planned.plan, local=federation.local, schedule=replace(federation.schedule, rounds=0),
            method=replace(client_half(federation.method, self.server.algorithm), source=None),
            clients=federation.clients, expected_steps=federation.expected_steps,
        ).model_dump_json(exclude={"method": {"optimizer"}})  # fmt: skip
        return Ticket(self.memory["run"], self.folder.name, self.memory["origin"], digest_of(plan), 0, plan)

    def conclude(self) -> None:
        with disk_errors_explained(self.folder):
            self.recorder.save()  # first of all files, since it marks the folder as this run's
            self.recorder.begin()
            models = self._train()
            summary = self._write_results(models, self._hand_out(models))
        for line in filter(None, (*summary["findings"], *summary["events"], summary["verdict_text"])):
            LOG.info("%s", line)
        scores = [f"{LABELS[name]} {number(score)}" for name, score in summary["holdout"].items() if score is not None]
        LOG.info("Finished%s. Report: %s", f" with {', '.join(scores)}" * bool(scores), self.folder / REPORT_FILE)

    def _train(self) -> Models:
        server = self.server
        if server.state.final:
            write_files(self.folder, model_files(self._model(server.so_far)))
        if self.resuming:
            LOG.info("Resuming after round %s.", server.state.rounds)
            self.roster.gather(0 if server.is_over else self.devices.least, self.devices.grace)
        server.run(self.devices, self._record)
        if "ending" not in self.recorder.choices:  # a device that comes for the model later gets the same alarms
            models = server.finish(self.devices)
            self.recorder.choices["ending"] = models.threshold, models.debounce, models.normal_quantiles
            self.recorder.save()
        threshold, (at_least, of_last), quantiles = self.recorder.choices["ending"]
        self.devices.best_rounds = dict(server.counted.best)
        return replace(server.so_far, threshold=threshold, debounce=(at_least, of_last), normal_quantiles=quantiles)

    def _servers_devices(self) -> list[str]:
        owners = self.planned.head.owners
        return ["server"] if owners is None else list(map(str, owners.categories))

    def _model(self, models: Models) -> Model:
        own = self.own_rows.on_streams(attrgetter("scales"))[0] if self.own_rows else {}
        scales = {self._servers_devices()[device]: scale for device, scale in own.items()}
        blueprint, quantiles = self.planned.plan.blueprint, models.normal_quantiles
        model = Model(blueprint, models.shared, models.threshold, models.debounce, {}, scales, {}, quantiles)
        return replace(model, only_personal=self.server.left_untrained(models.shared))

    def _record(self, row: dict[str, Any], participation: Participation) -> None:
        """A round is in the checkpoint before anything of it is shown, so none is ever drawn a second time."""
        state, name = self.server.state, self.planned.settings.task.watched
        self.memory["counts"] = {}
        self.recorder.choices.pop("ending", None)
        self.recorder.record(row, participation)
        self.recorder.save()
        if state.final_round == state.rounds:
            write_files(self.folder, model_files(self._model(self.server.so_far)))
        LOG.info(
            "Round %s of %s: %s %s, from %s of %s devices", row["round"], self.server.schedule.rounds, LABELS[name],
            number(row[name]), row["took_part"], self.roster.places,
        )  # fmt: skip

    def _hand_out(self, models: Models) -> dict[int, Counts]:
        """Give the devices the final model, from which each makes its own, and return their counts."""
        task, kept = self.planned.settings.task, self.memory["counts"]
        guess = task.fleets_guess(self.planned.plan.blueprint.centre, self.recorder.choices.get("commonest", 0))
        for client, counts in self.devices.ask("finish", models, Counts, guess).items():
            try:
                scores_from(task, [counts])
                kept[str(client)] = counts.model_dump(mode="json")
            except ValueError:
                self.roster.left_out(client, "its counts do not fit this task.")
        self.recorder.save()
        if missed := [client for client in range(len(self.roster.devices)) if str(client) not in kept]:
            LOG.warning(
                "No model yet for %s. Submit the same run again once it is connected.", self.roster.listed(missed)
            )
        return {int(client): Counts.model_validate(counts) for client, counts in kept.items()}

    def _on_the_servers_table(self, models: Models) -> Assessment | None:
        if not self.reference or not self.own_rows:
            return None
        planned, logs = self.planned, self.reference.logs
        rule, names = self.reference.rule.model_copy(update={"task": planned.settings.task}), self._servers_devices()
        planned = replace(planned, plan=planned.plan.model_copy(update={"rule": rule}))
        exam = exam_for(logs, self.own_rows, planned.plan, planned.federation)
        arms, tested = {"federated": exam.answers(exam.scored(models))}, Tested(planned.division.in_order, False)
        streams = (
            names
            if planned.head.owners is not None
            else [name or "server" for name in logs.shelves[0].log(0).stream_names]
        )
        beside = Beside(earlier=exam.measure(self.earlier.models(())) if self.earlier else None)
        return Assessment(planned, logs, streams, names, self._model(models), arms, tested, beside)

    def _old_and_new(self, earlier: warm_start.Earlier, models: Models) -> OldAndNew:
        """Without a table, the server has the devices score both shared models on their validation rows."""
        task = self.planned.settings.task
        old, new = (
            evaluation_of(
                task, self.devices.evaluate(each), task.watched, bool(self.planned.settings.config.bound)
            ).metrics
            for each in (earlier.model.shared, models.shared)
        )
        return OldAndNew(task.watched, old, new, "the devices' validation rows")

    def _write_results(self, models: Models, counts: dict[int, Counts]) -> Summary:
        planned, task, names = self.planned, self.planned.settings.task, self.roster.names
        results = Results(self.folder)
        fleet, model = [counts.get(client, Counts()) for client in range(len(names))], self._model(models)
        plan, clients, files = describe_plan(planned), describe_devices(planned, names, fleet), model_files(model)
        if planned.settings.method.privacy.dp_clip:
            plan["notes"].append(
                "Under privacy the devices send no counts, so their rows and scores are not known here."
            )
        elif absent := [name for client, name in enumerate(names) if client not in counts]:
            plan["notes"].append(f"The scores leave out {', '.join(absent)}, which sent no counts at the end.")
        if (assessment := self._on_the_servers_table(models)) and self.own_rows:
            sizes = self.own_rows.sizes.values()
            validation, test = sum(size.validation for size in sizes), sum(size.test for size in sizes)
            clients["rows"] |= {
                "total": clients["rows"]["total"] + validation + test,
                "global_test": validation,
                "holdout": test,
            }
            scores, verdict = assessment.scores(bool(test)), assessment.verdict()
            files[HOLDOUT_FILE] = assessment.holdout_file()
        else:
            scores, verdict = fleets_scores(task, fleet, model), NO_VERDICT
        rounds = describe_rounds(planned, self.server.state, results.rounds, accounted=True)
        parts, both = (plan, clients, rounds, by_device(task, names, fleet, scores), verdict), None
        if self.earlier and assessment:
            both = OldAndNew(task.headline, assessment.beside.earlier or {}, scores["holdout"], "the server's table")
        elif self.earlier:
            both = self._old_and_new(self.earlier, models)
        summary = summed_up(planned, parts, None, results.rounds, both)
        write_results(self.folder, files | run_report(summary, results, assessment), summary)
        return summary
