"""The contract of a federated method: what a client does with the model, and what the server does with the updates."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .changes import Received, VectorLayout
from .rounds import Choice, Edges, Round, Served, Start, Step
from .sums import Mean, Sum, Total
from .updates import ClientId, Payload, Update, Weights, split_off

ScoreFn: TypeAlias = Callable[[list[NDArray[Any]]], float | tuple[float, ...]]
OwnModel: TypeAlias = Weights | list[Weights] | None


class LocalModel(Protocol):
    """What `Learner.train` returns."""

    @property
    def weights(self) -> Weights:
        """The trained model."""

    @property
    def steps(self) -> int:
        """How many optimiser steps the training took."""

    @property
    def mean_gradient(self) -> Weights:
        """The mean gradient over those steps, before any `correction`. It is only there if you gave one."""


class Learner(Protocol):
    """The `client` that an algorithm's steps are given: one client, with its rows, in one round."""

    @property
    def id(self) -> int:
        """The client's number, from 0."""

    @property
    def rows(self) -> int:
        """How many training rows it has, before any rebalancing."""

    @property
    def lr(self) -> float:
        """The local learning rate."""

    @property
    def rng(self) -> np.random.Generator:
        """A random generator, seeded by the run's seed, the round and the client."""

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
        """Train a model that starts at `weights`. `epochs` and `lr` default to the run's.

        `correction` is added to every step's gradient. So is `pull` times the difference from `anchor`, which defaults
        to `weights`. The arrays named in `frozen` do not change.

        `loss` replaces the task's loss. It takes a `Batch` of torch tensors, and returns a loss for each row. The batch
        also holds the outputs of any other `models` on those rows, and any arrays that are `given`.
        """

    def training_losses(self, *models: Weights) -> NDArray[Any]:
        """Return a model's loss on each training row, before rebalancing. Several models' outputs are averaged."""

    def validation_losses(self, *models: Weights) -> NDArray[Any]:
        """Return the same for the client's own validation rows. It may have none."""

    def inputs(self) -> NDArray[np.float32]:
        """Return its training rows, encoded as the network's inputs."""

    def labels(self) -> NDArray[Any]:
        """Return the targets of those rows: class indices from 0, or the scaled values that a regression learns."""

    def class_counts(self, weights: Weights) -> NDArray[np.int64]:
        """Return how many of those rows belong to each of the model's classes."""

    def embeddings(self, weights: Weights) -> NDArray[np.float32]:
        """Return the input to the model's last linear layer, for each of those rows."""

    def readings(self) -> NDArray[np.float64]:
        """Return those rows before encoding, with 0 in columns of text. The algorithm must set `needs_readings`."""


