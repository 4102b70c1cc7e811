"""Forecasts, from the steps in time to the verdict."""

import numpy as np
import pandas as pd
import pytest

from flwr_iot import Config, predict
from flwr_iot.datasets import lags as past
from flwr_iot.datasets.lags import Lags
from flwr_iot.datasets.synthetic_meters import meters
from flwr_iot.datasets.timetable import Timetable, steps_at
from flwr_iot.errors import DataError, SettingsError
from flwr_iot.prediction import Stream
from flwr_iot.server.forecasting import round_step
from flwr_iot.server.setup import prepare
from flwr_iot.simulation import Run

HOUR, HORIZON = pd.Timedelta("1h"), 6
METERS = {"target": "load", "client_column": "meter", "horizon": HORIZON}


def fleet(devices=3, days=35):
    return meters(np.random.default_rng(1), devices, days)


def run(out, data, report=False, **settings):
    settings = {"engine": "local", "rounds": 3, "hidden": (16,), "compare": False, **METERS, **settings}
    with Run.new(Config(data=data, out=out, **settings)) as started:
        return started.finish(report=report)


def planned(data, **settings):
    return prepare(Config(data=data, engine="local", **METERS | settings))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return run(tmp_path_factory.mktemp("meters"), fleet(), compare=True, rounds=8, report=True)


def outlook_of(lags, moments, readings, memories=None):
    starts = np.arange(len(readings)) == 0
    table = Timetable.of(readings, steps_at(moments, lags.step), starts, lags.window, memories=memories)
    parts = list(lags.outlooks(table, np.arange(len(readings))))
    return table, {name: np.concatenate([vars(part)[name] for part in parts]) for name in vars(parts[0])}


def ragged_stream(seed, rows=500):
    """It has gaps, blanks, jitter, and several readings in one step."""
    rng = np.random.default_rng(seed)
    moments = np.cumsum(rng.choice([900, 3600, 7200, 90_000], rows, p=[0.2, 0.69, 0.1, 0.01])) + rng.uniform(
        0, 60, rows
    )
    lags = Lags(horizon=30, step=3600, dated=True, cycle=int(rng.choice([1, 24]))).with_rule(0)
    lags = lags.changed(mix=rng.dirichlet(np.ones(past.RULES), 30).tolist())
    return lags, moments, np.where(rng.random(rows) < 0.1, np.nan, rng.normal(5, 2, rows)), rng.integers(1, rows - 1)


@pytest.mark.parametrize("seed", range(8))
def test_later_readings_change_nothing_and_a_stream_can_be_cut_anywhere(seed):
    lags, moments, readings, cut = ragged_stream(seed)
    _, whole = outlook_of(lags, moments, readings)
    _, changed = outlook_of(lags, moments, np.append(readings[:cut], 100 + np.arange(len(readings) - cut)))
    table, _ = outlook_of(lags, moments[:cut], readings[:cut])
    _, carried_on = outlook_of(lags, moments[cut:], readings[cut:], table.memories)
    assert not np.array_equal(whole["mixed"], changed["mixed"])
    for name, values in whole.items():
        np.testing.assert_array_equal(values[:cut], changed[name][:cut])
        np.testing.assert_allclose(values[cut:], carried_on[name], rtol=1e-4, atol=1e-4)


def test_the_plain_rules_are_those_of_a_calendar():
    table = fleet(1).dropna().sample(frac=0.8, random_state=0).sort_values("time")
    load, moments = table.set_index("time")["load"], (table["time"] - pd.Timestamp(0)).dt.total_seconds().to_numpy()
    lags = Lags(horizon=30, step=3600, dated=True, cycle=24).with_rule(past.USUAL)
    _, outlook = outlook_of(lags, moments, load.to_numpy())
    for step in (1, 24, 30):
        earlier = load.index[-1] + step * HOUR - 24 * HOUR * (np.arange(28) + 1 + (step > 24))
        same_time = load.reindex(earlier)
        wanted = [same_time.median(), same_time.iloc[0], same_time.iloc[6], same_time[:7].median()]
        ours = outlook["last"][-1] + outlook["rules"][-1, step - 1, :4]
        assert ours == pytest.approx(np.nan_to_num(wanted, nan=wanted[0]), abs=1e-5)


