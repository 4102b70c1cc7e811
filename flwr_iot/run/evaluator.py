"""Scores models on the server's global test set."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..clients.training import Trainer, TrainRequest
from ..models.module import Module
from ..models.predictor import Predictor, served_by
from ..strategies.updates import Weights
from ..tasks import metrics
from .federation import Federation

_MODULE_ROWS = 1024  # a torch module's bits may depend on the rows in its batch, so those never vary
_GUIDE_ROWS = 2048


@dataclass(frozen=True)
class Evaluation:
    metrics: metrics.Metrics
    loss: float
    threshold: float
    rank: tuple[float, float]
    """Higher is better: the metric that chooses, and then the loss."""


@dataclass
class Validated:
    """A model's outputs on parts of the global test set, by their first block, or its evaluation on the whole."""

    outputs: dict[int, NDArray[np.float32]] = field(default_factory=dict)
    evaluation: Evaluation | None = None

    def merge(self, other: "Validated") -> None:
        self.outputs |= other.outputs
        self.evaluation = self.evaluation or other.evaluation


class Evaluator:
    def __init__(self, federation: Federation, trainer: Trainer | None = None) -> None:
        self.federation, self.rows, self._trainer = federation, federation.validation, trainer
        self.y, self._targets = federation.y[self.rows], federation.targets[self.rows]
        self._block_rows = _MODULE_ROWS if isinstance(federation.network, Module) or trainer else 1

    @cached_property
    def trainer(self) -> Trainer:
        return self._trainer or self.federation.network.trainer()

    @cached_property
    def _served(self) -> Any:
        return served_by(self.federation.algorithm(self.rank), self.federation.network)

    def served(self, weights: Weights) -> Predictor:
        return Predictor(self._served, weights)

    def parts(self, count: int) -> list[range]:
        """Share the blocks of the global test set out. A part may be empty."""
        blocks = -(-len(self.rows) // self._block_rows)
        return [range(part * blocks // count, (part + 1) * blocks // count) for part in range(count)]

    def outputs(self, weights: Weights, part: range | None = None) -> NDArray[np.float32]:
        return self._outputs(self.served(weights), part)

    def _outputs(self, model: Predictor, part: range | None = None) -> NDArray[np.float32]:
        """Run a model on the global test set, or on one of its `parts`."""
        federation, size = self.federation, self._block_rows
        rows = self.rows if part is None else self.rows[part.start * size : part.stop * size]
        blocks = np.split(rows, range(size, len(rows), size)) if size > 1 else [rows]
        return np.concatenate([model.outputs(federation.x, each, federation.values, self.trainer) for each in blocks])

    def evaluate_model(self, weights: Weights) -> Evaluation:
        return self.evaluate(self.outputs(weights))

    def validate(self, weights: Weights, part: range) -> Validated:
        outputs = self.outputs(weights, part)
        whole = len(outputs) == len(self.rows)
        return Validated(evaluation=self.evaluate(outputs)) if whole else Validated({part.start: outputs})

    def conclude(self, validated: Validated) -> Evaluation:
        outputs = validated.outputs
        return validated.evaluation or self.evaluate(np.concatenate([outputs[first] for first in sorted(outputs)]))

    def evaluate(self, outputs: NDArray[np.float32]) -> Evaluation:
        federation, task, chooser = self.federation, self.federation.task, self.federation.schedule.select_by
        with np.errstate(all="ignore"):
            loss = task.validation_loss(outputs, self._targets, self.y)
        if not math.isfinite(loss) or not np.isfinite(outputs).all():
            return Evaluation({}, math.inf, 0.0, (math.nan, math.nan))
        scores = task.scores(outputs, federation.x, self.rows, federation.units)
        threshold = task.threshold(self.y, scores)
        measured = task.measure(self.y, task.decide(scores, threshold), scores if chooser in metrics.RANKED else None)
        measured["loss"] = loss
        return Evaluation(measured, loss, threshold, (metrics.signed(chooser, measured[chooser] or 0.0), -loss))

    @cached_property
    def _distinct(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Sensors often repeat their readings. Return the rows that differ, and each row's place among them."""
        x = self.federation.x[self.rows]
        prints = x @ np.random.default_rng(0).random(x.shape[1])
        _, firsts, places = np.unique(prints, return_index=True, return_inverse=True)
        return self.rows[np.sort(firsts)], np.argsort(np.argsort(firsts))[places]

    def rank(self, arrays: list[NDArray[Any]]) -> tuple[float, float]:
        """The `score_fn` that a strategy is given."""
        if self._block_rows > 1:
            weights = {str(index): array for index, array in enumerate(arrays)}
            return self.evaluate(self._outputs(Predictor(self.federation.network, weights))).rank
        rows, places = self._distinct
        return self.evaluate(self.trainer.predict(arrays, self.federation.x, rows)[places]).rank

    def guide(self, weights: Weights, rng: np.random.Generator) -> Weights:
        """Train a model for an epoch on some of the global test set, to show bounding which way is forward."""
        own, rows = self.federation, self.rows[self.federation.task.trains_on(self.y)]
        if not len(rows) or not own.task.can_choose_on(self.y):
            return weights
        rows, training = rng.permutation(rows)[:_GUIDE_ROWS], replace(own.local.training, epochs=1)
        request = TrainRequest(list(weights.values()), own.x, own.targets, rows, training, int(rng.integers(1 << 63)))
        return dict(zip(weights, self.trainer.train([request])[0].weights, strict=True))

    def scores(self, model: Predictor, rows: NDArray[Any]) -> NDArray[Any]:
        own = self.federation
        return model.scores(own.task, own.x, rows, own.values, own.units, self.trainer)
