"""The contract of a federated method: what a client does with the model, and what the server does with the updates."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .changes import Layout, Received
from .rounds import Choice, Edges, Served, Start
from .rounds import Round as Round
from .rounds import Step as Step
from .sums import Mean, Sum, Total
from .updates import ClientId, Payload, Update, Weights, split_off

ScoreFn: TypeAlias = Callable[[list[NDArray[Any]]], float | tuple[float, ...]]
OwnModel: TypeAlias = Weights | list[Weights] | None


class LocalModel(Protocol):
    """What local training comes to."""

    @property
    def weights(self) -> Weights:
        """The trained model."""

    @property
    def steps(self) -> int:
        """The optimiser's steps."""

    @property
    def mean_gradient(self) -> Weights:
        """With a correction: the mean over the steps of the gradient, before it was corrected."""


class Learner(Protocol):
    """One client in one round, as an algorithm sees it."""

    @property
    def id(self) -> int:
        """Its number among the clients."""

    @property
    def rows(self) -> int:
        """Its training rows, before any rebalancing."""

    @property
    def lr(self) -> float:
        """The local learning rate."""

    @property
    def rng(self) -> np.random.Generator:
        """Seeded by the run, the round and the client."""

    def train(
        self,
        weights: Weights,
        *,
        correction: Weights | None = None,
        pull: float = 0.0,
        anchor: Weights | None = None,
        frozen: Collection[str] = (),
        epochs: int | None = None,
        lr: float | None = None,
        loss: Callable[[Any], Any] | None = None,
        models: dict[str, Weights] | None = None,
        given: dict[str, Any] | None = None,
    ) -> LocalModel:
        """Train from `weights`, by default with the run's epochs and rate.

        `correction` is added to every step's gradient, and so is `pull` times the distance from `anchor`, which is
        `weights` by default. The arrays named in `frozen` do not move.

        `loss` takes the place of the task's. It maps a `Batch` of torch tensors to a loss for each row. It sees what
        other `models` make of those rows, and any arrays that are `given`.
        """

    def training_losses(self, *models: Weights) -> NDArray[Any]:
        """Return the loss of the models' mean output on each of its training rows, before any rebalancing."""

    def validation_losses(self, *models: Weights) -> NDArray[Any]:
        """Return the loss of the models' mean output on each of the client's own validation rows. It may have none."""

    def inputs(self) -> NDArray[np.float32]:
        """Return its encoded training rows."""

    def labels(self) -> NDArray[Any]:
        """Return the targets of those rows: class indices from 0, or the scaled values that a regression learns."""

    def class_counts(self, weights: Weights) -> NDArray[np.int64]:
        """Return how many of those rows it has of each class that this model tells apart."""

    def embeddings(self, weights: Weights) -> NDArray[np.float32]:
        """Return what enters the model's last linear layer for each of those rows."""

    def readings(self) -> NDArray[np.float64]:
        """Return its training rows before encoding, with 0 for a word, if the algorithm sets `needs_readings`."""


