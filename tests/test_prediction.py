"""`predict` against the run's own summary, and ONNX Runtime against `predict`."""

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import cli, sensors
from safetensors.torch import load_file

from flwr_iot import DataError, SettingsError, export, predict
from flwr_iot.clients import mlp
from flwr_iot.clients.training import dense
from flwr_iot.datasets import TASKS
from flwr_iot.datasets.reading import delimited

GAPPY = sensors(1500).pipe(
    lambda frame: frame.assign(
        heat=frame["heat"].mask(frame.index % 11 == 0), mode=frame["mode"].mask(frame.index % 13 == 0)
    )
)
MODBUS = TASKS["modbus"].stand_in(np.random.default_rng(0))[:1500]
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
    changes = {"data": GAPPY} | KINDS[request.param]
    return run(**changes), changes["data"]


def test_the_hold_out_gives_the_summarys_scores_exactly(trained, tmp_path):
    results, frame = trained
    frame.iloc[pd.read_csv(results.folder / "holdout.csv")["row"]].to_csv(tmp_path / "held.csv", index=False)
    assert predict(results.folder, tmp_path / "held.csv", tmp_path / "out.csv").scores == results.holdout


def test_onnx_runtime_agrees_with_predict(trained):
    results, frame = trained
    if "mode" in frame:
        frame = frame.assign(
            mode=frame["mode"].replace({"eco": " ECO"}).mask(frame.index % 17 == 0, "turbo"),
            load=frame["load"] * 1.3 - 15,
        )
    path = export(results.folder)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    assert {column.name for column in session.get_inputs()} == set(results.summary["features"])
    raw = {
        column.name: frame[column.name].fillna("").to_numpy(object)
        if column.type == "tensor(string)"
        else frame[column.name].to_numpy(float)
        for column in session.get_inputs()
    }
    expected = predict(results.folder, frame).frame
    for got, (_, column) in zip(session.run(list(expected), raw), expected.items(), strict=True):
        assert got.tolist() == (
            column.tolist() if got.dtype == object else pytest.approx(column.tolist(), rel=1e-4, abs=1e-4)
        )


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
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 2000)
    folder, frame = run().folder, sensors(400, seed=5)
    frame.drop(columns="state").iloc[:, ::-1].rename(columns=str.upper).to_csv(
        tmp_path / "new.csv", sep=";", decimal=",", index=False
    )
    result = predict(folder, tmp_path / "new.csv", tmp_path / "out.csv")
    written = pd.read_csv(tmp_path / "out.csv")["prediction"]
    assert (result.rows, result.scores, set(written)) == (400, None, {"ok", "Fault"})
    assert written.tolist() == predict(folder, frame).frame["prediction"].tolist()


def test_the_commands_and_a_label_that_looks_like_a_formula(run, tmp_path):
    frame = sensors().replace({"Fault": "=ALARM()"})
    folder = run(data=frame).folder
    frame.to_csv(tmp_path / "new.csv", index=False)
    assert "ROC AUC" in cli("predict", folder, tmp_path / "new.csv", "--out", tmp_path / "out.csv").stdout
    assert set(pd.read_csv(tmp_path / "out.csv")["prediction"]) == {"ok", "'=ALARM()"}
    cli("export", folder, "--out", tmp_path / "a.onnx")
    assert onnx.load(tmp_path / "a.onnx").graph.output[0].name == "prediction"


def test_bad_input_loses_nothing(run, table, tmp_path):
    folder, before = run().folder, table.read_bytes()
    with pytest.raises(SettingsError, match="something other than predictions"):
        predict(folder, table, table)
    with pytest.raises(SettingsError, match="Cannot write"):
        predict(folder, table, table / "out.csv")
    with pytest.raises(DataError, match="no column 'heat'"):
        predict(folder, sensors().drop(columns="heat"), tmp_path / "out.csv")
    assert (table.read_bytes(), list(tmp_path.glob("*out.csv*"))) == (before, [])
    assert "'Jam'" in predict(folder, sensors().replace({"Fault": "Jam"})).notes[0]
    (folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(SettingsError, match="damaged"):
        predict(folder, table)
