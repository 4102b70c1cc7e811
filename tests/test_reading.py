"""Files as people save them give the clean file's result, or a message that says why not."""

import gzip
import hashlib
import http.server
import lzma
import threading
import zipfile
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from helpers import real, sensors

from flwr_iot.datasets import TASKS, DataError, fetch, load
from flwr_iot.datasets.reading import delimited, sources

CLEAN = (
    sensors(150)[["heat", "load", "mode", "fan", "state"]]
    .assign(bytes=np.arange(150) ** 2 * 137 % 99_991)
    .rename(columns={"heat": "heat °C"})
)
TEXT = CLEAN.to_csv(index=False)
HEADER, *LINES = TEXT.splitlines()


def respelled(column, form, **csv):
    return CLEAN.assign(**{column: CLEAN[column].map(form)}).to_csv(index=False, **csv)


SAVED = {
    "semicolons and decimal commas": CLEAN.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": CLEAN.to_csv(index=False, decimal=","),
    "tabs": CLEAN.to_csv(index=False, sep="\t"),
    "bars": CLEAN.to_csv(index=False, sep="|"),
    "windows": ("\ufeff" + TEXT.replace("\n", "\r\n")).encode(),
    "old mac": TEXT.replace("\n", "\r"),
    "utf-16": CLEAN.to_csv(index=False, sep="\t").encode("utf-16"),
    "cp1252": TEXT.encode("cp1252"),
    "title": "Pump readings\nExported,2024-05-01\n\n" + TEXT,
    "padded title": "Pump readings,,,,,\n,,,,,\n" + TEXT,
    "separator hint": "sep=;\n" + CLEAN.to_csv(index=False, sep=";"),
    "empty rows": "\n".join(["", HEADER, "", *LINES[:9], ",,,,,", "   ", *LINES[9:], "", ""]),
    "units": "\n".join([HEADER, "°C,%,,,,B", *LINES]),
    "totals": TEXT + "Total,7000,,,3,1\n",
    "footnote": TEXT + "\nRecorded in hall 3\n",
    "repeated header": "\n".join([HEADER, *LINES[:70], HEADER, *LINES[70:]]),
    "letter case": TEXT.upper(),
    "padding": TEXT.replace(",", " , "),
    "trailing separator": "\n".join([HEADER, *(line + "," for line in LINES)]),
    "index": CLEAN.to_csv(),
    "column order": CLEAN.iloc[:, ::-1].to_csv(index=False),
    "thousands commas": respelled("bytes", "{:,}".format),
    "thousands spaces": respelled("bytes", lambda value: f"{value:,}".replace(",", "\u202f")),
    "thousands points": respelled("bytes", lambda value: f"{value:,}".replace(",", "."), sep=";", decimal=","),
    "units in cells": respelled("load", "{} %".format),
    "line breaks in cells": respelled("mode", lambda mode: mode.replace(" ", "\n")),
    "booleans": respelled("fan", {"on": "TRUE", "off": "0"}),
}


