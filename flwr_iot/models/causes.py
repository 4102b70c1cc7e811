"""Names the sensors behind an alarm: those whose change alone would do most to clear it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..clients.training import dense
from ..datasets.encode import Categories, Encoder, Values
from ..datasets.history import COLUMNS
from ..datasets.streams import Indices
from .blueprint import Inputs
from .model import Model

MOST_NAMED = 3

_SHARE_OF_THE_FIRST = 0.5
_CELLS_AT_ONCE = 1 << 21


def _as_if_usual(encoder: Encoder, values: Values, past: Values, place: int) -> tuple[Values, Values]:
    """Return the rows with one feature at its mean, or blank, and with a calm past."""
    values, past, standard = values.copy(), past.copy(), encoder.standard.get(place)
    values[:, place] = standard.mean if standard else -1 if isinstance(encoder.features[place], Categories) else np.nan
    if standard and past.size:
        *means, spread = list(encoder.standard).index(place) + len(encoder.standard) * np.arange(len(COLUMNS))
        past[:, means], past[:, spread] = 0, np.minimum(past[:, spread], 1)
    return values, past


def _variants(encoder: Encoder, inputs: Inputs, rows: Indices) -> Iterator[Inputs]:
    """Yield a copy of the rows for each feature, as if that were usual. Several copies may lie one below the other."""
    values, features = inputs.values[rows], range(len(encoder.features))
    past: Any = values[:, :0] if inputs.past is None else inputs.past[rows]
    if inputs.x.ndim == 3:
        for place, end in enumerate(np.cumsum([feature.width for feature in encoder.features])):
            own, windows = slice(end - encoder.features[place].width, end), inputs.x[rows]
            windows[:, :, own] = dense(encoder.expand(_as_if_usual(encoder, values[:1], past, place)[0]))[0, own]
            yield Inputs(values, None, windows, inputs.units)
        return
    at_once = max(1, _CELLS_AT_ONCE // (len(rows) * inputs.x.shape[1]))
    for top in features[::at_once]:
        copies = [_as_if_usual(encoder, values, past, place) for place in features[top : top + at_once]]
        stacked, pasts = map(np.vstack, zip(*copies, strict=True))
        yield Inputs(stacked, None, encoder.expand(stacked, pasts), inputs.units)


def causes(model: Model, inputs: Inputs, rows: Indices, device: str = "") -> NDArray[np.intp]:
    """Return for each of one device's rows the places of up to `MOST_NAMED` features, strongest first, and then -1."""
    features, named = len(model.blueprint.encoder.features), [np.zeros((0, MOST_NAMED), np.intp)]
    at_once = max(1, _CELLS_AT_ONCE // int(np.prod(inputs.x.shape[1:])))
    for top in range(0, len(rows), at_once):
        block = rows[top : top + at_once]
        variants = _variants(model.blueprint.encoder, inputs, block)
        tried = np.concatenate([model.scores(each, np.arange(len(each.values)), device) for each in variants])
        relief = np.full((len(block), features + MOST_NAMED), -np.inf)
        relief[:, :features] = (model.scores(inputs, block, device) - tried.reshape(features, -1)).T
        order = np.argsort(-relief, axis=1, kind="stable")[:, :MOST_NAMED]
        strongest = np.take_along_axis(relief, order, axis=1)
        counts = (strongest > 0) & (strongest >= _SHARE_OF_THE_FIRST * strongest[:, :1])
        counts[:, 0] = True
        named.append(np.where(counts, order, -1))
    return np.concatenate(named)


def spelled(model: Model, places: NDArray[Any]) -> list[str]:
    names = [feature.name for feature in model.blueprint.encoder.features]
    return ["; ".join(names[place] for place in row if place >= 0) for row in places.tolist()]
