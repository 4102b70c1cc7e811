"""The round loop. It is ours, because Flower's `Strategy.start` can neither resume nor stop early."""

import time
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Context, Message
from flwr.serverapp import Grid, ServerApp

from . import metrics
from .attendance import DROPPED, LATE, REJECTED, TOOK_PART, Attendance
from .config import Config
from .engines import VirtualGrid
from .errors import RunFailedError
from .faults import Faults
from .judge import Judge
from .methods import Needs, build_strategy
from .model import Blueprint
from .progress import Progress
from .seeds import generator, globals_restored, seed_globals
from .strategies import RuleStrategy
from .strategies.records import screen, to_record, to_weights
from .strategies.rules import RoundReport
from .strategies.updates import TooFewUpdatesError, Update, Updates, like
from .triage import Triage

RoundListener = Callable[[dict[str, Any], Attendance], None]

_DIVERGED_LOSS = 1e8


class Server:
    def __init__(self, config: Config, blueprint: Blueprint, judge: Judge, nodes: int) -> None:
        self.config, self.judge, self.nodes, self.faults = config, judge, nodes, Faults(config)
        self.progress = Progress.start(
            blueprint.initial_weights(generator(config.seed, "weights")), self.faults.clients
        )
        self.strategy, self.stateful = build_strategy(Needs(config, nodes, self._rank))
        self.triage = Triage(nodes, config.min_updates)

    def app(self, listener: RoundListener) -> ServerApp:
        def main(grid: Grid, _context: Context) -> None:
            assert isinstance(grid, VirtualGrid)
            self.run(grid, listener)

        app = ServerApp()
        app.main()(main)
        return app

    def run(self, grid: VirtualGrid, listener: RoundListener) -> None:
        with globals_restored():
            while not self.progress.is_over(self.config):
                listener(*self._round(grid, self.progress.rounds + 1))
        if self.progress.final is None:
            raise RunFailedError(
                f"No round had enough sound updates in time (--min-updates {self.config.min_updates}), so nothing was "
                "learnt. clients.csv says what became of each."
            )

    def _round(self, grid: VirtualGrid, number: int) -> tuple[dict[str, Any], Attendance]:
        began, progress = time.perf_counter(), self.progress
        attendance = Attendance(self.faults, number, sum(array.nbytes for array in progress.weights.values()))

        seed_globals(self.config.seed, "configure", number)
        messages = list(self.strategy.configure_train(number, to_record(progress.weights), ConfigRecord(), grid))
        updates = screen(attendance.replies(grid, messages), progress.weights, "num-examples", self.config.min_updates)
        if self.config.score_clients and self.config.strategy != "best-local":
            updates.on_update = lambda update: self._score_client(update, attendance)
        report = self._aggregate(number, updates)
        for client, rank in report.scores.items():
            attendance.visits[int(client)].score = self.judge.signed(rank[0])
        self.triage.review(report, attendance, progress)

        if report.weights is not None:
            progress.weights = report.weights
            served = report.served or report.weights
            verdict = self.judge.verdict(served)
            if not verdict.loss < _DIVERGED_LOSS:
                raise RunFailedError(
                    f"The model diverged in round {number}: its loss is {verdict.loss:.3g}. Lower --lr or --server-lr."
                )
            progress.accept(number, served, verdict, bool(self.config.keep_best))
        elif progress.final is None:
            progress.latest = self.judge.verdict(progress.weights).metrics
        self._evaluate_on_clients(grid, number)
        progress.count(number, attendance, report)

        shown = metrics.ERRORS if self.config.kind == "regression" else metrics.COUNTED
        return {
            "round": number,
            "seconds": time.perf_counter() - began,
            **{name: progress.latest.get(name) for name in (*shown, "loss")},
            "updated": int(report.weights is not None),
            **{status.replace(" ", "_"): attendance.count(status) for status in (TOOK_PART, DROPPED, LATE, REJECTED)},
            "winner": report.winners[0] if report.winners else None,
            "steps": sum(visit.steps for visit in attendance.visits.values()),
            "bytes": attendance.bytes_sent,
            "simulated_seconds": attendance.simulated_seconds,
        }, attendance

    def _aggregate(self, number: int, updates: Updates) -> RoundReport:
        """Our rules fold updates as they arrive. Any other strategy gets a list of the sound replies."""
        if (
            isinstance(self.strategy, RuleStrategy)
            and type(self.strategy).aggregate_train is RuleStrategy.aggregate_train
        ):
            updates.min_updates = max(updates.min_updates, self.strategy.min_updates)
            return self.strategy.apply(number, updates)
        try:
            replies: list[Message] = [update.source for update in updates]
        except TooFewUpdatesError:
            return RoundReport(rejected=updates.rejected)
        seed_globals(self.config.seed, "aggregate", number)
        if self.config.dp_noise is not None:  # the noise must hide one client among those that answered
            self.strategy.num_sampled_clients = len(replies)  # type: ignore[attr-defined]
        try:
            record, _ = self.strategy.aggregate_train(number, replies)
        except Exception:  # Flower's code or the user's
            raise RunFailedError(f"{self.config.strategy} failed in round {number}: {traceback.format_exc()}") from None
        if record is None:
            return RoundReport(rejected=updates.rejected)
        new, old = to_weights(record), self.progress.weights
        if {key: array.shape for key, array in new.items()} != {key: array.shape for key, array in old.items()}:
            raise RunFailedError(f"{self.config.strategy} returned arrays whose names or shapes are not the model's.")
        return RoundReport({key: like(array, new[key]) for key, array in old.items()}, rejected=updates.rejected)

    def _evaluate_on_clients(self, grid: VirtualGrid, number: int) -> None:
        """Only a user's own strategy asks for this."""
        if ":" not in self.config.strategy:
            return
        seed_globals(self.config.seed, "evaluate", number)
        messages = list(
            self.strategy.configure_evaluate(number, to_record(self.progress.weights), ConfigRecord(), grid)
        )
        if messages:
            replies = Attendance(self.faults, number, 0).replies(grid, messages)
            self.strategy.aggregate_evaluate(number, list(replies))

    def _rank(self, arrays: Iterable[np.ndarray[Any, Any]]) -> tuple[float, float]:
        return self.judge.verdict(dict(zip(self.progress.weights, arrays, strict=True))).rank

    def _score_client(self, update: Update, attendance: Attendance) -> None:
        attendance.visits[int(update.client)].score = self.judge.signed(self.judge.verdict(update.weights).rank[0])
