"""Fits a trained model to its service, with no training: to new devices, and to another rate of false alarms."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..datasets.dataset import NO_CLIENT, Dataset, Source, load_like
from ..datasets.errors import counted
from ..datasets.scaling import scale_of
from ..datasets.statistics import FEWEST_ROWS
from ..datasets.streams import Streams, devices_of
from ..errors import DataError, require
from ..tasks.alarms import FALSE_ALARM_RATES, threshold_at
from .blueprint import seconds_of
from .health import Habits
from .model import Model
from .totals import with_steps


class InService(NamedTuple):
    model: Model
    known: list[str]
    """The devices that the model tells apart, by their weights or their scale."""
    stand_in: str | None
    """The name of the rows that calibrate every new device, if there are such."""
    calibrated: list[str]


def in_service(
    model: Model, client: str | None, calibrate: "Source | None", false_alarm_rate: float | None, decimal: str | None
) -> InService:
    """Apply the options that `predict` and `export` share.

    A calibration that is one device's, and that says so only by its file's name, serves any new device: the rows to
    score will be in a file of another name.
    """
    stand_in, known = None, [*model.blueprint.devices, *model.scales, *model.personal]
    names: list[str] = []
    if false_alarm_rate is not None:
        model = at_false_alarm_rate(model, false_alarm_rate)
    if calibrate is not None:
        normal = load_like(model.blueprint.table, calibrate, decimal=decimal)
        normal = owned_by(client, _rows_of(client, normal))
        model, names = calibrated(model, normal)
        known += names
        is_named = client or model.blueprint.table.reading.owner_column
        if len(names) == 1 and (names[0] == NO_CLIENT or not is_named):
            own, stand_in = model.of(names[0]), names[0] or "--calibrate"
            model = replace(model, blueprint=own.blueprint, habits=model.habits | own.habits)
    return InService(model, list(dict.fromkeys(known)), stand_in, names)


def _rows_of(client: str | None, normal: Dataset) -> Dataset:
    """Of several devices' rows, keep those of `client`, if it is one of them."""
    if normal.owners is None or client not in normal.owners.categories:
        return normal
    return normal.take(np.asarray(normal.owners == client))


def owned_by(client: str | None, block: Dataset) -> Dataset:
    if client is None:
        return block
    return replace(block, owners=pd.Categorical.from_codes(np.zeros(len(block.y), np.int8), [client]))


def calibrated(model: Model, normal: Dataset) -> tuple[Model, list[str]]:
    """Measure each device's scale, ranges and pace on a stretch of its own normal rows."""
    blueprint, encoder = model.blueprint, model.blueprint.encoder
    device, names = devices_of(normal, blueprint.by_file)
    streams = Streams.of(device, normal.moments)
    normal = with_steps(normal, blueprint.stepped, streams)
    values, seconds = encoder.compact(normal.features), seconds_of(normal) if blueprint.follows_the_day else None
    target = normal.y if blueprint.task.has_units else np.full(len(device), np.nan)
    scales, habits = {}, {}
    for rows in streams.by_device(np.arange(len(device))):
        name = names[device[rows[0]]]
        if len(rows) < FEWEST_ROWS:
            whose = f" of {name!r}" if name else ""
            raise DataError(f"--calibrate has {counted(len(rows), 'row')}{whose}, and needs at least {FEWEST_ROWS}.")
        habits[name] = Habits.of(values[rows][:, list(encoder.numbers)], streams.usual_step(normal.moments, rows))
        if blueprint.fleet_scale is not None:
            numbers = np.column_stack([values[rows][:, list(encoder.standard)], target[rows]])
            scales[name] = scale_of(
                numbers, np.array(blueprint.fleet_scale), None if seconds is None else seconds[rows]
            )
    # A threshold belongs to the scale that it was chosen under.
    thresholds = {name: own for name, own in model.thresholds.items() if name not in scales}
    model = replace(model, scales=model.scales | scales, habits=model.habits | habits, thresholds=thresholds)
    return model, list(habits)


def at_false_alarm_rate(model: Model, rate: float) -> Model:
    require(model.blueprint.task.raises_alarms, "--false-alarm-rate needs a detector, and this model raises no alarms.")
    least, most = min(FALSE_ALARM_RATES), max(FALSE_ALARM_RATES)
    require(least <= rate <= most, f"--false-alarm-rate takes a share from {least:f} to {most}, not {rate}.")
    require(
        model.normal_quantiles,
        "This model does not hold the scores of its normal rows, so its threshold cannot move. "
        "Run it again with --false-alarm-rate.",
    )
    require(
        model.thresholds.keys().isdisjoint(model.personal) and (model.threshold > 0 or not model.thresholds),
        "Some devices have a model and a threshold of their own, which cannot move. Run again with --false-alarm-rate.",
    )
    moved = threshold_at(rate, model.normal_quantiles)
    own = {name: moved * threshold / model.threshold for name, threshold in model.thresholds.items()}
    return replace(model, threshold=moved, thresholds=own)