class Algorithm:
    """FedAvg. Subclass it, and override what your method does otherwise.

    States are dicts of arrays, which are checkpointed for you. A client's starts empty. Keep nothing on `self` that
    changes, and change no array in place: each worker has a copy of the algorithm, and a step may be run again.
    """

    score_fn: ScoreFn | None = None
    """If set, each update gets a `score` from it before it is added."""
    needed_metrics: tuple[str, ...] = ()
    """Counts among the updates' metrics that `server_step` reads. Privacy passes on an estimate of these alone."""
    needs_readings: bool = False
    """Whether a client step calls `readings`, which workers then have to hold beside the encoded rows."""
    chance: float | None = None
    """If set, each client takes part with this chance, independently, and a round without updates still counts."""
    async_buffer: int | None = None
    """If set, the run is asynchronous: the server steps whenever this many updates have arrived."""
    edge_tier: Edges | None = None
    """If set, clients report to edge servers, and the server sums the edges' models."""
    needs_clock: bool = False
    """Whether it reads the seconds in `Round.reports`, which only a simulation knows."""
    one_model: bool = True
    """Whether all clients train the one global model. If not, wrappers that work on that model are refused."""

    def init(self, weights: Start) -> Weights:
        """Return the server's first state. `weights` also has `rng`, `fresh()` and the number of `clients`."""
        return {}

    def choose_clients(self, choice: Choice) -> Sequence[int] | None:
        """Return which of the available clients to ask, or None for a random sample."""
        return None

    def broadcast(self, weights: Weights, state: Weights) -> Payload:
        """Return what each client is sent."""
        return Payload(weights)

    def client_payload(self, client: int, payload: Payload, state: Weights) -> Payload:
        """Return what one client is sent in place of the broadcast `payload`."""
        return payload

    def client_step(self, payload: Payload, state: Weights, client: Learner) -> tuple[Update, Weights]:
        """Return a client's update and its next state."""
        return Update(client.train(payload.weights).weights, client.rows), state

    def blank(self, weights: Weights) -> Payload:
        """Return the arrays of an update that learnt nothing. Updates are checked against it, and measured from it."""
        return Payload(weights)

    def receive(self, client: ClientId, update: Update, layout: Layout) -> Received:
        """Unpack an update on the server, or raise `BadReplyError`."""
        return Received(client, update.rows, layout, update.metrics, sent=layout.conform(update.arrays))

    def staleness_factor(self, staleness: int) -> float:
        """With an `async_buffer`: return the factor on an update that has missed this many of the server's steps."""
        return 1.0

    def zero(self, state: Weights) -> Sum:
        """Return an empty sum for a round's updates: `Mean`, `GroupMeans`, or `Kept` for a rule that needs each one."""
        return Mean()

    def server_step(self, round: Round, total: Total) -> Step:
        """Return the next model and the server's next state."""
        return Step(round.weights | total.weights, round.state, total.metrics)

    def publish(self, state: Weights) -> Weights:
        """Return the part of the server's state that clients may see, as `weights.published` in `client_model`."""
        return {}

    def client_model(self, weights: Served, state: Weights, client: Learner) -> OwnModel:
        """Return what a client predicts with at the end: a model, a list to average, or None for `weights`."""
        return None

    def current_model(self, weights: Served, state: Weights, client: Learner) -> OwnModel:
        """Return what a client is scored with after each round: its `client_model`, unless that just fine-tunes."""
        return self.client_model(weights, state, client) if _trains_own_models(self) else None

    def check_wrapper(self, outer: "Wrapper") -> None:
        """Raise `ValueError` if `outer`, wrapped around this algorithm at any depth, would undo what it promises."""
        if outer.needs_one_model and not self.one_model:
            name, its = type(self).__name__, type(outer).__name__
            raise ValueError(f"{its} works on the one global model, and {name}'s clients do not train such a model.")


