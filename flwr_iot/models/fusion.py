"""The family that bounds-aware fusion serves: each local model counts for the readings that it has seen."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..algorithms.fusion import HIGH, LOW, REACH, ROWS
from ..clients.training import Rows, Trainer
from ..datasets.streams import Indices
from ..strategies.updates import Weights
from .c_source import CELL_BYTES, CForm, FeatureSource, divisor, floats, records
from .family import Outputs, Values
from .mixture import Mixture

if TYPE_CHECKING:
    from .onnx_nodes import Graph

_CODE_BYTES = 600


class Fusion(Mixture):
    """A mixture in which a member's share is its rows, discounted by how far outside its bounds the readings are."""

    name = "fusion"

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        no_bounds = {LOW: np.zeros((1, 1)), HIGH: np.zeros((1, 1)), REACH: np.full(1, np.inf), ROWS: np.ones(1)}
        return no_bounds | super().initial_weights(rng)

    @staticmethod
    def shares(weights: Weights, values: Values) -> Values:
        values = np.ascontiguousarray(values)  # the layout would decide the order of the sums
        logits = np.empty((len(values), len(weights[ROWS])))
        for member, (low, high) in enumerate(zip(weights[LOW], weights[HIGH], strict=True)):
            outside = np.fmax(np.maximum(low - values, values - high), 0) / weights[REACH]
            logits[:, member] = np.log(weights[ROWS][member]) - np.square(outside).sum(axis=1)
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))

    def outputs(
        self,
        weights: Weights,
        x: Rows,
        rows: Indices,
        values: Values | None = None,
        trainer: Trainer | None = None,
    ) -> Outputs:
        assert values is not None
        shares = self.shares(weights, values[rows]).astype(np.float32)
        each = (self.member.outputs(model, x, rows, values, trainer) for model in self.members(weights))
        return np.asarray(sum(shares[:, [member]] * outputs for member, outputs in enumerate(each)))

    def onnx_form(self, graph: "Graph", weights: Weights, x: str, numbers: dict[int, str]) -> str:
        logits = graph("Expand", np.log(weights[ROWS]), graph("Concat", graph("Shape", x, end=1), [1], axis=0))
        for place in sorted(numbers.keys() & _bounded(weights)):
            value = numbers[place]
            below, above = graph("Sub", weights[LOW][:, place], value), graph("Sub", value, weights[HIGH][:, place])
            outside = graph("Where", graph("IsNaN", value), 0.0, graph("Max", below, above, 0.0))
            outside = graph("Div", outside, weights[REACH][place])
            logits = graph("Sub", logits, graph("Mul", outside, outside))
        shares, parts = graph.single(graph("Softmax", logits, axis=1)), []
        for member, model in enumerate(self.members(weights)):
            share = graph("Gather", shares, [member], axis=1)
            parts.append(graph("Mul", share, self.member.onnx_form(graph, model, x, numbers)))
        return graph("Sum", *parts)

    def c_form(self, weights: Weights, sources: Sequence[FeatureSource]) -> CForm:
        def edges(low: Values, high: Values, place: int) -> tuple[str, str]:
            return sources[place].raw(low[place]), sources[place].raw(high[place])

        lowest, highest, ranges = weights[LOW].min(axis=0), weights[HIGH].max(axis=0), []
        for place in (bounded := _bounded(weights)):
            reach = divisor(sources[place].units.spread * weights[REACH][place])
            ranges.append((sources[place].reading, reach, *edges(lowest, highest, place)))
        each_member = zip(weights[LOW], weights[HIGH], strict=True)
        bounds = [edges(low, high, place) for low, high in each_member for place in bounded]
        return self.member.c_members(self.members(weights)).followed_by(
            _C_OUTPUTS, flash=_CODE_BYTES, stack=CELL_BYTES * self.member.widths[-1],
            priors=floats(np.log(weights[ROWS])), ranges=records(ranges, 6), bounds=records(bounds, 4),
        )  # fmt: skip


def _bounded(weights: Weights) -> list[int]:
    """Return the places of the readings that ever varied."""
    return np.flatnonzero(np.isfinite(weights[REACH])).tolist()


_C_OUTPUTS = """
static const float model_priors[] = {{ priors.rows | listed }};
{% if ranges %}
typedef struct { int32_t reading; float reach; model_pair low, high; } model_range;
static const model_range model_ranges[] = {{ ranges.rows | listed }};
static const struct { model_pair low, high; } model_bounds[] = {{ bounds.rows | listed }};

static inline model_pair model_nearest(model_pair value, model_pair low, model_pair high) {
    return model_minus(value, low) < 0.0f ? low : model_minus(value, high) > 0.0f ? high : value;
}
{% endif %}

/* Returns the logarithm of a local model's weight: its rows, discounted by how far outside its bounds the row is. */
static inline float model_log_weight(int32_t local, const float *row) {
    float weight = model_priors[local];
{% if ranges %}
    for (int i = 0; i < {{ ranges | length }}; i++) {
        const int32_t own = local * {{ ranges | length }} + i;
        const model_pair value = {row[model_ranges[i].reading], 0.0f};
        if (isnan(value.high)) continue;
        /* The square of the distance beyond all bounds is the same for every model, and would swamp the rest. */
        const model_pair edge = model_nearest(value, model_ranges[i].low, model_ranges[i].high);
        const model_pair bound = model_nearest(edge, model_bounds[own].low, model_bounds[own].high);
        const float reaches = fabsf(model_minus(value, edge)) / model_ranges[i].reach;
        const float beyond = model_within(reaches, 0.0f, 1e30f);
        const float outside = fabsf(model_minus(edge, bound)) / model_ranges[i].reach;
        weight -= outside * (outside + 2.0f * beyond);
    }
{% else %}
    (void)row;
{% endif %}
    return weight;
}

static inline void model_outputs(const float *row, const float *x, float *outputs) {
    float most = -INFINITY, total = 0.0f, own[MODEL_OUTPUTS];
    for (int j = 0; j < MODEL_OUTPUTS; j++) outputs[j] = 0.0f;
    for (int32_t local = 0; local < {{ priors | length }}; local++) {
        /* Weights are taken relative to the greatest so far, so that none overflows. */
        const float weight = model_log_weight(local, row), ratio = expf(-fabsf(weight - most));
        const float kept = weight > most ? ratio : 1.0f, share = weight > most ? 1.0f : ratio;
        model_member(local, x, own);
        for (int j = 0; j < MODEL_OUTPUTS; j++) outputs[j] = kept * outputs[j] + share * own[j];
        total = kept * total + share;
        if (weight > most) most = weight;
    }
    for (int j = 0; j < MODEL_OUTPUTS; j++) outputs[j] /= total;
}
"""
