"""A forecast on real devices."""

import pytest
from deployment_support import NAMES, FakeGrid, with_plain_test_sums, write_fleet
from helpers import model_bytes

from flwr_iot import Config, predict
from flwr_iot.simulation import Run

SETTINGS = {"target": "heat", "features": "load,mode", "horizon": 5, "rounds": 3}


@pytest.fixture
def grid(tmp_path):
    write_fleet(tmp_path)
    return FakeGrid(tmp_path)


def test_devices_get_the_simulations_forecasts_and_intervals(grid, tmp_path, monkeypatch):
    with_plain_test_sums(monkeypatch)
    deployed = grid.run(data="", **SETTINGS)
    place = {"data": tmp_path / "devices", "client_per_file": True, "out": tmp_path / "simulated"}
    with Run.new(Config(**SETTINGS, **place, compare=False, engine="local")) as run:
        simulated = run.finish(report=False)
    assert model_bytes(deployed.folder) == model_bytes(simulated.folder)
    assert deployed.holdout == pytest.approx(simulated.holdout)
    assert deployed.summary["intervals"] == pytest.approx(simulated.summary["intervals"], abs=0.02)
    table, columns = tmp_path / f"devices/{NAMES[0]}.csv", ["prediction", "low", "high", "time"]
    own, rehearsed = predict(grid.model_of(NAMES[0]), table), predict(simulated, table, client=table.name)
    assert own.frame[columns].equals(rehearsed.frame[columns])


def test_a_private_one_is_planned_and_judged_on_the_servers_table(grid):
    summary = grid.run(epsilon=8, **SETTINGS).summary
    assert len(summary["forecast"]["mae_by_step"]) == 5
    assert summary["holdout"]["mae"] < 1.2 * summary["baseline"]["mae"]
