"""A model's constants, as the tables that the C header's code walks through."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..algorithms.fusion import HIGH, LOW, REACH
from ..algorithms.mixture import ROWS, local_models
from ..datasets.encode import Bins, Categories, Standard
from ..datasets.reading.codes import LARGEST
from ..models.model import Model
from .c_literals import divisor, pair, real, text
from .sources import Source, sources_of

_CELL_BYTES = 4  # of a float, an int and a pointer, on a 32-bit processor


@dataclass(frozen=True)
class Table:
    """The initialisers of one array. C has no empty array, so the header leaves out the code for an empty one."""

    rows: list[str]
    size: int
    """In bytes."""

    def __len__(self) -> int:
        return len(self.rows)


def _table(rows: list[str], cells: int = 1) -> Table:
    return Table(rows, _CELL_BYTES * cells * len(rows))


def _records(rows: list[tuple[Any, ...]], cells: int) -> Table:
    return _table([f"{{{', '.join(map(str, row))}}}" for row in rows], cells)


def _texts(texts: Any) -> Table:
    padded = sum(len(each.encode(errors="replace")) // _CELL_BYTES + 1 for each in texts)
    return Table([*map(text, texts), "0"], _CELL_BYTES * (len(texts) + 1 + padded))


def _raw(source: Source, value: float) -> str:
    """Undo the device's own scale here, in doubles, so that the device subtracts only once from a large reading."""
    return pair(source.units.centre + source.units.spread * value)


def tables_of(model: Model) -> dict[str, Table]:
    sources = sources_of(model.blueprint)
    names = [column.name for column in model.blueprint.table.columns]
    networks = local_models(model.weights) or [list(model.weights.values())]
    # A layer is its biases, and then each input's weights, so that an input of 0 is skipped in one step.
    layers = [part for each in networks for layer in zip(each[1::2], each[::2], strict=True) for part in layer]
    return {
        "names": _texts(names),
        "labels": _texts(model.blueprint.labels),
        "weights": _table([real(weight) for part in layers for weight in part.T.ravel().tolist()]),
        **_encoding(sources),
        **_fusion(model, sources),
    }


def words_of(model: Model) -> dict[int, Table]:
    """Return the words of each reading that has any, by its place among the readings."""
    return {
        source.reading: _texts(source.feature.levels if isinstance(source.feature, Categories) else ("false", "true"))
        for source in sources_of(model.blueprint)
        if isinstance(source.feature, Categories) or source.column.worded
    }


def _encoding(sources: list[Source]) -> dict[str, Table]:
    codes, numbers, bins, categories = (list[tuple[Any, ...]]() for _ in range(4))
    knots: list[str] = []
    for source in sources:
        feature, places = source.feature, (source.reading, source.first_input)
        codes += [(source.reading, real(code)) for code in source.column.missing if abs(code) <= LARGEST]
        if isinstance(feature, Standard):
            scale = _raw(source, feature.mean), divisor(source.units.spread * feature.scale)
            numbers.append((*places, len(knots), len(feature.knots), int(feature.flags_missing), *scale))
            knots += [_raw(source, knot) for knot in feature.knots]
        elif isinstance(feature, Bins):
            bins.append((*places, feature.size, feature.width))
        else:
            categories.append((*places, feature.width, feature.levels.index("") if "" in feature.levels else -1))
    return {
        "codes": _records(codes, 2),
        "numbers": _records(numbers, 8),
        "knots": _table(knots, 2),
        "bins": _records(bins, 4),
        "categories": _records(categories, 4),
    }


def _fusion(model: Model, sources: list[Source]) -> dict[str, Table]:
    weights = model.weights
    bounded = [(place, sources[place]) for place, reach in enumerate(weights.get(REACH, ())) if np.isfinite(reach)]

    def bounds(low: Any, high: Any, place: int, source: Source) -> tuple[str, str]:
        return _raw(source, low[place]), _raw(source, high[place])

    ranges = [
        (
            source.reading,
            divisor(source.units.spread * weights[REACH][place]),
            *bounds(weights[LOW].min(axis=0), weights[HIGH].max(axis=0), place, source),
        )
        for place, source in bounded
    ]
    edges = zip(weights.get(LOW, ()), weights.get(HIGH, ()), strict=True)
    return {
        "priors": _table([real(np.log(rows)) for rows in weights.get(ROWS, ())]),
        "ranges": _records(ranges, 6),
        "bounds": _records([bounds(low, high, *each) for low, high in edges for each in bounded], 4),
    }
