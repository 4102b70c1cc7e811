"""`fit`, and methods and networks that are passed as objects."""

import numpy as np
import pytest
from helpers import model_bytes, sensors, small_fleet

import flwr_iot
from flwr_iot.algorithms import FedProx

FRAMES = {name: frame.drop(columns="device") for name, frame in small_fleet(3, 500).groupby("device")}
CELL = """
import torch
from flwr_iot.strategies import Algorithm

class Still(Algorithm):
    def client_step(self, payload, state, client):
        return super().client_step(payload, state, client)

class Net(torch.nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(torch.nn.Linear(inputs, 4), torch.nn.Tanh(), torch.nn.Linear(4, outputs))
"""
SMALL = {"target": "watts", "features": "heat,load", "clients": 2, "rounds": 2}


def test_frames_in_and_a_model_out_with_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = flwr_iot.fit(FRAMES, target="label", rounds=3, personal="scale")
    assert not list(tmp_path.iterdir())
    assert model.summary["client_names"] == list(FRAMES)
    ours = model.predict(FRAMES["pump-02"], client="pump-02").frame
    saved = model.save("run")
    assert (saved.summary, (tmp_path / "run/report.html").exists()) == (model.summary, True)
    assert flwr_iot.predict("run", FRAMES["pump-02"], client="pump-02").frame.equals(ours)
    assert flwr_iot.export(model, tmp_path / "pump.onnx", client="pump-02").exists()
    with pytest.raises(flwr_iot.SettingsError, match="never overwrites"):
        model.save("run")
    assert flwr_iot.resume("run", data=FRAMES, rounds=4).summary["rounds"] == 4


def test_a_cells_classes_run_on_workers_and_in_a_study(tmp_path):
    exec(CELL, cell := {"__name__": "__main__"})
    own = SMALL | {"strategy": cell["Still"], "model": cell["Net"]}
    here = flwr_iot.fit(sensors(300), **own)
    plan = {"title": "Cell", "seeds": 1, "experiment": [{"title": "Mine", "methods": {"mine": own}}]}
    table = flwr_iot.study(plan, tmp_path / "study", data=sensors(300), workers=1)
    assert table["mae"].tolist() == [here.holdout["mae"]]
    assert np.isfinite(here.predict(sensors(9)).frame["prediction"]).all()


def test_a_small_file_waits_neither_for_ray_nor_until_it_is_saved_for_the_disk(table, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", (synced := []).append)
    model = flwr_iot.fit(table, **SMALL)
    assert (model.config.engine, synced) == ("local", [])
    model.save(tmp_path)
    assert synced


def test_an_instance_is_the_same_as_its_name(run):
    assert model_bytes(run(strategy=FedProx(0.5)).folder) == model_bytes(
        run(strategy="fedprox", proximal_mu=0.5).folder
    )


def test_a_later_process_is_told_that_an_object_was_not_stored(run, monkeypatch):
    folder = run(strategy=FedProx(0.5)).folder
    monkeypatch.setattr("flwr_iot.plugins._objects", {})
    with pytest.raises(flwr_iot.SettingsError, match=r"FedProx\(\) was passed as an object"):
        flwr_iot.resume(folder, rounds=5)