def saved(tmp_path, content, name="table.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


def assert_clean(data):
    assert data.fingerprint() == load(CLEAN, target="state").fingerprint()
    features = data.features.rename(columns=str.lower)
    assert features["load"].tolist() == CLEAN["load"].tolist()
    assert data.y.tolist() == (CLEAN["state"] == "Fault").tolist()


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("block_bytes", [1 << 22, 1500])
def test_text_as_people_save_it(form, block_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", block_bytes)
    assert_clean(load(saved(tmp_path, SAVED[form]), target="state"))


@pytest.mark.parametrize("form", ["units", "totals", "footnote", "repeated header"])
def test_no_row_is_dropped_in_silence(form, tmp_path):
    assert "left out row" in load(saved(tmp_path, SAVED[form]), target="state").notes[0]


def test_other_formats(tmp_path):
    CLEAN.assign(blob=b"\xff").to_parquet(tmp_path / "a.parquet")
    with pd.ExcelWriter(tmp_path / "a.xlsx") as workbook:
        pd.DataFrame({"About": ["pumps"]}).to_excel(workbook, sheet_name="notes")
        CLEAN.to_excel(workbook, sheet_name="data", startrow=2, startcol=1, index=False)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("1.csv", CLEAN[:50].to_csv(index=False))
        archive.writestr("2.csv", CLEAN[50:].to_csv(index=False))
    saved(tmp_path, gzip.compress(TEXT.encode()), "a [1].CSV.GZ")
    saved(tmp_path, lzma.compress(TEXT.encode()), "a.csv.xz")
    paths = list(tmp_path.iterdir())
    assert len(paths) == 5
    for path in paths:
        assert_clean(load(path, target="State"))


def test_a_folder_matches_columns_by_name(tmp_path):
    (tmp_path / "more").mkdir()
    CLEAN[:60].to_csv(tmp_path / "a.csv", index=False, sep=";", decimal=",")
    CLEAN[60:].iloc[:, ::-1].rename(columns=str.upper).to_parquet(tmp_path / "more/b.parquet", index=False)
    saved(tmp_path, "hello", "README.md")
    assert_clean(load(tmp_path, target="state"))
    data = load(tmp_path, target="state", client_per_file=True)
    assert data.owners.value_counts().to_dict() == {"a.csv": 60, "more/b.parquet": 90}
    assert "README.md" in data.notes[0]


def test_a_folder_of_different_devices_is_refused(tmp_path):
    for task in ("modbus", "weather"):
        TASKS[task].stand_in(np.random.default_rng(0))[:50].to_csv(tmp_path / f"{task}.csv", index=False)
    with pytest.raises(DataError, match=r"weather\.csv has none of the features"):
        load(tmp_path)


def test_rows_keep_their_numbers_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 700)
    monkeypatch.setattr(delimited, "_SAMPLE_BYTES", 300)
    lines = ["Title", HEADER.replace("°", ""), *LINES[:40], "", "# a note", *LINES[40:], "20,broken,éco,on,ok,1"]
    with pytest.raises(DataError, match=f"table.csv, column 'load', row {len(lines)}: 'broken'"):
        load(saved(tmp_path, "\n".join(lines).encode("cp1252")), target="state")


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ("", {}, "is empty"),
        (HEADER, {}, "no rows"),
        (bytes(range(256)) * 9, {}, "table.csv"),
        ("1,2\n3,4\n5,6\n", {}, "no header"),
        (TEXT, {"target": "stat"}, "Did you mean 'state'"),
        (TEXT, {"target": None}, "--target"),
        (TEXT, {"features": ["loads"]}, "Did you mean 'load'"),
        (TEXT, {"features": ["state"]}, "is the target"),
        (TEXT, {"anomaly": "falt"}, "Did you mean 'fault'"),
        (TEXT.replace("fan", "Load"), {}, "both named"),
        (TEXT + "1,2,eco\n", {}, "row 152: 3 cells"),
        (TEXT + "1,1e99,eco,on,ok,3\n", {}, "column 'load', row 152"),
        (TEXT.replace("Fault", "ok"), {}, "only the label 'ok'"),
        ('a,state\n"1,234",ok\n"2,345",bad\n"7,001",ok\n', {}, "decimals or thousands"),
        (",".join(f"c{index}" for index in range(5001)) + "\n" + "1," * 5000 + "1\n", {}, "more than 5,000 columns"),
    ],
    ids=range(15),
)
def test_a_message_names_the_cause(content, arguments, message, tmp_path):
    with pytest.raises(DataError, match=message):
        load(saved(tmp_path, content), **{"target": "state", **arguments})


@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet", "a.xlsx", "a.zip"])
def test_a_damaged_file_is_named(name, tmp_path):
    with pytest.raises(DataError, match=f"{name} cannot be read"):
        load(saved(tmp_path, TEXT, name), target="state")


def test_too_many_rows_are_refused_before_parsing(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "MOST_ROWS", 10)
    monkeypatch.setattr(sources, "MOST_ROWS", 10)
    CLEAN.to_parquet(tmp_path / "a.parquet")
    for path in (saved(tmp_path, TEXT), tmp_path / "a.parquet"):
        with pytest.raises(DataError, match="which is the limit"):
            next(sources.read_blocks(path))


def test_an_ambiguous_comma_is_settled_by_the_flag(tmp_path):
    path = saved(tmp_path, 'a,state\n"1,234",ok\n"2,345",bad\n"7,001",ok\n')
    assert [load(path, target="state", decimal=mark).features["a"][0] for mark in ",."] == [1.234, 1234]


