"""What a run learns for its model's service, on synthetic fleets with no incident in them."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from flwr_iot import predict

WATCH = {"client_column": "site", "unsupervised": True, "engine": "local", "compare": False}
ROWS = 2400
COLUMNS = {
    "on and off": lambda rng: np.convolve(rng.random(ROWS) < 1 / 150, np.ones(8))[:ROWS].clip(0, 1),
    "heavy tails": lambda rng: np.exp(1.2 * wandering(rng, 0.5)),
    "cyclic": lambda rng: np.arange(ROWS) % 144 / 6 + rng.normal(0, 0.1, ROWS),
    "shifts": lambda rng: 9.0 * (np.arange(ROWS) % 48 < 20) + rng.normal(0, 0.3, ROWS),
    "daily": lambda rng: 9 * np.sin(np.arange(ROWS) * np.pi / 72) + rng.normal(0, 0.1, ROWS),
    "counts": lambda rng: rng.poisson(0.05, ROWS),
    "a total": lambda rng: np.cumsum(rng.uniform(0, 2, ROWS)),
    "steady": lambda rng: rng.normal(size=ROWS),
}


def wandering(rng, memory):
    return lfilter([np.sqrt(1 - memory**2)], [1, -memory], rng.normal(size=ROWS))


def plant(kind="steady", minutes=(10, 10, 10)):
    rng = np.random.default_rng(0)
    sites = [
        {
            "time": pd.date_range("2030-01-01", periods=ROWS, freq=f"{pace}min"),
            "site": site,
            "heat": 40 + 2 * wandering(rng, 0.8),
            "other": COLUMNS[kind](rng),
        }
        for site, pace in zip(("ash", "elm", "oak"), minutes, strict=True)
    ]
    return pd.concat(map(pd.DataFrame, sites), ignore_index=True)


def alarms(result):
    return result.frame["prediction"] == "anomaly"


@pytest.mark.parametrize("kind", COLUMNS)
def test_a_normal_fleet_alarms_at_most_three_times_as_often_as_was_asked(run, kind):
    frame = plant(kind)
    result = predict(run(WATCH, data=frame, false_alarm_rate=0.003), frame)
    later = frame.index % ROWS > 0.7 * ROWS
    assert alarms(result)[later].mean() <= 0.009
    assert (result.frame["status"][later] == "ok").mean() > 0.98


def test_a_wild_cell_blinds_no_device_and_a_slow_one_has_its_own_pace(run):
    frame = plant(minutes=(10, 10, 600))
    hot = frame.assign(heat=frame["heat"] + 30 * (frame.index % ROWS >= ROWS - 100))
    frame.loc[500, "heat"] = 65535
    results = run(WATCH, data=frame)
    got = predict(results, hot)
    assert alarms(got)[hot.index % ROWS >= ROWS - 95].all()
    assert set(got.frame["status"][hot.index % ROWS >= ROWS - 100]) == {"out-of-range: heat"}
    assert results.model.pause_of("oak") == 60 * results.model.pause_of("ash") > 0


def test_a_noisier_device_gets_a_higher_threshold(run):
    frame = plant()
    frame.loc[(frame["site"] == "elm") & (frame.index % ROWS > 0.65 * ROWS), "other"] *= 5
    model = run(WATCH, data=frame).model
    assert model.threshold_of("elm") > 1.5 * model.threshold_of("ash")


@pytest.mark.parametrize("more", [{}, {"window": 0}], ids=["history", "none"])
def test_a_rate_given_to_predict_is_as_if_it_had_been_given_to_the_run(run, more):
    frame = plant()
    usual, loose = (run(WATCH, data=frame, false_alarm_rate=rate, **more) for rate in (0.01, 0.2))
    moved, expected = alarms(predict(usual, frame, false_alarm_rate=0.2)), alarms(predict(loose, frame))
    assert moved.mean() == pytest.approx(expected.mean(), rel=0.15)
    assert moved.mean() > 4 * alarms(predict(usual, frame)).mean()
