"""Collects the nodes of an ONNX graph, so that they read like a calculation."""

from collections.abc import Callable, Collection, Sequence
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

OPSET, IR_VERSION = 20, 9  # the first with RegexFullMatch
DOUBLE, FLOAT, INTEGER, STRING = TensorProto.DOUBLE, TensorProto.FLOAT, TensorProto.INT64, TensorProto.STRING
END = np.iinfo(np.int64).max


class Graph:
    opset = OPSET

    def __init__(self, features: Collection[str]) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []
        self._features, self._prefix, self._names = features, "/", 0
        while any(name.startswith(self._prefix) for name in features):
            self._prefix += "/"

    def __call__(self, operator: str, *operands: Any, **attributes: Any) -> str:
        """Add a node. An operand is the name of a value, or a constant; a Python float is a double."""
        names = [operand if isinstance(operand, str) else self.constant(operand) for operand in operands]
        self.nodes.append(helper.make_node(operator, names, [result := self.new_name(operator)], **attributes))
        return result

    def new_name(self, stem: str) -> str:
        self._names += 1
        return f"{self._prefix}{stem}{self._names}"

    def public_name(self, name: str) -> str:
        """A feature keeps its own name, so ours gives way."""
        while name in self._features:
            name += "_"
        return name

    def constant(self, value: Any, name: str | None = None) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), name or self.new_name("constant")))
        return str(self.constants[-1].name)

    def input(self, name: str, kind: int, length: int | str = "rows") -> str:
        self.inputs.append(helper.make_tensor_value_info(name, kind, [length]))
        return name

    def output(self, name: str, value: str, kind: int, length: int | str = "rows", *more: int) -> None:
        self.nodes.append(helper.make_node("Identity", [value], [self.public_name(name)]))
        self.outputs.append(helper.make_tensor_value_info(self.public_name(name), kind, [length, *more]))

    def cast(self, value: str, kind: int = DOUBLE) -> str:
        return self("Cast", value, to=kind)

    def single(self, value: str) -> str:
        return self.cast(value, FLOAT)

    def embed(self, serialised: bytes, x: str) -> str:
        """Add another model's nodes, with `x` as their input, and return their first output."""
        inner = onnx.compose.add_prefix(onnx.load_from_string(serialised), self.new_name("module") + "/").graph
        self.nodes += [helper.make_node("Identity", [x], [each.name]) for each in inner.input] + list(inner.node)
        self.constants += inner.initializer
        return str(inner.output[0].name)

    def recurrence(self, step: Callable[[str, str], str], start: str, shape: Sequence[int], rows: str) -> str:
        """Return `start`, and then `step(before, row)` for each row. A row is as long as `start`'s last axis."""
        outer, self.nodes = self.nodes, []
        before, row = self.new_name("before"), self.new_name("row")
        after, shown = step(before, row), self("Identity", before)
        values = [
            helper.make_tensor_value_info(name, DOUBLE, shape[-1:] if name == row else shape)
            for name in (before, row, after, shown)
        ]
        body, self.nodes = helper.make_graph(self.nodes, self.new_name("body"), values[:2], values[2:]), outer
        # One more row shows what the last one left, and spares Scan an empty call.
        padded = self("Concat", rows, np.zeros((1, shape[-1])), axis=0)
        states = self("Scan", start, padded, body=body, num_scan_inputs=1)
        self.nodes[-1].output.insert(0, self.new_name("last"))
        return states

    def cut(self, value: str, start: int, end: int = END, axis: int = 0) -> str:
        return self("Slice", value, [start], [end], [axis])

    def model(self, producer: str) -> onnx.ModelProto:
        graph = helper.make_graph(self.nodes, producer, self.inputs, self.outputs, self.constants)
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name=producer)


class State:
    """All that a device carries from call to call, as one vector that is zero when fresh."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._name, self._size = graph, graph.public_name("state"), 0
        self._kept: list[str] = []

    def take(self, shape: Sequence[int]) -> str:
        """Return one more part of the state. Each `take` needs a `keep`, in the same order."""
        start, self._size = self._size, self._size + prod(shape)
        return self._graph("Reshape", self._graph.cut(self._name, start, self._size), shape)

    def keep(self, value: str) -> None:
        self._kept.append(self._graph("Reshape", value, [-1]))

    def declare(self) -> None:
        """An input that also has a constant is optional."""
        graph = self._graph
        if self._kept:
            graph.constant(np.zeros(self._size), graph.input(self._name, DOUBLE, self._size))
            graph.output("next_state", graph("Concat", *self._kept, axis=0), DOUBLE, self._size)
