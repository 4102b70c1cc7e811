"""A model in service: its sensors' health, calibration, daily cycles, wild rows, and which sensor is blamed."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from flwr_iot import Config, SettingsError, export, predict
from flwr_iot.algorithms.detectors import Covariance, Shape
from flwr_iot.datasets.blurring import row_weights
from flwr_iot.datasets.dataset import Reading, load
from flwr_iot.datasets.scaling import has_cycle, scale_of
from flwr_iot.datasets.streams import Streams
from flwr_iot.models.health import Habits
from flwr_iot.models.totals import totals_in, with_steps
from flwr_iot.simulation import Run
from flwr_iot.tasks.alarms import FALSE_ALARM_RATES, own_threshold

ANY_SCALE = np.array([[0.0], [1.0]])


def readings(seed, rows=900, heat=40.0, swing=0.0):
    """A synthetic machine, with two sensors that move together, a switch, and one that is read every fifth row."""
    rng = np.random.default_rng(seed)
    slow = lfilter([0.6], [1, -0.8], rng.normal(size=(3, rows)))
    hours = np.arange(rows) / 2
    return pd.DataFrame(
        {
            "time": pd.Timestamp("2030-01-01") + pd.to_timedelta(hours, "h"),
            "heat": heat + slow[0] + swing * np.sin(2 * np.pi * hours / 24),
            "volts": 230 + 3 * slow[1],
            "shake_x": 2 + 0.1 * slow[2] + rng.normal(0, 0.003, rows),
            "shake_y": 2 + 0.1 * slow[2] + rng.normal(0, 0.003, rows),
            "fan": (np.arange(rows) // 40 % 2).astype(float),
            "oil": np.where(np.arange(rows) % 5, np.nan, rng.normal(7, 1, rows)),
        }
    ).round({"heat": 3, "volts": 2})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @cache
    def results():
        folder = tmp_path_factory.mktemp("files")
        for seed, name in enumerate(("ash", "elm", "oak")):
            readings(seed).to_csv(folder / f"{name}.csv", index=False)
        chosen = {"data": folder, "client_per_file": True, "unsupervised": True, "engine": "local", "compare": False}
        with Run.new(Config(**chosen, out=tmp_path_factory.mktemp("service") / "run")) as run:
            return run.finish(report=False)

    return results()


def changed(frame, **columns):
    return frame.assign(**{name: frame[name].mask(frame.index >= 100, new) for name, new in columns.items()})


def test_a_dead_a_stuck_and_a_mistaken_sensor_are_named_and_a_switch_is_not(trained):
    def status(frame):
        return predict(trained, frame, calibrate=readings(7)).frame["status"]

    today = readings(8, 300)
    assert set(status(today)[20:]) == {"ok"}
    assert set(status(changed(today, heat=np.nan))[102:]) == {"dead: heat"}
    assert set(status(changed(today, heat=40.5, volts=229.0))[112:]) == {"stuck: heat, volts"}
    in_fahrenheit = status(changed(today, heat=today["heat"] * 1.8 + 32, oil=np.nan))
    assert set(in_fahrenheit[110:]) == {"dead: oil; out-of-range: heat"}
    assert in_fahrenheit[100] == "out-of-range: heat"


def test_a_new_device_may_do_what_any_device_did_and_one_without_a_sensor_never_misses_it():
    warm, cold = (readings(0, heat=heat)[["heat", "volts"]].to_numpy(copy=True) for heat in (80, 10))
    cold[:, 1] = np.nan
    warm_habits, cold_habits = (Habits.of(numbers, 60) for numbers in (warm, cold))
    fleet = Habits.of_fleet([warm_habits, cold_habits])
    assert (fleet.low[0], fleet.high[0], fleet.high[1]) == (cold_habits.low[0], *warm_habits.high)
    assert (warm_habits.dead_after[1], warm_habits.pace) == (3, 60)
    assert cold_habits.dead_after[1] > 1e9


def test_one_file_calibrates_a_new_device_whose_rows_are_in_another(trained, tmp_path):
    for seed, name in enumerate(("fir_normal.csv", "fir_today.csv")):
        readings(5 + seed, 300, heat=120).to_csv(tmp_path / name, index=False)
    plain, calibrated = (
        (predict(trained, tmp_path / "fir_today.csv", calibrate=normal).frame["prediction"] == "anomaly").mean()
        for normal in (None, tmp_path / "fir_normal.csv")
    )
    assert calibrated < 0.03 < 0.9 < plain


def test_a_reading_that_is_odd_only_for_its_hour_alarms(trained):
    normal, today = readings(5, swing=10), readings(6, swing=10)
    half_a_day_out = changed(today, heat=today["heat"].shift(24))
    quiet, odd = (
        predict(trained, rows, calibrate=normal).frame["prediction"][100:] == "anomaly"
        for rows in (today, half_a_day_out)
    )
    assert quiet.mean() < 0.03 < 0.6 < odd.mean()
    without_time = predict(trained, today.drop(columns="time"), calibrate=normal)
    assert (without_time.frame["prediction"] == "anomaly").mean() < 0.03
    assert any("no dates" in note for note in without_time.notes)


@pytest.mark.parametrize("days", [8, 60])
def test_noise_and_a_short_log_get_no_daily_cycle(days):
    hourly = np.arange(24 * days) * 3600.0
    noise, wave = np.random.default_rng(0).normal(size=(len(hourly), 1)), np.sin(hourly / 13_751)[:, None]
    assert not has_cycle(scale_of(noise, ANY_SCALE, hourly))
    assert not has_cycle(scale_of((noise + 5 * wave)[:100], ANY_SCALE, hourly[:100]))
    assert scale_of(noise + 5 * wave, ANY_SCALE, hourly)[1, 0] == pytest.approx(1, abs=0.1)


def test_a_scale_shrugs_off_a_few_wild_rows_but_not_a_rare_switch():
    clean = np.random.default_rng(0).normal(20, 2, (2000, 1))
    glitched, switch = clean.copy(), (np.arange(2000) < 8).astype(float)[:, None]
    glitched[:6, 0] = 65535, -3e4, 1e9, 900, 900, 400
    np.testing.assert_allclose(scale_of(glitched, ANY_SCALE)[:, 0], [clean[6:].mean(), clean[6:].std()])
    np.testing.assert_allclose(scale_of(switch, ANY_SCALE)[:, 0], [switch.mean(), switch.std()])


def test_a_running_total_is_read_as_its_steps_across_gaps_resets_and_devices():
    rising = np.cumsum(np.random.default_rng(0).uniform(1, 2, 200))
    frame = pd.DataFrame({"site": ["ash", "elm"] * 200, "total_kwh": np.column_stack([rising, 9 + 2 * rising]).ravel()})
    frame.loc[10, "total_kwh"] = np.nan
    frame.loc[300::2, "total_kwh"] -= rising[149]
    data = load(frame, Reading(client_column="site", labels_optional=True))
    steps = with_steps(data, totals_in(data.schema), Streams.of(data.owners.codes, None)).features["total_kwh"]
    expected = np.diff(rising, prepend=np.nan)
    np.testing.assert_allclose(steps[1::2], 2 * expected)
    expected[[5, 6, 150]] = np.nan, expected[5:7].mean(), np.nan
    np.testing.assert_allclose(steps[::2], expected)


def moments_of(inputs):
    return Covariance(Shape(inputs.shape[1])).statistics(inputs)["moments"]


def mean_products(inputs):
    return inputs.T * row_weights(len(inputs), inputs[0], inputs[-1]) @ inputs / len(inputs)


@pytest.mark.parametrize("marked_rows", [1, 4])
def test_a_mark_in_a_few_rows_gives_none_of_them_away(marked_rows):
    inputs = np.random.default_rng(0).normal(size=(500, 3))
    inputs[:, 2] = np.arange(500) < marked_rows
    assert not moments_of(inputs)[3].any()
    inputs[:5, 2] = 1
    np.testing.assert_allclose(moments_of(inputs)[1:, 1:], mean_products(inputs))


def test_moments_shrug_off_a_wild_row():
    inputs = np.random.default_rng(0).normal(size=(500, 2))
    inputs[0, 1] = 100
    np.testing.assert_allclose(moments_of(inputs)[1:, 1:], mean_products(inputs[1:]))


@pytest.mark.parametrize("shifts", [{"shake_x": 1.5, "shake_y": 1.5}, {"shake_y": 0.5}, {"volts": 40}])
def test_the_sensors_that_moved_are_named_first(trained, shifts):
    today = readings(9, 300)
    got = predict(trained, changed(today, **{name: today[name] + by for name, by in shifts.items()}), client="ash.csv")
    named = got.frame["sensors"][got.frame["prediction"] == "anomaly"].str.split("; ").str[0]
    assert len(named) > 150
    assert named.isin(list(shifts)).mean() >= 0.9


def test_another_false_alarm_rate_moves_every_threshold_with_no_training(trained, tmp_path):
    rows = readings(4, 4000)
    scores = predict(trained, rows, client="ash.csv").frame["score"]
    quantiles = np.quantile(scores, 1 - np.array(FALSE_ALARM_RATES))
    model = replace(
        trained.model, debounce=(1, 1), threshold=9.0, thresholds={"ash.csv": 1.0},
        normal_quantiles=list(9 * quantiles),
    )  # fmt: skip
    fitted = SimpleNamespace(model=model)
    for rate in (0.3, 0.03):
        alarms = predict(fitted, rows, client="ash.csv", false_alarm_rate=rate).frame["prediction"] == "anomaly"
        assert alarms.mean() == pytest.approx(rate, rel=0.15)
    header = export(fitted, tmp_path / "model.h", client="ash.csv", false_alarm_rate=0.01).read_text()
    assert f"MODEL_THRESHOLD ({np.float32(np.quantile(scores, 0.99))!s}f)" in header
    for run, rate, message in [
        (fitted, 0.9, "takes a share"),
        (SimpleNamespace(model=replace(model, normal_quantiles=[])), 0.1, "cannot move"),
    ]:
        with pytest.raises(SettingsError, match=message):
            predict(run, rows, false_alarm_rate=rate)


def test_a_devices_threshold_follows_its_own_rows_as_they_grow_and_stays_above_the_fleets():
    assert 2 == own_threshold(2, 1, 10_000) < own_threshold(2, 8, 5) < 3 < 7.9 < own_threshold(2, 8, 10_000) < 8
