"""Encodes a device's log by the server's plan."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ..clients.rebalancing.rebalancer import RawRows
from ..datasets.fleet import ClientData
from ..datasets.scaling import Scale, scale_of
from ..datasets.split import SHUFFLED, Split
from ..datasets.streams import Indices, Streams
from ..datasets.usual import usual
from ..errors import DataError, require
from ..models.blueprint import Blueprint, Inputs, beside, seconds_of
from ..models.health import Habits
from .encoded import Encoded
from .future import laid_out
from .log import Log
from .plan import Plan


def _numbers(log: Log, blueprint: Blueprint, rows: Indices) -> NDArray[np.float64]:
    features = log.features(blueprint.stepped)
    columns = [features[each.name].to_numpy()[rows] for each in blueprint.encoder.numbers.values()]
    return np.array(columns, np.float64).reshape(len(columns), len(rows)).T


def _pace(log: Log, split: Split) -> float:
    """A table that names no devices goes by the plan's pace."""
    return 0.0 if log.number is None else log.streams.usual_step(log.data.moments, split.train)


def own_scale(log: Log, blueprint: Blueprint, rows: Indices) -> Scale | None:
    """Measure a device's own scale on `rows`, where the blueprint scales by device."""
    if blueprint.fleet_scale is None:
        return None
    columns = np.column_stack([_numbers(log, blueprint, rows), blueprint.task.quantities(log.data.y[rows])])
    seconds = seconds_of(log.data) if blueprint.follows_the_day else None
    return scale_of(columns, np.array(blueprint.fleet_scale), None if seconds is None else seconds[rows])


def streams_by(log: Log, blueprint: Blueprint, split: Split) -> Streams:
    """Return a log's streams with every restart of history."""
    restarts = np.zeros(len(log.places), bool)
    restarts[log.streams.position[split.restarts]] = True
    streams, history, moments = log.streams.restarted(restarts), blueprint.history, log.data.moments
    if history is None or moments is None or not history.pause:
        return streams
    gaps = np.where(streams.starts, np.nan, np.diff(moments[streams.order], prepend=np.nan))
    pause = history.pause_at(_pace(log, split)) or history.pause
    return streams.restarted(history.restarts(gaps, np.append(np.nan, gaps[:-1]), pause))


def inputs_of(log: Log, plan: Plan, split: Split) -> tuple[Inputs, Streams, Scale | None]:
    if plan.blueprint.lacks_its_time(log.data):
        raise DataError("The run's model goes by the time, and this table has none that it can read.")
    streams = streams_by(log, plan.blueprint, split)
    scale = own_scale(log, plan.blueprint, log.learnt_from(plan.rule, split))
    scales = None if scale is None else np.tile(scale, (streams.device.max() + 1, 1, 1))
    features, seconds = log.features(plan.blueprint.stepped), plan.blueprint.clock_of(log.data)
    return plan.blueprint.inputs(features, streams, scales, seconds=seconds), streams, scale


def encode(log: Log, plan: Plan, with_readings: bool = False) -> Encoded:
    blueprint, task, split, y = plan.blueprint, plan.rule.task, log.split(plan.rule), log.data.y
    inputs, streams, scale = inputs_of(log, plan, split)
    number, own = (
        log.number or 0,
        ClientData(*map(streams.in_order, (split.train, split.validation, split.holdout))),
    )
    trained = own.train[task.trains_on(y[own.train])]
    numbers = _numbers(log, blueprint, trained)
    habits = Habits.of(numbers, _pace(log, split), in_order=plan.rule.method not in SHUFFLED)
    if task.visible(y) is None and (history := blueprint.running_means) and inputs.past is not None:
        trained = trained[usual(history.middle_means(inputs.past[trained]), 2 * history.window // 3, numbers)]
    if lags := blueprint.lags:
        y = laid_out(log, split, lags).future(streams.position, lags.horizon)
    return Encoded(
        inputs.x, y, task.targets(inputs.x, y, inputs.units), inputs.units,
        _readings(blueprint, inputs) if with_readings else None,
        streams if log.number is None else replace(streams, device=np.full(len(y), number, np.int32)),
        log.places, {number: own}, {number: trained}, {} if scale is None else {number: scale},
        {number: habits.flat()} if len(numbers) else {},
    )  # fmt: skip


def _readings(blueprint: Blueprint, inputs: Inputs) -> RawRows:
    require(inputs.x.ndim == 2, "This method works on single rows of readings, and not on a --model's windows.")
    joined = beside(inputs.values, inputs.past, inputs.calendar)
    added = joined.shape[1] - inputs.values.shape[1]
    continuous = np.pad(blueprint.encoder.continuous, (0, added), constant_values=True)
    return RawRows(joined, continuous, blueprint.encode_joined, inputs.values.shape[1])
