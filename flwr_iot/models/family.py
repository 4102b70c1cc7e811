"""The contract of a family of models: how one starts, what it outputs, and its ONNX and C forms."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ..clients.training import Rows, Trainer
from ..datasets.streams import Indices
from ..strategies.updates import Weights

if TYPE_CHECKING:  # workers need neither onnx nor jinja
    from .c_source import CForm, FeatureSource
    from .onnx_nodes import Graph

Outputs = NDArray[np.float32]
Values = NDArray[np.float64]


class Family(ABC):
    """A family holds no weights, and pickles. A model is saved as its family's `name` and its named arrays."""

    name: ClassVar[str]

    @abstractmethod
    def initial_weights(self, rng: np.random.Generator) -> Weights:
        """Return a model that has learnt nothing."""

    @abstractmethod
    def outputs(
        self,
        weights: Weights,
        x: Rows,
        rows: Indices,
        values: Values | None = None,
        trainer: Trainer | None = None,
    ) -> Outputs:
        """Run a model on `x[rows]`, on the CPU or with `trainer`. `values` are the readings behind `x`."""

    @abstractmethod
    def onnx_form(self, graph: "Graph", weights: Weights, x: str, numbers: dict[int, str]) -> str:
        """Add the nodes from the inputs `x` to the outputs. `numbers` are the readings, by their feature's place."""

    @abstractmethod
    def c_form(self, weights: Weights, sources: Sequence["FeatureSource"]) -> "CForm":
        """Return C that defines `model_outputs(const float *row, const float *x, float *outputs)`."""


@dataclass(frozen=True)
class Trainable(Family):
    """A family whose weights clients train. Other families are made of its models."""

    widths: tuple[int, ...]
    """From the inputs to the outputs."""

    @abstractmethod
    def trainer(self, name: str = "auto", device: str = "cpu", expected_steps: int = 0) -> Trainer:
        """Return a new trainer, as `trainer_for` picks it. By default, it is the one that predicts."""

    @abstractmethod
    def c_members(self, models: Sequence[Weights]) -> "CForm":
        """Return C that defines `model_member(int32_t index, const float *x, float *outputs)` for several models."""

    @cached_property
    def _predicting(self) -> Trainer:
        return self.trainer()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_predicting"}

    def outputs(
        self,
        weights: Weights,
        x: Rows,
        rows: Indices,
        values: Values | None = None,
        trainer: Trainer | None = None,
    ) -> Outputs:
        return (trainer or self._predicting).predict(list(weights.values()), x, rows)

    def c_form(self, weights: Weights, sources: Sequence["FeatureSource"]) -> "CForm":
        return self.c_members([weights]).followed_by(_C_OUTPUTS)


_C_OUTPUTS = """
static inline void model_outputs(const float *row, const float *x, float *outputs) {
    (void)row;
    model_member(0, x, outputs);
}
"""
