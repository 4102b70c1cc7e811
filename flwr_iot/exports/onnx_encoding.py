"""The ONNX nodes from a table's raw columns to the network's inputs. Each value has a row for each row."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ..datasets.dataset import Column
from ..datasets.encode import FURTHEST_DEVIATIONS, Bins, Categories, Standard, Values
from ..datasets.reading.cells import BOOLEANS, MISSING_WORDS, level, word
from ..datasets.reading.codes import given_codes
from ..datasets.scaling import FAR_FROM_ANY_HOUR, HOUR, HOURS
from ..datasets.seasons import DAY, HARMONICS, THURSDAY, WEEKDAYS
from ..models.blueprint import Blueprint
from ..models.onnx_nodes import DOUBLE, INTEGER, STRING, Graph, State
from ..models.totals import CARRIED
from .sources import Cycle, cycle_of, sources_of
from .word_patterns import pattern_for


@dataclass
class OnnxInputs:
    inputs: list[str] = field(default_factory=list)
    numbers: dict[int, str] = field(default_factory=dict)
    """By the feature's place in the encoder, on the device's own scale, and NaN where missing."""
    deviations: list[str] = field(default_factory=list)
    """As `Encoder.deviations` gives them."""
    readings: list[str] = field(default_factory=list)
    """Each of `Encoder.numbers`, in the table's own units."""
    time: str | None = None
    """Where the model cannot do without it."""


def encode(graph: Graph, state: State, blueprint: Blueprint) -> OnnxInputs:
    for column in blueprint.table.columns:
        graph.input(column.name, DOUBLE if column.numeric and not column.worded else STRING)
    encoded, missing = OnnxInputs(), MISSING_WORDS | set(given_codes(blueprint.table.reading.missing)[1])
    if blueprint.calendar or (blueprint.lags and blueprint.lags.step):
        encoded.time = graph("Unsqueeze", graph.input(graph.public_name("time"), DOUBLE), [1])
    sources, standard = sources_of(blueprint), list(blueprint.encoder.standard)
    cells = [graph("Unsqueeze", source.column.name, [1]) for source in sources]
    values = {place: _number(graph, sources[place].column, cells[place]) for place in blueprint.encoder.numbers}
    values |= {place: _steps(graph, state, values[place]) for place in blueprint.totals}
    encoded.readings = list(values.values())
    if cycle := cycle_of(blueprint):
        numbers = graph("Concat", *(values[place] for place in standard), axis=1)
        numbers = _without_cycle(graph, cycle, numbers, encoded.time or _optional_time(graph))
        values |= {place: graph.cut(numbers, own, own + 1, axis=1) for own, place in enumerate(standard)}
    for place, source in enumerate(sources):
        feature = source.feature
        if isinstance(feature, Categories):
            words = (_words(each, missing) for each in feature.levels)
            encoded.inputs += [graph.cast(_is_any(graph, cells[place], each)) for each in words]
            continue
        value = graph("Div", graph("Sub", values[place], source.units.centre), source.units.spread)
        encoded.numbers[place] = value
        if isinstance(feature, Bins):
            encoded.inputs.append(_bins(graph, feature, value))
        else:
            encoded.deviations.append(graph("Div", graph("Sub", value, feature.mean), feature.scale))
            encoded.inputs += _standard(graph, feature, value, encoded.deviations[-1])
    return encoded


def _steps(graph: Graph, state: State, totals: str) -> str:
    """Return what `steps_of` gives."""

    def take(carried: str, total: str) -> str:
        latest, rows = (graph("Gather", carried, index) for index in range(CARRIED))
        held = graph("Concat", latest, graph("Add", rows, graph("Sign", rows)), axis=0)
        after = graph("Where", graph("IsNaN", total), held, graph("Concat", total, [1.0], axis=0))
        return graph("Reshape", after, shape)

    carried = graph.recurrence(take, state.take(shape := (CARRIED, 1)), shape, totals)
    state.keep(graph.cut(carried, -1))
    latest, rows = (graph("Gather", graph.cut(carried, 0, -1), index, axis=1) for index in range(CARRIED))
    grew = graph("And", graph("Greater", rows, 0.0), graph("GreaterOrEqual", totals, latest))
    return graph("Where", grew, graph("Div", graph("Sub", totals, latest), rows), np.nan)


