"""Writes a run's encoding, network and threshold as one ONNX graph over the raw columns."""

import io
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from .datasets.encode import FURTHEST_DEVIATIONS, Bins, Categories, Standard
from .datasets.reading.cells import BOOLEANS, MISSING_WORDS
from .errors import SettingsError
from .folder import refuse_unwritable, write_files
from .model import Model
from .strategies.fusion import HIGH, LOW, REACH, ROWS, local_models

OPSET, IR_VERSION = 20, 9  # the first with RegexFullMatch


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.inputs: list[Any] = []

    def __call__(self, operator: str, *operands: Any, **attributes: Any) -> str:
        """Add a node. An operand is the name of a value, or a constant; a Python float is a double."""
        names = [operand if isinstance(operand, str) else self._constant(operand) for operand in operands]
        self.nodes.append(helper.make_node(operator, names, [f"/{operator}{len(self.nodes)}"], **attributes))
        return str(self.nodes[-1].output[0])

    def _constant(self, value: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"/constant{len(self.constants)}"))
        return str(self.constants[-1].name)

    def column(self, name: str, kind: int) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, kind, ["rows"]))
        return self("Unsqueeze", name, [1])

    def double(self, value: str) -> str:
        return self("Cast", value, to=TensorProto.DOUBLE)

    def single(self, value: str) -> str:
        return self("Cast", value, to=TensorProto.FLOAT)

    def is_any(self, cells: str, words: Iterable[str]) -> str:
        """Match words in any letter case and spacing, as the reader does."""
        options = (r"[\s\p{Z}]+".join(map(re.escape, word.split())) for word in sorted(words))
        return self("RegexFullMatch", cells, pattern=rf"(?i)[\s\p{{Z}}]*(?:{'|'.join(options)})[\s\p{{Z}}]*")


def _number(graph: _Graph, name: str, worded: bool) -> str:
    if not worded:
        value = graph.column(name, TensorProto.DOUBLE)
        return graph("Where", graph("IsInf", value), np.nan, value)
    cells = graph.column(name, TensorProto.STRING)
    false, true = (
        graph.is_any(cells, [digit, f"{digit}.0", *(word for word, value in BOOLEANS.items() if value == digit)])
        for digit in "01"
    )
    return graph("Where", true, 1.0, graph("Where", false, 0.0, np.nan))


def _encode_number(graph: _Graph, feature: Standard | Bins, value: str) -> list[str]:
    missing = graph("IsNaN", value)
    if isinstance(feature, Bins):
        place = graph("Floor", graph("Clip", graph("Div", value, float(feature.size)), 0.0, feature.width - 1.0))
        return [
            graph.double(graph("Equal", graph("Where", missing, -1.0, place), np.arange(feature.width, dtype=float)))
        ]
    value = graph("Where", missing, feature.mean, value)
    inputs = [
        graph(
            "Clip",
            graph("Div", graph("Sub", value, feature.mean), feature.scale),
            -FURTHEST_DEVIATIONS,
            FURTHEST_DEVIATIONS,
        )
    ]
    if knots := feature.knots:
        passed = graph("Clip", graph("Div", graph("Sub", value, knots[:-1]), np.diff(knots)), 0.0, 1.0)
        distance = graph("Abs", graph("Sub", graph("ReduceSum", passed, [1]), np.arange(len(knots), dtype=float)))
        inputs.append(graph("Max", graph("Sub", 1.0, distance), 0.0))
    return [*inputs, graph.double(missing)] if feature.flags_missing else inputs


def _dense_layers(graph: _Graph, arrays: list[Any], x: str) -> str:
    for layer in range(0, len(arrays), 2):
        x = graph("Gemm", graph("Relu", x) if layer else x, *arrays[layer : layer + 2], transB=1)
    return x


def _users_module(graph: _Graph, model: Model, arrays: list[Any], x: str) -> str:
    import torch

    module = model.blueprint.build_module().eval()
    file: Any = io.BytesIO()
    module.load_state_dict(dict(zip(module.state_dict(), map(torch.tensor, arrays), strict=True)))
    example = (torch.zeros(2, model.blueprint.widths[0]),)
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                module, example, file, input_names=["x"], dynamic_axes={"x": [0]}, opset_version=OPSET, dynamo=False
            )
    except Exception as error:  # the user's code
        raise SettingsError(f"torch cannot export {model.blueprint.module}: {str(error).splitlines()[0]}") from None
    inner = onnx.compose.add_prefix(onnx.load_from_string(file.getvalue()), f"/module{len(graph.nodes)}/").graph
    graph.nodes += [helper.make_node("Identity", [x], [inner.input[0].name]), *inner.node]
    graph.constants += inner.initializer
    return graph("Reshape", inner.output[0].name, [-1, model.blueprint.widths[-1]])


