"""The ONNX nodes that give each row its status, as `models.health` does."""

import numpy as np

from ..models.health import COUNTERS, OK, WARMING_UP, Fault
from ..models.model import FLEET, Model
from ..models.onnx_nodes import INTEGER, Graph, State
from .onnx_encoding import OnnxInputs


def status(graph: Graph, state: State, model: Model, encoded: OnnxInputs, x: str) -> str:
    seen, rows = state.take([1]), graph.cast(graph("Squeeze", graph("Shape", x, end=1)))
    state.keep(graph("Add", seen, rows))
    is_young = graph("Less", graph("Add", seen, graph("Range", 0.0, rows, 1.0)), float(model.warm_up))
    faultless = graph("Where", is_young, np.array(WARMING_UP, object), np.array(OK, object))
    if not encoded.readings:
        return faultless
    faults = _faults(graph, state, model, graph("Concat", *encoded.readings, axis=1))
    names = [feature.name for feature in model.blueprint.encoder.numbers.values()]
    any_fault = graph("Greater", graph("ReduceSum", faults, [1], keepdims=0), 0.0)
    return graph("Where", any_fault, _spelled(graph, faults, names), faultless)


def _faults(graph: Graph, state: State, model: Model, readings: str) -> str:
    habits = model.habits_of(FLEET)

    def count(counters: str, value: str) -> str:
        latest, same, silent = (graph("Gather", counters, [index]) for index in range(COUNTERS))
        missing = graph("IsNaN", value)
        goes_on = graph("Or", graph("Equal", value, latest), missing)
        one_more = graph("Where", missing, graph("Sign", same), 1.0)
        return graph(
            "Concat",
            graph("Where", missing, latest, value),
            graph("Where", goes_on, graph("Add", same, one_more), 1.0),
            graph("Where", missing, graph("Add", silent, 1.0), 0.0),
            axis=0,
        )

    shape = (COUNTERS, len(habits.low))
    counters = graph.recurrence(count, state.take(shape), shape, readings)
    state.keep(graph.cut(counters, -1))
    same, silent = (graph("Gather", graph.cut(counters, 1), index, axis=1) for index in (1, 2))
    outside = graph("Or", graph("Less", readings, habits.low), graph("Greater", readings, habits.high))
    faults = graph("Where", outside, float(Fault.OUT_OF_RANGE), 0.0)
    faults = graph("Where", graph("Greater", same, habits.stuck_after), float(Fault.STUCK), faults)
    return graph("Where", graph("Less", silent, habits.dead_after), faults, float(Fault.DEAD))


def _spelled(graph: Graph, faults: str, names: list[str]) -> str:
    """Give each fault of each sensor its piece of the text, and join a row's pieces two at a time."""
    by_kind = [graph.cast(graph("Equal", faults, float(kind))) for kind in Fault]
    found = graph("Concat", *by_kind, axis=1)
    follows_any = graph("Sign", graph("CumSum", found, 1, exclusive=1))
    follows_its_kind = graph(
        "Concat", *(graph("Sign", graph("CumSum", each, 1, exclusive=1)) for each in by_kind), axis=1
    )
    pieces = [["", f"{kind.word}: {name}", f"; {kind.word}: {name}", f", {name}"] for kind in Fault for name in names]
    form = graph("Mul", found, graph("Sum", follows_any, follows_its_kind, 1.0))
    places = graph("Add", graph.cast(form, INTEGER), 4 * np.arange(len(pieces)))
    width = 1 << (len(pieces) - 1).bit_length()
    places = graph("Pad", places, [0, 0, 0, width - len(pieces)])  # place 0 holds no text
    text = graph("Gather", np.array(pieces, object).ravel(), places)
    while (width := width // 2) > 0:
        text = graph("StringConcat", *(graph("Gather", text, 2 * np.arange(width) + side, axis=1) for side in (0, 1)))
    return graph("Squeeze", text, [1])
