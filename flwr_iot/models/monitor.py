"""Scores rows a block at a time, carrying each device's history, alarms and sensors' health on to the next block."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..datasets.dataset import Dataset
from ..datasets.streams import Indices, Mask, Streams, devices_of
from ..datasets.windows import behind
from ..tasks.alarms import debounced
from . import health, totals
from .blueprint import Inputs
from .causes import MOST_NAMED, causes
from .model import FLEET, Model

_LATE = "\0late"


class OutOfOrderError(Exception):
    """A device's rows went back in time, to before those of an earlier block."""


@dataclass(frozen=True)
class Judged:
    """For each row of a block, in the block's order."""

    scores: NDArray[Any]
    predicted: NDArray[Any]
    causes: NDArray[np.intp] | None
    status: pd.Categorical
    interval: tuple[NDArray[Any], NDArray[Any]] | None

    def take(self, rows: Any) -> "Judged":
        causes = None if self.causes is None else self.causes[rows]
        interval = self.interval and (self.interval[0][rows], self.interval[1][rows])
        return Judged(self.scores[rows], self.predicted[rows], causes, self.status[rows], interval)


class Monitor:
    """All that it remembers is in `carried`, which has one record for each device in `places`."""

    def __init__(self, model: Model) -> None:
        self.model, self.task, blueprint = model, model.blueprint.task, model.blueprint
        memory = blueprint.fresh_memory()
        record = [
            ("moment", float),  # of its latest row
            ("gap", float),  # between its latest two rows
            ("rows", float),  # since its history began
            ("memory", float, memory.shape),
            ("above", np.uint8, (model.debounce[1] - 1,)),  # whether its latest scores were above the threshold
            ("totals", float, (totals.CARRIED, len(blueprint.totals))),
            ("counters", float, (health.COUNTERS, len(blueprint.encoder.numbers))),
        ]
        self._fresh = np.zeros(1, record)
        self._fresh["moment"] = self._fresh["gap"] = np.nan
        self._fresh["memory"] = memory
        self.places: dict[str, int] = {}
        self.carried = self._fresh[:0]

    def judge(
        self, block: Dataset, order: Indices | None = None, late: Mask | None = None, origins: Indices | None = None
    ) -> Judged:
        """Take each device's rows in time order, or else in the `order` given.

        Rows that are `late` form a stream beside their device's own, and leave that as it was. A forecaster that is
        given `origins` answers for those rows alone, and only remembers the others.
        """
        model, blueprint = self.model, self.model.blueprint
        device, names = _present(*devices_of(block, blueprint.by_file))
        moments = block.moments if blueprint.needs_order else None
        track = device if late is None else device + len(names) * late
        if order is None:
            streams = Streams.of(track, moments)
        else:
            by_track = Streams.of(track[order], None)
            streams = Streams(track, order[by_track.order], by_track.starts)
        firsts = np.flatnonzero(streams.starts)
        lasts = np.append(firsts[1:], len(device)) - 1
        track_names = [*names, *(name + _LATE for name in names)]
        places = self._places_of([track_names[each] for each in track[streams.order[firsts]].tolist()])
        before = self.carried[places]

        ordered_moments = np.full(len(device), np.nan) if moments is None else moments[streams.order]
        gaps, restarts = self._silences(ordered_moments, firsts, before, names, device[streams.order])
        if order is None and (gaps[firsts] < 0).any():
            raise OutOfOrderError
        streams = Streams(device, streams.order, streams.starts | restarts)
        starts = np.flatnonzero(streams.starts)
        records = np.repeat(self._fresh, len(starts))  # one for each stream, which the steps below carry on
        going_on = ~restarts[firsts]
        records[np.searchsorted(starts, firsts[going_on])] = before[going_on]

        values, scales = blueprint.encoder.compact(block.features), blueprint.scales_for(names, model.scales)
        if metered := blueprint.totals:
            values[:, metered] = totals.steps_of(values[:, metered], streams, records["totals"])
        if origins is None:
            inputs = blueprint.inputs_of(values, streams, scales, records["memory"], blueprint.clock_of(block))
        else:
            inputs = blueprint.forecast_inputs(values, streams, records["memory"], block.moments, origins)
        if blueprint.history or blueprint.lags:
            records["memory"] = inputs.memories
        answered = slice(None) if origins is None else origins
        groups = self._by_predictor(*_present(device[answered], names))
        scores = _gathered({name: model.scores(inputs, rows, name) for name, rows in groups.items()}, groups)
        predicted = self._decided(scores, streams, names, records) if origins is None else scores
        status = self._status(values, streams, names, records)[answered]
        blamed = self._blamed(inputs, predicted, groups) if self.task.raises_alarms else None

        after = records[np.searchsorted(starts, lasts, side="right") - 1]
        after["moment"], after["gap"] = ordered_moments[lasts], gaps[lasts]
        self.carried[places] = after
        interval = None
        if blueprint.lags or (self.task.has_units and model.threshold):
            interval = inputs.units.interval(scores, model.threshold, slice(None))
        return Judged(scores, predicted, blamed, status, interval)

    def _places_of(self, keys: list[str]) -> list[int]:
        places = [self.places.setdefault(key, len(self.places)) for key in keys]
        if len(self.places) > len(self.carried):
            self.carried = np.concatenate([self.carried, np.repeat(self._fresh, len(self.places))])
        return places

    def _silences(
        self, moments: NDArray[Any], firsts: Indices, before: Any, names: list[str], device: NDArray[Any]
    ) -> tuple[NDArray[Any], Mask]:
        """Return the time since each row's forerunner, and whether history restarts there."""
        gaps = np.diff(moments, prepend=np.nan)
        gaps[firsts] = moments[firsts] - before["moment"]
        if (history := self.model.blueprint.history) is None:
            return gaps, gaps < 0
        earlier_gaps = np.append(np.nan, gaps[:-1])
        earlier_gaps[firsts] = before["gap"]
        pauses = np.array([self.model.pause_of(name) for name in names])[device]
        return gaps, history.restarts(gaps, earlier_gaps, pauses)

    def _by_predictor(self, device: NDArray[Any], names: list[str]) -> dict[str, Indices]:
        """Return the rows of each device that has weights of its own, and the others under `FLEET`."""
        owners = [name if name in self.model.personal else FLEET for name in names]
        for owner in set(owners):
            self.model.check_serves(owner)
        if len(set(owners)) == 1:
            return {owners[0]: np.arange(len(device))}
        codes, distinct = pd.factorize(np.array(owners, object))
        own_rows = Streams.of(codes[device], None).by_device(np.arange(len(device)))
        return dict(zip(distinct, own_rows, strict=True))

    def _decided(self, scores: NDArray[Any], streams: Streams, names: list[str], records: Any) -> NDArray[Any]:
        thresholds = np.array([self.model.threshold_of(name) for name in names], scores.dtype)
        decided = self.task.decide(scores, thresholds[streams.device])
        if records["above"].size:
            flags, starts, own, records["above"] = behind(records["above"], decided[streams.order], streams.starts)
            decided[streams.order] = debounced(flags, starts, self.model.debounce)[own]
        return decided

    def _status(self, values: NDArray[Any], streams: Streams, names: list[str], records: Any) -> pd.Categorical:
        model, numbers = self.model, self.model.blueprint.encoder.numbers
        habits, counters = [model.habits_of(name) for name in names], records["counters"]
        readings = values if len(numbers) == values.shape[1] else values[:, list(numbers)]
        faults = health.faults_of(readings, streams.order, streams.starts, streams.device, habits, counters)
        sensors = [feature.name for feature in numbers.values()]

        codes, words = np.zeros(len(values), np.int32), {health.OK: 0, health.WARMING_UP: 1}
        starts = np.flatnonzero(streams.starts)
        lengths = np.diff(starts, append=len(values))
        if model.warm_up:
            earlier_rows = np.arange(len(values)) + np.repeat(records["rows"] - starts, lengths)
            codes[streams.order] = earlier_rows < model.warm_up
        records["rows"] += lengths
        if faults.any():
            faulty = np.flatnonzero(faults.any(axis=1))
            kinds, kind = np.unique(faults[faulty].view(f"V{len(sensors)}")[:, 0], return_inverse=True)
            known = [words.setdefault(health.spelled(each.tobytes(), sensors), len(words)) for each in kinds]
            codes[faulty] = np.array(known)[kind]
        return pd.Categorical.from_codes(codes, pd.Index(words, dtype=object), validate=False)

    def _blamed(self, inputs: Inputs, predicted: NDArray[Any], groups: dict[str, Indices]) -> NDArray[np.intp]:
        blamed = np.full((len(predicted), MOST_NAMED), -1)
        for name, rows in groups.items():
            alarms = rows[predicted[rows] == 1]
            blamed[alarms] = causes(self.model, inputs, alarms, name)
        return blamed


def _present(device: NDArray[Any], names: list[str]) -> tuple[Indices, list[str]]:
    """Number only the devices that have rows here."""
    has_rows = np.bincount(device, minlength=len(names)) > 0
    return (np.cumsum(has_rows) - 1)[device], [names[each] for each in np.flatnonzero(has_rows).tolist()]


def _gathered(parts: dict[str, NDArray[Any]], groups: dict[str, Indices]) -> NDArray[Any]:
    scores = np.concatenate(list(parts.values()))
    if len(parts) > 1:
        scores[np.concatenate(list(groups.values()))] = scores.copy()
    return scores
