"""The family whose outputs are the mean of several models' outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..algorithms.fusion import LOCAL
from ..clients.training import Rows, Trainer
from ..datasets.streams import Indices
from ..strategies.updates import Weights, split_off
from .c_source import CELL_BYTES, CForm, FeatureSource
from .family import Family, Outputs, Trainable, Values

if TYPE_CHECKING:
    from .onnx_nodes import Graph

_CODE_BYTES = 150


@dataclass(frozen=True)
class Mixture(Family):
    """Its weights are its members' arrays, stacked."""

    name = "mixture"

    member: Trainable

    @staticmethod
    def stacked(models: Sequence[Weights]) -> Weights:
        return {LOCAL + key: np.stack([model[key] for model in models]) for key in models[0]}

    @staticmethod
    def members(weights: Weights) -> list[Weights]:
        stacks = split_off(weights, LOCAL)[0]
        count = len(next(iter(stacks.values())))
        return [{key: np.asarray(stack[member]) for key, stack in stacks.items()} for member in range(count)]

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        return self.stacked([self.member.initial_weights(rng)])

    def outputs(
        self,
        weights: Weights,
        x: Rows,
        rows: Indices,
        values: Values | None = None,
        trainer: Trainer | None = None,
    ) -> Outputs:
        models = self.members(weights)
        total = sum(self.member.outputs(model, x, rows, values, trainer) for model in models)
        return np.asarray(total / len(models), np.float32)

    def onnx_form(self, graph: "Graph", weights: Weights, x: str, numbers: dict[int, str]) -> str:
        return graph("Mean", *(self.member.onnx_form(graph, model, x, numbers) for model in self.members(weights)))

    def c_form(self, weights: Weights, sources: Sequence[FeatureSource]) -> CForm:
        models = self.members(weights)
        return self.member.c_members(models).followed_by(
            _C_OUTPUTS, flash=_CODE_BYTES, stack=CELL_BYTES * self.member.widths[-1], count=len(models)
        )


_C_OUTPUTS = """
static inline void model_outputs(const float *row, const float *x, float *outputs) {
    float own[MODEL_OUTPUTS];
    (void)row;
    for (int j = 0; j < MODEL_OUTPUTS; j++) outputs[j] = 0.0f;
    for (int32_t member = 0; member < {{ count }}; member++) {
        model_member(member, x, own);
        for (int j = 0; j < MODEL_OUTPUTS; j++) outputs[j] += own[j] / {{ count | real }};
    }
}
"""
