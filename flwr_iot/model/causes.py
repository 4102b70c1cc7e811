"""Names the sensors behind an alarm: those whose change alone would do most to clear it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..datasets.encode import Categories
from ..datasets.history import COLUMNS, MEANS
from ..datasets.streams import Indices
from .blueprint import Blueprint, Inputs
from .model import Model

MOST_NAMED = 3

_SHIFTS = (-3.0, -1.0, -0.3, 0.3, 1.0, 3.0)  # in the sensor's deviations
_SHARE_OF_THE_FIRST = 0.5
_CELLS_AT_ONCE = 1 << 21


def _as_if_usual(blueprint: Blueprint, inputs: Inputs, rows: Indices, place: int) -> Iterator[Inputs]:
    """Yield the rows with one feature at its mean, or blank; with history, also shifted up and down as a whole."""
    encoder, feature = blueprint.encoder, blueprint.encoder.features[place]
    values, standard = inputs.values[rows], encoder.standard.get(place)
    usual = values.copy()
    usual[:, place] = standard.mean if standard else -1 if isinstance(feature, Categories) else np.nan
    if inputs.x.ndim == 3:
        first, windows = sum(each.width for each in encoder.features[:place]), inputs.x[rows]
        blank = encoder.expand(usual[:1])
        windows[:, :, first : first + feature.width] = (blank if isinstance(blank, np.ndarray) else blank.toarray())[
            0, first : first + feature.width
        ]
        yield Inputs(usual, None, windows, inputs.units)
        return
    past = None if inputs.past is None else inputs.past[rows]
    if past is None or standard is None:
        yield Inputs(usual, past, encoder.expand(usual, past), inputs.units)
        return
    own = list(encoder.standard).index(place) + len(encoder.standard) * np.arange(len(COLUMNS))
    calm = past.copy()
    calm[:, own[:MEANS]] = 0
    calm[:, own[MEANS]] = np.minimum(past[:, own[MEANS]], 1)
    yield Inputs(usual, calm, encoder.expand(usual, calm), inputs.units)
    for shift in _SHIFTS:
        moved, shifted = values.copy(), past.copy()
        moved[:, place] += shift * standard.scale
        shifted[:, own[[0, 2]]] += shift * np.array([1, blueprint.shape.gain])  # a fault is younger than the long mean
        yield Inputs(moved, shifted, encoder.expand(moved, shifted), inputs.units)


def causes(model: Model, inputs: Inputs, rows: Indices, device: str = "") -> NDArray[np.intp]:
    """Return for each of one device's rows the places of up to `MOST_NAMED` features, strongest first, and then -1."""
    features, named = len(model.blueprint.encoder.features), [np.zeros((0, MOST_NAMED), np.intp)]
    at_once = max(1, _CELLS_AT_ONCE // int(np.prod(inputs.x.shape[1:])))
    for top in range(0, len(rows), at_once):
        block = rows[top : top + at_once]
        scores, relief = model.scores(inputs, block, device), np.full((len(block), features + MOST_NAMED), -np.inf)
        for place in range(features):
            tried = _as_if_usual(model.blueprint, inputs, block, place)
            relief[:, place] = scores - np.min(
                [model.scores(each, np.arange(len(block)), device) for each in tried], axis=0
            )
        order = np.argsort(-relief, axis=1, kind="stable")[:, :MOST_NAMED]
        strongest = np.take_along_axis(relief, order, axis=1)
        counts = (strongest > 0) & (strongest >= _SHARE_OF_THE_FIRST * strongest[:, :1])
        counts[:, 0] = True
        named.append(np.where(counts, order, -1))
    return np.concatenate(named)


def spelled(model: Model, places: NDArray[Any]) -> list[str]:
    names = [feature.name for feature in model.blueprint.encoder.features]
    return ["; ".join(names[place] for place in row if place >= 0) for row in places.tolist()]
