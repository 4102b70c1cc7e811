"""History is causal, labels stay out of a run without them, and alarms are counted as an operator would."""

import numpy as np
import pandas as pd
import pytest
from helpers import FLEET, model_bytes, small_fleet
from hypothesis import given, settings
from hypothesis import strategies as st

from flwr_iot import predict
from flwr_iot.datasets.history import History
from flwr_iot.datasets.synthetic_fleet import SENSORS
from flwr_iot.store.model_files import model_files
from flwr_iot.tasks.alarms import count_alarms, debounced

FRAME = small_fleet(4, 600)


def test_the_running_means_are_pandas():
    z, history = np.random.default_rng(0).normal(size=(500, 2)), History(window=27)
    columns, _ = history.columns(z, np.arange(500) % 250 == 0)
    for span, ours in ((3, columns[:, :2]), (9, history.middle_means(columns))):
        expected = (
            pd.DataFrame(z).groupby(np.arange(500) // 250).transform(lambda c, s=span: c.ewm(span=s).mean().shift())
        )
        known = expected[0].notna()
        np.testing.assert_allclose(ours[known], expected[known], atol=0.02)


@given(st.integers(1, 199), st.integers(0, 70))
@settings(max_examples=20)
def test_no_bit_depends_on_where_a_stream_lies_or_is_cut(cut, rows_in_front):
    rng, history = np.random.default_rng(cut), History(window=36)
    z = np.where(rng.random((200, 3)) < 0.1, np.nan, 5 * rng.normal(size=(200, 3)))
    whole, memory = history.columns(z, np.arange(200) == 0)
    behind_another = np.vstack([rng.normal(size=(rows_in_front, 3)), z[:cut]])
    first, memories = history.columns(behind_another, np.isin(np.arange(len(behind_another)), [0, rows_in_front]))
    second, after = history.columns(z[cut:], np.arange(200 - cut) == 0, memories[-1:])
    assert np.vstack([first[rows_in_front:], second]).tobytes() == whole.tobytes()
    assert after.tobytes() == memory.tobytes()


@pytest.mark.parametrize("more", [{}, {"unsupervised": True, "rounds": 1}], ids=["labels", "no labels"])
def test_no_later_row_other_device_or_test_label_changes_a_score(run, more):
    def scores(frame):
        held = pd.read_csv(run(FLEET, data=frame, split="time", **more).folder / "holdout.csv")
        return held.set_index("row")["score"]

    before = scores(FRAME)

    @settings(max_examples=6)
    @given(st.sampled_from(before.index.tolist()), st.floats(1.1, 3))
    def check(row, factor):
        kept = before.index[(before.index // 600 == row // 600) & (before.index <= row)]
        frame = FRAME.copy()
        frame.loc[before.index.difference(kept), list(SENSORS)] *= factor
        frame.loc[before.index, "label"] = 1 - frame.loc[before.index, "label"]
        after = scores(frame)
        assert after[kept].equals(before[kept])
        assert not after.equals(before)

    check()


@pytest.mark.parametrize(
    "more", [{"rounds": 1}, {"autoencoder": True}, {"rounds": 1, "client_column": None, "clients": 3}]
)
def test_without_labels_no_label_changes_a_byte(run, more):
    noise = FRAME.assign(label=(np.random.default_rng(0).random(len(FRAME)) < 0.3).astype(int))
    first, second = (run(FLEET, data=frame, unsupervised=True, **more) for frame in (FRAME, noise))
    assert model_files(first.model) == model_files(second.model)
    assert first.holdout != second.holdout


def test_history_restarts_after_a_pause(run):
    folder, own = run(FLEET, data=FRAME, window=12).folder, FRAME[:600]
    paused = own.assign(time=own["time"] + pd.to_timedelta((own.index >= 300) * 5, "D"))
    fresh = predict(folder, own[300:]).frame["score"]
    assert predict(folder, paused).frame["score"][300:].tolist() == pytest.approx(fresh.tolist(), abs=1e-4)
    assert predict(folder, own).frame["score"][300:].tolist() != pytest.approx(fresh.tolist(), abs=1e-4)


def test_rows_without_a_target_serve_as_history(run):
    sparse = FRAME.assign(label=FRAME["label"].where(FRAME.index % 3 == 0))
    changed = sparse.assign(flow=sparse["flow"] + sparse["label"].isna())
    first, second = (model_bytes(run(FLEET, data=frame, window=12).folder) for frame in (sparse, changed))
    assert first != second


def test_auto_takes_history_only_where_it_helps(run):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"a": np.convolve(rng.normal(size=4004), np.ones(5), "valid"), "device": np.arange(4000) // 1000}
    )
    now, lagged = (
        run(FLEET, data=frame.assign(y=y), target="y").summary["window"]
        for y in (frame["a"], frame["a"].rolling(9).mean())
    )
    assert now == 0 < lagged


@pytest.mark.parametrize("rate", [0.01, 0.1])
def test_the_false_alarm_rate_holds_on_steady_rows(run, rate):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(30_000, 4)), columns=list("abcd"))
    results = run({"data": frame, "clients": 3, "engine": "local"}, unsupervised=True, false_alarm_rate=rate)
    assert pd.read_csv(results.folder / "holdout.csv")["predicted"].mean() == pytest.approx(rate, rel=0.35)


@pytest.mark.parametrize("sensor", ["flow", "temperature"])
@pytest.mark.parametrize("more", [{"rounds": 30}, {"unsupervised": True, "rounds": 1}], ids=["labels", "no labels"])
def test_the_shifted_sensor_is_named_first(run, sensor, more):
    frame = small_fleet(8, 2000, shifted=sensor)
    predicted = predict(run(FLEET, data=frame, **more).folder, frame).frame
    named = predicted.loc[predicted["prediction"] == "1", "sensors"].str.split("; ").str[0]
    assert len(named) > 0.6 * frame["label"].sum()
    assert (named == sensor).mean() >= 0.9


def test_alarms_are_counted_by_incident_and_episode():
    y = np.array([0, 0, 1, 1, np.nan, 1, 0, 0, 0, 1, 1, 0, 0, 0])
    alarming = np.array([1, 0, 0, 0, 0, 1, 1, 0, 0, 0, 0, 0, 1, 1], bool)
    assert count_alarms(y, alarming, np.isin(np.arange(14), [0, 13])) == {
        "episodes": 4, "incidents": 2, "caught": 1, "false_alarms": 3, "false_alarm_rate": 0.5, "median_delay_rows": 3,
    }  # fmt: skip


def test_debouncing_is_a_rolling_count_within_each_stream():
    above = np.random.default_rng(0).integers(2, size=300)
    expected = pd.Series(above).groupby(np.arange(300) // 100).rolling(5, min_periods=1).sum() >= 3
    assert debounced(above, np.arange(300) % 100 == 0, (3, 5)).tolist() == expected.tolist()
