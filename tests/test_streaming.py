"""Rows that arrive in pieces give what the whole log gives: through a state, a pipe, a broker or a Python object."""

import io
import json
import shutil
import subprocess
import sys
import time
from functools import cache
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from helpers import COMMAND, FLEET, ROOT, environment, isolated, sensors, small_fleet
from hypothesis import given, settings
from hypothesis import strategies as st

from flwr_iot import Config, DataError, SettingsError, predict
from flwr_iot.datasets.arrivals import REMEMBERED
from flwr_iot.datasets.lines import batches
from flwr_iot.prediction import Stream
from flwr_iot.simulation import Run

KINDS = {
    "detector": {"unsupervised": True, "rounds": 1},
    "personal": {"window": 12, "personal": "finetune"},
    "no history": {"window": 0, "personal": "none", "target": "flow", "exclude": ("label",)},
    "raw windows": {"window": 4, "model": "plugs:convolution", "rounds": 1, "personal": "none"},
}


def log(rows=150):
    """Three devices in one order of time, with a silence, a dead sensor and a fault."""
    frame = small_fleet(3, 500).groupby("device").head(rows).reset_index(drop=True)
    frame.loc[40:70, "pressure"] = np.nan
    frame.loc[rows + 60 : rows + 90, "current"] += 9
    frame.loc[rows + 100 : 2 * rows - 1, "time"] += pd.Timedelta(hours=2)
    return frame.sample(frac=1, random_state=0).sort_values("time", kind="stable").reset_index(drop=True)


