"""The server's half of a round. Our strategies for both of Flower's APIs, and the simulator's own loop, all use it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from .algorithm import Algorithm, overrides
from .changes import VectorLayout
from .intake import Intake
from .refusals import check_parts
from .rounds import Round, Step
from .sums import Sum, Total
from .updates import ClientId, Payload, Weights, client_order


@dataclass(frozen=True)
class Call:
    """What the server asks for in a round."""

    number: int
    weights: Weights
    payload: Payload
    zero: Sum
    own_payloads: Mapping[int, Payload] = field(default_factory=dict)
    now: float = 0.0
    """On a simulation's clock."""

    def payload_for(self, client: int) -> Payload:
        return self.own_payloads.get(client, self.payload)

    def only_for(self, clients: Iterable[int]) -> "Call":
        return replace(self, own_payloads={client: self.own_payloads[client] for client in clients})


class ServerHalf:
    def __init__(self, algorithm: Algorithm) -> None:
        check_parts(algorithm)
        self.algorithm = algorithm
        self.state: Weights | None = None
        self.used: dict[ClientId, int] = {}
        """Each client's last round whose update the server used. Its state after that round is the one that counts."""

    @cached_property
    def clients_have_state(self) -> bool:
        return overrides(self.algorithm, "client_step")

    def open(self, number: int, weights: Weights) -> Call:
        state = self.state or {}
        return Call(number, weights, self.algorithm.broadcast(weights, state), self.algorithm.zero(state))

    def addressed(self, call: Call, clients: Iterable[int]) -> Call:
        """Return the call with a payload for each of these clients, if the algorithm has any."""
        if not overrides(self.algorithm, "client_payload"):
            return call
        payloads = {client: self.algorithm.client_payload(client, call.payload, self.state or {}) for client in clients}
        return replace(call, own_payloads=payloads)

    def use(self, rounds: Mapping[ClientId, int]) -> None:
        """Let the clients' states after these rounds count."""
        if self.clients_have_state:
            self.used = {**self.used, **rounds}

    def close(
        self, call: Call, intake: Intake, clients: int, rng: np.random.Generator, min_updates: int
    ) -> tuple[Step, Total | None]:
        """Take the server's step. With too few updates, the model and every state stay as they were."""
        algorithm, state = self.algorithm, self.state or {}
        if algorithm.chance is None and len(intake.accepted) < max(1, min_updates):
            return Step(None, state), None
        total = intake.sum.finish(VectorLayout(algorithm.blank(call.weights)), rng)
        reports = {client: intake.reports[client] for client in sorted(intake.reports, key=client_order)}
        step = algorithm.server_step(Round(call.number, call.weights, state, clients, rng, reports), total)
        self.state = {key: np.asarray(array) for key, array in step.state.items()}
        self.use(dict.fromkeys(intake.accepted, call.number) | intake.versions)
        return step, total
