"""One client in one round, as an algorithm sees it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from .own_loss import Batch, OwnLoss
from .rebalancing.outcomes import Outcome
from .rebalancing.rebalancer import RawRows, Rebalancer
from .scoring import row_losses
from .training import Arrays, Rows, Trained, Trainer, Training, TrainRequest, dense, mean_outputs

Weights = dict[str, NDArray[Any]]


class _Client(Protocol):
    trainer: Trainer
    training: Training
    rebalancer: Rebalancer
    raw: RawRows | None
    x: Rows
    y: NDArray[Any]
    rows: NDArray[Any]
    validation: NDArray[Any]
    seed: int
    client_id: int
    names: list[str] | None


@dataclass(frozen=True)
class LocalModel:
    weights: Weights
    steps: int
    mean_gradient: Weights


class LocalRound:
    """Implements `flwr_iot.strategies.Learner`, and counts the steps that it takes."""

    def __init__(self, client: _Client, number: int, pull: float = 0.0) -> None:
        self.client, self.number, self.pull = client, number, pull
        self.id, self.rows, self.lr = client.client_id, len(client.rows), client.training.lr
        self.steps, self.outcome = 0, Outcome.AS_ASKED
        self.run: Callable[[TrainRequest], Trained] = lambda request: client.trainer.train([request])[0]

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng([self.client.seed, self.number, self.client.client_id])

    def request(self, weights: Arrays, training: Training | None = None, **more: Any) -> TrainRequest:
        """Draw this round's rows, and return what a trainer needs to train on them."""
        seed, draw = int(self.rng.integers(1 << 63)), self.client.rebalancer.draw(self.rng)
        request = TrainRequest(weights, draw.x, draw.y, draw.rows, training or self.client.training, seed, **more)
        self.steps, self.outcome = self.steps + request.steps, draw.outcome
        return request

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
        loss: Callable[[Batch], Any] | None = None,
        models: Mapping[str, Weights] | None = None,
        given: Mapping[str, Any] | None = None,
    ) -> LocalModel:
        weights = self._in_order(weights)
        if unknown := {*(correction or ()), *(anchor or ()), *frozen} - weights.keys():
            raise ValueError(f"The model has no array called {min(unknown)!r}. It has {', '.join(weights)}.")

        if loss is None and (models or given):
            raise ValueError("`models` and `given` are for a loss of your own. Pass `loss` too, or leave them out.")

        def listed(some: Weights | None, otherwise: Callable[[NDArray[Any]], NDArray[Any]]) -> Arrays | None:
            if some is None:
                return None
            return [some[key] if key in some else otherwise(array) for key, array in weights.items()]

        others = {name: [model[key] for key in weights] for name, model in (models or {}).items()}

        asked: dict[str, Any] = {"proximal_mu": pull or self.pull or None, "epochs": epochs, "lr": lr}
        changes = {name: value for name, value in asked.items() if value is not None}
        request = self.request(
            list(weights.values()),
            replace(self.client.training, **changes) if changes else None,
            correction=listed(correction, np.zeros_like),
            anchor=listed(anchor, np.asarray),
            frozen=frozenset(index for index, key in enumerate(weights) if key in frozen),
            own_loss=OwnLoss(loss, others, _as_arrays(given or {})) if loss else None,
        )
        trained = self.run(request)
        gradient = dict(zip(weights, trained.mean_gradient or (), strict=False))
        return LocalModel(
            dict(zip(weights, trained.weights, strict=True)),
            request.steps,
            {key: gradient[key] for key in correction or ()},
        )

    def training_losses(self, *models: Weights) -> NDArray[Any]:
        return self._losses(models, self.client.rows)

    def validation_losses(self, *models: Weights) -> NDArray[Any]:
        return self._losses(models, self.client.validation)

    def inputs(self) -> NDArray[np.float32]:
        return dense(self.client.x[self.client.rows])

    def labels(self) -> NDArray[Any]:
        return np.asarray(self.client.y[self.client.rows])

    def class_counts(self, weights: Weights) -> NDArray[np.int64]:
        client = self.client
        if client.training.loss not in ("binary", "multiclass"):
            raise ValueError("This method needs classes, but the model learns a quantity.")
        outputs = client.trainer.predict(list(self._in_order(weights).values()), client.x, client.rows[:0]).shape[1]
        return np.bincount(self.labels().astype(np.int64), minlength=max(2, outputs))

    def embeddings(self, weights: Weights) -> NDArray[np.float32]:
        return self.client.trainer.embeddings(list(self._in_order(weights).values()), self.client.x, self.client.rows)

    def readings(self) -> NDArray[np.float64]:
        if (raw := self.client.raw) is None:
            raise ValueError("This client was not given the readings behind its rows.")
        return np.where(raw.continuous, raw.values[self.client.rows], 0)[:, : raw.features]

    def _losses(self, models: Sequence[Weights], rows: NDArray[Any]) -> NDArray[Any]:
        if not len(rows):
            return np.zeros(0)
        client, listed = self.client, [list(self._in_order(each).values()) for each in models]
        with np.errstate(all="ignore"):
            outputs = mean_outputs(client.trainer, listed, client.x, rows)
            return row_losses(outputs, client.y[rows], client.training.loss)

    def _in_order(self, weights: Weights) -> Weights:
        """Return `weights` in the order in which the trainer reads them, by its own names or the client's."""
        names, trainers = self.client.names, getattr(self.client.trainer, "names", ())
        numbers = [str(index) for index in range(len(weights))]  # Flower's names for a plain list of arrays
        for order in (trainers, names or (), numbers):
            if weights.keys() == set(order):
                return {name: weights[name] for name in order}
        if not names:  # a Flower app may call its arrays anything
            return weights
        raise ValueError(f"The model's arrays are {', '.join(names)}, but these weights hold {', '.join(weights)}.")


def _as_arrays(given: Mapping[str, Any]) -> Weights:
    """Trainers compute in float32, and index with int64."""
    arrays = {name: np.asarray(value) for name, value in given.items()}
    types = {"f": np.float32, "i": np.int64, "u": np.int64, "b": np.bool_}
    if unfit := [name for name, array in arrays.items() if array.dtype.kind not in types]:
        raise ValueError(f"`given` can hold only numbers and arrays of numbers, but {unfit[0]!r} is neither.")
    return {name: array.astype(types[array.dtype.kind], order="C") for name, array in arrays.items()}
