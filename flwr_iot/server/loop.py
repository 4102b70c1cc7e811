"""The round loop. It is ours, because Flower's `Strategy.start` can neither resume nor stop early."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..algorithms.flowers import SCORES
from ..device.cohort import Counted
from ..device.encoded import Encoded
from ..device.federation import Federation
from ..device.scoring import Models, Scorer
from ..device.thresholds import has_own_thresholds, normal_quantiles, own_thresholds
from ..errors import RunFailedError
from ..models.predictor import Predictor, served_by
from ..seeds import generator, globals_restored
from ..strategies import Served, Start, Step
from ..strategies.algorithm import has_current_models, overrides
from ..strategies.bounding import KEPT_SHARES
from ..strategies.server_half import ServerHalf
from ..strategies.updates import Weights, finite_numbers, like
from ..tasks.metrics import signed
from ..tasks.sums import Evaluation, alarm_rule_of, evaluation_of
from .couriers import Devices
from .participation import STATUSES, Participation
from .policies import gather
from .state import ServerState
from .users_code import users_code
from .watchdog import Watchdog

RoundListener = Callable[[dict[str, Any], Participation], None]

_DIVERGED_LOSS = 1e8


class Server:
    def __init__(self, federation: Federation, rows: Encoded | None = None) -> None:
        """It validates on `rows` if it has any of its own, and otherwise on the sums that devices return."""
        self.federation, self.schedule, self.seed = federation, federation.schedule, federation.seed
        self.scorer = Scorer(federation, rows) if rows else None
        self.algorithm = federation.algorithm(self.scorer.rank if self.scorer else None)
        self.half, self.served_family = ServerHalf(self.algorithm), served_by(self.algorithm, federation.family)
        weights = federation.start or federation.family.initial_weights(generator(self.seed, "weights"))
        start = Start(weights, federation.clients, generator(self.seed, "init"), federation.family.initial_weights)
        with globals_restored(), users_code(federation, "init", 0):
            self.half.state = self.algorithm.init(start)
        # Personal models are outside a privacy budget, so nothing that is shared may follow from them.
        self.private = bool(federation.method.privacy.dp_clip)
        self.scores_own_models = has_current_models(self.algorithm) and not self.private
        self._first, self.state = weights, ServerState.start(weights, federation.clients)
        self.watchdog = Watchdog(len(federation.active), self.schedule.min_updates)

    def left_untrained(self, shared: Predictor) -> bool:
        """Tell whether the method keeps its models elsewhere, and has never moved the global one."""
        same = (np.array_equal(array, self._first.get(name, ())) for name, array in shared.weights.items())
        return not self.algorithm.one_model and all(same)

    @property
    def is_over(self) -> bool:
        return self.state.is_over(self.schedule)

    @property
    def counted(self) -> Counted:
        return Counted(self.half.used, dict(self.state.used_by_final))

    def run(self, devices: Devices, listener: RoundListener = lambda row, participation: None) -> None:
        with globals_restored():
            while not self.is_over:
                listener(*self._round(devices, self.state.rounds + 1))
        if not self.state.final:
            raise RunFailedError(
                f"No round had enough valid updates in time (--min-updates {self.schedule.min_updates}), so nothing "
                "was learnt. clients.csv says what became of each."
            )

    def _round(self, devices: Devices, number: int) -> tuple[dict[str, Any], Participation]:
        state, federation, began = self.state, self.federation, time.perf_counter()
        with users_code(federation, "broadcast", number):
            call = self.half.open(number, state.weights)
        intake, participation = gather(self, devices, call)
        with users_code(federation, "server_step", number):
            rng, clients = generator(self.seed, "round", number), len(federation.active)
            step, total = self.half.close(call, intake, clients, rng, self.schedule.min_updates)
        self.watchdog.review(number, participation, step.weights is not None, state)
        self._validate(devices, step, number)
        own_metrics = finite_numbers(step.metrics) | devices.strategys_evaluation(number, state.weights)

        notes = total.notes if total else {}
        scores = intake.scores | notes.get(SCORES, {})
        participation.scores = {client: signed(self.schedule.select_by, rank[0]) for client, rank in scores.items()}
        state.count(number, participation, step.weights is not None, notes.get(KEPT_SHARES, {}))
        row = {
            "round": number,
            "seconds": time.perf_counter() - began,
            **{name: state.latest.get(name) for name in (*federation.task.quick_metrics, "loss")},
            "updated": int(step.weights is not None),
            **{status.replace(" ", "_"): count for status, count in zip(STATUSES, participation.counts, strict=True)},
            "winner": step.winners[0] if step.winners else None,
            **participation.totals(),
        }
        return row | {"strategy_" * (name in row) + name: value for name, value in own_metrics.items()}, participation

    def _evaluation(self, sums: Any) -> Evaluation:
        return evaluation_of(self.federation.task, sums, self.schedule.select_by, self.federation.method.bound)

    def _evaluate(self, devices: Devices, model: Predictor) -> Evaluation:
        return self._evaluation(self._validation_sums(devices, model))

    def _validation_sums(self, devices: Devices, model: Predictor) -> Any:
        return self.scorer.sums(Models(model)) if self.scorer else devices.evaluate(model)

    def _validate(self, devices: Devices, step: Step, number: int) -> None:
        state = self.state
        if step.weights is None:
            if not state.final:
                state.latest = self._evaluate(devices, Predictor(self.federation.family, state.weights)).metrics
            return
        before, state.weights = state.weights, _like_the_model(step.weights, state.weights)
        with users_code(self.federation, "publish", number):
            served = Served(step.served or state.weights, self.algorithm.publish(self.half.state or {}))
        model = Predictor(self.served_family, dict(served))
        own = devices.evaluate_own(model, served.published, self.counted) if self.scores_own_models else None
        evaluation = self._evaluation(own) if own else self._evaluate(devices, model)
        if not evaluation.loss < _DIVERGED_LOSS:
            raise RunFailedError(
                f"The model diverged in round {number}: its loss is {evaluation.loss:.3g}. Lower --lr or --server-lr."
            )
        if self.federation.task.horizon and self.schedule.keep_best and not state.final and not served.published:
            # Untrained, a forecaster is its mix of plain rules, which is the least that the run should end with.
            plain = self._evaluate(devices, Predictor(self.served_family, before))
            served, evaluation = (Served(before, {}), plain) if plain.rank > evaluation.rank else (served, evaluation)
        state.accept(number, served, evaluation, self.schedule.keep_best, self.half.used)

    @property
    def so_far(self) -> Models:
        return Models(Predictor(self.served_family, self.state.final), self.state.threshold)

    def finish(self, devices: Devices) -> Models:
        """Let each device make its own model of the final one, and choose the threshold and alarm rule for those."""
        task, models = self.federation.task, self.so_far
        private = self.scorer if self.private else None
        sums = None
        if overrides(self.algorithm, "client_model"):
            personal, sums = devices.personalise(models.shared, self.counted, scored=not private)
            models = replace(models, personal=personal)
            if sums and (evaluation := self._evaluation(sums)).metrics:
                models = replace(models, threshold=evaluation.threshold)
                self.state.personal_metrics = evaluation.metrics
        if task.raises_alarms:
            sums = private.sums(self.so_far) if private else sums or self._validation_sums(devices, models.shared)
            models = replace(models, normal_quantiles=normal_quantiles(task, self._evaluation(sums).histogram))
        if has_own_thresholds(self.federation):
            models = replace(models, thresholds=own_thresholds(task, models.threshold, sums))
        if not self.federation.debounces:
            return models
        counts = private.alarm_counts(self.so_far) if private else devices.alarm_counts(models)
        return replace(models, debounce=alarm_rule_of(task, counts, self.federation.method.bound))


def _like_the_model(new: Weights, old: Weights) -> Weights:
    if {key: np.shape(array) for key, array in new.items()} != {key: array.shape for key, array in old.items()}:
        raise RunFailedError("The server's step returned arrays whose names or shapes are not the model's.")
    return {key: like(array, new[key]) for key, array in old.items()}
