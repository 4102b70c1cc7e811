"""Writes a model's encoding, history, network and threshold as one ONNX graph over the raw columns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ..algorithms.fusion import HIGH, LOW, REACH
from ..algorithms.mixture import ROWS, local_models
from ..errors import require
from ..models.model import Model
from .onnx_encoding import encode
from .onnx_history import debounced, running_means, windows
from .onnx_module import users_module
from .onnx_nodes import DOUBLE, FLOAT, INTEGER, IR_VERSION, STRING, Graph, State
from .sources import debounce_of, target_units

_PRODUCER = "flwr-iot"
_MOST_BYTES = 2_000_000_000  # protobuf holds no more than 2 GiB


def render(model: Model) -> tuple[bytes, list[str]]:
    blueprint, history = model.blueprint, model.blueprint.history
    size = sum(array.nbytes for array in model.weights.values())
    require(size < _MOST_BYTES, f"The weights take {size:,} bytes, which is more than an ONNX file can hold.")
    graph = Graph([column.name for column in blueprint.table.columns])
    state, encoded = State(graph), encode(graph, blueprint)
    past = running_means(graph, state, history, encoded.deviations) if history and not blueprint.module else []
    x = graph("Concat", *encoded.inputs, *past, axis=1)
    if history and blueprint.module:
        x = windows(graph, state, x, history.window, blueprint.encoder.width)
    x = graph.cast(x, FLOAT)
    _HEADS[blueprint.task.head](_Head(graph, state, model, x, _network(graph, model, x, encoded.numbers)))
    state.declare()
    whole = graph.model(_PRODUCER)
    facts = {"threshold": model.threshold} if blueprint.task.raises_alarms else {}
    facts |= {"pause": history.pause} if history else {}
    onnx.helper.set_model_props(whole, {name: str(value) for name, value in facts.items()})
    return whole.SerializeToString(), []


def footnote(text: str) -> bytes:
    """Protobuf reads two messages, one after the other, as one."""
    return bytes(onnx.ModelProto(doc_string=text).SerializeToString())


def names_us_as_producer(content: bytes) -> bool:
    return content.startswith(onnx.ModelProto(ir_version=IR_VERSION, producer_name=_PRODUCER).SerializeToString())


def _network(graph: Graph, model: Model, x: str, numbers: dict[int, str]) -> str:
    def run(arrays: list[Any]) -> str:
        if model.blueprint.module:
            return users_module(graph, model.blueprint, arrays, x)
        value = x
        for layer in range(0, len(arrays), 2):
            value = graph("Gemm", graph("Relu", value) if layer else value, *arrays[layer : layer + 2], transB=1)
        return value

    weights = model.weights
    if not (models := local_models(weights)):
        return run(list(weights.values()))
    logits = graph("Expand", np.log(weights[ROWS]), graph("Concat", graph("Shape", x, end=1), [1], axis=0))
    for place, value in numbers.items() if REACH in weights else ():
        below, above = graph("Sub", weights[LOW][:, place], value), graph("Sub", value, weights[HIGH][:, place])
        outside = graph("Where", graph("IsNaN", value), 0.0, graph("Max", below, above, 0.0))
        outside = graph("Div", outside, weights[REACH][place])
        logits = graph("Sub", logits, graph("Mul", outside, outside))
    shares = graph.cast(graph("Softmax", logits, axis=1), FLOAT)
    parts = (graph("Mul", graph("Gather", shares, [index], axis=1), run(arrays)) for index, arrays in enumerate(models))
    return graph("Sum", *parts)


@dataclass(frozen=True)
class _Head:
    """The ways from the network's `outputs` to the graph's."""

    graph: Graph
    state: State
    model: Model
    x: str
    outputs: str

    def logit(self) -> None:
        self._alarm(self.graph("Squeeze", self.outputs, [1]))

    def reconstruction(self) -> None:
        self._alarm(self._mean_square(self.graph("Sub", self.outputs, self.x)))

    def distance(self) -> None:
        self._alarm(self._mean_square(self.outputs))

    def softmax(self) -> None:
        chance = self.graph("ReduceMax", self.graph("Softmax", self.outputs, axis=1), [1], keepdims=0)
        self._label(self.graph("ArgMax", self.outputs, axis=1, keepdims=0), chance)

    def value(self) -> None:
        graph, units = self.graph, target_units(self.model.blueprint)
        learnt = graph.cast(graph("Squeeze", self.outputs, [1]))
        graph.output("prediction", graph("Add", graph("Mul", learnt, units.spread), units.centre), DOUBLE)

    def _mean_square(self, errors: str) -> str:
        return self.graph("ReduceMean", self.graph("Mul", errors, errors), [1], keepdims=0)

    def _alarm(self, score: str) -> None:
        above = self.graph("Greater", score, np.float32(self.model.threshold))
        self._label(self.graph.cast(debounced(self.graph, self.state, above, debounce_of(self.model)), INTEGER), score)

    def _label(self, chosen: str, score: str) -> None:
        labels = np.array(self.model.blueprint.labels, object)
        self.graph.output("prediction", self.graph("Gather", labels, chosen), STRING)
        self.graph.output("score", score, FLOAT)


_HEADS: dict[str, Callable[[_Head], None]] = {
    each.__name__: each for each in (_Head.logit, _Head.reconstruction, _Head.distance, _Head.softmax, _Head.value)
}
