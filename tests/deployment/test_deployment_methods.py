"""Methods whose server has more to do than average, on real devices."""

import pytest
from deployment_support import NAMES, FakeGrid, write_fleet
from helpers import flat

from flwr_iot import Config, SettingsError
from flwr_iot.deployment import roster
from flwr_iot.engines import remote
from flwr_iot.simulation import Run
from flwr_iot.store.model_files import load_model


@pytest.fixture
def grid(tmp_path, monkeypatch):
    monkeypatch.setattr(roster, "LOOK_SECONDS", 0.001)
    monkeypatch.setattr(remote, "_POLL_SECONDS", 0.001)
    monkeypatch.setattr("flwr_iot.deployment.run.run_report", lambda *_: {})
    write_fleet(tmp_path)
    return FakeGrid(tmp_path)


@pytest.mark.parametrize("method", [{"strategy": "ifca"}, {"strategy": "fedavg", "personal": "ditto"}], ids=str)
def test_devices_own_models_and_their_curve_are_the_simulations(grid, tmp_path, method):
    given = {"target": "watts", "features": "heat,load,mode", "rounds": 3, "split": "time", "keep_best": True, **method}
    deployed = grid.run(data="", **given)
    own = {"data": tmp_path / "devices", "client_per_file": True, "out": tmp_path / "simulated"}
    with Run.new(Config(**given, **own, engine="local", compare=False)) as run:
        simulated = run.finish(report=False)
    assert deployed.rounds["mae"].equals(simulated.rounds["mae"])
    for name, model in zip(NAMES, simulated.model.personal.values(), strict=True):
        assert flat(load_model(grid.model_of(name)).weights).tobytes() == flat(model.weights).tobytes()


def test_a_method_that_needs_the_virtual_clock_is_refused(grid):
    with pytest.raises(SettingsError, match=r"FedBuff runs only in a simulation.*asynchronous"):
        grid.run(strategy="fedbuff")
    assert "train" not in {kind for _, kind, _ in grid.asked}
