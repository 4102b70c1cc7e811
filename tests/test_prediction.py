"""`predict` against the run's own summary."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import FLEET, cli, sensors, small_fleet
from safetensors.torch import load_file

from flwr_iot import DataError, SettingsError, predict, prediction
from flwr_iot.clients import mlp
from flwr_iot.clients.training import dense
from flwr_iot.datasets.known import KNOWN_TABLES
from flwr_iot.datasets.reading import text

GAPPY = sensors(1500).pipe(
    lambda frame: frame.assign(
        heat=frame["heat"].mask(frame.index % 11 == 0), mode=frame["mode"].mask(frame.index % 13 == 0)
    )
)
MODBUS = KNOWN_TABLES["modbus"].stand_in(np.random.default_rng(0))[:1500]
KINDS = {
    "binary": {},
    "multiclass": {"target": "level"},
    "regression": {"target": "watts"},
    "bins": {"data": MODBUS, "target": None, "features": None, "strategy": "fedavg"},
    "autoencoder": {"autoencoder": True},
    "fusion": {"strategy": "bounds-fusion", "target": "watts", "partition": "sorted", "sort_by": "load"},
    "module": {"model": "plugs:normalised"},
}


@pytest.fixture(params=KINDS)
def trained(request, run):
    changes = {"data": GAPPY, "split": "random"} | KINDS[request.param]
    return run(**changes), changes["data"]


def test_the_hold_out_gives_the_summarys_scores_exactly(trained, tmp_path):
    results, frame = trained
    frame.iloc[pd.read_csv(results.folder / "holdout.csv")["row"]].to_csv(tmp_path / "held.csv", index=False)
    assert predict(results.folder, tmp_path / "held.csv", tmp_path / "out.csv").scores == results.holdout


def test_the_weights_load_into_the_plain_module(run):
    results = run()
    blueprint = results.model.blueprint
    module = mlp(blueprint.widths)
    module.load_state_dict(load_file(results.folder / "model.safetensors"))
    frame = sensors(20).assign(fan=1.0)
    x = dense(blueprint.encoder.expand(blueprint.encoder.compact(frame)))
    np.testing.assert_allclose(
        module(torch.tensor(x)).detach()[:, 0], predict(results.folder, frame).frame["score"], atol=1e-5
    )


def test_columns_match_by_name_and_rows_keep_their_order(run, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 2000)
    folder, frame = run().folder, sensors(400, seed=5)
    frame.drop(columns="state").iloc[:, ::-1].rename(columns=str.upper).to_csv(
        tmp_path / "new.csv", sep=";", decimal=",", index=False
    )
    result = predict(folder, tmp_path / "new.csv", tmp_path / "out.csv")
    written = pd.read_csv(tmp_path / "out.csv")["prediction"]
    assert (result.rows, result.scores, set(written)) == (400, None, {"ok", "Fault"})
    assert written.tolist() == predict(folder, frame).frame["prediction"].tolist()


def test_the_command_and_a_label_that_looks_like_a_formula(run, tmp_path):
    frame = sensors().replace({"Fault": "=ALARM()"})
    folder = run(data=frame).folder
    frame.to_csv(tmp_path / "new.csv", index=False)
    assert "ROC AUC" in cli("predict", folder, tmp_path / "new.csv", "--out", tmp_path / "out.csv").stdout
    assert set(pd.read_csv(tmp_path / "out.csv")["prediction"]) == {"ok", "'=ALARM()"}


def test_bad_input_loses_nothing(run, table, tmp_path):
    folder, before = run().folder, table.read_bytes()
    with pytest.raises(SettingsError, match="something other than predictions"):
        predict(folder, table, table)
    with pytest.raises(SettingsError, match="Cannot write"):
        predict(folder, table, table / "out.csv")
    with pytest.raises(DataError, match="no column 'heat'"):
        predict(folder, sensors().drop(columns="heat"), tmp_path / "out.csv")
    assert (table.read_bytes(), list(tmp_path.glob("*out.csv*"))) == (before, [])
    (folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(SettingsError, match="damaged"):
        predict(folder, table)


def test_rows_with_a_new_label_count_as_wrong_and_new_words_are_named(run):
    folder, frame = run(target="level").folder, sensors(300, seed=3)
    frame = frame.assign(level=frame["level"].mask(frame.index < 60, "extreme"))
    result = predict(folder, frame)
    assert result.scores["accuracy"] == pytest.approx((result.frame["prediction"] == frame["level"]).mean())
    assert "60 rows" in result.notes[0]
    assert any("Every word of 'mode'" in note for note in predict(folder, frame.assign(mode="turbo")).notes)


def test_each_prediction_names_its_row_time_and_client(run, tmp_path):
    frame = small_fleet()
    lines = frame[:5].to_csv(index=False).splitlines()
    (tmp_path / "new.csv").write_text("\n".join([*lines[:3], "," * lines[0].count(","), *lines[3:]]))
    got = predict(run(FLEET, data=frame).folder, tmp_path / "new.csv").frame
    assert np.diff(got["row"]).tolist() == [1, 2, 1, 1]
    assert (got["time"].tolist(), set(got["client"])) == (frame["time"][:5].tolist(), {"pump-01"})


def test_a_folder_below_the_home_folder_and_a_zip_name_each_rows_file(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "logs").mkdir()
    sensors(20).to_csv(tmp_path / "logs/one.csv", index=False)
    sensors(20).to_csv(tmp_path / "LOGS.ZIP", index=False, compression={"method": "zip", "archive_name": "one.csv"})
    results = run()
    assert set(predict(results, "~/logs").frame["file"]) == {"one.csv"}
    assert set(predict(results, tmp_path / "LOGS.ZIP").frame["file"]) == {"LOGS.ZIP/one.csv"}


WITH_STATE = {
    "personal": {"window": 12, "personal": "finetune"},
    "detector": {"unsupervised": True, "rounds": 1},
    "raw windows": {"window": 4, "model": "plugs:convolution"},
}


@pytest.mark.parametrize("kind", WITH_STATE)
def test_history_survives_blocks_and_any_order_of_rows(run, tmp_path, monkeypatch, kind):
    frame = small_fleet()
    results = run(FLEET, data=frame, split="time", **WITH_STATE[kind])
    whole, held = predict(results.folder, frame).frame, pd.read_csv(results.folder / "holdout.csv")
    assert whole["score"][held["row"]].tolist() == pytest.approx(held["score"].tolist(), rel=1e-4, abs=1e-5)
    assert whole["prediction"][held["row"]].astype(int).tolist() == held["predicted"].tolist()
    monkeypatch.setattr(text, "_BLOCK_BYTES", 5000)
    for order in (frame.sort_values("time"), frame.sample(frac=1, random_state=0)):
        order.to_csv(tmp_path / "new.csv", index=False)
        got = predict(results.folder, tmp_path / "new.csv").frame.set_axis(order.index).sort_index()
        assert got["score"].tolist() == pytest.approx(whole["score"].tolist(), rel=1e-4, abs=1e-5)
        assert got["prediction"].equals(whole["prediction"])


def test_a_new_device_calibrates_from_its_own_rows(run):
    frame = small_fleet(7, 1500)
    new = frame[frame["device"] == "pump-07"]
    folder = run(FLEET, data=frame.drop(new.index), unsupervised=True, rounds=1).folder
    plain, calibrated = predict(folder, new), predict(folder, new, calibrate=new[new["label"] == 0][:400])
    assert "--calibrate" in plain.notes[-1]
    assert calibrated.scores["f1"] > 0.7 > plain.scores["f1"]


def test_two_predictions_into_one_file_never_mix(run, tmp_path, monkeypatch):
    monkeypatch.setattr(prediction, "_CELLS_AT_ONCE", 50)
    folder, tables = run().folder, [sensors(rows, seed=rows) for rows in (3000, 2000)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda table: predict(folder, table, tmp_path / "out.csv"), tables))
    written = pd.read_csv(tmp_path / "out.csv")["prediction"].tolist()
    assert written in [predict(folder, table).frame["prediction"].tolist() for table in tables]
