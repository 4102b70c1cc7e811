"""Devices agree on the schema that their files would have as one folder."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import sensors
from reading_support import saved

from flwr_iot.datasets.dataset import Reading, load, load_like
from flwr_iot.datasets.errors import DataError
from flwr_iot.datasets.in_parts import Outline, agreed_schema, outline

FRAME = sensors(300)[["heat", "load", "mode", "fan", "state"]]
STATE = Reading(target="state", client_per_file=True)


def devices(count=3):
    return [FRAME[top::count].reset_index(drop=True) for top in range(count)]


def outlines(folder, frames, reading):
    paths = [saved(folder, frame.to_csv(index=False), f"{number}.csv") for number, frame in enumerate(frames)]
    return [Outline.model_validate_json(outline(path, reading).model_dump_json()) for path in paths]


def test_a_device_may_have_one_label_and_columns_that_never_change(tmp_path):
    when = [f"13/01/2024 {row // 60:02}:{row % 60:02}" for row in range(100)]
    frames = [
        frame.assign(time=when, floor=number, volts=230, row=range(100)) for number, frame in enumerate(devices())
    ]
    frames[0] = frames[0].assign(state="ok", mode="eco", load=0.0)
    frames[2].loc[[5, 9], "heat"] = -999
    made = outlines(tmp_path, frames, STATE)
    schema, whole = agreed_schema(made[::-1], STATE), load(tmp_path, STATE)
    assert schema == whole.schema
    assert [column.name for column in schema.columns] == ["heat", "load", "mode", "fan", "floor"]
    assert [each.has_anomalies for each in made] == [False, True, True]
    np.testing.assert_equal(load_like(schema, tmp_path / "2.csv").y, whole.y[200:])
    assert not any(str(heat) in made[1].model_dump_json() for heat in frames[1]["heat"])


@pytest.mark.parametrize(
    "targets",
    [
        [["b", "b"], ["a", "a"], ["a", "a"]],
        [["x", "y"], ["y", "z"], ["w", "w"]],
        [range(10), range(10, 20), range(20, 30)],
        [[0, 0], np.arange(50) / 4, np.arange(50) / 8],
    ],
    ids=["the rarer is the anomaly", "classes", "whole numbers", "a quantity"],
)
def test_the_kind_of_target_is_the_fleets(targets, tmp_path):
    frames = [frame.assign(state=np.resize(list(each), 100)) for frame, each in zip(devices(), targets, strict=True)]
    assert agreed_schema(outlines(tmp_path, frames, STATE), STATE).target == load(tmp_path, STATE).target


@pytest.mark.parametrize(
    "change",
    [
        {"heat": ["low", "high"] * 50},
        {"spare": np.arange(100) % 7},
        {"state": ["up", "down"] * 50},
        {"state": np.arange(100) / 3},
    ],
)
def test_one_odd_device_is_outvoted(change, tmp_path):
    usual = agreed_schema(outlines(tmp_path, devices(), STATE), STATE)
    first, *others = devices()
    assert agreed_schema(outlines(tmp_path, [first.assign(**change), *others], STATE), STATE) == usual


def test_without_labels_they_agree_on_switches_totals_and_descriptions(tmp_path):
    reading = Reading(client_per_file=True, labels_optional=True)
    frames = [
        frame.assign(floor=number, leak=0, kwh=frame["load"].abs().cumsum()) for number, frame in enumerate(devices())
    ]
    schema = agreed_schema(outlines(tmp_path, frames, reading), reading)
    assert (schema, schema.columns[-2].name, schema.columns[-1].total) == (load(tmp_path, reading).schema, "leak", True)


def test_a_tie_is_refused(tmp_path):
    one, other = devices(2)
    with pytest.raises(DataError, match="do not agree on what 'heat' holds"):
        agreed_schema(outlines(tmp_path, [one, other.assign(heat=["low", "high"] * 75)], STATE), STATE)


def test_a_known_table_is_recognised(tmp_path):
    reading = replace(STATE, target=None)
    frames = [frame[["heat", "load"]].set_axis(["latitude", "longitude"], axis=1) for frame in devices(2)]
    made = outlines(tmp_path, [frame.assign(label=label) for label, frame in enumerate(frames)], reading)
    assert [(each.task, each.has_anomalies) for each in made] == [("gps-tracker", False), ("gps-tracker", True)]
    assert agreed_schema(made, reading) == load(tmp_path, reading).schema
