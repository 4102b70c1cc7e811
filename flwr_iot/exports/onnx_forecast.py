"""The ONNX nodes of a forecast's view of its target's past. They follow `Timetable` and `Lags`, step by step."""

from typing import Any, NamedTuple

import numpy as np

from ..datasets import lags as past
from ..datasets.lags import Lags
from ..datasets.timetable import EARLY
from ..models.onnx_nodes import END, INTEGER, Graph, State


class OnnxOutlook(NamedTuple):
    inputs: str
    centre: str
    spread: str


class _Timetable:
    def __init__(self, graph: Graph, state: State, lags: Lags, readings: str, time: str | None) -> None:
        """`readings` and `time` are columns."""
        self.graph, window = graph, lags.window
        begun = graph("Greater", rows_before := state.take([1]), 0.0)
        state.keep(graph("Add", rows_before, graph.cast(graph("Shape", readings, end=1))))

        def take(size: int) -> str:
            return graph("Where", begun, state.take([size]), np.nan)

        advance = graph("Expand", 1.0, graph("Shape", readings))
        if time:
            steps = graph("Floor", graph("Add", graph("Div", time, lags.step), EARLY))
            steps = graph("Concat", graph("Unsqueeze", take(1), [1]), steps, axis=0)
            state.keep(graph.cut(steps, -1))
            advance = graph("Sub", graph.cut(steps, 1), graph.cut(steps, 0, -1))
            advance = graph("Clip", _known_or(graph, advance, 1.0), 0.0, float(window))
        held = graph.recurrence(self._hold, take(2), [2], graph("Concat", readings, advance, axis=1))
        state.keep(graph.cut(held, -1))
        self.now, last = (graph("Slice", held, [1, column], [END, column + 1]) for column in (0, 1))
        self.last = _known_or(graph, last, lags.centre)

        self.place = graph.cast(graph("Add", graph("CumSum", advance, 0), window - 1.0), INTEGER)
        added = graph.cast(graph("ReduceSum", advance, [0], keepdims=0), INTEGER)
        # A row that a later one replaces goes into one spare cell at the end.
        cells = graph("Concat", take(window), graph("Expand", np.nan, graph("Add", added, 1)), axis=0)
        stays = graph("Greater", graph.cut(graph("Concat", advance, [[1.0]], axis=0), 1), 0.0)
        places, values = (graph("Reshape", each, [-1]) for each in (graph("Where", stays, self.place, -1), self.now))
        self.cells = graph("ScatterElements", cells, places, values)
        state.keep(graph.cut(self.cells, -window - 1, -1))

    def _hold(self, held: str, row: str) -> str:
        """Carry the latest step's reading and the last reading on, past a row of a reading and its advance."""
        graph = self.graph
        reading, advance = (graph("Gather", row, [column]) for column in (0, 1))
        is_over = graph("And", graph("Greater", advance, 0.0), [True, False])
        return _known_or(graph, reading, graph("Where", is_over, np.nan, held))

    def before(self, lags: Any) -> str:
        """Less the last reading."""
        graph, flat = self.graph, lags.ravel()
        readings = graph("Where", flat == 0, self.now, graph("Gather", self.cells, graph("Sub", self.place, flat)))
        return graph("Reshape", graph("Sub", readings, self.last), [0, *lags.shape])


def _known_or(graph: Graph, values: str, otherwise: Any) -> str:
    return graph("Where", graph("IsNaN", values), otherwise, values)


def _total(graph: Graph, values: str) -> str:
    """Along the last axis. ONNX Runtime mistakes an axis of -1 in a call with no rows."""
    return graph("MatMul", values, graph("Expand", 1.0, graph("Concat", graph("Shape", values, start=-1), [1], axis=0)))


def _count(graph: Graph, values: str) -> str:
    return _total(graph, graph.cast(graph("Not", graph("IsNaN", values))))


