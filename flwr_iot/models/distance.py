"""The family of a detector without labels that one device keeps in a fleet of networks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..clients.training import Rows, Trainer, dense
from ..datasets.streams import Indices
from ..strategies.updates import Weights
from .c_source import CELL_BYTES, CForm, FeatureSource
from .family import Family, Outputs, Trainable
from .linear import Linear

if TYPE_CHECKING:
    from .onnx_nodes import Graph

ALARMS_AT = 10.0
"""The mean square at which the output passes 0, as a network's logit does."""
_CODE_BYTES = 100


@dataclass(frozen=True)
class DistanceLogit(Family):
    """A matrix and its biases give a row's deviations from the normal. Their mean square stands in for a logit."""

    name = "distance"

    trained: Trainable

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        return Linear((self.trained.widths[0], 1)).initial_weights(rng)

    def outputs(
        self, weights: Weights, x: Rows, rows: Indices, values: Any = None, trainer: Trainer | None = None
    ) -> Outputs:
        matrix, biases = weights.values()
        deviations = np.einsum("ri,di->rd", dense(x[rows]), matrix) + biases  # BLAS's bits depend on the other rows
        return np.asarray(np.square(deviations).mean(axis=1, keepdims=True) - ALARMS_AT, np.float32)

    def onnx_form(self, graph: "Graph", weights: Weights, x: str, numbers: dict[int, str]) -> str:
        matrix, biases = weights.values()
        deviations = graph("Gemm", x, matrix, biases, transB=1)
        mean = np.full((len(biases), 1), 1 / len(biases), np.float32)
        return graph("Gemm", graph("Mul", deviations, deviations), mean, np.full(1, -ALARMS_AT, np.float32))

    def c_form(self, weights: Weights, sources: Sequence[FeatureSource]) -> CForm:
        count, inputs = next(iter(weights.values())).shape
        layer = Linear((inputs, count)).c_members([weights])
        return layer.followed_by(_C_OUTPUTS, flash=_CODE_BYTES, stack=CELL_BYTES * count, count=count, level=ALARMS_AT)


_C_OUTPUTS = """
static inline void model_outputs(const float *row, const float *x, float *outputs) {
    float deviations[{{ count }}], sum = 0.0f;
    (void)row;
    model_member(0, x, deviations);
    for (int j = 0; j < {{ count }}; j++) sum += deviations[j] * deviations[j];
    outputs[0] = sum / {{ count | real }} - {{ level | real }};
}
"""
