"""Each row's time, however it is spelt, and long tables that are joined by it."""

import numpy as np
import pandas as pd
import pytest
from helpers import sensors
from reading_support import read, saved

from flwr_iot.datasets.dataset import blocks_like, load_like
from flwr_iot.datasets.errors import DataError

CLEAN = sensors(90)[["heat", "load", "state"]]
WHEN = pd.Series(pd.date_range("2024-01-02", periods=90, freq="11h"))
SECONDS = (WHEN - pd.Timestamp(0)).dt.total_seconds()


def timed(flags=None, **columns):
    return read(CLEAN.assign(**columns), target="state", **flags or {})


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%S.000Z", "%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d-%b-%y %H:%M"),
        *("%d.%m.%Y %H.%M.%S", "%d/%m/%y %H", "%y-%m-%d %H:%M", "%b %d, %Y %H:%M", "%a %b %d %H:%M:%S %Y"),
        *("%a, %d %b %Y %H:%M:%S GMT", "%Y/%m/%d %H:%M:%S,0"),
    ],
)
def test_a_timestamp_in_any_spelling(form):
    shuffled = WHEN.sample(frac=1, random_state=0)
    data = timed(seen=shuffled.dt.strftime(form).to_numpy())
    assert (data.moments.tolist(), data.dated) == (SECONDS[shuffled.index].tolist(), True)
    assert (data.left_out, "'seen'" in data.time_note) == ({"seen": "a timestamp"}, True)


@pytest.mark.parametrize(
    "columns",
    [
        {"seen": WHEN},
        {"seen": WHEN.dt.tz_localize("UTC").dt.tz_convert("Asia/Kolkata")},
        {"seen": (WHEN - pd.Timedelta("210min")).dt.strftime("%d.%m.%Y %H:%M -03:30")},
        {"seen": SECONDS},
        {"ts": SECONDS.astype(int) * 1000},
        {"timestamp": SECONDS.astype(int) * 10**9},
        {"date": WHEN.dt.strftime("%Y%m%d%H").astype(int)},
        {"Date": WHEN.dt.strftime("%d/%m/%Y"), "Time": WHEN.dt.strftime("%H.%M.%S")},
        {"Tag": WHEN.dt.strftime("%d.%m.%y"), "Uhr": WHEN.dt.strftime("%H:%M")},
        {"date": WHEN.dt.date, "Hour": WHEN.dt.hour},
        {"YEAR": WHEN.dt.year, "MONTH": WHEN.dt.month, "DAY": WHEN.dt.day, "HOUR": WHEN.dt.hour},
        {"_start": WHEN[0], "week_of": WHEN.dt.floor("7D"), "_time": WHEN},
    ],
    ids=lambda columns: ",".join(columns),
)
def test_time_in_other_forms_and_over_several_columns(columns):
    data = timed(**columns)
    assert (data.moments.tolist(), data.dated) == (SECONDS.tolist(), True)
    assert [name.lower() for name in data.features][2:] == ["hour"] * ("hour" in map(str.lower, columns))
    assert load_like(data.schema, CLEAN.assign(**columns)[:1]).moments.tolist() == [SECONDS[0]]


def test_a_frames_index_may_hold_the_time():
    assert read(CLEAN.set_index(WHEN), target="state").moments.tolist() == SECONDS.tolist()


def test_the_month_is_a_feature_once_it_has_cycled():
    when = pd.date_range("2020-01-01", periods=90, freq="11D")
    assert list(timed(year=when.year, month=when.month, day=when.day).features) == ["heat", "load", "month"]


def test_named_time_columns():
    data = timed({"time_column": "step"}, step=np.arange(90) * 0.5)
    assert (data.moments[3], data.dated, data.left_out) == (1.5, False, {"step": "a timestamp"})
    data = timed({"time_column": "day,hour"}, day=np.arange(90), hour=np.arange(90) % 2)
    assert np.diff(data.moments[:3]).tolist() == [25 * 3600, 23 * 3600]
    with pytest.raises(DataError, match="row 1: 'soon' cannot be read as a time"):
        timed({"time_column": "due"}, due="soon")


