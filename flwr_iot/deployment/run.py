"""A run on real devices: the simulation's own, with another way to its clients."""

import secrets
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

from flwr.app import Message
from flwr.serverapp import Grid

from ..algorithms.catalogue import client_half
from ..errors import SettingsError
from ..models.model import Model
from ..reports.tables import number
from ..run.answers import Exam
from ..run.comparison import OnPiece
from ..run.participation import Participation
from ..run.summary import Assessment
from ..run.training import Fitted
from ..settings.applicable import check_quorum
from ..settings.config import Config
from ..simulation import OnRound, Run
from ..store.checkpoint import Checkpoint
from ..store.folder import refuse_unwritable, refuse_used, write_files
from ..store.layout import CHECKPOINT_FILE, REPORT_FILE
from ..store.model_files import model_files
from ..strategies.records import to_record
from ..strategies.updates import LOG
from ..tasks.metrics import LABELS
from .courier import PatientCourier, TicketedTransport
from .devices_summary import devices_summary, scores_from
from .exchange import Counts, Description, Ending, Plan, Question
from .reference import Reference
from .roster import Device, Roster, answer_in
from .storage import digest_of
from .survey import survey
from .ticket import Ticket

_KEY = "deployment"


class _Memory(TypedDict):
    """What a deployment adds to a checkpoint."""

    run: str
    devices: list[Device]
    described: dict[str, Any] | None
    counts: dict[str, dict[str, Any]]
    """By client, about the model of the latest round."""


def _saved(folder: Path) -> dict[str, Any] | None:
    """Return the values in the checkpoint of a deployment that began in this folder."""
    if not (folder / CHECKPOINT_FILE).exists():
        refuse_used(folder)
        refuse_unwritable(folder / CHECKPOINT_FILE)
        return None
    values = Checkpoint.load(folder / CHECKPOINT_FILE).values
    if _KEY not in values.get("choices", ()):
        raise SettingsError(f"{folder} holds a run that is no deployment of this release. Name another out.")
    return values


class Deployment(Run):
    """It carries on by itself if its folder holds a checkpoint."""

    def __init__(self, config: Config, grid: Grid) -> None:
        assert config.out and config.clients
        folder, clients, saved = config.out, config.clients, _saved(config.out)
        if saved and config.epsilon and config.dp_noise is None:  # so that more rounds are held against the budget
            config = config.but(dp_noise=saved["settings"].get("dp_noise"))
        check_quorum(config, clients)
        reference, described = Reference(config), None
        self.roster = Roster(grid, clients, config.client_timeout, [])
        if saved and saved["data"] == reference.data.fingerprint():
            described = saved["choices"][_KEY]["described"]
        setup = reference.setup(None if described is None else Description.model_validate(described))
        if not saved:  # by now, any fault in the settings has shown
            self.roster.gather(config.min_updates, config.client_timeout)
            if not reference.draft.private and (surveyed := survey(self.roster, reference.question)):
                setup, described = reference.setup(surveyed), surveyed.model_dump()

        super().__init__(setup, folder, resuming=bool(saved))
        new = _Memory(run=secrets.token_hex(8), devices=self.roster.devices, described=described, counts={})
        self.memory: _Memory = self.recorder.choices.setdefault(_KEY, new)
        self.roster.devices, self.resuming, self.exam = self.memory["devices"], bool(saved), Exam.of(setup)
        self.transport = TicketedTransport(self.roster, self._ticket(reference.question))

    def _ticket(self, question: Question) -> Ticket:
        settings = self.setup.settings
        plan = Plan(
            question=Question.of(question.table, question.splitting, settings.task),
            blueprint=self.setup.blueprint,
            seed=settings.seed,
            local=settings.local,
            method=replace(client_half(settings.method, self.here.algorithm), source=None),
        ).model_dump_json(exclude={"method": {"optimizer"}})
        return Ticket(self.memory["run"], self.folder.name, digest_of(plan), 0, plan)

    def conclude(self) -> None:
        self.recorder.save()  # first of all files, since it marks the folder as this run's
        summary = self.finish().summary
        for line in (*summary["findings"], *summary["events"], summary["verdict_text"]):
            if line:
                LOG.info("%s", line)
        scores = [f"{LABELS[name]} {number(score)}" for name, score in summary["holdout"].items() if score is not None]
        LOG.info("Finished%s. Report: %s", f" with {', '.join(scores)}" * bool(scores), self.folder / REPORT_FILE)

    def _train(self, on_round: OnRound | None, on_piece: OnPiece, report: bool) -> Assessment:
        server, courier = self.server, PatientCourier(self.here, self.roster, self.transport)
        if server.state.final:
            write_files(self.folder, model_files(self._so_far()[0]))
        if self.resuming:
            LOG.info("Resuming after round %s.", server.state.rounds)
            self.roster.gather(0 if server.state.is_over(server.schedule) else courier.least, courier.grace)
        server.run(courier, self._record)
        model, answers = self._so_far()
        counts = self._hand_out(model)
        deployed = devices_summary(self.setup, self.roster.names, counts)
        return Assessment(self.setup, model, {"federated": answers}, deployed)

    def _so_far(self) -> tuple[Model, Any]:
        return self._model(Fitted(self.server.state.final, {}, self.server.state.threshold), self.exam)

    def _record(self, row: dict[str, Any], participation: Participation) -> None:
        """A round is in the checkpoint before anything of it is shown or sent, so none is ever drawn a second time."""
        state, task = self.server.state, self.setup.task
        self.memory["counts"] = {}
        self.recorder.record(row, participation)
        self.recorder.save()
        if state.final_round == state.rounds:
            write_files(self.folder, model_files(self._so_far()[0]))
        name = task.headline if task.supervised else "loss"
        LOG.info(
            "Round %s of %s: %s %s, from %s of %s devices", row["round"], self.server.schedule.rounds, LABELS[name],
            number(row[name]), row["took_part"], self.roster.places,
        )  # fmt: skip

    def _hand_out(self, model: Model) -> dict[int, Counts]:
        """Give the devices the final model, from which each makes its own, and return their counts."""
        content = Ending(threshold=model.threshold, debounce=model.debounce).record()
        content["arrays"] = to_record(model.weights)
        clients, kept = sorted(self.roster.present()), self.memory["counts"]
        replies = self.transport.deliver([Message(content, client, "query.finish") for client in clients])
        for client, reply in zip(clients, replies, strict=True):
            if counts := answer_in(reply, Counts, name := self.roster.listed([client])):
                try:
                    scores_from(self.setup.task, counts)
                    kept[str(client)] = counts.model_dump()
                except ValueError:
                    LOG.warning("%s is left out: its counts are not those of this task.", name)
        self.recorder.save()
        if missed := [client for client in range(len(self.roster.devices)) if str(client) not in kept]:
            LOG.warning("No model yet for %s. Submit the same run again to hand it out.", self.roster.listed(missed))
        return {int(client): Counts.model_validate(counts) for client, counts in kept.items()}
