"""The network's shape, and how to run it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import plugins
from ..algorithms.fusion import REACH, fusion_shares
from ..algorithms.mixture import local_models
from ..clients.network import initial_weights, mlp, weight_names
from ..clients.training import Rows, Trainer, mean_outputs
from ..strategies.updates import Weights
from ..tasks import Task, Units

_OUTPUTS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Network:
    widths: tuple[int, ...]
    module: str | None = None
    """The user's factory, which replaces the built-in network."""

    def build_module(self) -> Any:
        return plugins.load(self.module)(self.widths[0], self.widths[-1]) if self.module else mlp(self.widths)

    def trainer(self, name: str = "fused", device: str = "cpu") -> Trainer:
        """By default, the one that predicts: the built-in network always runs fused, whichever trainer trained it."""
        if name == "fused" and not self.module:
            from ..clients.trainers.fused import FusedTrainer

            return FusedTrainer(self.widths)
        from ..clients.trainers.torch_trainer import TorchTrainer, reproducible

        with reproducible(0):
            if name != "cohort":
                return TorchTrainer(self.build_module(), device)
            from ..clients.trainers.cohort import CohortTrainer

            return CohortTrainer(self.build_module(), device)

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        if not self.module:
            return dict(zip(weight_names(self.widths), initial_weights(self.widths, rng), strict=True))
        from ..clients.trainers.torch_trainer import reproducible

        with reproducible(int(rng.integers(1 << 63))):
            return {key: tensor.cpu().numpy().copy() for key, tensor in self.build_module().state_dict().items()}


def outputs_of(
    trainer: Trainer, weights: Weights, x: Rows, rows: NDArray[Any], values: NDArray[np.float64] | None
) -> NDArray[np.float32]:
    """Run a model on `x[rows]`. A fusion of local models also needs the readings behind `x`."""
    if not (models := local_models(weights)):
        return trainer.predict(list(weights.values()), x, rows)
    if values is None or REACH not in weights:
        return mean_outputs(trainer, models, x, rows)
    shares = fusion_shares(weights, values[rows]).astype(np.float32)
    return np.asarray(sum(shares[:, [index]] * trainer.predict(model, x, rows) for index, model in enumerate(models)))


def scores_of(
    trainer: Trainer,
    task: Task,
    weights: Weights,
    x: Rows,
    rows: NDArray[Any],
    values: NDArray[np.float64] | None,
    units: Units,
) -> NDArray[Any]:
    """Score `x[rows]`, a bounded number at a time."""
    blocks = np.array_split(rows, 1 + len(rows) * x.shape[-1] // _OUTPUTS_AT_ONCE) if task.learns_the_normal else [rows]
    return np.concatenate(
        [task.scores(outputs_of(trainer, weights, x, each, values), x, each, units) for each in blocks]
    )
