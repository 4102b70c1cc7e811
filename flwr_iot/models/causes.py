"""Names the sensors behind an alarm: those whose change, alone or together, would do most to clear it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..clients.training import dense
from ..datasets.encode import Categories, Encoder, Values
from ..datasets.history import COLUMNS
from ..datasets.streams import Indices, Mask
from .blueprint import Inputs, beside
from .model import FLEET, Model

MOST_NAMED = 3

_SHARE_OF_THE_FIRST = 0.5
_SUSPECTS = 4
_NEARLY_AS_GOOD = 0.8
_CELLS_AT_ONCE = 1 << 21


def _as_if_usual(encoder: Encoder, inputs: Inputs, rows: Indices, usual: Mask) -> Inputs:
    """Return `rows`, in each of which the features marked `usual` are at their mean, or blank, with a calm past."""
    blank = [
        -1 if isinstance(feature, Categories) else getattr(feature, "mean", np.nan) for feature in encoder.features
    ]
    values = np.where(usual, blank, inputs.values[rows])
    if inputs.x.ndim == 3:
        own_inputs = np.repeat(usual, [feature.width for feature in encoder.features], axis=1)
        x = np.where(own_inputs[:, None], dense(encoder.expand(np.array([blank], float))), inputs.x[rows])
        return replace(inputs, values=values, x=x)
    past, dates = (None if each is None else each[rows] for each in (inputs.past, inputs.calendar))
    if past is not None:
        *means, spread = np.split(past[:, :-1], len(COLUMNS), axis=1)
        calmed = usual[:, list(encoder.standard)]
        for mean in means:
            mean[calmed] = 0
        spread[calmed] = np.minimum(spread[calmed], 1)
    return replace(inputs, values=values, x=encoder.expand(values, beside(past, dates)))


def _relief(model: Model, inputs: Inputs, rows: Indices, device: str, trials: Iterator[Mask]) -> Values:
    """Return how far each row's score falls in each trial. A trial marks features, for all rows or for each."""
    encoder, scores = model.blueprint.encoder, []
    at_once = max(1, _CELLS_AT_ONCE // (len(rows) * int(np.prod(inputs.x.shape[1:]))))
    while some := list(islice(trials, at_once)):
        usual = np.vstack([np.broadcast_to(each, (len(rows), len(encoder.features))) for each in some])
        tried = _as_if_usual(encoder, inputs, np.tile(rows, len(some)), usual)
        scores.append(model.scores(tried, np.arange(len(usual)), device))
    return np.asarray((model.scores(inputs, rows, device) - np.concatenate(scores).reshape(-1, len(rows))).T)


def _each_alone(relief: Values) -> NDArray[np.intp]:
    relief = np.pad(relief, ((0, 0), (0, MOST_NAMED)), constant_values=-np.inf)
    order = np.argsort(-relief, axis=1, kind="stable")[:, :MOST_NAMED]
    strongest = np.take_along_axis(relief, order, axis=1)
    counts = (strongest > 0) & (strongest >= _SHARE_OF_THE_FIRST * strongest[:, :1])
    counts[:, 0] = True
    return np.where(counts, order, -1)


def _together(model: Model, inputs: Inputs, rows: Indices, device: str) -> tuple[NDArray[np.intp], Values]:
    """Return the smallest group, of the readings furthest from usual, that does nearly as much as any, and how much.

    Of two sensors that move together, neither clears an alarm alone, since it would then disagree with the other.
    """
    encoder = model.blueprint.encoder
    distances = np.abs(np.nan_to_num(encoder.deviations(inputs.values[rows])))
    if inputs.past is not None:
        distances += np.abs(inputs.past[rows, : len(encoder.standard)])
    suspects = np.array(list(encoder.standard))[np.argsort(-distances, axis=1, kind="stable")[:, :_SUSPECTS]]
    ranks = range(suspects.shape[1])
    groups = [list(group) for size in range(2, len(ranks) + 1) for group in combinations(ranks, size)]
    trials = ((suspects[:, group, None] == np.arange(len(encoder.features))).any(axis=1) for group in groups)
    relief = _relief(model, inputs, rows, device, trials)
    chosen = np.argmax(relief >= _NEARLY_AS_GOOD * relief.max(axis=1, keepdims=True), axis=1)
    members = np.array([[*group, -1][:MOST_NAMED] for group in groups])[chosen]
    named = np.where(members < 0, -1, np.take_along_axis(suspects, members, axis=1))
    return named, relief[np.arange(len(rows)), chosen]


def causes(model: Model, inputs: Inputs, rows: Indices, device: str = FLEET) -> NDArray[np.intp]:
    """Return for each of one device's rows the places of up to `MOST_NAMED` features, strongest first, and then -1."""
    encoder, blocks = model.blueprint.encoder, [np.zeros((0, MOST_NAMED), np.intp)]
    places, at_once = np.arange(len(encoder.features)), max(1, _CELLS_AT_ONCE // int(np.prod(inputs.x.shape[1:])))
    for top in range(0, len(rows), at_once):
        block = rows[top : top + at_once]
        alone = _relief(model, inputs, block, device, (places == place for place in places))
        named = _each_alone(alone)
        if len(encoder.standard) > 1 and model.blueprint.task.learns_the_normal:
            group, together = _together(model, inputs, block, device)
            far_better = _SHARE_OF_THE_FIRST * together > np.maximum(alone.max(axis=1), 0)
            named[far_better] = group[far_better]
        blocks.append(named)
    return np.concatenate(blocks)


def spelled(model: Model, places: NDArray[Any]) -> list[str]:
    names = [feature.name for feature in model.blueprint.encoder.features]
    return ["; ".join(names[place] for place in row if place >= 0) for row in places.tolist()]
