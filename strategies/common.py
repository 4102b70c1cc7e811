"""What our strategies have in common, whichever of Flower's APIs they serve."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from statistics import mode
from typing import Any

import numpy as np

from .algorithm import Algorithm, has_wrapper, overrides, wants_reports
from .changes import VectorLayout
from .intake import Intake
from .privacy import Private, SystemRandom
from .refusals import check_without_a_clock
from .rounds import Start
from .rules import RoundReport
from .server_half import Call, ServerHalf
from .updates import LOG, BadReplyError, ClientId, Update, Weights, checked_count

Replies = Iterable[tuple[ClientId, Callable[[], Update]]]
"""Each client, with a function that decodes its reply or raises `BadReplyError`."""


_USED = "used-rounds"


class AlgorithmHolder:
    """Runs the server's half of an algorithm within one of Flower's strategies."""

    def hold(self, algorithm: Algorithm, min_updates: int, fraction: float) -> None:
        if algorithm.chance is not None and (fraction < 1 or min_updates > 1):
            raise ValueError(
                "Private samples the clients itself, and cannot wait for min_updates. Leave min_updates and the "
                "fraction at 1, and give Private a chance instead."
            )
        check_without_a_clock(algorithm)
        if overrides(algorithm, "choose_clients"):
            raise ValueError("This algorithm chooses its clients, and in a Flower app the sampling is Flower's own.")
        self.algorithm, self.min_updates, self.half = algorithm, min_updates, ServerHalf(algorithm)
        self.current: Weights = {}
        self.clients = 0
        self.report = RoundReport()
        """The latest round's winners, scores and rejected replies."""

    def open(self, number: int, weights: Weights) -> Call:
        if self.half.state is None:
            start = Start(weights, self.clients, np.random.default_rng(0), partial(_shuffled, weights))
            self.half.state = self.algorithm.init(start)
        return self.half.open(number, weights)

    def state_dict(self) -> Weights:
        used = {_USED: np.array(list(self.half.used.items()), np.uint64)} if self.half.used else {}
        return (self.half.state or {}) | used

    def load_state_dict(self, state: Weights) -> None:
        self.half.state = {key: array for key, array in state.items() if key != _USED} or None
        self.half.used = {int(client): int(number) for client, number in state.get(_USED, ())}

    @property
    def shows_clients_metrics(self) -> bool:
        """A privacy budget does not cover them."""
        return not has_wrapper(self.algorithm, Private)

    def sampled(self, instructions: list[Any]) -> list[Any]:
        if self.algorithm.chance is None:
            return instructions
        chosen = SystemRandom().random(len(instructions)) < self.algorithm.chance
        return [instruction for instruction, takes_part in zip(instructions, chosen, strict=True) if takes_part]

    def conclude(
        self, number: int, replies: Replies, failures: dict[ClientId, str], needed: int
    ) -> tuple[set[ClientId], dict[str, Any]]:
        """Take the server's step, and set `report`. Return the clients whose updates counted, and the metrics."""
        updates: dict[ClientId, Update] = {}
        for client, decode in replies:
            try:
                if client in updates:
                    LOG.warning("Left out a second reply from client %s.", client)
                else:
                    updates[client] = decode()
            except BadReplyError as error:
                failures[client] = str(error)
        weights = self.current or _commonest_blank(list(updates.values()))
        algorithm, call = self.algorithm, self.open(number, weights)
        intake = Intake(call.zero, wants_reports(algorithm), rejected=failures)
        layout = VectorLayout(algorithm.blank(call.weights))
        for client, update in updates.items():
            if received := intake.screen(algorithm, layout, client, update):
                intake.add(received, algorithm.score_fn)
        # Drawn from NumPy's global generator, so that seeding that repeats a run.
        rng = np.random.default_rng(np.random.randint(1 << 31))
        step, total = self.half.close(call, intake, self.clients, rng, needed)
        for client, cause in intake.rejected.items():
            LOG.warning("Left out client %s: %s", client, cause)
        if total is None:
            message = "Round %s leaves the model as it was: %s valid updates arrived, and %s are needed."
            LOG.warning(message, number, len(intake.accepted), max(1, needed))
        self.report = RoundReport.of(step, intake.scores, intake.rejected)
        # Flower pools the clients' own metrics, by the user's function.
        own = {name: value for name, value in step.metrics.items() if total and name not in total.metrics}
        counts = {"accepted": len(intake.accepted), "rejected": len(intake.rejected)}
        return set(intake.accepted), own | counts


def _shuffled(weights: Weights, rng: np.random.Generator) -> Weights:
    """A strategy cannot make a model. But random starting weights in another order are as good as another draw."""
    return {key: rng.permutation(array.ravel()).reshape(array.shape) for key, array in weights.items()}


def _commonest_blank(updates: list[Update]) -> Weights:
    """Without the current model to compare with, the commonest layout among the replies counts as right."""
    layouts = [str(sorted((key, a.shape, a.dtype.str) for key, a in each.weights.items())) for each in updates]
    if not updates:
        return {}
    usual = updates[layouts.index(mode(layouts))].weights
    return {key: np.zeros_like(array) for key, array in usual.items() if array.dtype.kind in "biuf"}


def valid_evaluation(client: ClientId, rows: Any, metrics: Mapping[str, Any]) -> bool:
    try:
        checked_count(rows)
        for name, value in metrics.items():
            if isinstance(value, float | list) and not all(map(math.isfinite, np.ravel(value))):
                raise BadReplyError(f"its {name!r} is NaN or infinite")
    except BadReplyError as error:
        LOG.warning("Left out the evaluation of client %s: %s", client, error)
        return False
    return True