def test_columns_that_are_no_readings_are_listed():
    rows = len(CLEAN)
    extra = {
        "device_id": np.arange(rows) % 3, "n": np.arange(rows), "firmware": "v2", "spare": None,
        "seen": pd.date_range("2024-01-01", periods=rows, freq="7min"), "clock": 1.7e9 + 10 * np.arange(rows),
        "ticket": [f"T{index * 7}x" for index in range(rows)],
    }  # fmt: skip
    data = load(CLEAN.assign(**extra), target="state")
    assert list(data.features) == [name for name in CLEAN if name != "state"]
    assert list(data.left_out) == list(extra)


def test_a_third_state_beside_on_and_off_makes_a_category():
    frame = CLEAN.assign(fan=CLEAN["fan"].mask(CLEAN.index == 70, "standby"))
    assert list(load(frame, target="state").features["fan"].cat.categories) == ["off", "on", "standby"]


def test_missing_cells_are_kept_and_missing_targets_are_counted(tmp_path):
    data = load(saved(tmp_path, TEXT + "n/a,#DIV/0!,,on,ok,inf\n1,2,eco,on,,3\n"), target="state")
    assert len(data.y) == 151
    assert data.features.iloc[-1].isna().sum() == 4
    assert "1 rows with no target, the first at table.csv, column 'state', row 153" in data.notes[0]


@pytest.mark.parametrize(
    ("labels", "arguments", "kind", "classes"),
    [
        ([1, 1, 1, 0], {}, "binary", ("0", "1")),
        ([True, True, True, False], {}, "binary", ("False", "True")),
        (["attack", "Attack ", "attack", "normal"], {}, "binary", ("normal", "attack")),
        ([1, 1, 1, -1], {}, "binary", ("1", "-1")),
        (["a", "b", "b", "b"], {}, "binary", ("b", "a")),
        (["a", "b", "b", "b"], {"anomaly": "B"}, "binary", ("a", "b")),
        (["1", "1.0", "1", "0"], {}, "binary", ("0", "1")),
        ([2, 10, 1, 1], {}, "multiclass", ("1", "2", "10")),
        ([2, 10, 1, 1], {"kind": "regression"}, "regression", ()),
        ([0.5, 1.5, 2, 2], {}, "regression", ()),
    ],
)
def test_the_kind_and_the_anomaly(labels, arguments, kind, classes):
    target = load(pd.DataFrame({"x": [3, 1, 4, 1.5], "y": labels}), target="y", **arguments).target
    assert (target.kind, target.classes) == (kind, classes)


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d %H:%M", "%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d-%b-%y %H:%M", "%d.%m.%Y %H:%M"]
)
def test_dates_in_any_spelling_give_the_same_order(form):
    moments = pd.Series(pd.date_range("2024-01-01", periods=len(CLEAN), freq="11h")).sample(frac=1, random_state=0)
    data = load(CLEAN.assign(seen=moments.dt.strftime(form).to_numpy()), target="state", timed=True)
    assert data.moments.argsort().tolist() == moments.to_numpy().argsort().tolist()


def test_ambiguous_dates_are_refused():
    with pytest.raises(DataError, match="day or its month first"):
        load(CLEAN.assign(seen=["01/02/2024", "02/01/2024"] * 75), target="state", timed=True)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    "stamps",
    [{}, {"date": "25-Apr-19", "time": " 09:14:00 "}, {"ts": 1556208840, "date": "25-Apr-19", "time": "9:14:00"}],
)
def test_known_tables_are_recognised_in_each_layout(task, stamps):
    data = load(TASKS[task].stand_in(np.random.default_rng(0))[:300].assign(**stamps).rename(columns=str.upper))
    assert (data.task, tuple(data.features), data.synthetic) == (task, TASKS[task].features, False)


def test_giveaways_are_never_features():
    assert "label" not in load(task="weather", target="type").features
    with pytest.raises(DataError, match="gives the label away"):
        load(task="weather", features=["humidity", "type"])


def test_real_spellings_are_one_value():
    assert load(real("ton_iot/Train_Test_IoT_Fridge.csv")).features["temp_condition"].nunique() == 2
    assert load(real("ton_iot/Train_Test_IoT_Garage_Door.csv")).features["sphone_signal"].nunique() == 2
    raw = load(real("power/raw_xeon_e5_2640"), target="powerWatts")
    assert (len(raw.y), raw.target.kind, raw.left_out["timestamp"]) == (6102, "regression", "a timestamp")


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
