"""Which columns become features, what the target is, and whose each row is."""

import numpy as np
import pandas as pd
import pytest
from helpers import sensors
from reading_support import read, saved

from flwr_iot.datasets.dataset import load_like
from flwr_iot.datasets.errors import DataError
from flwr_iot.datasets.reading import text

CLEAN = sensors(150)[["heat", "load", "mode", "fan", "state"]]
ROWS = np.arange(150)


def test_columns_that_are_no_readings_are_listed():
    rows = len(CLEAN)
    extra = {
        "device_id": np.arange(rows) % 3, "n": np.arange(rows), "firmware": "v2", "spare": None,
        "seen": pd.date_range("2024-01-01", periods=rows, freq="7min"), "clock": 1.7e9 + 10 * np.arange(rows),
        "ticket": [f"T{index * 7}x" for index in range(rows)],
    }  # fmt: skip
    data = read(CLEAN.assign(**extra), target="state")
    assert list(data.features) == [name for name in CLEAN if name != "state"]
    assert list(data.left_out) == list(extra)


def test_a_third_state_beside_on_and_off_makes_a_category():
    frame = CLEAN.assign(fan=CLEAN["fan"].mask(CLEAN.index == 70, "standby"))
    assert list(read(frame, target="state").features["fan"].cat.categories) == ["off", "on", "standby"]


def test_missing_cells_and_missing_targets_are_kept_and_counted(tmp_path):
    data = read(saved(tmp_path, CLEAN.to_csv(index=False) + "n/a,#DIV/0!,,on,ok\n\n1,inf,eco,on,\n"), target="state")
    assert data.features.iloc[-2:].isna().sum(axis=1).tolist() == [3, 1]
    assert (np.isnan(data.y).nonzero()[0].tolist(), data.rows[-2:].tolist()) == ([151], [152, 154])
    assert "The target is missing in 1 row," in data.notes[0]
    assert "table.csv, column 'state', row 154" in data.notes[0]


