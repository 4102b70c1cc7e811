"""Devices that share what happens are cut at one time, and devices that only share a clock are not."""

import re

import numpy as np
import pandas as pd
import pytest
from helpers import prepared, small_fleet, with_rows

from flwr_iot import Config
from flwr_iot.evaluation.sample import audit_of

SITES = {"target": "y", "client_column": "site", "engine": "local"}


def one_site(seed, devices=6, rows=1200, later=0):
    """All devices see one weather and the same events, which no reading foretells. Each log is `later` rows longer."""
    rng, longest = np.random.default_rng(seed), rows + later * devices
    weather, events = rng.normal(size=(longest, 3)).cumsum(axis=0) / 10, np.zeros(longest, int)
    for start in range(0, longest, 160):
        events[start + rng.integers(90) :][: rng.integers(25, 70)] = 1
    whole = pd.DataFrame(weather, columns=list("abc"))
    whole = whole.assign(y=events, time=pd.date_range("2030-01-01", periods=longest, freq="min"))
    logs = [whole[: rows + later * site].assign(site=f"s{site}") for site in range(devices)]
    frame = pd.concat(logs, ignore_index=True)
    frame[list("abc")] += rng.normal(0, 0.03, (len(frame), 3))
    return frame


def setup(frame, **settings):
    return prepared(Config(data=frame, **SITES | {"window": 0} | settings))


def minutes_apart(frame, split):
    minutes = frame["time"].to_numpy().astype("datetime64[m]").astype(int)
    learnt = np.unique(minutes[np.concatenate([split.train, split.validation])])
    return np.abs(np.unique(minutes[split.test])[:, None] - learnt).min()


@pytest.mark.parametrize("split", ["auto", "time", "blocks"])
def test_no_device_trains_at_a_time_at_which_another_is_tested(split):
    made = setup(frame := one_site(0, later=200), split=split)
    assert made.division.shared
    assert minutes_apart(frame, made.split) > 10
    assert len(made.split.test) == pytest.approx(0.1 * len(frame), rel=0.3)


def test_a_held_out_device_is_tested_on_held_out_time():
    made = setup(frame := one_site(1), split="client")
    for number in range(len(made.division.folds)):
        split = with_rows(made.fold(number)).split
        assert minutes_apart(frame, split) > 10
        assert not set(frame["site"][split.test]) & set(frame["site"][split.train])


def test_a_clock_alone_is_not_sharing():
    rng, age = np.random.default_rng(0), np.arange(600)
    time = pd.date_range("2030-01-01", periods=len(age), freq="min")

    def fleet(target):
        logs = [pd.DataFrame({"time": time, "a": rng.normal(size=600), "y": target(), "site": n}) for n in range(12)]
        return pd.concat(logs, ignore_index=True)

    engines = fleet(lambda: np.minimum(125.0, rng.integers(400, 620) - age))
    experiments = fleet(lambda: (np.abs(age - rng.integers(200, 300)) < rng.integers(50, 90)).astype(int))
    pumps = small_fleet(8, 2000).rename(columns={"label": "y", "device": "site"})
    assert not any(setup(frame).division.shared for frame in (engines, experiments, pumps))


@pytest.mark.parametrize("later", [0, 200])
def test_shared_events_that_nothing_foretells_teach_nothing(run, later):
    assert run(SITES, data=one_site(0, later=later), rounds=8).summary["verdict"] == "nothing-learnt"


def test_shared_events_that_the_readings_show_are_learnt(run):
    frame = one_site(0, rows=2000)
    frame["a"] = 4 * frame["y"] + np.random.default_rng(0).normal(size=len(frame))
    summary = run(SITES, data=frame, rounds=8).summary
    assert summary["verdict"] == "no-difference"
    assert "too few incidents" in summary["verdict_text"]  # six devices saw them, but they count once


def test_the_audit_measures_what_other_devices_give_away_and_its_advice_works():
    frame = one_site(0)
    leaky = audit_of(setup(frame, split="random"))
    assert leaky.neighbours["devices"] > 0.9
    advice = {flag for finding in leaky.findings for flag in re.findall(r"--split (\w+)", finding)}
    assert any("Other devices" in finding for finding in leaky.findings)
    for split in advice:
        mended = audit_of(setup(frame, split=split))
        assert mended.neighbours["devices"] == 0
        assert not any("give the target away" in finding for finding in mended.findings)
