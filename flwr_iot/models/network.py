"""The built-in family: a fully connected ReLU network."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..clients.network import initial_weights, weight_names
from ..clients.trainers.choice import trainer_for
from ..clients.training import Trainer
from ..strategies.updates import Weights
from .c_source import CELL_BYTES, CForm, floats
from .family import Trainable

if TYPE_CHECKING:
    from .onnx_nodes import Graph

_LAYER_BYTES = 100  # of code, at most


class Network(Trainable):
    name = "network"

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        return dict(zip(weight_names(self.widths), initial_weights(self.widths, rng), strict=True))

    def trainer(self, name: str = "auto", device: str = "cpu", expected_steps: int = 0) -> Trainer:
        return trainer_for(None, self.widths, name, device, expected_steps)

    def onnx_form(self, graph: "Graph", weights: Weights, x: str, numbers: dict[int, str]) -> str:
        arrays = list(weights.values())
        for layer in range(0, len(arrays), 2):
            x = graph("Gemm", graph("Relu", x) if layer else x, *arrays[layer : layer + 2], transB=1)
        return x

    def c_members(self, models: Sequence[Weights]) -> CForm:
        parts = []
        for arrays in (list(model.values()) for model in models):
            for matrix, biases in zip(arrays[::2], arrays[1::2], strict=True):
                parts += [biases, matrix.T.ravel()]
        weights, widths = floats(np.concatenate(parts).tolist()), self.widths
        # Hidden layers take turns in two buffers.
        buffers = [max(widths[first:-1:2]) for first in (1, 2) if widths[first:-1]]
        return CForm().followed_by(
            _C_MEMBERS, flash=_LAYER_BYTES * (len(widths) - 1), stack=CELL_BYTES * sum(buffers),
            weights=weights, size=len(weights) // len(models), widths=widths, buffers=buffers,
        )  # fmt: skip


class Correction(Network):
    """It corrects a sound guess, so it starts with outputs of zero."""

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        weights = super().initial_weights(rng)
        return weights | {name: np.zeros_like(weights[name]) for name in list(weights)[-2:]}


_C_MEMBERS = """
static const float model_weights[] = {{ weights.rows | listed }};

/* A layer is its biases, and then each input's weights, so that an input of 0 is skipped in one step. */
static inline void model_layer(const float **next, const float *in, int ins, int relu, float *out, int outs) {
    const float *weights = *next;
    for (int j = 0; j < outs; j++) out[j] = weights[j];
    weights += outs;
    for (int i = 0; i < ins; i++, weights += outs) {
        const float value = in[i];
        if (value > 0.0f || (value < 0.0f && !relu))
            for (int j = 0; j < outs; j++) out[j] += value * weights[j];
    }
    *next = weights;
}

static inline void model_member(int32_t index, const float *x, float *outputs) {
    const float *next = model_weights + index * {{ size }};
{% for size in buffers %}
    float hidden{{ loop.index0 }}[{{ size }}];
{% endfor %}
{% for outs in widths[1:] %}
    {% set ins, relu = widths[loop.index0], (not loop.first) | int %}
    {% set source = "x" if loop.first else "hidden%d" % (loop.index % 2) %}
    {% set target = "outputs" if loop.last else "hidden%d" % (loop.index0 % 2) %}
    model_layer(&next, {{ source }}, {{ ins }}, {{ relu }}, {{ target }}, {{ outs }});
{% endfor %}
}
"""
