"""What both exports need to know of each feature: where it comes from, and where its inputs go."""

from ..models.blueprint import Blueprint
from ..models.c_source import Source
from ..models.model import Model
from ..tasks import Units
from ..tasks.alarms import NO_DEBOUNCE, Debounce


def sources_of(blueprint: Blueprint) -> list[Source]:
    """Return the features in the encoder's order."""
    columns = {column.name: (column, reading) for reading, column in enumerate(blueprint.table.columns)}
    scaled = dict(zip(blueprint.encoder.standard, _own_scale(blueprint), strict=False))
    sources, first_input = [], 0
    for place, feature in enumerate(blueprint.encoder.features):
        sources.append(Source(feature, *columns[feature.name], first_input, scaled.get(place, Units())))
        first_input += feature.width
    return sources


def target_units(blueprint: Blueprint) -> Units:
    return _own_scale(blueprint)[-1] if blueprint.fleet_scale else Units(blueprint.centre, blueprint.spread)


def debounce_of(model: Model) -> Debounce:
    """As in `predict`, only a model with history remembers its earlier rows' alarms."""
    return model.debounce if model.blueprint.history else NO_DEBOUNCE


def _own_scale(blueprint: Blueprint) -> list[Units]:
    return [Units(centre, spread) for centre, spread in zip(*blueprint.fleet_scale or (), strict=True)]
