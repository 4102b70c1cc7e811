"""What the server's half of an algorithm is given, and what it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .updates import ClientId, Weights


class Start(dict[str, NDArray[Any]]):
    """The first model's weights, as `init` gets them, with all else that is known before round 1."""

    def __init__(
        self, weights: Weights, clients: int, rng: np.random.Generator, draw: Callable[[np.random.Generator], Weights]
    ) -> None:
        super().__init__(weights)
        self.clients, self.rng, self._draw = clients, rng, draw

    def fresh(self) -> Weights:
        """Return another model that has learnt nothing."""
        return self._draw(self.rng)


class Served(dict[str, NDArray[Any]]):
    """The global model's weights, as `client_model` gets them, with what the server has `published` of its state."""

    def __init__(self, weights: Weights, published: Weights) -> None:
        super().__init__(weights)
        self.published = published


@dataclass(frozen=True)
class Choice:
    """The server's choice of whom to ask in a round."""

    number: int
    state: Weights
    available: Sequence[int]
    """The clients that are online, and not at work already."""
    wanted: int
    """How many of them `--fraction` comes to."""
    rng: np.random.Generator


class Report(NamedTuple):
    """What the server has learnt of a client that it asked."""

    seconds: float
    """Simulated. In a deployment it is 0."""
    rows: float = 0
    """0 if its update was not used."""
    metrics: Mapping[str, float] = {}


@dataclass(frozen=True)
class Round:
    """The server's side of one round."""

    number: int
    weights: Weights
    """The model that the clients were sent."""
    state: Weights
    """The server's state."""
    clients: int
    """All clients, whether or not they took part."""
    rng: np.random.Generator
    reports: Mapping[ClientId, Report] = field(default_factory=dict)
    """By client, for an algorithm that overrides `choose_clients` or `client_payload`."""


@dataclass(frozen=True)
class Step:
    """What the server makes of a round."""

    weights: Weights | None
    """The next model, or None to leave it as it was."""
    state: Weights = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    """Each gets a column of `rounds.csv`, and a curve in the report."""
    served: Weights | None = None
    """The model to predict with, where that is not the one that clients start from."""
    winners: list[ClientId] = field(default_factory=list)


@dataclass(frozen=True)
class Edges:
    """A tier of `count` servers between the clients and the server. Each averages its own clients `rounds` times."""

    count: int
    rounds: int = 1
    link: float = 1e6
    """Simulated bytes a second between an edge and the server."""

    def __post_init__(self) -> None:
        if not (all(isinstance(each, int) and each >= 1 for each in (self.count, self.rounds)) and self.link > 0):
            raise ValueError("The edges and their rounds are whole numbers from 1, and their link is above 0")

    def edge_of(self, place: int, clients: int) -> int:
        """Return the edge of the client at this place among those with rows. Neighbours share one."""
        return place * self.count // clients
