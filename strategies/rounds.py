"""What the server's half of an algorithm is given, and what it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .updates import ClientId, Weights


class Start(dict[str, NDArray[Any]]):
    """What `init` is given: a dict of the first model's weights, with the number of `clients` and a seeded `rng`."""

    def __init__(
        self, weights: Weights, clients: int, rng: np.random.Generator, draw: Callable[[np.random.Generator], Weights]
    ) -> None:
        super().__init__(weights)
        self.clients, self.rng, self._draw = clients, rng, draw

    def fresh(self) -> Weights:
        """Return the weights of another untrained model."""
        return self._draw(self.rng)


class Served(dict[str, NDArray[Any]]):
    """What `client_model` is given: a dict of the global model's weights, and as `published` what `publish` gave."""

    def __init__(self, weights: Weights, published: Weights) -> None:
        super().__init__(weights)
        self.published = published


@dataclass(frozen=True)
class Choice:
    """What `choose_clients` is given: the round's `number`, the server's `state`, a seeded `rng`, and these."""

    number: int
    state: Weights
    available: Sequence[int]
    """The clients that are online, and are not still training for an earlier round."""
    wanted: int
    """How many of them the run would ask, given `--fraction`."""
    rng: np.random.Generator


class Report(NamedTuple):
    """What the server knows about one client that it asked in this round."""

    seconds: float
    """The simulated time that the client took. In a deployment, it is 0."""
    rows: float = 0
    """The rows that its update claimed, or 0 if the update was not used."""
    metrics: Mapping[str, float] = {}


@dataclass(frozen=True)
class Round:
    """What `server_step` is given: the round's `number`, a seeded `rng`, and these."""

    number: int
    weights: Weights
    """The model that the clients were sent."""
    state: Weights
    """The server's state."""
    clients: int
    """The number of clients, whether or not they took part."""
    rng: np.random.Generator
    reports: Mapping[ClientId, Report] = field(default_factory=dict)
    """A `Report` for each client that was asked, if the algorithm overrides `choose_clients` or `client_payload`."""


@dataclass(frozen=True)
class Step:
    """What `server_step` returns."""

    weights: Weights | None
    """The next model, or None to leave the model unchanged."""
    state: Weights = field(default_factory=dict)
    """The server's next state."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Numbers to record. Each gets a column of `rounds.csv`, and a curve in the report."""
    served: Weights | None = None
    """The model to predict with, if that differs from the one that clients train next."""
    winners: list[ClientId] = field(default_factory=list)
    """The clients whose models were chosen, if the method chooses any."""


@dataclass(frozen=True)
class Edges:
    """`count` edge servers between the clients and the server. Each runs `rounds` rounds for one of the server's."""

    count: int
    rounds: int = 1
    link: float = 1e6
    """Simulated bytes a second between an edge and the server."""

    def __post_init__(self) -> None:
        if not (all(isinstance(each, int) and each >= 1 for each in (self.count, self.rounds)) and self.link > 0):
            raise ValueError("The edges and their rounds must be whole numbers from 1, and their link must be above 0.")

    def edge_of(self, place: int, clients: int) -> int:
        """Return the edge of the client at index `place` among the `clients` that have rows. Neighbours share one."""
        return place * self.count // clients
