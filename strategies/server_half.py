"""The server's half of a round. Our strategies for both of Flower's APIs, and the simulator's own loop, all use it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .algorithm import Algorithm, Round, Step, overrides
from .changes import Layout
from .intake import Intake
from .sums import Sum, Total
from .updates import ClientId, Payload, Weights


@dataclass(frozen=True)
class Call:
    """What the server asks for in a round."""

    number: int
    weights: Weights
    payload: Payload
    zero: Sum


class ServerHalf:
    def __init__(self, algorithm: Algorithm) -> None:
        self.algorithm = algorithm
        self.state: Weights | None = None
        self.used: dict[ClientId, int] = {}
        """Each client's last round whose update the server used. Its state after that round is the one that counts."""

    @cached_property
    def clients_have_state(self) -> bool:
        return overrides(self.algorithm, "client_step")

    def _state_for(self, weights: Weights) -> Weights:
        return self.algorithm.init(weights) if self.state is None else self.state

    def open(self, number: int, weights: Weights) -> Call:
        state = self._state_for(weights)
        return Call(number, weights, self.algorithm.broadcast(weights, state), self.algorithm.zero(state))

    def close(
        self, call: Call, intake: Intake, clients: int, rng: np.random.Generator, min_updates: int
    ) -> tuple[Step, Total | None]:
        """Take the server's step. With too few updates, the model and every state stay as they were."""
        algorithm, state = self.algorithm, self._state_for(call.weights)
        if algorithm.chance is None and len(intake.accepted) < max(1, min_updates):
            return Step(None, state), None
        total = intake.sum.finish(Layout(algorithm.blank(call.weights)), rng)
        step = algorithm.server_step(Round(call.number, call.weights, state, clients, rng), total)
        self.state = {key: np.asarray(array) for key, array in step.state.items()}
        if self.clients_have_state:
            self.used = self.used | dict.fromkeys(intake.accepted, call.number)
        return step, total
