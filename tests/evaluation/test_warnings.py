"""A warning fires where it is right, and the flag that it suggests then works."""

import re

import numpy as np
import pandas as pd
import pytest
from helpers import prepared, real, small_fleet

from flwr_iot import Config
from flwr_iot.evaluation.sample import audit_of

PUMPS = {"target": "label", "client_column": "device", "engine": "local"}


def findings(**settings):
    return " ".join(audit_of(prepared(Config(**settings))).findings)


def test_coarse_readings_are_no_copies():
    rng = np.random.default_rng(0)
    level = rng.normal(size=4000)
    fine = pd.DataFrame({"a": 4 * level, "b": 3 * level + rng.normal(size=4000), "y": (level > 1).astype(int)})
    settings = {"target": "y", "split": "random", "clients": 2}
    assert "repeat a training row" not in findings(data=fine.round(), **settings)
    assert "--split grouped" in findings(data=pd.concat([fine[:1000]] * 4), **settings)


def early_faults():
    frame = small_fleet(3, 1000)
    return frame.assign(label=frame.groupby("device").cumcount().between(700, 999).astype(int))


@pytest.mark.parametrize(
    "settings",
    [
        lambda: PUMPS | {"data": small_fleet(3, 1000), "window": 12},
        lambda: PUMPS | {"data": early_faults(), "window": 12},
        lambda: {"data": real("ton_iot/Train_Test_IoT_Modbus.csv"), "engine": "local", "clients": 2, "local_epochs": 1},
    ],
    ids=["pumps", "late faults", "modbus"],
)
def test_every_split_that_a_warning_suggests_works(run, settings):
    settings = settings() | {"rounds": 1, "compare": False, "hidden": "8"}
    warned = " ".join(run(settings, split="random").summary["findings"])
    advice = set(re.findall(r"--split (\w+)", warned))
    assert advice
    for split in advice:
        assert run(settings, split=split).summary["split"] == split


@pytest.mark.parametrize("words", [(0, 1), ("normal", "attack")])
def test_unlabelled_training_rows_are_scored_on_a_labelled_test_table_with_no_complaint(run, words):
    frame = small_fleet(3, 2000)
    early = frame.groupby("device").cumcount() < 1000
    test = frame[~early].assign(label=np.array(words)[frame["label"][~early]])
    summary = run(PUMPS, data=frame[early].drop(columns="label"), test_data=test, unsupervised=True).summary
    assert summary["holdout"]["roc_auc"] > 0.7
    assert not any("no row of the class" in finding for finding in summary["findings"])


def test_a_pause_in_logging_splits_no_incident(run):
    frame = small_fleet(2, 1000)
    age = frame.groupby("device").cumcount()
    frame["label"] = ((age % 100 >= 30) & (age % 100 < 70)).astype(int)
    frame["time"] += pd.to_timedelta((age >= 950) * 1, "D")
    assert run(PUMPS, data=frame, window=12, split="time", rounds=1, compare=False).summary["alarms"]["incidents"] == 2
