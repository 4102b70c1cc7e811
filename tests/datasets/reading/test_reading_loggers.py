"""What loggers and meters export, and the layouts that fleets keep their tables in."""

import sqlite3
from contextlib import closing
from datetime import timedelta
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pytest
from reading_support import read, saved

from flwr_iot.datasets.dataset import Schema, blocks_like, load_like
from flwr_iot.datasets.errors import DataError
from flwr_iot.datasets.reading import text

WHEN = pd.date_range("2024-05-13", periods=60, freq="h")
HEAT, DAMP = np.random.default_rng(0).normal(20, 3, (2, 60)).round(2)
LOG = pd.DataFrame({"time": WHEN.astype(str), "heat": HEAT, "y": (3 * HEAT).round(2)})
TEXT, FINGERPRINT = LOG.to_csv(index=False), read(LOG, target="y").fingerprint()


@pytest.mark.parametrize("block_bytes", [1 << 22, 1000])
def test_a_last_row_of_sums_is_left_out_but_a_last_reading_with_no_time_is_not(block_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_BYTES", block_bytes)
    data = read(saved(tmp_path, f"{TEXT},{HEAT.sum():.2f},{LOG['y'].sum():.2f}\n"), target="y")
    assert (data.fingerprint(), data.notes) == (FINGERPRINT, ["table.csv: left out row 62, which holds totals."])
    assert read(saved(tmp_path, f"{TEXT},95,285\n"), target="y").y[-1] == 285


def test_stacked_and_twin_names(tmp_path):
    rows = LOG.assign(damp=DAMP).to_csv(index=False, header=False)
    data = read(
        saved(tmp_path, f",Pump,Pump,Pump\n,heat,y,damp\ntime,[C],[W],[%]\n{rows}"), target="y", time_column="time"
    )
    assert [(column.name, column.unit) for column in data.schema.columns] == [("heat", "C"), ("damp", "%")]
    data = read(saved(tmp_path, f"time,heat,y,heat\n{rows}"), target="y")
    assert data.features.to_dict("list") == {"heat": HEAT.tolist(), "heat #2": DAMP.tolist()}
    assert list(read(saved(tmp_path, f",in,,out\ntime,heat,y,heat\n{rows}"), target="y").features) == [
        "heat in",
        "heat out",
    ]


def test_a_decimal_comma_is_not_taken_for_a_trailing_separator(tmp_path):
    with pytest.raises(DataError, match="row 62: 5 cells"):
        read(saved(tmp_path, LOG.assign(remark="").to_csv(index=False) + "2024-06-01,20,5,61.5,\n"), target="y")


def test_a_list_of_codes_is_no_number():
    data = read(
        LOG.assign(
            codes=["", "204,207,201", "204"] * 20, total=[f"{123_456_789 + 977 * row**2:,}" for row in range(60)]
        ),
        target="y",
    )
    assert (data.features["codes"][1], data.features["total"][0]) == ("204,207,201", 123_456_789)


def test_a_workbooks_durations_are_seconds_and_its_hidden_sheets_are_passed_over(tmp_path):
    book = openpyxl.Workbook()
    for row in [("ran", "y"), *((timedelta(hours=20 + row), row / 2) for row in range(30))]:
        book.active.append(row)
    hidden = book.create_sheet("lookup")
    hidden.sheet_state, hidden["Z99"], hidden["A1"] = "hidden", 1, 1
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx", target="y").features["ran"].tolist() == [3600 * (20 + row) for row in range(30)]


def test_sqlite(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "log.db")) as database:
        LOG.to_sql("readings", database, index=False)
        assert read(path, target="y").fingerprint() == read(tmp_path, target="y").fingerprint() == FINGERPRINT
        LOG[:3].to_sql("spare", database)
    with pytest.raises(DataError, match=r"has the tables readings, spare\. Name one, as in .*log\.db/readings"):
        read(path, target="y")
    assert read(path / "readings", target="y").fingerprint() == FINGERPRINT


def test_long_ids_stay_apart(tmp_path):
    frame = LOG.assign(sim=[89_445 * 10**14 + row % 3 for row in range(60)])
    frame.assign(sim=frame["sim"].map(Decimal)).to_parquet(tmp_path / "a.parquet")
    lines = saved(tmp_path, frame.to_json(orient="records", lines=True) + '{"heat": 20}', "a.jsonl")
    for path in (tmp_path / "a.parquet", lines):
        assert list(read(path, target="y", client_column="sim").owners) == frame["sim"].astype(str).tolist()
    with pytest.raises(DataError, match="lose digits"):
        read(frame.astype({"sim": float}), target="y", client_column="sim")


def test_names_that_carry_a_serial_number(tmp_path):
    def device(serial):
        return LOG.rename(columns={"heat": f"heat (S/N {serial})", "y": f"{serial}_y"})

    for serial in (501, 502):
        saved(tmp_path, device(serial).to_csv(index=False), f"{serial}.csv")
    data = read(tmp_path, target="y", client_per_file=True)
    assert (data.features.to_dict("list"), data.target.name) == ({"heat": 2 * HEAT.tolist()}, "y")
    for schema in (data.schema, read(device(501), target="y").schema):
        assert load_like(schema, device(777)).y.tolist() == LOG["y"].tolist()


def test_one_number_in_one_name_is_no_serial(tmp_path):
    for size in (100, 250):
        saved(tmp_path, LOG.assign(**{f"dust {size}": DAMP}).to_csv(index=False), f"{size}.csv")
    assert list(read(tmp_path, target="y", client_per_file=True).features) == ["heat", "dust 100", "dust 250"]


