"""Rewrites a traced step's small matrix products as loops, since a call to BLAS costs more than their arithmetic."""

from typing import Any

import torch
from torch import Tensor
from torch._inductor.inductor_prims import force_stride_order
from torch._prims_common import make_contiguous_strides_for
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

aten = torch.ops.aten

_MOST_TERMS = 1 << 22
"""Larger products are left to BLAS."""
_FEWEST_TERMS_TO_TILE, _TILES = 30_000, (4, 3, 2, 1)
_LONGEST_SUM, _LONGEST_PART = 128, 48
_LANES = 16


def with_small_products_as_loops(step: GraphModule, examples: list[Tensor]) -> GraphModule:
    """Return the same step for the compiler. This runs it once."""
    _join_summed_products(step.graph)
    step.graph.eliminate_dead_code()
    step.recompile()
    product = _Loops().product
    rewrites: dict[Any, Any] = {aten.mm.default: product, aten.addmm.default: _biased_product}
    rewritten: GraphModule = make_fx(step, rewrites)(*examples)
    for node in rewritten.graph.nodes:
        node.meta.clear()  # the compiler works the shapes out again, and refuses those of another trace
    return rewritten


def _biased_product(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    return bias + left.mm(right) if beta == alpha == 1 else NotImplemented


class _Loops:
    def __init__(self) -> None:
        self._by_rows: dict[Any, tuple[Tensor, Tensor]] = {}

    def product(self, left: Tensor, right: Tensor) -> Any:
        """The compiler runs its vectors along the result's rows, so that is how `right` has to lie."""
        (rows, depth), columns = left.shape, right.shape[1]
        terms = rows * depth * columns
        if not 0 < terms <= _MOST_TERMS:
            return NotImplemented
        if columns > 1 and columns * _vectors(rows) < rows * _vectors(columns):
            return self.product(right.t(), left.t()).t().contiguous()
        # A long sum is taken in parts that stay in the first cache.
        part = depth if depth <= _LONGEST_SUM else max(n for n in range(1, _LONGEST_PART + 1) if depth % n == 0)
        part = part if part >= _LANES else depth
        lefts = force_stride_order(left, left.stride()).unflatten(1, (-1, part)).transpose(0, 1)
        rights = self._laid_by_rows(right).unflatten(0, (-1, part))
        # The compiler fuses these sums into one loop, in which none waits for its own last term.
        tiles = next(n for n in _TILES if rows % n == 0) if terms >= _FEWEST_TERMS_TO_TILE else 1
        sums = _stored(torch.cat([(tile[..., None] * rights[:, None]).sum(2) for tile in lefts.chunk(tiles, 1)], 1))
        return sums[0] if part == depth else _stored(sums.sum(0))

    def _laid_by_rows(self, matrix: Tensor) -> Tensor:
        """A recurrent weight is transposed once, and not at each time step."""
        key = (matrix.data_ptr(), matrix.shape, matrix.stride(), matrix._version)
        if key not in self._by_rows:
            self._by_rows[key] = (matrix, _stored(matrix))  # the first keeps its address from being used again
        return self._by_rows[key][1]


def _vectors(floats: int) -> int:
    return -(-floats // _LANES)


def _stored(values: Tensor) -> Tensor:
    """Have the compiler write these to memory, row by row. It would otherwise work them out within each loop."""
    stored: Tensor = force_stride_order(values, make_contiguous_strides_for(values.shape))
    return stored


def _join_summed_products(graph: Graph) -> None:
    """Turn `a @ b + c @ d + ...` into one product. That is the gradient of a weight that acts at every time step."""
    for node in reversed(list(graph.find_nodes(op="call_function", target=aten.add.Tensor))):
        products = _summed_products(node)
        if not products or len({each.meta["val"].shape for each in (node, *products)}) > 1:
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
