"""The ONNX nodes that look back along a device's rows: running means and raw windows."""

from itertools import pairwise

import numpy as np

from ..datasets.history import FAINT, MEANS, YOUTH, History
from ..models.onnx_nodes import Graph, State
from .onnx_encoding import within


def running_means(graph: Graph, state: State, history: History, deviations: list[str]) -> list[str]:
    """Return the columns that `History` describes."""
    joined, fresh = graph("Concat", *deviations, axis=1), history.fresh(len(deviations))
    z, present = within(graph, joined, history.limit), graph.cast(graph("Not", graph("IsNaN", joined)))

    def running(towards: str, rate: float, slot: int) -> str:
        def follow(before: str, step: str) -> str:
            return graph("Add", graph("Mul", before, 1 - rate), step)

        start = graph("Add", state.take(shape := [len(deviations)]), fresh[slot])
        totals = graph.recurrence(follow, start, shape, graph("Mul", towards, rate))
        state.keep(graph("Sub", graph.cut(totals, -1), fresh[slot]))
        return graph.cut(totals, 0, -1)

    rates = list(enumerate(history.rates))
    sums = [graph("Add", running(z, rate, slot), graph("Mul", z, FAINT)) for slot, rate in rates]
    weights = [graph("Add", running(present, rate, MEANS + slot), FAINT) for slot, rate in rates]
    means = [graph("Div", total, weight) for total, weight in zip(sums, weights, strict=True)]
    distance = graph("Mul", graph("Abs", graph("Sub", z, means[1])), present)
    spread = graph("Div", running(distance, history.rates[1], 2 * MEANS), weights[1])
    moves = [graph("Mul", graph("Sub", quick, slow), history.gain) for quick, slow in pairwise(means)]
    youth = graph("Mul", graph("Sub", 1 + FAINT, graph("ReduceMax", weights[2], [1])), YOUTH)
    return [means[0], *moves, spread, youth]


def windows(graph: Graph, state: State, x: str, window: int, width: int) -> str:
    """Return what `Windows` gives: each row behind its earlier ones, where a stream's first row fills in."""
    seen, rows = state.take([1]), graph("Squeeze", graph("Shape", x, end=1))
    state.keep(graph("Add", seen, graph.cast(rows)))
    first = graph.cut(graph("Concat", x, np.zeros((1, width)), axis=0), 0, 1)  # a call may bring no row
    joined = graph("Concat", graph("Where", graph("Greater", seen, 0.0), state.take([window, width]), first), x, axis=0)
    state.keep(graph.cut(joined, -window))
    return graph(
        "Gather", joined, graph("Add", graph("Unsqueeze", graph("Range", 0, rows, 1), [1]), np.arange(window + 1))
    )