def test_no_reading_after_a_forecasts_start_changes_it(trained):
    table, rng = fleet(), np.random.default_rng(0)
    start = table["time"].iloc[600]
    changed, is_later = table.copy(), table["time"] > start
    changed.loc[is_later, ["load", "temperature"]] = rng.normal(size=(is_later.sum(), 2))
    before, after = (Stream(trained).predict_many(each).set_index(["row", "step"]) for each in (table, changed))
    early = np.repeat((table["time"] <= start).to_numpy(), HORIZON)
    assert before[early].equals(after[early])
    assert (before["prediction"][~early] != after["prediction"][~early]).mean() > 0.99


def test_the_holdout_is_what_came_so_many_hours_later_and_what_predict_said(trained):
    table, holdout = fleet(), pd.read_csv(trained.folder / "holdout.csv")
    starts = table.iloc[holdout["row"]].reset_index()
    later = pd.MultiIndex.from_arrays([starts["meter"], starts["time"] + holdout["step"] * HOUR])
    assert holdout["actual"].tolist() == table.set_index(["meter", "time"])["load"][later].tolist()
    summary, errors = trained.summary, holdout["predicted"] - holdout["actual"]
    assert summary["holdout"]["mae"] == pytest.approx(errors.abs().mean())
    assert summary["forecast"]["mae_by_step"] == pytest.approx(errors.abs().groupby(holdout["step"]).mean().tolist())
    assert summary["forecast"]["bias"] == pytest.approx(errors.mean())
    assert summary["intervals"]["coverage"] == pytest.approx(
        holdout["actual"].between(holdout["low"], holdout["high"]).mean()
    )
    assert 0.7 < summary["intervals"]["coverage"] < 0.9

    row = holdout["row"].iloc[len(holdout) // 2]
    forecast = predict(trained, table[: row + 1]).frame.tail(HORIZON).set_index("step")
    tested = holdout[holdout["row"] == row].set_index("step").rename(columns={"predicted": "prediction"})
    assert forecast["time"].tolist() == [table["time"][row] + step * HOUR for step in range(1, HORIZON + 1)]
    for column in ("prediction", "low", "high"):
        assert forecast[column][tested.index].tolist() == pytest.approx(tested[column].tolist(), rel=1e-4)


def test_it_finds_the_day_and_beats_every_plain_rule(trained):
    summary = trained.summary
    rules = [scores["mae"] for name, scores in summary["rivals"].items() if name.startswith("the ")]
    assert (summary["forecast"]["step"], summary["forecast"]["cycle"], len(rules)) == (3600, 24, 5)
    assert summary["holdout"]["mae"] < 0.95 * min(rules)
    assert "80% interval" in (trained.folder / "report.html").read_text()


def test_a_state_carries_a_forecast_from_call_to_call(trained, tmp_path):
    table = fleet().sort_values("time", kind="stable")
    for top in range(0, len(table), 900):
        latest = predict(trained, table[top : top + 900], state=tmp_path / "state").frame
    columns = ["client", "step", "time", "prediction", "low", "high"]
    pd.testing.assert_frame_equal(latest[columns], predict(trained, table).frame[columns], rtol=1e-5)
    with pytest.raises(DataError, match="needs each row's time"):
        predict(trained, table.drop(columns="time"))


def test_no_target_of_a_training_row_lies_in_a_later_part():
    """Each load is its own hour's number. One meter logs four times an hour, and one every other hour."""
    rates = {"a": "60min", "b": "60min", "c": "60min", "fast": "15min", "slow": "120min"}
    times = {name: pd.date_range("2026-01-01", "2026-01-12", freq=rate) for name, rate in rates.items()}
    table = pd.concat(pd.DataFrame({"meter": name, "time": each}) for name, each in times.items())
    table["load"] = (table["time"] - table["time"].min()) / HOUR
    rows = planned(table).fleet.in_one_piece()
    now = table["load"].to_numpy()[rows.places]
    assert np.nanmax(np.abs(rows.y - now[:, None] - np.arange(1, HORIZON + 1))) < 1
    for own in rows.clients.values():
        for earlier, later in ((own.train, own.validation), (own.validation, own.test)):
            assert np.nanmax(rows.y[earlier]) < now[later].min()


@pytest.mark.parametrize("seed", range(3))
def test_a_random_walk_is_nothing_learnt(tmp_path, seed):
    walks = np.random.default_rng(seed).normal(size=(1200, 4)).cumsum(axis=0)
    table = pd.DataFrame(walks, columns=list("abcd"))
    summary = run(tmp_path, table, target=None, client_column=None, client_per_column=True, compare=not seed).summary
    assert (summary["verdict"], summary["forecast"]["cycle"], summary["forecast"]["step"]) == (
        "nothing-learnt",
        0,
        None,
    )
    assert summary["holdout"]["mae"] < 1.03 * summary["rivals"]["the last reading"]["mae"]


def test_cycles_of_days_weeks_and_rows():
    noise = np.random.default_rng(0).normal(0, 0.2, 1500)
    for rate, cycle in (("15min", 96), ("D", 7), ("MS", 12), (None, 48)):
        table = pd.DataFrame({"load": np.sin(2 * np.pi * np.arange(1500) / cycle) + noise})
        table = table.assign(time=pd.date_range("1900-01-01", periods=1500, freq=rate)) if rate else table
        assert planned(table, client_column=None).plan.blueprint.lags.cycle == cycle
    assert list(map(round_step, (3598.7, 0.25, 7.0))) == [3600, 0.25, 7.0]


@pytest.mark.parametrize(
    "settings",
    [
        {"epsilon": 8.0}, {"compress": "int8", "personal": "ditto"}, {"poison": 0.25, "attack": "scale"},
        {"strategy": "best-local", "local_epochs": 1}, {"loss": "mse", "train_rows": 600},
    ],
    ids=str,
)  # fmt: skip
def test_other_methods_stay_near_the_plain_rules(tmp_path, settings):
    summary = run(tmp_path, fleet(4), **settings).summary
    assert summary["holdout"]["mae"] < 1.2 * summary["baseline"]["mae"]


def test_a_regression_has_an_interval_and_names_horizon_when_the_past_would_win(tmp_path):
    results = run(tmp_path, fleet(), horizon=None, split="time", window=0)
    assert any("--horizon" in finding for finding in results.summary["findings"])
    frame = predict(results, table := fleet().dropna()).frame
    assert table["load"].between(frame["low"], frame["high"]).mean() == pytest.approx(0.8, abs=0.06)
    assert results.summary["intervals"] == {"level": 0.8, "coverage": pytest.approx(0.8, abs=0.08)}


@pytest.mark.parametrize(
    "settings",
    [{"split": "random"}, {"window": 12}, {"gap": 2}, {"unsupervised": True}, {"personal": "scale"}, {"exchange": 5}],
    ids=str,
)
def test_what_cannot_forecast_is_refused(settings):
    with pytest.raises(SettingsError, match="--horizon cannot go with"):
        planned(fleet(days=7), **settings)


def test_a_horizon_longer_than_the_validation_rows_is_refused():
    with pytest.raises(DataError, match="Shorten --horizon"):
        planned(fleet(days=7), horizon=48)


def test_training_that_only_harms_leaves_the_mix_of_plain_rules(tmp_path):
    results = run(tmp_path, fleet(), dp_noise=30.0, personal="none")
    assert not results.model.weights["2.weight"].any()
    assert results.rounds["mae"].iloc[-1] > 2 * results.rounds["mae"].iloc[0]


def test_a_forecast_from_its_own_past_alone_can_be_carried_on_with_new_rows(tmp_path):
    table = fleet().drop(columns="temperature")
    first = run(tmp_path / "first", table[table["time"] < "2025-01-26"], personal="none")
    table.to_csv(later := tmp_path / "later.csv", index=False)
    with Run.new(Config(data=later, start_from=first.folder, engine="local", out=tmp_path / "next")) as started:
        summary = started.finish(report=False).summary
    assert first.summary["features"] == summary["features"] == ["load"]
    assert summary["holdout"]["mae"] < 1.05 * summary["started_from"]["old"]["mae"]
