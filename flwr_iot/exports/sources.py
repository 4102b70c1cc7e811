"""What both exports need to know of each feature: where it comes from, and where its inputs go."""

from typing import NamedTuple

import numpy as np

from ..datasets.encode import Values
from ..datasets.scaling import has_cycle
from ..models.blueprint import Blueprint
from ..models.c_source import FeatureSource
from ..models.model import Model
from ..tasks import Units


class Cycle(NamedTuple):
    """The device's daily cycle, as `without_cycles` takes it off, with a column for each of `Encoder.standard`."""

    hourly: Values
    means: Values
    spreads: Values


def sources_of(blueprint: Blueprint) -> list[FeatureSource]:
    """Return the features in the encoder's order."""
    columns = {column.name: (column, reading) for reading, column in enumerate(blueprint.table.columns)}
    scaled = dict(zip(blueprint.encoder.standard, _own_scale(blueprint), strict=False))
    sources, first_input = [], 0
    for place, feature in enumerate(blueprint.encoder.features):
        sources.append(FeatureSource(feature, *columns[feature.name], first_input, scaled.get(place, Units())))
        first_input += feature.width
    return sources


def target_units(blueprint: Blueprint) -> Units:
    return _own_scale(blueprint)[-1] if blueprint.fleet_scale else Units(blueprint.centre, blueprint.spread)


def reach_of(model: Model) -> float:
    """Return how far a regression's interval reaches to either side, in the target's units, or 0 if it has none."""
    return float(model.threshold * target_units(model.blueprint).spread) if model.blueprint.task.has_units else 0.0


def cycle_of(blueprint: Blueprint) -> Cycle | None:
    if not has_cycle(blueprint.fleet_scale or ()):
        return None
    scale = np.array(blueprint.fleet_scale)[:, :-1]
    return Cycle(scale[2:], scale[0], scale[1])


def target_cycle(blueprint: Blueprint) -> Values | None:
    """Return how far from its mean the device's quantity usually is at each hour, if it has such a cycle."""
    hourly = np.array(blueprint.fleet_scale or [[]])[2:, -1:]
    return hourly if hourly.any() else None


def _own_scale(blueprint: Blueprint) -> list[Units]:
    return [Units(centre, spread) for centre, spread in zip(*(blueprint.fleet_scale or [])[:2], strict=True)]
