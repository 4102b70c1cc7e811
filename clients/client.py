"""A Flower `NumPyClient` that rebalances its rows and then trains."""

import zlib
from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.common import Scalar
from numpy.typing import NDArray

from .local_round import LocalRound
from .rebalancing.rebalancer import RawRows, Rebalancer
from .scoring import confusion, mean_loss
from .training import Arrays, Rows, Trainer, Training

if TYPE_CHECKING:
    import torch


class RebalancingClient(NumPyClient):
    """A Flower `NumPyClient` that trains `model` on `x` and `y`, and rebalances the classes afresh in each round.

    Args:
        model: Any `torch.nn.Module` that returns raw outputs, or a `Trainer`.
        x: The rows, as an array or a SciPy sparse matrix.
        y: Class indices from 0, or the regression's values.
        sampler: A name from `REBALANCERS`, any imbalanced-learn sampler, or None. Regression never rebalances.
        training: The loss, optimiser, epochs and batch size.
        seed: With `client_id` and the round, decides every random draw.
        raw: The readings behind `x`, for samplers that generate readings.
        rows: The rows of `x` that this client trains on, by default all.
        validation: The rows of `x` on which an algorithm may choose for this client.

    `fit` reports the row count before rebalancing, so copies earn no weight. Its metrics are `steps`, and
    `rebalancing`, the number of an `Outcome`.
    """

    def __init__(
        self,
        model: "torch.nn.Module | Trainer",
        x: Rows,
        y: Any,
        *,
        sampler: Any = "random",
        training: Training | None = None,
        seed: int = 0,
        client_id: int = 0,
        raw: RawRows | None = None,
        rows: NDArray[Any] | None = None,
        validation: NDArray[Any] | None = None,
    ) -> None:
        self.trainer = _as_trainer(model)
        self.training = training or Training()
        self.names: list[str] | None = list(model.state_dict()) if hasattr(model, "state_dict") else None
        self.seed, self.client_id, self.raw = seed, client_id, raw
        if hasattr(x, "tocsr"):
            self.x = x.tocsr().astype(np.float32, copy=False)
        else:  # SMOTE would truncate the rows that it makes from integers
            self.x = x if hasattr(x, "window") else np.asarray(x, np.float32)
        self.y = np.asarray(y)
        if self.x.shape[0] != len(self.y):
            raise ValueError(f"x has {self.x.shape[0]} rows, but y has {len(self.y)}.")
        self.rows = np.arange(len(self.y)) if rows is None else rows
        self.validation = self.rows[:0] if validation is None else validation
        classifies = self.training.loss in ("binary", "multiclass")
        if classifies:
            self.y = self.y.reshape(len(self.y)) if self.y.size == len(self.y) else self.y
            _check_class_indices(self.y[self.rows], self.training.loss == "binary")
        self.rebalancer = Rebalancer(self.x, self.y, sampler if classifies else None, raw, self.rows)

    def for_round(self, number: int) -> LocalRound:
        """Return this client as an `Algorithm` sees it in one round."""
        return LocalRound(self, number)

    def get_parameters(self, config: dict[str, Scalar]) -> Arrays:
        from .trainers.torch_trainer import TorchTrainer

        if not isinstance(self.trainer, TorchTrainer):
            raise TypeError("This trainer holds no weights of its own: give the strategy initial parameters.")
        return self.trainer.weights()

    def fit(self, parameters: Arrays, config: dict[str, Scalar]) -> tuple[Arrays, int, dict[str, Scalar]]:
        if not len(self.rows):
            return parameters, 0, {"steps": 0, "rebalancing": 0}
        # Classic strategies send no round number, but their weights differ from round to round.
        moment = config.get("server-round") or zlib.crc32(b"".join(array.tobytes() for array in parameters))
        local = LocalRound(self, int(moment), pull_in(config))
        arrays, rows, metrics = self.local_step(parameters, config, local)
        return arrays, rows, {**metrics, "steps": local.steps, "rebalancing": int(local.outcome)}

    def local_step(self, parameters: Arrays, config: dict[str, Scalar], local: LocalRound) -> tuple[Arrays, int, Any]:
        """What `fit` does with the round's rows. A subclass may run an algorithm's step in its place."""
        trained = local.train(dict(zip(self.names or map(str, range(len(parameters))), parameters, strict=True)))
        return list(trained.weights.values()), local.rows, {}

    def evaluate(self, parameters: Arrays, config: dict[str, Scalar]) -> tuple[float, int, dict[str, Scalar]]:
        """Score the client's own rows. A detector returns counts, which pool across clients where F1 does not."""
        if not len(self.rows):
            return 0.0, 0, {}
        outputs, y = self.trainer.predict(parameters, self.x, self.rows), self.y[self.rows]
        counts: dict[str, Scalar] = {}
        if self.training.loss == "binary":
            cells = confusion(y, outputs[:, 0] > 0, 2).ravel().tolist()
            counts = dict(zip(("tn", "fp", "fn", "tp"), cells, strict=True))
        return mean_loss(outputs, y, self.training.loss), len(y), counts


def pull_in(config: Mapping[str, Any]) -> float:
    """Return the proximal term that Flower's FedProx asks for, in either API."""
    return float(config.get("proximal-mu", config.get("proximal_mu", 0)))


def _as_trainer(model: Any) -> Trainer:
    if not hasattr(model, "state_dict"):
        trainer: Trainer = model
        return trainer
    from .trainers.torch_trainer import TorchTrainer

    return TorchTrainer(model, str(next(model.parameters()).device))


def _check_class_indices(y: Any, binary: bool) -> None:
    if y.ndim != 1 or y.dtype.kind not in "biuf" or (y < 0).any() or (y % 1).any() or (binary and (y > 1).any()):
        wanted = "0 or 1 (for more classes, set the loss to 'multiclass')" if binary else "a class index from 0"
        raise ValueError(f"Each label must be {wanted}.")


def reply(client: NumPyClient, message: Message) -> Message:
    """Answer a train or evaluate message of Flower's current API with any `NumPyClient`."""
    (arrays_key, arrays), *_ = message.content.array_records.items()
    parameters = arrays.to_numpy_ndarrays()
    config: dict[str, Any] = {
        key: value for part in message.content.config_records.values() for key, value in part.items()
    }
    content = RecordDict()
    if message.metadata.message_type.startswith("train"):
        weights, rows, metrics = client.fit(parameters, config)
        encoded = [Array(np.asarray(array)) for array in weights]
        content[arrays_key] = ArrayRecord(dict(zip(arrays, encoded, strict=True)))
    else:
        loss, rows, metrics = client.evaluate(parameters, config)
        metrics = {**metrics, "loss": loss}
    numbers: dict[str, Any] = {
        name: np.asarray(value).item()
        for name, value in metrics.items()
        if isinstance(value, Real) and not isinstance(value, bool)
    }
    content["metrics"] = MetricRecord({**numbers, "num-examples": rows})
    return Message(content, reply_to=message)
