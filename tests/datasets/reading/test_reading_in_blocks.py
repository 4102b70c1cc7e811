"""A table that is read in blocks is the table that is read whole."""

from dataclasses import replace
from functools import reduce

import numpy as np
import pandas as pd
import pytest
from reading_support import saved

from flwr_iot.datasets import in_parts
from flwr_iot.datasets.dataset import Reading, joined, load
from flwr_iot.datasets.errors import DataError
from flwr_iot.datasets.reading import blocks, excerpt, text

ROWS = np.arange(6000)
RNG = np.random.default_rng(0)
FLEET = pd.DataFrame(
    {
        "time": pd.Timestamp("2024-05-13") + pd.to_timedelta(ROWS // 3, "min"),
        "site": np.array(["ash", "birch", "cedar"])[ROWS % 3],
        "count": ROWS,
        "heat": RNG.normal(20, 3, len(ROWS)).round(4),
        "mode": RNG.choice(["eco", "full"], len(ROWS)),
        "valve": 0,
        "volts": 230,
        "state": "ok",
    }
).astype({"valve": object})
LATE = {"heat": ([5001, 5502], -999), "mode": (5003, "boost"), "valve": (5004, 1), "state": (5005, "fault")}
LATE |= {"time": (5006, pd.NaT), "site": (5007, "dogwood")}
for name, (rows, value) in LATE.items():
    FLEET.loc[rows, name] = value
BY_SITE = Reading(target="state", client_column="site")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 40_000)
    monkeypatch.setattr(in_parts, "_CELLS_AT_ONCE", 8000)
    monkeypatch.setattr(in_parts, "_BLOCKS_HELD_WHOLE", 1)
    monkeypatch.setattr(excerpt, "LEADING_ROWS", 300)
    monkeypatch.setattr(excerpt, "_MOST_SPELLINGS", 50)


def assert_as_whole(source, reading):
    table, whole = in_parts.load_in_blocks(source, reading), load(source, reading)
    parts = list(table.blocks())
    assert (len(parts) > 1, len(table.head.y), table.head.schema) == (True, 0, whole.schema)
    for name in ("left_out", "notes", "dated", "time_note", "time_fault", "task"):
        assert getattr(table.head, name) == getattr(whole, name)
    assert reduce(joined, parts).fingerprint() == whole.fingerprint()
    assert np.concatenate([part.owners.codes for part in table.blocks()]).tolist() == whole.owners.codes.tolist()
    assert (table.rows, table.has_anomalies) == (len(whole.y), (whole.y == 1).any())
    assert table.client_rows.tolist() == whole.owners.value_counts().tolist()
    return whole


def test_a_table_of_a_few_blocks_is_read_whole(tmp_path, monkeypatch):
    path = saved(tmp_path, FLEET.to_csv(index=False))
    for held, is_whole in ((2, False), (7, True)):
        monkeypatch.setattr(in_parts, "_BLOCKS_HELD_WHOLE", held)
        parts = list(in_parts.load_in_blocks(path, BY_SITE).blocks())
        assert (len(parts) == 1, reduce(joined, parts).fingerprint()) == (is_whole, load(path, BY_SITE).fingerprint())


@pytest.mark.parametrize("csv", [{}, {"sep": ";", "decimal": ","}])
def test_nothing_that_comes_late_is_missed(csv, tmp_path):
    whole = assert_as_whole(saved(tmp_path, FLEET.to_csv(index=False, **csv)), BY_SITE)
    assert (list(whole.features), whole.schema.columns[0].missing) == (["heat", "mode", "valve"], (-999,))


def test_one_devices_late_change_makes_a_description_a_reading(tmp_path):
    floor = np.where(FLEET["site"] == "ash", 3, 7)
    frame = FLEET.assign(floor=floor, gear=np.where(ROWS == 4002, 7, floor), kwh=FLEET["heat"].abs().cumsum().round(2))
    whole = assert_as_whole(saved(tmp_path, frame.to_csv(index=False)), replace(BY_SITE, labels_optional=True))
    assert (whole.left_out["floor"], "gear" in whole.features) == ("describes the device", True)


def test_the_rarer_label_is_the_whole_tables(tmp_path):
    frame = FLEET.assign(state=np.where(ROWS < 2990, "b", "a"))
    assert assert_as_whole(saved(tmp_path, frame.to_csv(index=False)), BY_SITE).target.classes == ("a", "b")


def test_a_folder_with_overlaps_and_a_sensor_that_one_device_lacks(tmp_path):
    for site, rows in FLEET.groupby("site"):
        own = rows.drop(columns=["site", "mode"] if site == "ash" else "site")
        saved(tmp_path, own[:1200].to_csv(index=False), f"{site}/1.csv")
        saved(tmp_path, own[900:].to_csv(index=False), f"{site}/2.csv")
    assert len(assert_as_whole(tmp_path, Reading(target="state", client_per_folder=True)).y) == len(FLEET)


def test_a_wide_table_with_incidents(tmp_path):
    when = pd.date_range("2024-05-13", periods=2000, freq="min")
    wide = pd.DataFrame(RNG.normal(5, 1, (2000, 3)).round(3), when.rename("time"), ["ash", "birch", "cedar"])
    incidents = pd.DataFrame({"device": ["birch", "ash"], "start": when[[1900, 5]], "end": when[[1950, 9]]})
    whole = assert_as_whole(saved(tmp_path, wide.to_csv()), Reading(client_per_column=True, incidents=incidents))
    assert whole.y.sum() == 51 + 5


def test_a_late_word_among_numbers_is_named(tmp_path):
    frame = FLEET.assign(heat=FLEET["heat"].astype(object).mask(ROWS == 5800, "broken"))
    with pytest.raises(DataError, match="column 'heat', row 5802: 'broken'"):
        in_parts.load_in_blocks(saved(tmp_path, frame.to_csv(index=False)), BY_SITE)


def test_the_limit_on_rows_is_a_devices(tmp_path, monkeypatch):
    path = saved(tmp_path, FLEET.to_csv(index=False))
    monkeypatch.setattr(blocks, "MOST_ROWS", 2000)
    assert in_parts.load_in_blocks(path, BY_SITE).rows == len(FLEET)
    monkeypatch.setattr(blocks, "MOST_ROWS", 1999)
    with pytest.raises(DataError, match="The client 'birch' has more than 1,999 rows"):
        in_parts.load_in_blocks(path, BY_SITE)
