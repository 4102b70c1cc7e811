"""Scores a table a block at a time, carrying each device's history and recent alarms from one block to the next."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..datasets.dataset import Dataset
from ..datasets.encode import Values
from ..datasets.scaling import Scale, scale_of
from ..datasets.streams import Streams, changes, devices_of
from ..tasks.alarms import debounced
from .causes import MOST_NAMED, causes
from .model import Model


class OutOfOrderError(Exception):
    """A device's rows went back in time, to before those of an earlier block."""


@dataclass
class _Carried:
    moment: float
    memory: Values | None
    above: NDArray[Any]
    """Whether its latest rows were above the threshold."""
    features: pd.DataFrame | None
    """Its latest rows, for a model that takes raw windows."""


@dataclass(frozen=True)
class Judged:
    """For each row of a block, in the block's order."""

    scores: NDArray[Any]
    predicted: NDArray[Any]
    causes: NDArray[np.intp] | None


def calibrated(model: Model, data: Dataset) -> dict[str, Scale]:
    """Measure each device's scale on a stretch of its own rows."""
    blueprint = model.blueprint
    device, names = devices_of(data, blueprint.by_file)
    numbers = blueprint.encoder.compact(data.features)[:, list(blueprint.encoder.standard)]
    numbers = np.column_stack([numbers, data.y if blueprint.task.has_units else np.full(len(device), np.nan)])
    own_rows = Streams.of(device, None).by_device(np.arange(len(device)))
    return {names[device[rows[0]]]: scale_of(numbers[rows], np.array(blueprint.fleet_scale)) for rows in own_rows}


@dataclass
class Monitor:
    model: Model
    scales: Mapping[str, Scale]
    _carried: dict[str, _Carried] = field(default_factory=dict)

    def judge(self, block: Dataset) -> Judged:
        model, blueprint, history = self.model, self.model.blueprint, self.model.blueprint.history
        device, names = devices_of(block, blueprint.by_file)
        count, moments = len(device), block.moments if history else None
        streams = Streams.of(device, moments).after_pauses(moments, history.pause if history else 0)
        firsts = np.flatnonzero(changes(device[streams.order]))
        own_rows = dict(
            zip(
                (names[each] for each in device[streams.order[firsts]]),
                np.split(streams.order, firsts[1:]),
                strict=True,
            )
        )
        going_on = {name: kept for name, rows in own_rows.items() if (kept := self._going_on(name, rows, moments))}

        features, scales = block.features, blueprint.scales_for(names, self.scales)
        if blueprint.module and going_on:
            features, extended = _after_their_tails(features, streams, firsts, own_rows, going_on)
            inputs = blueprint.inputs(features, extended, scales)
        else:
            inputs = blueprint.inputs(features, streams, scales, self._memories(streams, firsts, own_rows, going_on))

        groups = {name: rows for name, rows in own_rows.items() if name in model.personal}
        if shared := [rows for name, rows in own_rows.items() if name not in groups]:
            groups[""] = np.concatenate(shared)
        parts = [model.scores(inputs, rows, name) for name, rows in groups.items()]
        scores = np.empty((count, *parts[0].shape[1:]), parts[0].dtype)
        scores[np.concatenate(list(groups.values()))] = np.concatenate(parts)
        thresholds = np.array([model.threshold_of(name) for name in names], scores.dtype)
        predicted = above = blueprint.task.decide(scores, thresholds[device])
        if history:
            predicted, last_start = above.copy(), np.cumsum(streams.starts) - 1
            for name, rows in own_rows.items():
                memory = inputs.memories[last_start[streams.position[rows[-1]]]] if len(inputs.memories) else None
                breaks = streams.starts[streams.position[rows]]
                predicted[rows] = self._carry(name, going_on.get(name), block, rows, above[rows], breaks, memory)
        if not blueprint.task.raises_alarms:
            return Judged(scores, predicted, None)
        blamed = np.full((count, MOST_NAMED), -1)
        for name, rows in groups.items():
            alarms = rows[predicted[rows] == 1]
            blamed[alarms] = causes(model, inputs, alarms, name)
        return Judged(scores, predicted, blamed)

    def _going_on(self, name: str, rows: NDArray[Any], moments: Any) -> _Carried | None:
        carried, history = self._carried.get(name), self.model.blueprint.history
        if carried is None or history is None or moments is None:
            return carried
        if moments[rows[0]] < carried.moment:
            raise OutOfOrderError
        return None if 0 < history.pause < moments[rows[0]] - carried.moment else carried

    def _memories(self, streams: Streams, firsts: Any, own_rows: Any, going_on: dict[str, _Carried]) -> Values | None:
        blueprint = self.model.blueprint
        if blueprint.history is None or not going_on:
            return None
        memories = np.tile(blueprint.history.fresh(len(blueprint.encoder.standard)), (streams.starts.sum(), 1, 1))
        for start, name in zip(np.cumsum(streams.starts)[firsts] - 1, own_rows, strict=True):
            if name in going_on:
                memories[start] = going_on[name].memory
        return memories

    def _carry(
        self, name: str, before: _Carried | None, block: Dataset, rows: Any, above: Any, breaks: Any, memory: Any
    ) -> NDArray[Any]:
        """Return a device's debounced predictions, and keep what its next rows will need."""
        model, earlier = self.model, before.above if before else above[:0]
        flags, breaks = np.append(earlier, above), np.append(np.arange(len(earlier)) == 0, breaks)
        breaks[len(earlier)] = not len(earlier)
        since, tail = int(np.flatnonzero(breaks)[-1]), None
        if model.blueprint.module and model.blueprint.history:
            tail = block.features.iloc[rows[max(0, since - len(earlier)) :]]
            tail = pd.concat([before.features, tail]) if before and not since else tail
            tail = tail.iloc[-model.blueprint.history.window :]
        moment = 0.0 if block.moments is None else block.moments[rows[-1]]
        self._carried[name] = _Carried(moment, memory, flags[since:][-model.debounce[1] :], tail)
        return debounced(flags, breaks, model.debounce)[len(earlier) :]


def _after_their_tails(
    features: pd.DataFrame, streams: Streams, firsts: Any, own_rows: Any, going_on: dict[str, _Carried]
) -> tuple[pd.DataFrame, Streams]:
    """Add the devices' earlier rows below the block's, and put each device's in front of it in the streams."""
    carried = [
        (first, going_on[name].features) for first, name in zip(firsts, own_rows, strict=True) if name in going_on
    ]
    tails: list[Any] = [tail for _, tail in carried]
    places = np.repeat([first for first, _ in carried], list(map(len, tails)))
    starts = streams.starts.copy()
    starts[places] = False
    extended = Streams(
        np.append(streams.device, streams.device[streams.order[places]]),
        np.insert(streams.order, places, len(features) + np.arange(len(places))),
        np.insert(starts, places, changes(places)),
    )
    return pd.concat([features, *tails], ignore_index=True), extended