@pytest.mark.parametrize(
    ("columns", "fault"),
    [
        ({}, None),
        ({"seen": ["01/02/2024", "02/01/2024"] * 45}, "day or its month first"),
        ({"sent": WHEN, "seen": WHEN[::-1].to_numpy()}, "name one with --time-column"),
        ({"seen": WHEN.mask(WHEN.index >= 4)}, "row 5: the time is missing"),
        ({"time": pd.date_range("2024", periods=90, freq="h").strftime("%H:%M")}, "passes midnight"),
    ],
)
def test_time_that_cannot_be_told_is_not_guessed(columns, fault):
    data = timed(**columns)
    assert (data.moments, "order of the rows" in data.time_note) == (None, True)
    assert fault in data.time_fault if fault else data.time_fault is None


def test_a_model_remembers_that_the_day_comes_first():
    schema = timed(seen=WHEN.dt.strftime("%d/%m/%Y %H:%M")).schema
    later = load_like(schema, CLEAN[:2].assign(seen=["01/02/2024 00:00", "02/01/2024 00:00"]))
    assert later.moments.astype("M8[s]").astype("M8[D]").astype(str).tolist() == ["2024-02-01", "2024-01-02"]


def test_a_partition_can_sort_by_the_time():
    assert (
        timed({"sort_by": "seen"}, seen=WHEN.dt.strftime("%d/%m/%Y %H")).sort_keys["seen"].tolist() == SECONDS.tolist()
    )


WIDE = CLEAN.assign(time=WHEN.iloc[np.arange(90) // 2].to_numpy(), host=["a", "b"] * 45)
LONG = WIDE.melt(["time", "host"], var_name="_field", value_name="_value")
PIVOT = {"target": "state", "client_column": "host", "pivot": ("_field", "_value")}


def test_a_long_table_is_the_wide_one(tmp_path):
    long = LONG.assign(table=LONG.groupby(["_field", "host"]).ngroup(), unit=LONG["_field"].str[0], result="r")
    path, wide = saved(tmp_path, long.to_csv(index=False)), read(WIDE, target="state", client_column="host")
    data = read(path, **PIVOT)
    assert data.fingerprint() == wide.fingerprint()
    assert [note.split()[0] for note in data.notes] == ["'table'", "'unit'"]
    for source in (path, WIDE):
        assert [block.fingerprint() for block in blocks_like(data.schema, source)] == [wide.fingerprint()]
    with pytest.raises(DataError, match="add --pivot _field,_value"):
        read(path, target="state")


def test_a_long_tables_faults_are_placed_in_its_own_rows():
    with pytest.raises(DataError, match="column 'load', row 96: 'broken'"):
        read(LONG.assign(_value=LONG["_value"].mask(LONG.index == 95, "broken")), **PIVOT)
    with pytest.raises(DataError, match="row 1: 'heat' has another value"):
        read(pd.concat([LONG, LONG[:1].assign(_value=3)]), **PIVOT)


def test_quantities_logged_at_their_own_times_hold_until_they_change():
    log = [("hall", 20, 0), ("hall", 22, 3), ("hall", "unavailable", 6), *(("power", 0.5 + at, at) for at in (1, 4, 7))]
    frame = pd.DataFrame(
        [(name, state, WHEN[at]) for name, state, at in log], columns=["entity_id", "state", "last_changed"]
    )
    data = read(frame, target="power", pivot=("entity_id", "state"))
    np.testing.assert_equal(data.features["hall"].tolist(), [20, 20, 22, 22, np.nan, np.nan])
    np.testing.assert_equal(data.y, [np.nan, 1.5, np.nan, 4.5, np.nan, 7.5])
    assert "keeps its value until its next row" in data.notes[0]