def _mean(graph: Graph, values: str, otherwise: Any, fewest: int = 1) -> str:
    count, total = _count(graph, values), _total(graph, _known_or(graph, values, 0.0))
    return graph("Where", graph("Less", count, float(fewest)), otherwise, graph("Div", total, count))


def _median(graph: Graph, values: str, size: int, otherwise: Any) -> str:
    count = _count(graph, values)
    ordered = graph("TopK", _known_or(graph, values, np.inf), [size], largest=0)
    graph.nodes[-1].output.append(graph.new_name("order"))
    places = graph.cast(graph("Floor", graph("Div", graph("Max", graph("Sub", count, [1.0, 0.0]), 0.0), 2.0)), INTEGER)
    middle = graph("Div", _total(graph, graph("GatherElements", ordered, places, axis=2)), 2.0)
    return graph("Where", graph("Less", count, 1.0), otherwise, middle)


def outlook(graph: Graph, state: State, lags: Lags, readings: str, time: str | None) -> OnnxOutlook:
    table = _Timetable(graph, state, lags, readings, time)

    def apart(one: str, other: str, otherwise: Any, fewest: int = 1) -> str:
        return _mean(graph, graph("Abs", graph("Sub", one, other)), otherwise, fewest)

    def over(one: str, other: str, unit: str) -> str:
        return graph("Div", graph("Sub", one, other), unit)

    def picked(values: str, places: Any) -> str:
        return graph("Gather", values, places, axis=1)

    recent, long, same = map(table.before, (np.arange(past.RECENT), lags.long_lags, lags.same_times))
    level, long_level = _mean(graph, recent, 0.0), _mean(graph, long, 0.0)
    deviation = graph("Add", apart(long, long_level, 0.0), lags.resolution)
    long_change = graph("Add", apart(long, table.before(lags.long_lags + 1), deviation), lags.resolution)
    change = apart(graph.cut(recent, 1, axis=1), graph.cut(recent, 0, -1, axis=1), long_change)
    change = graph("Add", graph("Mul", change, past.LATELY), graph("Mul", long_change, 1 - past.LATELY))

    usual = _median(graph, same, lags.cycles, 0.0)
    scatter = graph("Squeeze", apart(same, usual, graph("Unsqueeze", deviation, [2]), past.FEWEST_CYCLES), [2])
    spread = graph("Add", graph("Sqrt", graph("Mul", scatter, change)), graph("Mul", long_change, past.LEAST_SPREAD))
    slices = [np.arange(lags.cycles)[slice(*cycles)] for cycles in past.MEDIANS[1:]]
    medians = [usual, *(_median(graph, graph("Gather", same, each, axis=2), len(each), usual) for each in slices)]
    medians = [graph("Squeeze", each, [2]) for each in medians]
    usual_now, phase = picked(medians[past.USUAL], [0]), 1 + np.arange(lags.horizon) % lags.cycle
    unusual = graph("Neg", graph("Div", usual_now, picked(spread, [0])))
    rules: list[Any] = [picked(each, phase) for each in medians]
    rules += [
        0.0,
        _known_or(graph, picked(recent, [1]), 0.0),
        level,
        long_level,
        graph("Sub", rules[past.USUAL], usual_now),
    ]
    mixed = graph("Sum", *(graph("Mul", rule, by) for rule, by in zip(rules, np.array(lags.mix).T, strict=True)))
    spread = graph("Mul", picked(spread, phase), lags.growth)

    inputs = [
        _known_or(graph, over(recent, level, deviation), 0.0), over(level, long_level, deviation),
        graph("Log", graph("Div", change, long_change)), unusual,
        picked(over(rules[past.USUAL], level, deviation), lags.shown),
        *(picked(over(rules[rule], mixed, graph("Mul", spread, 2.0)), lags.shown) for rule in past.SHOWN_RULES),
    ]  # fmt: skip
    clipped = graph("Clip", graph("Concat", *inputs, axis=1), -past.FURTHEST, past.FURTHEST)
    return OnnxOutlook(clipped, graph("Add", table.last, mixed), spread)