class Wrapper(Algorithm):
    """Changes part of another algorithm. Its own state, on either side, lies beside the other's under its name."""

    needs_one_model: bool = False
    """Whether it changes the global model, or builds on it, and so relies on the inner algorithm's `one_model`."""

    def __init__(self, inner: Algorithm) -> None:
        self.inner, self.prefix = inner, f"{type(self).__name__.lower()}:"
        self.score_fn, self.needed_metrics, self.chance = inner.score_fn, inner.needed_metrics, inner.chance
        self.needs_readings, self.needs_clock, self.one_model = inner.needs_readings, inner.needs_clock, inner.one_model
        self.async_buffer, self.edge_tier = inner.async_buffer, inner.edge_tier
        inner.check_wrapper(self)

    def check_wrapper(self, outer: "Wrapper") -> None:
        self.inner.check_wrapper(outer)

    def apart(self, state: Weights) -> tuple[Weights, Weights]:
        """Return the wrapper's own state, and the inner algorithm's."""
        return split_off(state, self.prefix)

    def together(self, own: Weights, inner: Weights) -> Weights:
        return inner | {self.prefix + key: np.asarray(array) for key, array in own.items()}

    def init(self, weights: Start) -> Weights:
        return self.inner.init(weights)

    def choose_clients(self, choice: Choice) -> Sequence[int] | None:
        return self.inner.choose_clients(replace(choice, state=self.apart(choice.state)[1]))

    def client_payload(self, client: int, payload: Payload, state: Weights) -> Payload:
        return self.inner.client_payload(client, payload, self.apart(state)[1])

    def staleness_factor(self, staleness: int) -> float:
        return self.inner.staleness_factor(staleness)

    def broadcast(self, weights: Weights, state: Weights) -> Payload:
        return self.inner.broadcast(weights, self.apart(state)[1])

    def client_step(self, payload: Payload, state: Weights, client: Learner) -> tuple[Update, Weights]:
        return self.inner.client_step(payload, state, client)

    def blank(self, weights: Weights) -> Payload:
        return self.inner.blank(weights)

    def receive(self, client: ClientId, update: Update, layout: Layout) -> Received:
        return self.inner.receive(client, update, layout)

    def zero(self, state: Weights) -> Sum:
        self.inner.check_wrapper(self)  # again, since a subclass sets its own attributes after `__init__`
        return self.inner.zero(self.apart(state)[1])

    def server_step(self, round: Round, total: Total) -> Step:
        own, inner = self.apart(round.state)
        step = self.inner.server_step(replace(round, state=inner), total)
        if step.weights is not None:
            step, own = self.after(step, own, round, total)
        return replace(step, state=self.together(own, step.state))

    def after(self, step: Step, own: Weights, round: Round, total: Total) -> tuple[Step, Weights]:
        """Return the inner algorithm's step as the wrapper would have it, and the wrapper's next state."""
        return step, own

    def publish(self, state: Weights) -> Weights:
        return self.inner.publish(self.apart(state)[1])

    def client_model(self, weights: Any, state: Weights, client: Learner) -> OwnModel:
        return self.inner.client_model(weights, self.apart(state)[1], client)

    def current_model(self, weights: Served, state: Weights, client: Learner) -> OwnModel:
        if _trains_own_models(self):
            return self.client_model(weights, state, client)
        return self.inner.current_model(weights, self.apart(state)[1], client)


def innermost(algorithm: Algorithm) -> Algorithm:
    return innermost(algorithm.inner) if isinstance(algorithm, Wrapper) else algorithm


def layers(algorithm: Algorithm) -> Iterator[Algorithm]:
    """Yield an algorithm, and those that it wraps."""
    yield algorithm
    if isinstance(algorithm, Wrapper):
        yield from layers(algorithm.inner)


def _defines(layer: Algorithm, method: str) -> bool:
    return getattr(type(layer), method) not in (getattr(Algorithm, method), getattr(Wrapper, method))


def overrides(algorithm: Algorithm, method: str, besides: type[Algorithm] | None = None) -> bool:
    """Tell whether an algorithm, or one that it wraps, does a step otherwise than FedAvg."""
    return any(_defines(layer, method) for layer in layers(algorithm) if type(layer) is not besides)


def _trains_own_models(layer: Algorithm) -> bool:
    return _defines(layer, "client_model") and (_defines(layer, "client_step") or _defines(layer, "publish"))


def has_current_models(algorithm: Algorithm) -> bool:
    """Tell whether clients have models of their own while the rounds go on, and not just at the end."""
    return any(map(_trains_own_models, layers(algorithm))) or overrides(algorithm, "current_model")


def wants_reports(algorithm: Algorithm) -> bool:
    return bool(algorithm.edge_tier) or overrides(algorithm, "choose_clients") or overrides(algorithm, "client_payload")
