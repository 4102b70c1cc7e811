"""Trains the arms that a run still needs side by side on its workers, and keeps each as it ends."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..device.scoring import Models
from ..engines.pool import Job, as_completed
from ..errors import LOG
from ..models.predictor import Predictor
from ..seeds import generator
from ..server.couriers import Cohorts, alarm_counts, simulated_devices
from ..server.loop import Server
from ..server.setup import Setup
from ..settings.config import FORMAT
from ..settings.resolved import Running
from ..store.checkpoint import Checkpoint
from ..tasks.sums import alarm_rule_of
from . import arms
from .answers import Answers, Exam, Scored

OnPiece = Callable[[int, int], None]
"""Gets the pieces that have ended, and all pieces."""

MOST_POOLED_ROWS = 1_000_000
_BORROWED_ROWS, _PIECES_A_WORKER = 500, 8


def exam_of(setup: Setup) -> Exam:
    return Exam(setup.logs, setup.fleet, setup.plan.rule, setup.federation)


def pooled_share(setup: Setup) -> int:
    """One in so many training rows is pooled."""
    return 1 + sum(size.train for size in setup.fleet.sizes.values()) // MOST_POOLED_ROWS


def _federated(setup: Setup) -> Models:
    server = Server(setup.federation, setup.servers)
    with simulated_devices(server, setup.fleet, Running()) as devices:
        server.run(devices)
        return server.finish(devices)


def _after_pooling(setup: Setup, pooled: Models) -> Models:
    """Each device makes its own model of the result, as if federated."""
    server = Server(setup.federation.in_one_place(setup.federation.active))
    server.state.final, server.state.threshold = pooled.shared.weights, pooled.threshold
    devices = Cohorts(server, setup.fleet)
    models = server.finish(devices)
    devices.close()
    return models


def _lent(setup: Setup, own: dict[int, Models]) -> Models:
    """A device with no rows to train on borrows another's model, as a new device must."""
    federation, lenders = setup.federation.in_one_place(setup.federation.active), sorted(own)
    lender = np.resize(generator(federation.seed, "lenders").permutation(lenders), federation.clients)
    lender[lenders] = lenders
    lent = {client: (number, own[number]) for client, number in enumerate(lender.tolist())}
    models = Models(
        own[lenders[0]].shared,
        personal={client: each.personal.get(number, each.shared) for client, (number, each) in lent.items()},
        thresholds={client: each.threshold for client, (_, each) in lent.items()},
    )
    if not federation.debounces:
        return models
    return replace(models, debounce=alarm_rule_of(federation.task, alarm_counts(setup.fleet, federation, models)))


def _baseline_jobs(setup: Setup, wanted: list[str]) -> list[Job]:
    fleet, federation = setup.fleet, setup.federation.in_one_place(setup.federation.active)
    every, active = pooled_share(setup), set(federation.active)
    together = fleet.gathered(arms.own_rows, every)
    jobs = [Job("pooled", arms.pooled, (federation, together))] * ("pooled" in wanted)
    if "alone" not in wanted:
        return jobs
    validates = sum(size.validation for size in fleet.sizes.values())
    borrowed = fleet.gathered(arms.own_rows, 1 + validates // _BORROWED_ROWS, False)
    for worker, share in enumerate(fleet.shares):
        # Where the pooled rows are all of them, any worker can take any device, and none waits for the pooled model.
        rows, where = (together, None) if every == 1 else (fleet.packs[worker], worker)
        own = [client for client in share if client in active]
        pieces = filter(None, (own[piece::_PIECES_A_WORKER] for piece in range(_PIECES_A_WORKER)))
        jobs += [Job("alone", arms.alone, (federation, rows, clients, borrowed), where) for clients in pieces]
    return jobs


class Comparison:
    def __init__(self, setup: Setup, wanted: list[str], path: Path | None = None) -> None:
        """Finished arms are kept at `path`. After more rounds they are all trained again."""
        self.setup, self.wanted, self.path = setup, wanted, path
        self._values = {"rounds": setup.settings.schedule.rounds, "format": FORMAT}
        saved = Checkpoint.load(path) if path and path.exists() else None
        self.done: dict[str, Scored] = saved.groups if saved and saved.values == self._values else {}

    def _keep(self, fold: int, arm: str, scored: Scored) -> None:
        self.done[f"{fold}-{arm}"] = scored
        if self.path:
            Checkpoint(dict(sorted(self.done.items())), self._values).save(self.path)

    def _train(self, fold: int, setup: Setup, exam: Exam, on_piece: OnPiece) -> None:
        wanted = [arm for arm in self.wanted if f"{fold}-{arm}" not in self.done]
        if "federated" in wanted:
            self._keep(fold, "federated", exam.scored(_federated(setup)))
        jobs, alone = _baseline_jobs(setup, wanted) if {"alone", "pooled"} & set(wanted) else [], dict[int, Any]()
        pooled, folds = None, max(1, len(self.setup.division.folds))
        for count, (arm, future) in enumerate(as_completed(setup.fleet.pool, jobs), 1):
            pooled, alone = (future.result(), alone) if arm == "pooled" else (pooled, alone | future.result())
            on_piece(fold * len(jobs) + count, folds * len(jobs))
        if pooled:
            self._keep(fold, "pooled", exam.scored(_after_pooling(setup, pooled)))
        if alone:
            self._keep(fold, "alone", _scored_alone(setup, exam, alone))

    def run(self, on_piece: OnPiece = lambda done, total: None, exam: Exam | None = None) -> dict[str, Answers]:
        """`exam` is that of a run with no turns, if it is at hand."""
        answers: dict[str, list[Answers]] = {arm: [] for arm in self.wanted}
        for fold in range(max(1, len(self.setup.division.folds))):
            setup = self.setup.fold(fold) if self.setup.division.folds else self.setup
            own = exam or exam_of(setup)
            self._train(fold, setup, own, on_piece)
            for arm in self.wanted:
                answers[arm].append(own.answers(self.done[f"{fold}-{arm}"]))
            if setup is not self.setup:
                setup.fleet.forget()
        return {arm: Answers.joined(parts) for arm, parts in answers.items()}


def _scored_alone(setup: Setup, exam: Exam, results: dict[int, Models | str]) -> Scored:
    own = {client: models for client, models in results.items() if isinstance(models, Models)}
    failed = {client: cause for client, cause in sorted(results.items(), key=lambda item: item[0]) if client not in own}
    for client, cause in failed.items():
        LOG.warning(
            "Alone, client %s learnt nothing, and is scored as the trivial baseline: %s", setup.names[client], cause
        )
    untrained = Models(
        Predictor(setup.federation.family, setup.federation.family.initial_weights(generator(0, "weights")))
    )
    scored = exam.scored(_lent(setup, own) if own else untrained)
    guesses = np.isin(scored["client"], list(failed)) | (not own)
    return scored | {"predicted": np.where(guesses, exam.known["own_trivial"], scored["predicted"])}
