"""A log keeps its true order and steps, whatever its clock did."""

import numpy as np
import pandas as pd
import pytest
from reading_support import read, saved

from flwr_iot.datasets.dataset import blocks_like, load_like
from flwr_iot.datasets.reading import text, timeline

ZONES = ("Europe/Berlin", "Europe/Lisbon", "Europe/Athens", "America/Chicago", "Australia/Adelaide")
FORMS = (
    *("%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S%z", "%Y-%m-%d %H:%M:%S %Z", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p"),
    *("%Y-%m-%d %I:%M:%S", "%d-%b-%Y %H:%M", "%a %b %d %H:%M:%S %Z %Y", "%Y%m%d%H%M"),
)
SPELLINGS = [
    *(lambda when, form=form: {"time": when.strftime(form)} for form in FORMS),
    lambda when: {"time": when},
    lambda when: {"time": when.as_unit("ms").asi8},
    lambda when: {"time": ((when.tz_localize(None) - pd.Timestamp("1899-12-30")) / pd.Timedelta("1D")).round(7)},
    lambda when: {"Date": when.strftime("%Y/%m/%d"), "Time": when.strftime("%H:%M")},
    lambda when: {part: getattr(when, part) for part in ("year", "month", "day", "hour", "minute")},
]
WHEN = pd.date_range("2024-05-13", periods=120, freq="10min")
SECONDS = WHEN.as_unit("s").asi8.tolist()


def log(rows=120, seed=0, **columns):
    heat = np.random.default_rng(seed).normal(20, 3, rows).round(3)
    return pd.DataFrame({**columns, "heat": heat, "y": (3 * heat).round(2)})


def around_a_change(rng, step):
    days = pd.date_range(f"{rng.integers(2012, 2030)}-01-01", periods=365, freq="D", tz="UTC").tz_convert(
        rng.choice(ZONES)
    )
    change = rng.choice(np.flatnonzero(np.diff([day.utcoffset().total_seconds() for day in days])))
    start = days[change] - pd.Timedelta(minutes=30 * int(rng.integers(10, 90)))
    return pd.date_range(start, days[change + 2], freq=f"{step}min")


@pytest.mark.parametrize("spelling", range(len(SPELLINGS)))
def test_a_log_across_a_change_of_clocks_keeps_its_order_and_its_steps(spelling):
    rng = np.random.default_rng(spelling)
    for step in (5, 15, 30, 60, 120, 20):
        when = around_a_change(rng, step)
        when = when[:: rng.choice([1, -1])]
        data = read(log(len(when), **SPELLINGS[spelling](when)), target="y")
        assert np.diff(data.moments).tolist() == np.diff(when.as_unit("s").asi8).tolist(), (when[0], step)


AUTUMN = pd.date_range("2023-10-28 12:00", periods=120, freq="15min", tz="Europe/Paris")


def test_a_repeated_hour_that_was_sorted_together_is_taken_apart():
    frame = log(time=AUTUMN.tz_localize(None)).sort_values("time", kind="stable")
    assert np.argsort(read(frame, target="y").moments).tolist() == np.argsort(frame.index).tolist()


def test_a_missing_hour_is_a_gap_on_any_other_night():
    when = pd.date_range("2023-03-18 12:00", periods=124, freq="15min")
    when = when[(when.day != 19) | (when.hour != 2)]
    data = read(log(time=when), target="y")
    assert (data.moments.tolist(), data.notes) == (when.as_unit("s").asi8.tolist(), [])


def test_times_come_back_as_they_were_written():
    written = AUTUMN.strftime("%Y-%m-%dT%H:%M%z").tolist()
    assert read(log(time=[None, *written[1:]]), target="y").times_as_written().tolist() == [None, *written[1:]]
    local = AUTUMN.tz_localize(None)
    assert read(log(time=local), target="y").times_as_written().tolist() == local.tolist()


def test_a_clock_that_is_set_back_keeps_the_files_order_but_late_rows_are_sorted():
    data = read(log(time=WHEN.where(WHEN[70] > WHEN, WHEN - pd.Timedelta("50min"))), target="y")
    assert (set(np.diff(data.moments)), "set back at the DataFrame, row 71" in data.notes[0]) == ({600}, True)
    for order in (np.r_[:60, 70:90, 60:70, 90:120], np.r_[:60, :60]):  # rows that came late; a second device
        assert read(log(time=WHEN[order]), target="y").moments.tolist() == np.take(SECONDS, order).tolist()


@pytest.mark.parametrize(
    ("times", "blank"),
    [
        (WHEN.astype(str), ""),
        (WHEN.strftime("%d/%m/%Y %H:%M"), "00/00/0000 00:00"),
        (WHEN.astype(str), "2000-01-01 00:00:07"),
        (WHEN.as_unit("ms").asi8, 0),
    ],
)
def test_a_blank_or_unset_time_costs_no_other_row_its_own(times, blank):
    frame = log(time=pd.Series(times).mask(np.isin(np.arange(120), [0, 50]), blank))
    data = read(frame, target="y")
    assert (data.moments.tolist(), data.dated, "unset in 2 rows" in data.notes[0]) == (SECONDS, True, True)
    shuffled = frame.sample(frac=1, random_state=0)
    later = load_like(data.schema, shuffled.rename(columns={"time": "logged"}))
    assert shuffled.index[np.argsort(later.moments)].drop([0, 50]).is_monotonic_increasing
    assert "Time is taken from 'logged'" in later.notes[0]


def test_a_device_with_no_time_at_all_is_named():
    data = read(log(time=WHEN.where(WHEN[90] > WHEN), site=["a"] * 90 + ["b"] * 30), target="y", client_column="site")
    assert (data.moments, "row 91: the time is missing" in data.time_fault) == (None, True)


def test_seconds_as_large_as_a_spreadsheets_days_are_no_dates():
    assert not read(log(time=45_000 + np.arange(120) / 10), target="y").dated


@pytest.mark.parametrize(
    "columns",
    [
        {"until": WHEN.shift(1), "from": WHEN},
        {"day": WHEN.strftime("%d/%m/%Y"), "from": WHEN.strftime("%H:%M"), "to": WHEN.shift(1).strftime("%H:%M")},
        {"span": WHEN.strftime("%d.%m.%Y %H:%M - ") + WHEN.shift(1).strftime("%d.%m.%Y %H:%M")},
    ],
    ids=",".join,
)
def test_a_span_is_timed_by_its_start(columns):
    assert read(log(**columns), target="y").moments.tolist() == SECONDS


def test_overlapping_downloads_count_once(tmp_path):
    frame = log(time=AUTUMN.tz_localize(None))
    saved(tmp_path, frame[:80].to_csv(index=False), "ash/1.csv")
    saved(tmp_path, frame[30:].to_csv(index=False), "ash/2.csv")
    for flags in ({}, {"client_per_folder": True}):
        data = read(tmp_path, target="y", **flags)
        assert (data.y.tolist(), set(np.diff(data.moments))) == (frame["y"].tolist(), {900})
        assert any("Left out 50 rows with the time" in note for note in data.notes)
    assert len(read(tmp_path, target="y", client_per_file=True).y) == 170
    frame = log(time=WHEN)
    assert read(pd.concat([frame[:80], frame[30:]]), target="y").y.tolist() == frame["y"].tolist()


def test_devices_that_agree_by_chance_keep_their_rows(tmp_path):
    for seed in range(2):
        saved(tmp_path, log(seed=seed).round(-1).assign(time=WHEN).to_csv(index=False), f"{seed}.csv")
    assert len(read(tmp_path, target="y").y) == 240


def test_blocks_are_mended_as_the_whole_table_is(tmp_path, monkeypatch):
    frames = [log(seed=seed, time=AUTUMN.tz_localize(None), site=site) for seed, site in enumerate("ab")]
    frame = pd.concat(frames).sort_index(kind="stable").reset_index(drop=True)
    frame.loc[200, "time"] = pd.NaT
    data = read(path := saved(tmp_path, frame.to_csv(index=False)), target="y", client_column="site")
    monkeypatch.setattr(text, "_BLOCK_BYTES", 900)
    blocks = list(blocks_like(data.schema, path))
    assert (len(blocks) > 5, blocks[0].notes) == (True, data.notes)
    assert np.concatenate([block.moments for block in blocks]).tolist() == data.moments.tolist()
    assert set(np.diff(data.moments[::2])) == {900}


@pytest.mark.parametrize("when", [AUTUMN.tz_localize(None), WHEN[np.arange(120) // 4]], ids=["autumn", "four at once"])
def test_a_long_tables_values_at_one_time_are_paired_in_order(when):
    frame = log(time=when)
    data = read(frame.melt("time"), target="y", pivot=("variable", "value"))
    assert data.fingerprint() == read(frame, target="y").fingerprint()


@pytest.mark.parametrize(("step", "by"), [(2, 1), (0, -1), (25, 1), (23, -1)])
def test_the_quick_look_at_the_calendar_passes_over_no_change_of_clocks(step, by):
    starts = pd.Timestamp("2023-12-30").timestamp() + 3600 * np.arange(370 * 24)
    times, steps = np.column_stack([starts, starts + 3600 * step]).ravel(), 2 * np.arange(len(starts))
    changes = {each for each in steps if timeline._clocks_change(times[each], times[each + 1], 3600 * by)}
    near = set(timeline._near_a_change(times, steps))
    assert changes
    assert changes <= near
    assert len(near) < len(steps) / 5
