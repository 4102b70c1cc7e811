"""Another table is read as a schema's own was."""

from functools import reduce

import numpy as np
import pandas as pd
import pytest
from helpers import sensors
from reading_support import read, saved

from flwr_iot.datasets.dataset import Column, Schema, blocks_like, joined, load_like
from flwr_iot.datasets.errors import DataError
from flwr_iot.datasets.reading import text
from flwr_iot.datasets.target import Target

FRAME = sensors(600)[["heat", "load", "mode", "fan", "site", "state"]].assign(
    time=pd.date_range("2024-05-01", periods=600, freq="h")
)
DATA = read(FRAME, target="state", client_column="site")


def test_blocks_join_up_to_the_whole_table(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 3000)
    schema = Schema.model_validate_json(DATA.schema.model_dump_json())
    path = saved(tmp_path, FRAME.iloc[:, ::-1].to_csv(index=False).upper() + "Logged in hall 3\n")
    blocks = list(blocks_like(schema, path))
    both = reduce(joined, blocks)
    assert (schema, len(blocks) > 3, both.rows.tolist()) == (DATA.schema, True, list(range(2, 602)))
    assert both.fingerprint() == load_like(schema, path).fingerprint()
    assert (both.row_hashes.tolist(), both.y.tolist()) == (DATA.row_hashes.tolist(), DATA.y.tolist())
    assert "left out row 602" in blocks[-1].notes[0]
    assert set(load_like(schema, FRAME.assign(site="NORTH")).owners) == {"north"}


def test_only_the_features_are_needed(tmp_path):
    data = load_like(DATA.schema, FRAME[list(DATA.features)])
    assert (np.isnan(data.y).all(), data.owners, data.moments) == (True, None, None)
    assert "no column 'time'" in data.notes[0]
    with pytest.raises(DataError, match="no column 'load'"):
        load_like(DATA.schema, FRAME.drop(columns="load"))
    with pytest.raises(DataError, match="no rows"):
        list(blocks_like(DATA.schema, FRAME[:0]))


def test_no_row_of_a_frame_is_dropped_and_new_labels_are_counted():
    frame = FRAME[:4].assign(state=["ok", "Worn", "worn", "FAULT"]).reindex(range(5))
    data = load_like(DATA.schema, frame)
    np.testing.assert_equal(data.y, [0, np.nan, np.nan, 1, np.nan])
    assert (data.new_labels, data.rows[-1], data.owners[-1]) == ({"Worn": 2}, 5, "")
    assert np.isnat(data.times_as_written()).tolist() == [False] * 4 + [True]


def test_a_whole_number_is_one_word_with_or_without_its_point(tmp_path):
    schema = read(FRAME.assign(mode=["3", "auto"] * 300), target="state").schema
    for source in (FRAME[:1].assign(mode=3.0), saved(tmp_path, FRAME[:1].assign(mode="3.0").to_csv(index=False))):
        assert load_like(schema, source).features["mode"].tolist() == ["3"]


def test_a_schema_of_names_alone_accepts_any_unit_and_format(tmp_path):
    schema = Schema(
        columns=[Column("heat", True), Column("fan", True, True)], target=Target("y", "binary", ("0.50", "2"))
    )
    data = load_like(schema, saved(tmp_path, "Fan;Heat;y\non;20,5 °F;2.0\n"))
    assert (data.features.iloc[0].tolist(), data.y.tolist()) == ([20.5, 1], [1])
    assert load_like(schema, pd.DataFrame({"heat": [1], "fan": [True], "y": [0.5]})).y.tolist() == [0]


@pytest.mark.parametrize("flags", [{"target": "1"}, {"target": "y", "columns": ("y", "a", "b", "spare")}])
def test_a_file_with_no_header_may_lack_its_target(flags, tmp_path):
    frame = pd.DataFrame({"y": [0, 1, 0], "a": [1.5, 2.5, 3.5], "b": [7, 9, 8], "spare": 0})
    data = read(saved(tmp_path, frame.to_csv(index=False, header=False)), **flags)
    unlabelled = frame.drop(columns="y")
    later = [saved(tmp_path, unlabelled.to_csv(index=False, header=False)), pd.DataFrame(unlabelled.to_numpy())]
    if "columns" in flags:
        later.append(saved(tmp_path, frame.iloc[:, ::-1].to_csv(index=False), "headed.csv"))
    for source in later:
        pd.testing.assert_frame_equal(load_like(data.schema, source).features, data.features)


def test_a_single_file_is_the_client_that_it_was_in_its_folder(tmp_path):
    for name in ("hall/1.csv", "yard/1.csv"):
        saved(tmp_path / "fleet", FRAME.to_csv(index=False), name)
    schema = read(tmp_path / "fleet", target="state", client_per_file=True).schema
    new = saved(tmp_path, FRAME.to_csv(index=False), "2.csv")
    assert [load_like(schema, path).owners[0] for path in (tmp_path / "fleet/yard/1.csv", new)] == [
        "yard/1.csv",
        "2.csv",
    ]


def test_taking_and_joining_rows():
    data = read(FRAME, target="state", client_column="site", sort_by="time")
    first = data.take(np.array([5, 2]))
    assert (first.rows.tolist(), first.features["heat"].tolist()) == ([6, 3], FRAME["heat"][[5, 2]].tolist())
    second = load_like(data.schema, FRAME[:2].assign(site=["east", "west"], mode="boost"))
    both = joined(first, second)
    assert list(both.owners) == [*FRAME["site"][[5, 2]], "east", "west"]
    assert list(both.owners.categories) == ["north", "south", "west", "east"]
    assert both.features["mode"].tolist() == [*FRAME["mode"][[5, 2]], "boost", "boost"]
    assert (both.moments.tolist(), len(both.sort_keys["time"])) == (data.moments[[5, 2, 0, 1]].tolist(), 4)
    assert joined(first, load_like(data.schema, FRAME.drop(columns="time"))).moments is None
