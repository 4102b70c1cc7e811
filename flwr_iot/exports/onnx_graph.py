"""Writes a model's encoding, history, network and threshold as one ONNX graph over the raw columns."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx

from ..errors import require
from ..models.model import Model
from ..models.onnx_nodes import DOUBLE, FLOAT, INTEGER, IR_VERSION, STRING, Graph, State
from .alarm_rule import onnx_debounced
from .onnx_encoding import encode
from .onnx_history import running_means, windows
from .onnx_status import status
from .sources import target_units

_PRODUCER = "flwr-iot"
_MOST_BYTES = 2_000_000_000  # protobuf holds no more than 2 GiB


def render(model: Model, name: str) -> tuple[bytes, list[str]]:
    blueprint, history = model.blueprint, model.blueprint.history
    size = sum(array.nbytes for array in model.weights.values())
    require(size < _MOST_BYTES, f"The weights take {size:,} bytes, which is more than an ONNX file can hold.")
    graph = Graph([column.name for column in blueprint.table.columns])
    state = State(graph)
    encoded = encode(graph, state, blueprint)
    past = running_means(graph, state, history, encoded.deviations) if history and not blueprint.module else []
    x = graph("Concat", *encoded.inputs, *past, axis=1)
    if history and blueprint.module:
        x = windows(graph, state, x, history.window, blueprint.encoder.width)
    x = graph.single(x)
    outputs = model.family.onnx_form(graph, model.weights, x, encoded.numbers)
    _HEADS[blueprint.task.head](_Head(graph, state, model, x, outputs))
    statuses = status(graph, state, model, encoded, x)
    state.declare()
    graph.output("status", statuses, STRING)
    whole = graph.model(_PRODUCER)
    facts = {"threshold": model.threshold} if blueprint.task.raises_alarms else {}
    facts |= {"pause": history.pause} if history else {}
    onnx.helper.set_model_props(whole, {key: str(value) for key, value in facts.items()})
    return whole.SerializeToString(), []


def footnote(text: str) -> bytes:
    """Protobuf reads two messages, one after the other, as one."""
    return bytes(onnx.ModelProto(doc_string=text).SerializeToString())


def names_us_as_producer(content: bytes) -> bool:
    return content.startswith(onnx.ModelProto(ir_version=IR_VERSION, producer_name=_PRODUCER).SerializeToString())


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
        alarming = onnx_debounced(self.graph, self.state, above, self.model.debounce)
        self._label(self.graph.cast(alarming, INTEGER), score)

    def _label(self, chosen: str, score: str) -> None:
        labels = np.array(self.model.blueprint.labels, object)
        self.graph.output("prediction", self.graph("Gather", labels, chosen), STRING)
        self.graph.output("score", score, FLOAT)


_HEADS: dict[str, Callable[[_Head], None]] = {
    each.__name__: each for each in (_Head.logit, _Head.reconstruction, _Head.distance, _Head.softmax, _Head.value)
}
