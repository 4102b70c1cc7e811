"""A step as a graph of plain operations, which a compiler takes in place of a user's Python."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx

from .losses import Tensors

aten = torch.ops.aten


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
        _join_summed_products(nodes)
        nodes.eliminate_dead_code()
        for node in nodes.nodes:
            node.meta.clear()  # the compiler works the shapes out again, and refuses those of another trace
        inputs = dict(zip(names, nodes.find_nodes(op="placeholder"), strict=True))
        self._names = [name for name, node in inputs.items() if node.users]
        for name in inputs.keys() - self._names:
            nodes.erase_node(inputs[name])
        self.graph.recompile()
        self.examples, self.operations = self.arguments(state), len(nodes.nodes)

    def arguments(self, state: dict[str, Tensors]) -> list[torch.Tensor]:
        return [state[kind][name] for kind, name in self._names]

    def __call__(self, arguments: list[torch.Tensor]) -> Any:
        return self.graph(*arguments)


def _join_summed_products(graph: Graph) -> None:
    """Turn `a @ b + c @ d + ...` into one product. That is the gradient of a weight that acts at every time step."""
    for node in reversed(list(graph.find_nodes(op="call_function", target=aten.add.Tensor))):
        products = _summed_products(node)
        if not products or len({product.meta["val"].shape for product in products}) > 1:
            continue
        lefts, rights = map(list, zip(*(product.args for product in products), strict=True))
        with graph.inserting_before(node):
            call = graph.call_function
            # The left factors are transposed batches, which join best as they lie in memory.
            left = call(aten.t.default, (call(aten.cat.default, ([call(aten.t.default, (each,)) for each in lefts],)),))
            node.replace_all_uses_with(call(aten.mm.default, (left, call(aten.cat.default, (rights,)))))


def _summed_products(node: Any) -> list[Any]:
    """Return the products that add up to `node` and serve nothing else, or none if it has any other term."""
    products = []
    while _is_only(node, aten.add.Tensor) and _is_only(node.args[1], aten.mm.default):
        node, product = node.args
        products.append(product)
    return [node, *products] if products and _is_only(node, aten.mm.default) else []


def _is_only(node: Any, operation: Any) -> bool:
    return isinstance(node, Node) and node.target is operation and not node.kwargs and len(node.users) == 1
