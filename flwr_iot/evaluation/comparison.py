"""Trains the arms that a run still needs side by side on its workers, and keeps each as it ends."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..device.scoring import Models
from ..engines.pool import Job, as_completed
from ..server.couriers import Cohorts, simulated_devices
from ..server.loop import Server
from ..server.setup import Setup
from ..settings.config import FORMAT
from ..settings.resolved import Running
from ..store.checkpoint import Checkpoint
from ..tasks.metrics import Metrics
from . import arms
from .alone import ALONE, Alone
from .answers import Answers, Exam, Scored, metrics_of
from .forecasts import exam_for

OnPiece = Callable[[int, int], None]
"""Gets the pieces that have ended, and all pieces."""

MOST_POOLED_ROWS = 500_000
_RIVALS = "rivals"


def exam_of(setup: Setup) -> Exam:
    return exam_for(setup.logs, setup.fleet, setup.plan, setup.federation)


def pooled_share(setup: Setup) -> int:
    """One in so many training rows is pooled."""
    return 1 + sum(size.train for size in setup.fleet.sizes.values()) // MOST_POOLED_ROWS


def _federated(setup: Setup, again: int) -> Models:
    """`again` counts the trainings with other seeds. The split and the plan stay."""
    server = Server(replace(setup.federation, seed=setup.federation.seed + again), setup.servers)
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


def _pooled_job(setup: Setup) -> Job:
    together = setup.fleet.gathered(arms.own_rows, pooled_share(setup))
    return Job("pooled", arms.pooled, (setup.federation.in_one_place(setup.federation.active), together))


def kept_alone(setup: Setup, fleets: Models) -> Models:
    """Return the models of `--personal alone`."""
    alone = Alone(setup, "validation", only_ours=True)
    alone.train()
    return alone.kept(fleets)


def _scored_alone(alone: Alone) -> dict[str, Scored]:
    return dict(zip((ALONE, _RIVALS), alone.tested(), strict=True))


class Comparison:
    def __init__(self, setup: Setup, path: Path | None = None, exam: Exam | None = None) -> None:
        """Finished arms are kept at `path`, until there are more rounds. `exam` is that of a run with no turns."""
        self.setup, self.path, self._exam = setup, path, exam
        self._values = {"rounds": setup.settings.schedule.rounds, "format": FORMAT}
        saved = Checkpoint.load(path) if path and path.exists() else None
        self.done: dict[str, Scored] = saved.groups if saved and saved.values == self._values else {}
        self._turns = max(1, len(setup.division.folds))

    def _keep(self, fold: int, found: dict[str, Scored]) -> None:
        self.done |= {f"{fold}-{arm}": scored for arm, scored in found.items()}
        if self.path:
            Checkpoint(dict(sorted(self.done.items())), self._values).save(self.path)

    def _train(self, fold: int, setup: Setup, exam: Exam, wanted: list[str], on_piece: OnPiece) -> None:
        wanted = [arm for arm in wanted if f"{fold}-{arm}" not in self.done]
        for arm in (arm for arm in wanted if arm.startswith("federated")):
            self._keep(fold, {arm: exam.scored(_federated(setup, int(arm.partition("+")[2] or 0)))})
        setup.fleet.pool.give_back_memory()
        alone, pooled = Alone(setup, exam.part) if ALONE in wanted else None, None
        jobs = ([_pooled_job(setup)] if "pooled" in wanted else []) + (alone.jobs() if alone else [])
        for count, (key, future) in enumerate(as_completed(setup.fleet.pool, jobs), 1):
            if alone and key != "pooled":
                alone.take(key, future)
            else:
                pooled = future.result()
            on_piece(fold * len(jobs) + count, self._turns * len(jobs))
        setup.fleet.pool.give_back_memory()
        if pooled:
            self._keep(fold, {"pooled": exam.scored(_after_pooling(setup, pooled))})
        if alone:
            setup.fleet.pool.give_back_memory()
            self._keep(fold, _scored_alone(alone))

    def run(self, wanted: list[str], on_piece: OnPiece = lambda done, total: None) -> dict[str, Answers]:
        answers: dict[str, list[Answers]] = {arm: [] for arm in wanted}
        for fold in range(self._turns if wanted else 0):
            setup = self.setup.fold(fold) if self.setup.division.folds else self.setup
            exam = self._exam or exam_of(setup)
            self._train(fold, setup, exam, wanted, on_piece)
            for arm in wanted:
                answers[arm].append(exam.answers(self.done[f"{fold}-{arm}"]))
            if setup is not self.setup:
                setup.fleet.forget()
        return {arm: Answers.joined(parts) for arm, parts in answers.items()}

    def again(self, number: int) -> Answers:
        """Return the answers of the federated arm when it is trained with the seed that is `number` higher."""
        (answers,) = self.run([f"federated+{number}"]).values()
        return answers

    def rivals(self) -> dict[str, Metrics]:
        """Return each rival's scores, once `alone` has run."""
        turns, task = [self.done[f"{fold}-{_RIVALS}"] for fold in range(self._turns)], self.setup.settings.task
        return {name: metrics_of(task, np.concatenate([turn[name] for turn in turns])) for name in turns[0]}
