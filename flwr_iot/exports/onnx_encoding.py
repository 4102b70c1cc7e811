"""The ONNX nodes from a table's raw columns to the network's inputs. Each value has a row for each row."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ..datasets.dataset import Column
from ..datasets.encode import FURTHEST_DEVIATIONS, Bins, Categories, Standard
from ..datasets.reading.cells import BOOLEANS, MISSING_WORDS, level, word
from ..datasets.reading.codes import given_codes
from ..models.blueprint import Blueprint
from ..models.onnx_nodes import DOUBLE, STRING, Graph
from .sources import sources_of
from .word_patterns import pattern_for


@dataclass
class Encoded:
    inputs: list[str] = field(default_factory=list)
    numbers: dict[int, str] = field(default_factory=dict)
    """By the feature's place in the encoder, on the device's own scale, and NaN where missing."""
    deviations: list[str] = field(default_factory=list)
    """As `Encoder.deviations` gives them."""


def encode(graph: Graph, blueprint: Blueprint) -> Encoded:
    for column in blueprint.table.columns:
        graph.input(column.name, DOUBLE if column.numeric and not column.worded else STRING)
    encoded, missing = Encoded(), MISSING_WORDS | set(given_codes(blueprint.table.reading.missing)[1])
    for place, source in enumerate(sources_of(blueprint)):
        feature, cells = source.feature, graph("Unsqueeze", source.column.name, [1])
        if isinstance(feature, Categories):
            encoded.inputs += [graph.cast(_is_any(graph, cells, _words(each, missing))) for each in feature.levels]
            continue
        value = graph(
            "Div", graph("Sub", _number(graph, source.column, cells), source.units.centre), source.units.spread
        )
        encoded.numbers[place] = value
        if isinstance(feature, Bins):
            encoded.inputs.append(_bins(graph, feature, value))
        else:
            encoded.deviations.append(graph("Div", graph("Sub", value, feature.mean), feature.scale))
            encoded.inputs += _standard(graph, feature, value, encoded.deviations[-1])
    return encoded


def within(graph: Graph, deviations: str, limit: float) -> str:
    """Hold deviations within a limit, with 0 for a missing one."""
    return graph("Clip", graph("Where", graph("IsNaN", deviations), 0.0, deviations), -limit, limit)


def _words(known: str, missing: Iterable[str]) -> Iterable[str]:
    """A stored model may list `3.0` beside `3`, and then no cell is the former."""
    return missing if not known else [known] if level(known) == word(known) else []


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
