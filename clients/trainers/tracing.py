"""A step as a graph of plain operations, which a compiler takes in place of a user's Python."""

from collections.abc import Callable

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from .losses import Tensors


class Traced:
    """`step` as a `graph` over those tensors of its state that it uses. Tracing runs it once."""

    def __init__(self, step: Callable[[dict[str, Tensors]], None], state: dict[str, Tensors]) -> None:
        names = [(kind, name) for kind, tensors in state.items() for name in tensors]

        def on_tensors(*tensors: torch.Tensor) -> tuple[()]:
            given = dict(zip(names, tensors, strict=True))
            step({kind: {name: given[kind, name] for name in state[kind]} for kind in state})
            return ()

        self.graph = make_fx(on_tensors)(*(state[kind][name] for kind, name in names))
        nodes = self.graph.graph
        nodes.eliminate_dead_code()
        inputs = dict(zip(names, nodes.find_nodes(op="placeholder"), strict=True))
        self._names = [name for name, node in inputs.items() if node.users]
        for name in inputs.keys() - self._names:
            nodes.erase_node(inputs[name])
        self.graph.recompile()
        self.examples, self.operations = self.arguments(state), len(nodes.nodes)

    def arguments(self, state: dict[str, Tensors]) -> list[torch.Tensor]:
        return [state[kind][name] for kind, name in self._names]
