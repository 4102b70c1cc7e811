"""`--start-from`: next month's run."""

import numpy as np
import pandas as pd
import pytest
from helpers import flat, model_bytes

from flwr_iot import Config, DataError, SettingsError, predict, simulate
from flwr_iot.simulation import Run

QUICK = {"engine": "local", "compare": False, "rounds": 4}


def month(path, number, devices="abcd", bias=0.0):
    """Synthetic meters whose power follows their load."""
    rng, rows = np.random.default_rng(number), 400
    times = pd.date_range(f"2026-{number:02}-01", periods=rows, freq="h")
    table = pd.DataFrame([(time, device) for device in devices for time in times], columns=["time", "device"])
    table["load"], table["heat"] = rng.uniform(0, 100, len(table)).round(1), rng.normal(40, 5, len(table)).round(2)
    table["watts"] = (200 + bias + 2 * table["load"] + rng.normal(0, 2, len(table))).round(1)
    table.to_csv(path, index=False)
    return path


def finished(**settings):
    with Run.new(Config(**QUICK | settings)) as run:
        return run.finish(report=False)


@pytest.fixture(scope="module")
def january(tmp_path_factory):
    folder = tmp_path_factory.mktemp("january")
    table = month(folder / "january.csv", 1)
    return finished(data=table, target="watts", client_column="device", personal="none", out=folder / "january")


def test_it_scores_the_old_model_as_predict_does_on_the_newest_rows(january, tmp_path):
    table = month(tmp_path / "february.csv", 2, "abcdef", bias=60)
    february = finished(data=table, start_from=january.folder, out=tmp_path / "february")
    newest = pd.read_csv(table).groupby("device").tail(february.summary["rows"]["holdout"] // 6)
    against = february.summary["started_from"]
    assert against["old"]["mae"] == pytest.approx(predict(january, newest).scores["mae"], rel=1e-4)
    assert against["new"]["mae"] == pytest.approx(predict(february, newest).scores["mae"], rel=1e-4)
    assert against["better"]
    assert "this model beats that of january" in february.summary["findings"][0]
    assert february.summary["client_names"] == list("abcdef")
    assert model_bytes(simulate(february.config.but(out=tmp_path / "again")).folder) == model_bytes(february.folder)


def test_training_begins_at_the_old_weights_and_encoding(january, tmp_path):
    table = month(tmp_path / "february.csv", 2, bias=60)
    february = finished(data=table, start_from=january.folder, lr=1e-9, rounds=1, out=tmp_path / "february")
    np.testing.assert_allclose(flat(february.model.weights), flat(january.model.weights), atol=1e-5)
    assert february.model.blueprint.encoder == january.model.blueprint.encoder


def test_a_new_choice_drops_the_earlier_settings_that_went_with_the_old_one(january, tmp_path):
    old = {"strategy": "fedbuff", "set": "buffer=2", "optimizer": "sgd", "momentum": 0.5, "batch_size": 50}
    first = finished(data=january.config.data, target="watts", client_column="device", **old, out=tmp_path / "first")
    new = finished(start_from=first.folder, strategy="fedavg", optimizer="adam", out=tmp_path / "second").config
    assert (new.set, new.momentum, new.batch_size) == (None, 0, 50)


def test_privacy_budgets_add_up_and_a_model_without_privacy_has_none(january, tmp_path):
    table, private = january.config.data, {"epsilon": 4.0, "personal": "none"}
    first = finished(data=table, target="watts", client_column="device", **private, out=tmp_path / "first")
    second = finished(start_from=first.folder, out=tmp_path / "second").summary["privacy"]
    assert (second["epsilon"], second["this_run"]) == pytest.approx((8, 4), rel=0.02)
    assert second["delta"] == 2 * first.summary["privacy"]["delta"]
    assert finished(start_from=january.folder, **private, out=tmp_path / "third").summary["privacy"]["epsilon"] is None


def test_what_the_old_model_cannot_take_is_refused(january, tmp_path):
    start = {"start_from": january.folder, "out": tmp_path / "february"}
    with pytest.raises(SettingsError, match="--hidden cannot change"):
        finished(**start, hidden=(3,))
    pd.read_csv(january.config.data).drop(columns="heat").to_csv(tmp_path / "less.csv", index=False)
    with pytest.raises(DataError, match="heat"):
        finished(**start, data=tmp_path / "less.csv")
    assert not start["out"].exists()