def calendar(graph: Graph, seconds: str) -> list[str]:
    """Return what `seasons.calendar` gives."""
    days = graph("Floor", exact := graph("Div", seconds, float(DAY)))
    angles = graph.single(graph("Mul", graph("Sub", exact, days), 2 * np.pi * np.array(HARMONICS)))
    weekday = graph("Mod", graph("Add", graph.cast(days, INTEGER), THURSDAY), WEEKDAYS)
    parts = graph("Sin", angles), graph("Cos", angles), graph("Equal", weekday, np.arange(WEEKDAYS))
    return list(map(graph.cast, parts))


def _optional_time(graph: Graph) -> str:
    return graph("Unsqueeze", graph.constant([np.nan], graph.input(graph.public_name("time"), DOUBLE, "times")), [1])


def _without_cycle(graph: Graph, cycle: Cycle, numbers: str, seconds: str) -> str:
    """Return what `without_cycles` gives."""
    missing = graph("Or", graph("IsNaN", seconds), graph("IsInf", seconds))
    offsets = graph("Sub", graph("Unsqueeze", graph("Sub", numbers, cycle.means), [1]), cycle.hourly)
    distances = graph("Min", graph("Abs", graph("Div", offsets, cycle.spreads)), FAR_FROM_ANY_HOUR)
    counts = graph("And", graph("Not", graph("IsNaN", offsets)), cycle.hourly.any(axis=0))
    likeliest = graph("ArgMin", graph("ReduceSum", graph("Where", counts, distances, 0.0), [2], keepdims=0), axis=1)
    hours = graph("Where", missing, graph.cast(likeliest), graph("Div", seconds, float(HOUR)))
    return graph("Sub", numbers, usual_at(graph, cycle.hourly, hours))


def usual_at(graph: Graph, hourly: Values, hours: str) -> str:
    passed, hour = graph("Sub", hours, graph("Floor", hours)), graph.cast(graph("Floor", hours), INTEGER)
    before, after = (
        graph("Gather", hourly, graph("Squeeze", graph("Mod", graph("Add", hour, later), HOURS), [1]))
        for later in (0, 1)
    )
    return graph("Add", before, graph("Mul", passed, graph("Sub", after, before)))


def within(graph: Graph, deviations: str, limit: float) -> str:
    """Hold deviations within a limit, with 0 for a missing one."""
    return graph("Clip", graph("Where", graph("IsNaN", deviations), 0.0, deviations), -limit, limit)


def _words(known: str, missing: Iterable[str]) -> Iterable[str]:
    """A stored model may list `3.0` beside `3`, and then no cell is the former."""
    if not known:
        return missing
    return [known] if level(known) == word(known) else []


def _is_any(graph: Graph, cells: str, words: Iterable[str]) -> str:
    return graph("RegexFullMatch", cells, pattern=pattern_for(words))


def _number(graph: Graph, column: Column, cells: str) -> str:
    if column.worded:
        false, true = (
            _is_any(graph, cells, [digit, *(text for text, value in BOOLEANS.items() if value == digit)])
            for digit in "01"
        )
        return graph("Where", true, 1.0, graph("Where", false, 0.0, np.nan))
    with np.errstate(over="ignore"):  # a code also counts in single precision, as in `is_code`
        codes = np.unique([*column.missing, *np.array(column.missing, np.float32)])
    missing = graph("IsInf", cells)
    for code in codes:
        missing = graph("Or", missing, graph("Equal", cells, float(code)))
    return graph("Where", missing, np.nan, cells)


def _bins(graph: Graph, feature: Bins, value: str) -> str:
    place = graph("Floor", graph("Clip", graph("Div", value, float(feature.size)), 0.0, feature.width - 1.0))
    place = graph("Where", graph("IsNaN", value), -1.0, place)
    return graph.cast(graph("Equal", place, np.arange(feature.width, dtype=float)))


def _standard(graph: Graph, feature: Standard, value: str, deviation: str) -> list[str]:
    missing, inputs = graph("IsNaN", value), [within(graph, deviation, FURTHEST_DEVIATIONS)]
    if knots := feature.knots:
        beyond = graph("Sub", graph("Where", missing, feature.mean, value), knots[:-1])
        place = graph("ReduceSum", graph("Clip", graph("Div", beyond, np.diff(knots)), 0.0, 1.0), [1])
        distance = graph("Abs", graph("Sub", place, np.arange(len(knots), dtype=float)))
        inputs.append(graph("Max", graph("Sub", 1.0, distance), 0.0))
    return [*inputs, graph.cast(missing)] if feature.flags_missing else inputs
