"""The known tables, the synthetic fleet and the real data sets."""

import hashlib
import http.server
import threading
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from helpers import real
from reading_support import read, saved

from flwr_iot.datasets import fetch
from flwr_iot.datasets.errors import DataError
from flwr_iot.datasets.known import KNOWN_TABLES
from flwr_iot.datasets.synthetic_fleet import SENSORS, fleet


@pytest.mark.parametrize("task", [task for task, known in KNOWN_TABLES.items() if known.recognised])
@pytest.mark.parametrize(
    "stamps",
    [{}, {"date": "25-Apr-19", "time": " 09:14:00 "}, {"ts": 1556208840, "date": "25-Apr-19", "time": "9:14:00"}],
)
def test_known_tables_are_recognised_in_each_layout(task, stamps):
    data = read(KNOWN_TABLES[task].stand_in(np.random.default_rng(0))[:300].assign(**stamps).rename(columns=str.upper))
    assert (data.task, tuple(data.features), data.synthetic) == (task, KNOWN_TABLES[task].features, False)


def test_giveaways_are_never_features():
    assert "label" not in read(task="weather", target="type").features
    with pytest.raises(DataError, match="gives the label away"):
        read(task="weather", features=("humidity", "type"))


def test_the_fleet_names_its_devices_and_is_never_recognised():
    data = read(task="fleet")
    assert (tuple(data.features), len(data.owners.categories), data.dated, data.synthetic) == (SENSORS, 20, True, True)
    assert set(np.diff(data.moments[:2000])) == {60}
    assert data.fingerprint() == read(task="fleet").fingerprint()
    shares = np.bincount(data.owners.codes, data.y) / 4000
    assert shares.min() < shares.max() / 3
    assert np.bincount(np.arange(80_000) % 4000 // 400, data.y).min() > 0
    with pytest.raises(DataError, match="gives the label away"):
        read(task="fleet", features=("flow", "cause"))
    with pytest.raises(DataError, match="not one of the known tables"):
        read(fleet(np.random.default_rng(0), devices=1, rows=300))


def test_an_incident_in_the_fleet_shifts_its_cause_alone():
    table = fleet(np.random.default_rng(1), devices=1, rows=6000, shifted="current")
    readings, normal = table[list(SENSORS)], table["label"] == 0
    far = ((readings - readings[normal].mean()) / readings[normal].std())[~normal].abs().mean()
    assert far["current"] > 3 > 1.5 > far.drop("current").max()
    assert set(table["cause"][~normal]) == {"current"}
    assert readings[normal].corr()["flow"]["current"] > 0.7


def test_real_spellings_are_one_value():
    assert read(real("ton_iot/Train_Test_IoT_Fridge.csv")).features["temp_condition"].nunique() == 2
    assert read(real("ton_iot/Train_Test_IoT_Garage_Door.csv")).features["sphone_signal"].nunique() == 2
    raw = read(real("power/raw_xeon_e5_2640"), target="powerWatts")
    assert (len(raw.y), raw.target.kind, raw.left_out["timestamp"]) == (6102, "regression", "a timestamp")


@pytest.mark.parametrize(
    ("name", "flags", "rows", "clients", "time", "left_out"),
    [
        ("skab", {"target": "anomaly", "client_per_file": True}, 37_401, 34, ("datetime",), "datetime"),
        ("beijing", {"target": "PM2.5", "client_per_file": True}, 61_200, 6, ("year", "month", "day", "hour"), "No"),
        ("cmapss/train.csv.gz", {"target": "life", "client_column": "engine"}, 20_631, 100, (), "cycle"),
        ("wsn/single_hop.csv", {"target": "label", "client_column": "mote_id"}, 18_914, 4, (), "reading"),
        ("power/servers.csv", {"client_column": "server"}, 57_633, 4, (), "workload"),
        ("ton_iot/Train_Test_IoT_Modbus.csv", {"client_per_file": True}, 51_106, 1, ("ts",), "type"),
        ("ton_iot/Train_Test_IoT_Weather.csv", {"client_per_file": True}, 39_260, 1, ("date", "time"), "type"),
    ],
)
def test_real_tables_load_as_they_are(name, flags, rows, clients, time, left_out):
    data = read(real(name), **flags)
    assert (len(data.y), len(data.owners.categories), data.schema.clock.columns) == (rows, clients, time)
    assert left_out in data.left_out
    assert not any(column.missing for column in (*data.schema.columns, data.target))


def test_fetch_from_a_local_server(tmp_path, monkeypatch):
    content = b"cpu_idle,bytes_in,bytes_out,powerWatts\n90,1,2,100\n"
    saved(tmp_path, content, "raw.csv")
    with http.server.HTTPServer(
        ("127.0.0.1", 0), partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        local = replace(fetch.DOWNLOADS["power"], url=f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setitem(fetch.DOWNLOADS, "power", replace(local, checksums={"raw.csv": "0" * 64}))
        with pytest.raises(ConnectionError, match="does not match"):
            fetch.fetch("power", tmp_path / "out")
        assert not list((tmp_path / "out").rglob("*.csv"))
        monkeypatch.setitem(
            fetch.DOWNLOADS, "power", replace(local, checksums={"raw.csv": hashlib.sha256(content).hexdigest()})
        )
        assert "Apache-2.0" in fetch.fetch("power", tmp_path / "out")
        server.shutdown()
    assert (tmp_path / "out/power.csv").read_text() == "cpu,network,power\n10,3,100\n"
    assert "nothing is downloaded" in fetch.fetch("ton-iot", tmp_path / "none")
    assert not (tmp_path / "none").exists()
