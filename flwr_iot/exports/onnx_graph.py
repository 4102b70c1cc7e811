"""Writes a model's encoding, history, network and threshold as one ONNX graph over the raw columns."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx

from ..datasets.scaling import HOUR
from ..errors import require
from ..models.model import Model
from ..models.onnx_nodes import DOUBLE, FLOAT, INTEGER, IR_VERSION, STRING, Graph, State
from .alarm_rule import onnx_debounced
from .onnx_encoding import calendar, encode, usual_at
from .onnx_forecast import OnnxOutlook, outlook
from .onnx_history import running_means, windows
from .onnx_status import status
from .sources import reach_of, target_cycle, target_units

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
    ahead = None
    if blueprint.lags:
        ahead = outlook(graph, state, blueprint.lags, encoded.numbers[blueprint.target_place], encoded.time)
    dates = calendar(graph, encoded.time) if encoded.time and blueprint.calendar else []
    x = graph("Concat", *encoded.inputs, *([ahead.inputs] if ahead else past), *dates, axis=1)
    if history and blueprint.module:
        x = windows(graph, state, x, history.window, blueprint.encoder.width)
    x = graph.single(x)
    outputs = model.family.onnx_form(graph, model.weights, x, encoded.numbers)
    _HEADS[blueprint.task.head](_Head(graph, state, model, x, outputs, encoded.time, ahead))
    statuses = status(graph, state, model, encoded, x)
    state.declare()
    graph.output("status", statuses, STRING)
    whole = graph.model(_PRODUCER)
    facts = {"threshold": model.threshold} if blueprint.task.raises_alarms else {}
    if blueprint.lags:
        facts["step"] = blueprint.lags.step
    elif reach := reach_of(model):
        facts["reach"] = reach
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
    time: str | None
    ahead: OnnxOutlook | None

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
        centre = units.centre
        if (hourly := target_cycle(self.model.blueprint)) is not None:
            usual = usual_at(graph, hourly, graph("Div", self.time, float(HOUR)))
            centre = graph("Add", graph("Squeeze", usual, [1]), centre)
        graph.output("prediction", graph("Add", graph("Mul", learnt, units.spread), centre), DOUBLE)

    def forecast(self) -> None:
        graph, ahead, lags = self.graph, self.ahead, self.model.blueprint.lags
        assert ahead is not None
        assert lags is not None
        learnt = graph("Add", graph("Mul", graph.cast(self.outputs), ahead.spread), ahead.centre)
        prediction, half = graph("Max", learnt, lags.lowest), graph("Mul", ahead.spread, self.model.threshold)
        low, high = graph("Max", graph("Sub", prediction, half), lags.lowest), graph("Add", prediction, half)
        for name, value in {"prediction": prediction, "low": low, "high": high}.items():
            graph.output(name, value, DOUBLE, "rows", lags.horizon)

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
    each.__name__: each
    for each in (_Head.logit, _Head.reconstruction, _Head.distance, _Head.softmax, _Head.value, _Head.forecast)
}