LOG = log()
RECORDS = json.loads(LOG.assign(time=LOG["time"].astype(str)).to_json(orient="records"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @cache
    def folder(kind="detector"):
        chosen = FLEET | {"data": small_fleet(3, 500), "split": "time"} | KINDS[kind]
        with Run.new(Config(**chosen, out=tmp_path_factory.mktemp("streams") / "run")) as run:
            return run.finish(report=False).folder

    return folder


def assert_same(got, expected, exactly=True):
    got, expected = (each.drop(columns="row").reset_index(drop=True) for each in (got, expected))
    pd.testing.assert_frame_equal(got, expected, check_exact=exactly, check_dtype=False, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_log_cut_anywhere_gives_the_whole_logs_rows(trained, tmp_path_factory, kind):
    folder, exactly = trained(kind), kind != "raw windows"  # torch rounds by the size of its batch
    whole = predict(folder, LOG).frame
    assert {"ok", "dead: pressure"} <= set(whole["status"])

    @settings(max_examples=3)
    @given(st.sets(st.integers(1, len(LOG) - 1), min_size=2, max_size=7), st.integers(0, 30))
    def check(cuts, sent_again):
        pieces = [slice(max(0, top - sent_again), end) for top, end in pairwise([0, *sorted(cuts), len(LOG)])]
        state, stream = tmp_path_factory.mktemp("state") / "state", Stream(folder)
        assert_same(pd.concat(predict(folder, LOG[piece], state=state).frame for piece in pieces), whole, exactly)
        assert_same(pd.concat(stream.predict_many(RECORDS[piece]) for piece in pieces), whole, exactly)

    check()


def test_one_row_at_a_time(trained):
    stream, whole = Stream(trained()), predict(trained(), LOG[:240]).frame
    assert_same(pd.DataFrame(map(stream.predict, RECORDS[:240])), whole)
    assert "1" in set(whole["prediction"])
    assert stream.predict(RECORDS[200]) is None
    with pytest.raises(DataError, match=r"Row 242: column 'flow': 'wet' is not a number"):
        stream.predict(RECORDS[240] | {"flow": "wet"})


def test_a_stream_takes_its_time_from_a_datetime_index_as_predict_does(trained):
    indexed = LOG.set_index("time").rename_axis(None)
    assert_same(Stream(trained()).predict_many(indexed), predict(trained(), indexed).frame)


def test_a_row_may_number_its_cells_where_the_table_had_no_header(run, tmp_path):
    cells = sensors()[["heat", "load", "watts"]].set_axis([1, 2, 3], axis=1)
    cells.to_csv(tmp_path / "bare.csv", header=False, index=False)
    results = run(data=tmp_path / "bare.csv", target="3", features=None)
    assert_same(Stream(results).predict_many(cells), predict(results, tmp_path / "bare.csv").frame)


def test_without_state_a_row_that_could_not_have_alarmed_is_warming_up(trained):
    faulty = LOG[LOG["device"] == "pump-02"][70:73]
    assert set(predict(trained(), LOG).frame["prediction"][faulty.index]) == {"1"}
    alone = predict(trained(), faulty.assign(current=faulty["current"].mean() - 9))
    assert set(alone.frame["status"]) == {"warming-up"}
    assert any("--state" in note for note in alone.notes)


def test_lines_stay_whole_across_reads_and_the_last_line_needs_no_end(tmp_path):
    lines = [b"%d" % number * 20 for number in range(3000)]
    (tmp_path / "lines").write_bytes(b"\n".join(lines))
    with (tmp_path / "lines").open("rb") as file:
        assert [line for batch in batches(file.fileno(), 1) for line in batch] == lines


def test_a_late_row_is_answered_and_remarked_on_and_changes_no_other(trained, tmp_path):
    on_time, state = LOG.drop(index=100), tmp_path / "state"
    first = predict(trained(), on_time[:200], state=state)
    second = predict(trained(), pd.concat([LOG.loc[[100]], on_time[200:]]), state=state)
    assert_same(pd.concat([first.frame, second.frame.drop(index=100)]), predict(trained(), on_time).frame)
    assert second.frame["status"][100] == "warming-up"
    assert any("came late" in note for note in second.notes)


def test_one_time_far_in_the_future_does_not_blind_a_device(trained):
    own = [row for row in RECORDS if row["device"] == "pump-02"]
    got = Stream(trained()).predict_many([*own[:10], own[10] | {"time": "2099-01-01 00:00:00"}, *own[11:]])
    assert set(got["prediction"][70:90]) == {"1"}


def test_a_whole_log_sent_again_loses_no_answer_and_memory_stays_bounded(trained, tmp_path):
    rows, state, out = small_fleet(1, 3 * REMEMBERED), tmp_path / "state", tmp_path / "out.csv"
    predict(trained(), rows[:REMEMBERED], out, state=state)
    size = state.stat().st_size
    assert predict(trained(), rows, out, state=state).rows == 2 * REMEMBERED
    answered = out.read_bytes()
    again = predict(trained(), rows, out, state=state)
    assert (again.rows, out.read_bytes(), state.stat().st_size) == (0, answered, size)
    assert f"Left out {len(rows)} rows" in again.notes[0]


def test_a_device_that_logs_more_slowly_than_the_fleet_still_alarms(trained):
    own = LOG[LOG["device"] == "pump-02"][:100]
    slow = own.assign(time=own["time"].iloc[0] + (own["time"] - own["time"].iloc[0]) * 120)
    assert set(predict(trained(), slow).frame["prediction"][70:90]) == {"1"}


def test_a_state_is_one_models_and_one_processs_and_replaces_no_other_file(trained, tmp_path):
    state, notes = tmp_path / "state", tmp_path / "notes.txt"
    with Stream(trained(), state=state) as stream:
        stream.predict(RECORDS[0])
        with pytest.raises(SettingsError, match="in use"):
            predict(trained(), LOG, state=state)
    notes.write_text("mine")
    for kind, path, message in [("personal", state, "another model"), ("detector", notes, "not a state file")]:
        with pytest.raises(SettingsError, match=message):
            predict(trained(kind), LOG, state=path)
    with pytest.raises(SettingsError, match="other than predictions"):
        predict(trained(), LOG, tmp_path / "both", state=tmp_path / "both")
    assert notes.read_text() == "mine"


def read_answers(text):
    answers = pd.read_csv(io.StringIO(text), dtype={"prediction": str, "sensors": str, "score": np.float32})
    return answers.fillna({"sensors": ""}).assign(time=pd.to_datetime(answers["time"]))


def test_a_pipe_answers_each_row_as_it_comes_and_carries_on_after_a_kill(trained, tmp_path):
    state, lines = tmp_path / "state", LOG.to_csv(index=False, sep=";").splitlines(keepends=True)
    command = [*COMMAND, "predict", trained(), "-", "--state", state]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, **pipes, env=environment()) as first:
        first.stdin.write(lines[0] + lines[1])
        before = first.stdout.readline() + first.stdout.readline()
        for line in lines[2:60]:
            first.stdin.write(line)
            before += first.stdout.readline()
        while not state.exists():
            time.sleep(0.01)
        first.kill()
    rest = [json.dumps(row) for row in RECORDS]
    rest[300:300] = ['{"time": "2025-01-06 01:40:00", "flow": 1', '{"note": "door open"}', "", "[1, 2]" * 3 + '{"']
    rest.insert(0, lines[0])
    second = subprocess.run(command, input="\n".join(rest), capture_output=True, text=True, env=environment())
    got = pd.concat(map(read_answers, (before, second.stdout))).drop_duplicates(["time", "client"])
    assert_same(got, predict(trained(), LOG).frame)
    assert (second.returncode, second.stderr.count("Left out row ")) == (0, 3)
    assert len(second.stdout.splitlines()) <= len(LOG)


_BROKER = """
import subprocess, sys, time
run, rows, subscriber = sys.argv[1:]
broker = subprocess.Popen(["mosquitto", "-v"], stderr=subprocess.PIPE, text=True)
next(line for line in broker.stderr if "running" in line)
pipe = subprocess.Popen(subscriber.replace("mosquitto_sub", "mosquitto_sub -C 90").replace("watch", run, 1), shell=True)
next(line for line in broker.stderr if "SUBACK" in line)
subprocess.run(["mosquitto_pub", "-h", "localhost", "-q", "1", "-t", "plant/pumps", "-l"], stdin=open(rows), check=True)
status = pipe.wait(60)
broker.terminate()
sys.exit(status)
"""


def test_the_manuals_pipe_from_an_mqtt_broker(trained, tmp_path):
    if not all(shutil.which(name, path=environment()["PATH"]) for name in ("mosquitto", "mosquitto_sub")):
        pytest.skip("Mosquitto is not installed")
    (line,) = [each for each in (ROOT / "docs/predict.md").read_text().splitlines() if each.startswith("mosquitto_sub")]
    (tmp_path / "rows").write_text("".join(json.dumps(row) + "\n" for row in RECORDS[:90]))
    isolated([sys.executable, "-c", _BROKER, trained(), "rows", line], cwd=tmp_path)
    assert_same(read_answers((tmp_path / "answers.csv").read_text()), predict(trained(), LOG[:90]).frame)