class Algorithm:
    """A federated method. This base class is FedAvg: subclass it, and override the steps in which your method differs.

    The server and each client have a state, which is a dict of arrays and is checkpointed for you. A client's state
    starts empty. Do not change `self` or any array in place, because each worker has its own copy of the algorithm, and
    a step may be run again.
    """

    score_fn: ScoreFn | None = None
    """If set, it is called on each update's arrays, and the result becomes the update's `score`."""
    needed_metrics: tuple[str, ...] = ()
    """The metrics that `server_step` needs, which must be counts. Under privacy, it gets noisy means of only these."""
    needs_readings: bool = False
    """Set this if your client step calls `client.readings()`, so that the workers keep the raw rows."""
    chance: float | None = None
    """If set, each client takes part with this probability, and the server steps even if no update arrives."""
    async_buffer: int | None = None
    """If set, the run is asynchronous: the server steps whenever this many updates have arrived."""
    edge_tier: Edges | None = None
    """If set, clients send their updates to edge servers, and the server averages the edges' models."""
    needs_clock: bool = False
    """Set this if you read the seconds in `Round.reports`. The algorithm then runs only in a simulation."""
    one_model: bool = True
    """Set this to False if clients do not all train one global model. Wrappers that need one are then refused."""

    def init(self, weights: Start) -> Weights:
        """Return the server's first state. `weights` is the first model, and has `rng`, `fresh()` and `clients`."""
        return {}

    def choose_clients(self, choice: Choice) -> Sequence[int] | None:
        """Return which of the available clients to ask, or None for a random sample."""
        return None

    def broadcast(self, weights: Weights, state: Weights) -> Payload:
        """Return what the server sends to every client."""
        return Payload(weights)

    def client_payload(self, client: int, payload: Payload, state: Weights) -> Payload:
        """Return what this client is sent in place of the `payload` from `broadcast`."""
        return payload

    def client_step(self, payload: Payload, state: Weights, client: Learner) -> tuple[Update, Weights]:
        """Do one client's work for a round. Return its update and its next state."""
        return Update(client.train(payload.weights).weights, client.rows), state

    def blank(self, weights: Weights) -> Payload:
        """Return the arrays of an update that changes nothing. Real updates must have the same names and shapes."""
        return Payload(weights)

    def receive(self, client: ClientId, update: Update, layout: VectorLayout) -> Received:
        """Unpack an update on the server, or raise `BadReplyError`."""
        return Received(client, update.rows, layout, update.metrics, sent=layout.conform(update.arrays))

    def staleness_factor(self, staleness: int) -> float:
        """Return the factor by which to scale an asynchronous update that has missed this many server steps."""
        return 1.0

    def zero(self, state: Weights) -> Sum:
        """Return the empty sum that a round's updates are added to: `Mean`, `GroupMeans`, or `Kept` to keep each."""
        return Mean()

    def server_step(self, round: Round, total: Total) -> Step:
        """Return the next model and the server's next state, given the `total` of the round's updates."""
        return Step(round.weights | total.weights, round.state, total.metrics)

    def publish(self, state: Weights) -> Weights:
        """Return the part of the server's state that clients may see, as `weights.published` in `client_model`."""
        return {}

    def client_model(self, weights: Served, state: Weights, client: Learner) -> OwnModel:
        """Return a client's final model, or a list of models to average. None means the global model, `weights`."""
        return None

    def current_model(self, weights: Served, state: Weights, client: Learner) -> OwnModel:
        """Return the model that a client is scored with after a round: its `client_model`, unless that fine-tunes."""
        return self.client_model(weights, state, client) if _trains_own_models(self) else None

    def check_wrapper(self, outer: "Wrapper") -> None:
        """Raise `ValueError` if this algorithm would not work correctly inside the wrapper `outer`."""
        if outer.needs_one_model and not self.one_model:
            inner, wrapper = type(self).__name__, type(outer).__name__
            raise ValueError(f"{wrapper} works on the one global model, but {inner}'s clients do not all train one.")


class Wrapper(Algorithm):
    """An algorithm that adds to another one, `inner`, and passes on every step that you do not override.

    It shares each state with `inner`. Use `apart` and `together` to keep its own arrays separate.
    """

    needs_one_model: bool = False
    """Set this if the wrapper changes or uses the global model. It then refuses an `inner` without `one_model`."""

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
        """Join those two into one state again."""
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

    def receive(self, client: ClientId, update: Update, layout: VectorLayout) -> Received:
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
        """Override this to adjust the inner algorithm's server `step`. Return that, and the wrapper's next state."""
        return step, own

    def publish(self, state: Weights) -> Weights:
        return self.inner.publish(self.apart(state)[1])

    def client_model(self, weights: Served, state: Weights, client: Learner) -> OwnModel:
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
    """Tell whether an algorithm, or one that it wraps, has its own version of a step."""
    return any(_defines(layer, method) for layer in layers(algorithm) if type(layer) is not besides)


def _trains_own_models(layer: Algorithm) -> bool:
    return _defines(layer, "client_model") and (_defines(layer, "client_step") or _defines(layer, "publish"))


def has_current_models(algorithm: Algorithm) -> bool:
    """Tell whether clients have models of their own while the rounds go on, and not just at the end."""
    return any(map(_trains_own_models, layers(algorithm))) or overrides(algorithm, "current_model")


def wants_reports(algorithm: Algorithm) -> bool:
    """Tell whether the server needs a `Report` on each client, beside the sum of their updates."""
    return bool(algorithm.edge_tier) or overrides(algorithm, "choose_clients") or overrides(algorithm, "client_payload")


def has_wrapper(algorithm: Algorithm, kind: type[Wrapper]) -> bool:
    return any(isinstance(layer, kind) for layer in layers(algorithm))
