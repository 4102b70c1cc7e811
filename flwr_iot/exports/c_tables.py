"""A model's constants, as the tables that the C header's code walks through."""

from typing import Any

import numpy as np

from ..datasets.encode import Bins, Categories, Standard
from ..datasets.lags import MEDIANS, Lags
from ..datasets.reading.codes import LARGEST
from ..models.blueprint import Blueprint
from ..models.c_source import CELL_BYTES, CArray, FeatureSource, divisor, floats, pair, real, records, texts
from ..models.model import FLEET, Model
from .sources import cycle_of, sources_of, target_cycle


def tables_of(model: Model) -> dict[str, CArray]:
    names = [column.name for column in model.blueprint.table.columns]
    sources = sources_of(model.blueprint)
    watched = (sources[place].reading for place in model.blueprint.encoder.numbers)
    limits = zip(watched, *(map(real, each) for each in model.habits_of(FLEET)[:4]), strict=True)
    return {
        "names": texts(names),
        "labels": texts(model.blueprint.labels),
        "totals": records([(sources[place].reading,) for place in model.blueprint.totals], 1),
        "limits": records(list(limits), 5),
        **_cycle(model.blueprint, sources),
        **_encoding(sources),
        **(_forecast(model.blueprint.lags) if model.blueprint.lags else {}),
    }


def _forecast(lags: Lags) -> dict[str, CArray]:
    def integers(values: Any) -> CArray:
        return CArray(list(map(str, values)), CELL_BYTES * len(values))

    return {
        "long_lags": integers(lags.long_lags),
        "shown": integers(lags.shown),
        "medians": records([(first, min(end, lags.cycles), by) for first, end, by in MEDIANS], 3),
        "mix": floats(weight for weights in lags.mix for weight in weights),
        "growth": floats(lags.growth),
    }


def _cycle(blueprint: Blueprint, sources: list[FeatureSource]) -> dict[str, CArray]:
    if (cycle := cycle_of(blueprint)) is None:
        return {"cycles": floats(()), "hourly": floats(())}
    cycles = [
        (own, sources[place].reading, pair(cycle.means[own]), divisor(cycle.spreads[own]))
        for own, place in enumerate(blueprint.encoder.standard)
        if cycle.hourly[:, own].any()
    ]
    of_the_target = target_cycle(blueprint)
    hourly = cycle.hourly if of_the_target is None else np.hstack([cycle.hourly, of_the_target])
    return {"cycles": records(cycles, 5), "hourly": floats(hourly.T.ravel())}


def words_of(model: Model) -> dict[int, CArray]:
    """Return the words of each reading that has any, by its place among the readings."""
    return {
        source.reading: texts(source.feature.levels if isinstance(source.feature, Categories) else ("false", "true"))
        for source in sources_of(model.blueprint)
        if isinstance(source.feature, Categories) or source.column.worded
    }


def _encoding(sources: list[FeatureSource]) -> dict[str, CArray]:
    codes, numbers, bins, categories = (list[tuple[Any, ...]]() for _ in range(4))
    knots: list[str] = []
    for source in sources:
        feature, places = source.feature, (source.reading, source.first_input)
        codes += [(source.reading, real(code)) for code in source.column.missing if abs(code) <= LARGEST]
        if isinstance(feature, Standard):
            scale = source.raw(feature.mean), divisor(source.units.spread * feature.scale)
            numbers.append((*places, len(knots), len(feature.knots), int(feature.flags_missing), *scale))
            knots += [source.raw(knot) for knot in feature.knots]
        elif isinstance(feature, Bins):
            bins.append((*places, feature.size, feature.width))
        else:
            categories.append((*places, feature.width, feature.levels.index("") if "" in feature.levels else -1))
    return {
        "codes": records(codes, 2),
        "numbers": records(numbers, 8),
        "knots": CArray(knots, 2 * CELL_BYTES * len(knots)),
        "bins": records(bins, 4),
        "categories": records(categories, 4),
    }
