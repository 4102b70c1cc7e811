"""Puts a user's torch module into an ONNX graph."""

import io
import warnings
from typing import Any

import onnx
from onnx import helper

from ..errors import SettingsError, require
from ..models.blueprint import Blueprint
from .onnx_nodes import FLOAT, OPSET, Graph


def users_module(graph: Graph, blueprint: Blueprint, arrays: list[Any], x: str) -> str:
    import torch

    earlier = (blueprint.history.window + 1,) if blueprint.history else ()
    noise = torch.Generator().manual_seed(0)
    example, other = (torch.randn(rows, *earlier, blueprint.widths[0], generator=noise) for rows in (2, 7))
    file: Any = io.BytesIO()
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            module = blueprint.network.build_module().eval()
            module.load_state_dict(dict(zip(module.state_dict(), map(torch.tensor, arrays), strict=True)))
            torch.onnx.export(
                module, (example,), file, input_names=["x"], dynamic_axes={"x": [0]}, opset_version=OPSET, dynamo=False
            )
            expected, trace = module(other), torch.jit.trace(module, example, check_trace=False)
    except SettingsError:
        raise
    except Exception as error:  # the user's code
        reason = str(error).strip().partition("\n")[0]
        raise SettingsError(f"torch cannot export {blueprint.module}: {type(error).__name__}: {reason}") from None
    try:
        torch.testing.assert_close(trace(other), expected, rtol=1e-3, atol=1e-4)
    except (AssertionError, RuntimeError):
        trace = None
    require(
        trace is not None,
        f"torch cannot export {blueprint.module}: what it records on some rows does not hold for others. "
        "Use x.shape[0] for len(x), and torch.where for an `if` on a tensor.",
    )
    inner = onnx.compose.add_prefix(onnx.load_from_string(file.getvalue()), graph.new_name("module") + "/").graph
    # One more row, since ONNX Runtime's recurrent layers end the process on an empty batch.
    padded = graph("Concat", x, example[:1].numpy(), axis=0)
    graph.nodes += [helper.make_node("Identity", [padded], [each.name]) for each in inner.input] + list(inner.node)
    graph.constants += inner.initializer
    return graph.cut(graph("Reshape", graph.cast(inner.output[0].name, FLOAT), [-1, blueprint.widths[-1]]), 0, -1)