def _network(graph: _Graph, model: Model, x: str, numbers: dict[int, str]) -> str:
    def run(arrays: list[Any]) -> str:
        return _users_module(graph, model, arrays, x) if model.blueprint.module else _dense_layers(graph, arrays, x)

    weights = model.weights
    if not (models := local_models(weights)):
        return run(list(weights.values()))
    logits = graph(
        "Add", graph.double(graph("Mul", graph("Slice", x, [0], [1], [1]), np.float32(0))), np.log(weights[ROWS])
    )
    for index, value in numbers.items():
        outside = graph(
            "Max", graph("Sub", weights[LOW][:, index], value), graph("Sub", value, weights[HIGH][:, index]), 0.0
        )
        outside = graph("Div", graph("Where", graph("IsNaN", value), 0.0, outside), weights[REACH][index])
        logits = graph("Sub", logits, graph("Mul", outside, outside))
    shares = graph.single(graph("Softmax", logits, axis=1))
    return graph(
        "Sum",
        *(graph("Mul", graph("Gather", shares, [index], axis=1), run(arrays)) for index, arrays in enumerate(models)),
    )


def _decisions(graph: _Graph, model: Model, x: str, outputs: str) -> dict[str, tuple[str, int]]:
    blueprint, labels = model.blueprint, np.array(model.blueprint.target.classes, object)
    if blueprint.target.kind == "multiclass":
        chosen, score = (
            graph("ArgMax", outputs, axis=1, keepdims=0),
            graph("ReduceMax", graph("Softmax", outputs, axis=1), [1], keepdims=0),
        )
    elif blueprint.autoencoder:
        errors = graph("Sub", outputs, x)
        score = graph("ReduceMean", graph("Mul", errors, errors), [1], keepdims=0)
    else:
        score = graph("Squeeze", outputs, [1])
    if blueprint.target.kind == "regression":
        return {
            "prediction": (
                graph("Add", graph("Mul", graph.double(score), blueprint.spread), blueprint.centre),
                TensorProto.DOUBLE,
            )
        }
    if blueprint.target.kind == "binary":
        chosen = graph("Cast", graph("Greater", score, np.float32(model.threshold)), to=TensorProto.INT64)
    return {"prediction": (graph("Gather", labels, chosen), TensorProto.STRING), "score": (score, TensorProto.FLOAT)}


def to_onnx(model: Model) -> onnx.ModelProto:
    graph, encoded, numbers = _Graph(), [], {}
    for index, feature in enumerate(model.blueprint.encoder.features):
        if isinstance(feature, Categories):
            cells = graph.column(feature.name, TensorProto.STRING)
            encoded += [
                graph.double(graph.is_any(cells, [level] if level else MISSING_WORDS)) for level in feature.levels
            ]
        else:
            numbers[index] = _number(graph, feature.name, feature.name in model.blueprint.worded)
            encoded += _encode_number(graph, feature, numbers[index])
    x, outputs = graph.single(graph("Concat", *encoded, axis=1)), []
    for name, (value, kind) in _decisions(graph, model, x, _network(graph, model, x, numbers)).items():
        while name in (each.name for each in graph.inputs):
            name += "_"
        graph.nodes.append(helper.make_node("Identity", [value], [name]))
        outputs.append(helper.make_tensor_value_info(name, kind, ["rows"]))
    whole = helper.make_graph(graph.nodes, "flwr-iot", graph.inputs, outputs, graph.constants)
    return helper.make_model(
        whole, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION, producer_name="flwr-iot"
    )


def export(run: str | Path, out: str | Path | None = None) -> Path:
    """Write the run's model to `out`, by default `model.onnx` in its folder, and return that path."""
    model, path = Model.load(run), Path(run, "model.onnx") if out is None else Path(out)
    if path.is_dir() or (path.exists() and path.suffix != ".onnx"):
        raise SettingsError(f"{path} exists and is not an ONNX file. Name another --out.")
    refuse_unwritable(path)
    write_files(path.parent, {path.name: to_onnx(model).SerializeToString()})
    return path