def test_a_sensor_that_a_device_lacked_in_training_may_be_absent_later(tmp_path):
    saved(tmp_path, TEXT, "ash.csv")
    saved(tmp_path, LOG.assign(damp=DAMP).to_csv(index=False), "birch.csv")
    data = read(tmp_path, target="y", client_per_file=True)
    assert load_like(data.schema, tmp_path).fingerprint() == data.fingerprint()
    assert [block.features["damp"].isna().all() for block in blocks_like(data.schema, tmp_path)] == [True, False]
    with pytest.raises(DataError, match="no column 'heat'"):
        load_like(data.schema, LOG.drop(columns="heat"))


def test_the_labels_may_be_in_the_test_table_alone():
    test = LOG.assign(state=["ok", "ok", "fault"] * 20)
    data = read(LOG, target="state", labels_optional=True, test_data=test)
    assert data.target == read(LOG, target="state", labels_optional=True, test_data={"ash": test}).target
    assert np.isnan(data.y).all()
    assert load_like(data.schema, test).y.tolist() == [0, 0, 1] * 20


METERS = pd.DataFrame({"time": WHEN, "ash": HEAT, "birch": np.where(np.arange(60) < 10, np.nan, DAMP), "air": DAMP / 2})


def test_a_column_for_each_meter(tmp_path):
    path = saved(tmp_path, METERS.to_csv(sep=";", decimal=","))
    data = read(path, client_per_column=True, target="value", features=("air",))
    long = METERS.melt(["time", "air"], var_name="meter", ignore_index=False).dropna().sort_index(kind="stable")
    assert data.fingerprint() == read(long, target="value", client_column="meter").fingerprint()
    assert data.rows.tolist() == (long.index + 2).tolist()
    later = load_like(data.schema, METERS[:1].assign(cedar=7.5))
    assert (list(later.owners), later.y.tolist()) == (["ash", "cedar"], [HEAT[0], 7.5])
    with pytest.raises(DataError, match="'ash' is in kW, but 'air' in °C"):
        read(METERS.assign(ash="5 kW", air="7 °C"), client_per_column=True, labels_optional=True)


INCIDENTS = pd.DataFrame(
    [
        ("bearing", "Ash", "2024-05-13 02:00", "2024-05-13 04:00"),
        ("seal", "birch", "2024-05-14", "2024-05-14"),
        ("open", "air", "2024-05-15 09:30", None),
        ("too late", "ash", "2025-01-01 00:00", "2025-01-02 00:00"),
    ],
    columns=["what", "pump", "start", "end"],
)
WITHIN = {"ash": [2, 3, 4], "birch": list(range(24, 48)), "air": [58, 59]}


def test_incidents_become_the_label(tmp_path):
    data = read(METERS, client_per_column=True, incidents=INCIDENTS)
    assert {name: (data.rows[(data.owners == name) & (data.y == 1)] - 1).tolist() for name in WITHIN} == WITHIN
    assert (data.target.name, data.notes[-1]) == (
        "label",
        "No reading lies within 1 incident of the DataFrame: row 4. Check the device and the times there.",
    )
    schema = Schema.model_validate_json(data.schema.model_dump_json())
    assert np.isnan(load_like(schema, METERS).y).all()
    assert load_like(schema, METERS, incidents=INCIDENTS).y.tolist() == data.y.tolist()
    for name in WITHIN:
        saved(tmp_path, TEXT, f"{name}.csv")
    by_file = read(tmp_path, client_per_file=True, incidents=INCIDENTS)
    assert np.flatnonzero(by_file.y[by_file.owners == "ash.csv"]).tolist() == WITHIN["ash"]


@pytest.mark.parametrize(
    ("incidents", "flags", "message"),
    [
        (INCIDENTS.drop(columns="end"), {}, "a column 'end'"),
        (INCIDENTS.drop(columns="pump"), {}, "names the incidents' devices"),
        (INCIDENTS.assign(end="2020-01-01"), {}, "row 1: the end is not a time after the start"),
        (INCIDENTS.assign(start="01/05/2024", end="02/06/2024"), {}, "day or their month first"),
        (INCIDENTS.assign(start="2024-05-13T00:00+02:00"), {}, "with a zone or without"),
        (INCIDENTS[3:], {}, "No reading lies within an incident"),
        (INCIDENTS, {"target": "value"}, "leave --target"),
        (INCIDENTS.rename(columns={"pump": "device"}), {"client_per_column": False}, "the readings name none"),
    ],
)
def test_incidents_that_cannot_be_placed_are_refused(incidents, flags, message):
    with pytest.raises(DataError, match=message):
        read(METERS, incidents=incidents, **{"client_per_column": True, **flags})


def test_without_labels_a_devices_description_goes_and_an_untripped_switch_and_a_total_stay():
    fleet = LOG.assign(site=["ash", "birch"] * 30, lat=[50.1, 51.2] * 30, make=["x", "y"] * 30, leak="off", volts=230)
    fleet = pd.concat([fleet] * 2).assign(time=np.repeat(WHEN, 2), kwh=np.cumsum(np.tile(HEAT, 2)) % 2000)
    for frame in (fleet, fleet.sample(frac=1, random_state=0)):
        data = read(frame, client_column="site", labels_optional=True)
        assert [(each.name, each.total) for each in data.schema.columns] == [
            ("heat", False),
            ("y", False),
            ("leak", False),
            ("kwh", True),
        ]
        assert [data.left_out[name] for name in ("lat", "make", "volts")] == ["describes the device"] * 2 + ["constant"]
    assert list(read(fleet, client_column="site", target="y").features) == ["heat", "lat", "make", "kwh"]
