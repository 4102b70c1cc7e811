"""Recognises a user's module that is the built-in kind of network under other names."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn import functional

_RELUS = (torch.relu, torch.relu_, functional.relu, "relu", "relu_")


class LinearStack(NamedTuple):
    widths: tuple[int, ...]
    flattens: bool
    """Whether it first lays each row, such as a window, out flat."""


def linear_stack(module: nn.Module) -> LinearStack | None:
    """Describe `module` if all that it does is linear layers with a ReLU between each two."""
    if any(part._forward_hooks or part._forward_pre_hooks or part._backward_hooks for part in module.modules()):
        return None
    training, predicting = (_operations(module, mode) for mode in (True, False))
    if not training or training != predicting:
        return None
    flattens = training[0] == "flatten"
    layers, between = training[flattens::2], training[flattens + 1 :: 2]
    if not all(type(layer) is nn.Linear for layer in layers) or between != ["relu"] * (len(layers) - 1) or not layers:
        return None
    # The fused trainer reads a weight and a bias for each layer in turn, and nothing else.
    expected = [array for layer in layers for array in (layer.weight, layer.bias)]
    held = list(module.state_dict(keep_vars=True).values())
    in_order = list(map(id, held)) == list(map(id, expected)) and len(set(map(id, held))) == len(held)
    if not in_order or not all(array.requires_grad and array.dtype == torch.float32 for array in held):
        return None
    if any(first.out_features != second.in_features for first, second in pairwise(layers)):
        return None
    return LinearStack((layers[0].in_features, *(layer.out_features for layer in layers)), flattens)


def _operations(module: nn.Module, training: bool) -> list[Any]:
    """Return what the module does in turn, or nothing unless each operation takes just the result before it."""
    whole, was_training = nn.Sequential(module), module.training  # so that a lone layer is traced as a layer
    try:
        nodes = list(fx.Tracer().trace(whole.train(training)).nodes)
    except Exception:  # a forward pass that depends on its values can raise anything
        return []
    finally:
        module.train(was_training)
    if any(node.all_input_nodes != [before] for before, node in pairwise(nodes)):
        return []
    operations = [_operation(whole, node) for node in nodes[1:-1]]
    while operations and operations[-1] == "squeeze":
        operations.pop()
    return [operation for operation in operations if operation != "nothing"]


def _operation(whole: nn.Module, node: fx.Node) -> Any:
    if node.op == "call_module":
        part = whole.get_submodule(str(node.target))
        if type(part) is nn.Identity or (type(part) is nn.Dropout and not part.p):
            return "nothing"
        if type(part) is nn.Flatten and (part.start_dim, part.end_dim) == (1, -1):
            return "flatten"
        return "relu" if type(part) is nn.ReLU else part
    if node.target in (torch.flatten, "flatten") and (node.args[1:], node.kwargs) in (
        ((1,), {}),
        ((), {"start_dim": 1}),
    ):
        return "flatten"
    if node.target in (torch.squeeze, "squeeze"):
        return "squeeze"
    return "relu" if node.target in _RELUS else None
