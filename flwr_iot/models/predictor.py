"""Weights together with their family, and which family an algorithm's models are of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..clients.training import Rows, Trainer
from ..datasets.streams import Indices
from ..strategies.algorithm import Algorithm, innermost
from ..strategies.updates import Weights
from ..tasks import Task, Units
from .distance import DistanceLogit
from .family import Family, Outputs, Trainable, Values
from .fusion import Fusion
from .mixture import Mixture

FAMILIES: dict[str, Callable[[Trainable], Family]] = {
    family.name: family for family in (Mixture, Fusion, DistanceLogit)
}
"""The families that an algorithm may serve in place of the one that its clients train."""
_CELLS_AT_ONCE = 1 << 22


def family_named(name: str, trained: Trainable) -> Family:
    return trained if name == trained.name else FAMILIES[name](trained)


def served_by(algorithm: Algorithm, trained: Trainable) -> Family:
    """Return the family of an algorithm's `Step.served`, which it names in `serves` if that is another."""
    return family_named(getattr(innermost(algorithm), "serves", "") or trained.name, trained)


@dataclass(frozen=True)
class Predictor:
    family: Family
    weights: Weights

    @classmethod
    def personal(cls, trained: Trainable, own: Weights | list[Weights], like: Weights) -> "Predictor":
        """Take what `client_model` returned, in the order and the types of the global model's arrays."""
        given = own if isinstance(own, list) else [own]
        models = [{key: np.asarray(model[key], array.dtype) for key, array in like.items()} for model in given]
        return cls(trained, models[0]) if len(models) == 1 else cls(Mixture(trained), Mixture.stacked(models))

    def outputs(self, x: Rows, rows: Indices, values: Values | None = None, trainer: Trainer | None = None) -> Outputs:
        return self.family.outputs(self.weights, x, rows, values, trainer)

    def scores(
        self,
        task: Task,
        x: Rows,
        rows: Indices,
        values: Values | None,
        units: Units,
        trainer: Trainer | None = None,
    ) -> NDArray[Any]:
        """Score `x[rows]`, with a bounded number of outputs at a time."""
        width = task.outputs(x.shape[-1], x.shape[-1])
        blocks = np.array_split(rows, 1 + len(rows) * width // _CELLS_AT_ONCE)
        return np.concatenate([task.scores(self.outputs(x, each, values, trainer), x, each, units) for each in blocks])
