"""The round loop. It is ours, because Flower's `Strategy.start` can neither resume nor stop early."""

import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..algorithms.catalogue import asked_a_round
from ..algorithms.flowers import SCORES
from ..errors import RunFailedError
from ..seeds import generator, globals_restored, seed_globals
from ..strategies import Round, Step
from ..strategies.bounding import SAY
from ..strategies.changes import Layout
from ..strategies.privacy import SystemRandom
from ..strategies.updates import Weights, finite_numbers, like
from ..tasks.metrics import signed
from .cohort import Cohort
from .couriers import Courier
from .participation import STATUSES, Participation
from .reception import Call, Collected
from .state import ServerState
from .watchdog import Watchdog

RoundListener = Callable[[dict[str, Any], Participation], None]

_DIVERGED_LOSS = 1e8
_QUICK_SECONDS = 1.0  # a quicker round's score may wait for the next round's training, which saves the workers a call


class _Trained(NamedTuple):
    collected: Collected
    dropped: set[int]
    seconds: float


class Server:
    def __init__(self, here: Cohort) -> None:
        self.federation, self.algorithm, self.evaluator = here.federation, here.algorithm, here.evaluator
        self.schedule, self.seed, self.clients = here.federation.schedule, here.federation.seed, here.federation.active
        weights = self.federation.network.initial_weights(generator(self.seed, "weights"))
        with globals_restored(), self._users_code("init", 0):
            self.state = ServerState.start(weights, self.algorithm.init(weights), len(self.federation.clients))
        # Rows that lack a class would favour the round that never predicts it.
        if not self.federation.task.can_choose_on(self.evaluator.y):
            self.schedule = replace(self.schedule, keep_best=False, patience=0)
        self.watchdog = Watchdog(len(self.clients), self.schedule.min_updates)
        self._ahead: _Trained | None = None

    def run(self, courier: Courier, listener: RoundListener = lambda row, participation: None) -> None:
        with globals_restored():
            while not self.state.is_over(self.schedule):
                listener(*self._round(courier, self.state.rounds + 1))
        if not self.state.final:
            raise RunFailedError(
                f"No round had enough valid updates in time (--min-updates {self.schedule.min_updates}), so nothing "
                "was learnt. clients.csv says what became of each."
            )

    def _round(self, courier: Courier, number: int) -> tuple[dict[str, Any], Participation]:
        state, algorithm = self.state, self.algorithm
        (collected, dropped, seconds), self._ahead = self._ahead or self._collect(courier, number), None
        began = time.perf_counter()
        participation = Participation(collected, dropped, self.federation.fault_rates.round_timeout)

        with self._users_code("server_step", number):
            this = Round(
                number, state.weights, state.algorithm, len(self.clients), generator(self.seed, "round", number)
            )
            layout = Layout(algorithm.blank(state.weights))
            step, total = collected.intake.close(algorithm, layout, this, self.schedule.min_updates)
            state.algorithm = {key: np.asarray(array) for key, array in step.state.items()}
        self.watchdog.review(number, participation, step.weights is not None, state)

        self._evaluate(courier, step, number, quick=seconds < _QUICK_SECONDS)
        own_metrics = finite_numbers(step.metrics) | courier.evaluate_on_clients(number, state.weights)

        notes = total.notes if total else {}
        scores = collected.intake.scores | notes.get(SCORES, {})
        participation.scores = {client: signed(self.schedule.select_by, rank[0]) for client, rank in scores.items()}
        state.count(number, participation, step.weights is not None, notes.get(SAY, {}))
        row = {
            "round": number,
            "seconds": seconds + time.perf_counter() - began - (self._ahead.seconds if self._ahead else 0),
            **{name: state.latest.get(name) for name in (*self.federation.task.quick_metrics, "loss")},
            "updated": int(step.weights is not None),
            **{status.replace(" ", "_"): count for status, count in zip(STATUSES, participation.counts, strict=True)},
            "winner": step.winners[0] if step.winners else None,
            **participation.totals(),
        }
        return row | {"strategy_" * (name in row) + name: value for name, value in own_metrics.items()}, participation

    def _collect(self, courier: Courier, number: int, to_validate: Weights | None = None) -> _Trained:
        began, state, algorithm = time.perf_counter(), self.state, self.algorithm
        with self._users_code("broadcast", number):
            payload, zero = algorithm.broadcast(state.weights, state.algorithm), algorithm.zero(state.algorithm)
        call = Call(number, state.weights, payload, zero, to_validate)
        return _Trained(*courier.collect(call, self._invite(number)), time.perf_counter() - began)

    def _invite(self, number: int) -> list[int]:
        if self.schedule.fraction == 1:
            return self.clients
        rng: Any = generator(self.seed, "invite", number) if self.federation.method.privacy.seeded else SystemRandom()
        draws = rng.random(len(self.clients))
        if self.algorithm.chance is not None:
            chosen = np.flatnonzero(draws < self.algorithm.chance)
        else:
            chosen = np.sort(np.argsort(draws)[: asked_a_round(self.schedule.fraction, len(self.clients))])
        return [self.clients[place] for place in chosen]

    def _evaluate(self, courier: Courier, step: Step, number: int, quick: bool) -> None:
        state = self.state
        if step.weights is None:
            if not state.final:
                untrained = self.evaluator.served({}).family.initial_weights(generator(self.seed, "weights"))
                state.latest = courier.evaluate(untrained).metrics
            return
        state.weights = _like_the_model(step.weights, state.weights)
        served = step.served or state.weights
        if quick and number < self.schedule.rounds and courier.validates_on_the_way(served):
            self._ahead = self._collect(courier, number + 1, served)
            evaluation = self.evaluator.conclude(self._ahead.collected.validated)
        else:
            evaluation = courier.evaluate(served)
        if not evaluation.loss < _DIVERGED_LOSS:
            raise RunFailedError(
                f"The model diverged in round {number}: its loss is {evaluation.loss:.3g}. Lower --lr or --server-lr."
            )
        state.accept(number, served, evaluation, self.schedule.keep_best)

    @contextmanager
    def _users_code(self, step: str, number: int) -> Iterator[None]:
        """Seed the global generators for a user's algorithm, and name it if it fails."""
        method = self.federation.method
        if method.source is None:
            yield
            return
        seed_globals(self.seed, step, number)
        try:
            yield
        except RunFailedError:
            raise
        except Exception:
            raise RunFailedError(f"{method.strategy} failed in {step}: {traceback.format_exc()}") from None


def _like_the_model(new: Weights, old: Weights) -> Weights:
    if {key: np.shape(array) for key, array in new.items()} != {key: array.shape for key, array in old.items()}:
        raise RunFailedError("The server's step returned arrays whose names or shapes are not the model's.")
    return {key: like(array, new[key]) for key, array in old.items()}