@pytest.mark.parametrize(
    ("name", "values", "devices", "is_feature"),
    [
        ("hour", ROWS % 24, ROWS // 24, True),
        ("Stunde", ROWS % 24, 0, True),
        ("hour", ROWS, 0, False),
        ("cycle", ROWS % 24, ROWS // 24, False),
        ("cycle", ROWS % 50, 0, False),
        ("reading", ROWS // 3, ROWS % 3, False),
        ("left", 150 - ROWS, 0, False),
    ],
)
def test_a_cycle_is_a_feature_and_a_counter_is_none(name, values, devices, is_feature):
    data = read(CLEAN.assign(**{name: values, "unit": devices}), target="state", client_column="unit")
    assert data.left_out.get(name) == (None if is_feature else "a row counter")


@pytest.mark.parametrize("other", ["172.16.0.9", "192.168.100.200", "fe80::1", "00:11:22:33:44:55", "GET"])
def test_a_placeholder_zero_does_not_make_words_numbers(other, tmp_path):
    frame = pd.concat([CLEAN] * 20, ignore_index=True).assign(peer=["0", "0.0"] * 1500)
    frame.loc[1001, "peer"] = other
    data = read(saved(tmp_path, frame.to_csv(index=False, sep=";", decimal=",")), target="state")
    assert data.features["peer"].value_counts().to_dict() == {"0": 2999, other.lower(): 1}


def test_names_that_differ_in_punctuation_alone_are_two_columns(tmp_path):
    frame = CLEAN.rename(columns={"heat": "wind", "load": "wind °"})
    saved(tmp_path, frame[:70].to_csv(index=False), "a.csv")
    saved(tmp_path, frame[70:].iloc[:, ::-1].rename(columns=str.upper).to_csv(index=False), "b.csv")
    data = read(tmp_path, target="state")
    assert data.features[["wind", "wind °"]].to_numpy().tolist() == CLEAN[["heat", "load"]].to_numpy().tolist()
    with pytest.raises(DataError, match="no column 'wind °'"):
        load_like(data.schema, frame.drop(columns="wind °"))


def test_excluded_columns_are_no_features_and_are_never_parsed():
    data = read(CLEAN.assign(note=["1,234", "2,345"] * 75), target="state", exclude=("Mode", "note"))
    assert (list(data.features), set(data.left_out.values())) == (["heat", "load", "fan"], {"named in --exclude"})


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
        (["1.10", "1.1", "2.1", "1.1"], {"kind": "multiclass"}, "multiclass", ("1.1", "1.10", "2.1")),
        (["idle", "scan", "scan", "scan"], {"normal": "scan"}, "binary", ("scan", "idle")),
        (["idle", "scan", "dos", "dos"], {"normal": "Idle"}, "binary", ("idle", "anomaly")),
        (["ok"] * 4, {"labels_optional": True}, "binary", ("ok", "anomaly")),
        ([0] * 4, {"labels_optional": True}, "binary", ("0", "1")),
        (["fault"] * 4, {"labels_optional": True}, "binary", ("normal", "fault")),
        ([2, 10, 1, 1], {}, "multiclass", ("1", "2", "10")),
        ([2, 10, 1, 1], {"kind": "regression"}, "regression", ()),
        ([0.5, 1.5, 2, 2], {}, "regression", ()),
    ],
)
def test_the_kind_and_the_anomaly(labels, arguments, kind, classes):
    target = read(pd.DataFrame({"x": [3, 1, 4, 1.5], "y": labels}), target="y", **arguments).target
    assert (target.kind, target.classes) == (kind, classes)


def test_like_labels_stay_apart_all_through_a_long_file(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 2000)
    labels = [f"{1 + row % 3}.{1 + row % 10}" for row in range(3000)]
    content = pd.DataFrame({"x": np.arange(3000) % 7, "y": labels}).to_csv(index=False)
    data = read(saved(tmp_path, content), target="y", kind="multiclass")
    assert [data.target.classes[int(index)] for index in data.y] == labels


def test_a_label_met_once_is_named():
    data = read(CLEAN.assign(state=CLEAN["state"].mask(ROWS == 9, "okk")), target="state")
    assert data.notes == ["The label 'okk' occurs only once, at the DataFrame, column 'state', row 10. Is it a typo?"]


def test_one_normal_label_against_all_others():
    frame = CLEAN.assign(state=["calm", "dos", "spoof"] * 50)
    data = read(frame, target="state", normal="calm")
    assert data.y.tolist() == [0, 1, 1] * 50
    later = load_like(data.schema, frame[:3].assign(state=["worm", "Calm", None]))
    np.testing.assert_equal((later.y, later.new_labels), ([1, 0, np.nan], {}))
    for flags, message in [
        ({"labels_optional": True}, "--normal LABEL"),
        ({"normal": "clam"}, "Did you mean 'calm'"),
        ({"normal": "calm", "kind": "multiclass"}, "--normal is for a target with two classes"),
    ]:
        with pytest.raises(DataError, match=message):
            read(frame, target="state", **flags)


def test_labels_may_be_absent_or_all_normal():
    bare = read(CLEAN.rename(columns={"state": "Anomaly"}), labels_optional=True)
    assert (bare.target, np.isnan(bare.y).all(), bare.left_out) == (None, True, {"Anomaly": "named like a label"})
    normal = read(CLEAN.assign(state="ok"), target="state", labels_optional=True)
    assert not normal.y.any()
    assert load_like(normal.schema, CLEAN).y.tolist() == (CLEAN["state"] == "Fault").tolist()


def test_the_features_do_not_depend_on_the_labels():
    frame = CLEAN.assign(spare=np.where(ROWS < 100, 1, ROWS % 4), load=CLEAN["load"].mask(ROWS == 3, -999))
    labels = (ROWS % 2, np.where(ROWS < 100, ROWS % 2, np.nan), np.where(ROWS < 9, -999, ROWS % 2))
    first, *others = (read(frame.assign(state=each), target="state", labels_optional=True) for each in labels)
    for other in others:
        assert other.schema.columns == first.schema.columns
        pd.testing.assert_frame_equal(other.features, first.features)


def test_any_word_names_a_client(tmp_path):
    frame = CLEAN.assign(region=["NA", "null", "10", "9", "9.0", "na"] * 25)
    data = read(saved(tmp_path, frame.to_csv(index=False)), target="state", client_column="region")
    assert list(data.owners.value_counts().items()) == [("9", 50), ("10", 25), ("NA", 50), ("null", 25)]
    with pytest.raises(DataError, match="row 3: the row names no client"):
        read(frame.assign(region=frame["region"].mask(ROWS == 2)), target="state", client_column="region")


def test_a_folder_for_each_device_with_the_label_in_the_files_name(tmp_path):
    names = ["all/bulb/benign.csv", "all/bulb/botnet/udp.csv", "all/lock/benign.csv", "all/lock/syn.csv"]
    for name, rows in zip(names, (10, 20, 30, 40), strict=True):
        saved(tmp_path, CLEAN[["heat", "load"]][:rows].to_csv(index=False), name)
    data = read(tmp_path, client_per_folder=True, label_from_file=True, normal="benign")
    assert pd.crosstab(data.owners, data.y).T.to_dict("list") == {"bulb": [10, 20], "lock": [30, 40]}
    one = load_like(data.schema, tmp_path / names[1])
    assert (set(one.owners), set(one.y)) == ({"bulb"}, {1})
    new = load_like(data.schema, saved(tmp_path, CLEAN.to_csv(index=False), "today.csv"))
    assert (set(new.owners), np.isnan(new.y).all(), new.new_labels) == ({"today.csv"}, True, {})
