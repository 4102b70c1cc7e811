"""A Flower `NumPyClient` that rebalances its rows and then trains."""

import copy
import zlib
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.common import Scalar

from .rebalancing.rebalancer import RawRows, Rebalancer
from .scoring import confusion, mean_loss
from .training import Arrays, Rows, Trainer, Training, epoch_orders

if TYPE_CHECKING:
    import torch


class RebalancingClient(NumPyClient):
    """Trains `model` on `x` and `y`, rebalanced anew each round.

    Args:
        model: Any `torch.nn.Module` that returns raw outputs, or a `Trainer`.
        x: The rows, as an array or a SciPy sparse matrix.
        y: Class indices from 0, or the regression's values.
        sampler: A name from `REBALANCERS`, any imbalanced-learn sampler, or None. Regression never rebalances.
        training: The loss, optimiser, epochs and batch size.
        seed: With `client_id` and the round, decides every random draw.
        raw: The readings behind `x`, for samplers that generate readings.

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
    ) -> None:
        self.trainer = _as_trainer(model)
        self.training = training or Training()
        self.seed, self.client_id = seed, client_id
        # SMOTE would truncate the rows that it makes from integers.
        self.x = x.tocsr().astype(np.float32, copy=False) if hasattr(x, "tocsr") else np.asarray(x, np.float32)
        self.y = np.asarray(y)
        if self.x.shape[0] != len(self.y):
            raise ValueError(f"x has {self.x.shape[0]} rows, but y has {len(self.y)}.")
        classifies = self.training.loss in ("binary", "multiclass")
        if classifies:
            self.y = _class_indices(self.y, self.training.loss == "binary")
        self.rebalancer = Rebalancer(self.x, self.y, sampler if classifies else None, raw)

    def get_parameters(self, config: dict[str, Scalar]) -> Arrays:
        from .trainers.torch_trainer import TorchTrainer

        if not isinstance(self.trainer, TorchTrainer):
            raise TypeError("This trainer holds no weights of its own: give the strategy initial parameters.")
        return self.trainer.weights()

    def fit(self, parameters: Arrays, config: dict[str, Scalar]) -> tuple[Arrays, int, dict[str, Scalar]]:
        if not len(self.y):
            return parameters, 0, {"steps": 0, "rebalancing": 0}
        # Classic strategies send no round number, but their weights differ from round to round.
        moment = config.get("server-round") or zlib.crc32(b"".join(array.tobytes() for array in parameters))
        rng = np.random.default_rng([self.seed, int(moment), self.client_id])
        training = self.training
        if proximal_mu := config.get("proximal-mu", config.get("proximal_mu")):
            training = replace(training, proximal_mu=float(proximal_mu))
        torch_seed = int(rng.integers(1 << 63))
        draw = self.rebalancer.draw(rng)
        orders = epoch_orders(draw.rows, training.epochs, rng)
        weights = self.trainer.train(parameters, draw.x, draw.y, orders, training, torch_seed)
        steps = training.epochs * -(-len(draw.rows) // training.batch_size)
        return weights, len(self.y), {"steps": steps, "rebalancing": int(draw.outcome)}

    def evaluate(self, parameters: Arrays, config: dict[str, Scalar]) -> tuple[float, int, dict[str, Scalar]]:
        """Score the client's own rows. A detector returns counts, which pool across clients where F1 does not."""
        if not len(self.y):
            return 0.0, 0, {}
        outputs = self.trainer.predict(parameters, self.x)
        counts: dict[str, Scalar] = {}
        if self.training.loss == "binary":
            cells = confusion(self.y, outputs[:, 0] > 0, 2).ravel().tolist()
            counts = dict(zip(("tn", "fp", "fn", "tp"), cells, strict=True))
        return mean_loss(outputs, self.y, self.training.loss), len(self.y), counts


def _as_trainer(model: Any) -> Trainer:
    if not hasattr(model, "state_dict"):
        trainer: Trainer = model
        return trainer
    from .trainers.torch_trainer import TorchTrainer

    return TorchTrainer(model, str(next(model.parameters()).device))


def _class_indices(y: Any, binary: bool) -> Any:
    y = y.reshape(len(y)) if y.size == len(y) else y
    if y.ndim != 1 or y.dtype.kind not in "biuf" or (y < 0).any() or (y % 1).any() or (binary and (y > 1).any()):
        wanted = "0 or 1 (for more classes, set the loss to 'multiclass')" if binary else "a class index from 0"
        raise ValueError(f"Each label must be {wanted}.")
    return y.astype(np.int64, copy=False)


_latest: list[tuple[list[bytes], Arrays]] = [([], [])]


def _decode(record: ArrayRecord) -> Arrays:
    """Every client of a process gets the same weights in a round, and comparing them is cheaper than decoding."""
    encoded, (known, arrays) = [array.data for array in record.values()], _latest[0]
    if encoded != known:
        arrays = record.to_numpy_ndarrays()
        _latest[0] = encoded, arrays
    return [array.copy(order="K") for array in arrays]


def _encode(array: Any, received: Array, decoded: Any) -> Array:
    """An array like the one received can reuse its header, which takes longer to write than the data."""
    if (array.dtype, array.shape) != (decoded.dtype, decoded.shape) or not decoded.flags.c_contiguous:
        return Array(np.asarray(array))
    encoded = copy.copy(received)
    encoded.data = b"".join([received.data[: len(received.data) - array.nbytes], np.ascontiguousarray(array).data])
    return encoded


def reply(client: NumPyClient, message: Message) -> Message:
    """Answer a train or evaluate message of Flower's current API with any `NumPyClient`."""
    (arrays_key, arrays), *_ = message.content.array_records.items()
    parameters = _decode(arrays)
    config: dict[str, Any] = {
        key: value for part in message.content.config_records.values() for key, value in part.items()
    }
    content = RecordDict()
    if message.metadata.message_type.startswith("train"):
        weights, rows, metrics = client.fit(parameters, config)
        encoded = [_encode(*each) for each in zip(weights, arrays.values(), parameters, strict=True)]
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
