"""A model is told the time where that helps, and `predict` and both exports agree on it."""

import numpy as np
import pandas as pd
import pytest
from export_support import STRICT, session_of, tool, train

from flwr_iot import Results, export, predict
from flwr_iot.datasets.seasons import calendar
from flwr_iot.errors import DataError

# Takes rows of floats: the time of day, the weekday, and the readings.
SCORER = """
#include <stdio.h>
#include "model.h"
int main(void) {
    model_state state;
    float row[2 + MODEL_INPUTS];
    model_reset(&state);
    while (fread(row, sizeof row, 1, stdin)) {
        model_clock(&state, row[0]);
        model_weekday(&state, (int)row[1]);
        const float score = model_score(&state, row + 2);
        fwrite(&score, sizeof score, 1, stdout);
    }
    return 0;
}
"""


def fleet(kind, days=40):
    """Each synthetic device's flow peaks at an hour of its own. The target follows that, or a clock."""
    rng, time = np.random.default_rng(0), pd.date_range("2026-03-02", periods=24 * days, freq="h")
    parts = []
    for device in range(4):
        odd = rng.random(len(time)) < 0.15
        usual = 3 * np.sin(2 * np.pi * (time.hour + 6 * device) / 24) * (kind == "usual")
        flow = (10 * device + 1) * (usual + 1.5 * odd + rng.normal(0, 0.3, len(time)))
        working = (time.hour >= 8) & (time.hour < 18) & (time.day_of_week < 5)
        habit = (2 + device) * np.sin(2 * np.pi * (time.hour + 6 * device) / 24)
        y = odd + rng.normal(0, 0.2, len(time)) + {"clock": 3.0 * working, "habit": habit}.get(kind, 0)
        y = odd.astype(int) if kind == "usual" else y
        parts.append(pd.DataFrame({"time": time, "device": f"d{device}", "flow": flow, "y": y}))
    return pd.concat(parts, ignore_index=True)


def run(folder, table, **settings):
    return Results(train(folder, data=table, target="y", client_column="device", split="time", **settings))


def test_the_calendar_is_that_of_pandas():
    time = pd.date_range("1969-12-20 01:30", periods=50, freq="17h")
    inputs = calendar((time - pd.Timestamp(0)).total_seconds().to_numpy())
    assert inputs[:, 4:].argmax(axis=1).tolist() == time.day_of_week.tolist()
    assert inputs[:, 0] == pytest.approx(np.sin(2 * np.pi * (time.hour.to_numpy() + 0.5) / 24), abs=1e-6)


@pytest.mark.parametrize(("kind", "days"), [("neither", 40), ("clock", 10)])
def test_no_seasons_where_they_do_not_help_or_the_log_is_too_short_to_tell(tmp_path, kind, days):
    assert run(tmp_path, fleet(kind, days), rounds=1).summary["seasons"] == []


@pytest.mark.parametrize(
    ("kind", "output", "season"),
    [
        ("clock", "prediction", "weekday"),
        ("usual", "score", "usual readings"),
        ("habit", "prediction", "usual readings"),
    ],
)
def test_seasons_help_and_both_exports_follow_them(tmp_path, kind, output, season):
    results = run(tmp_path / "run", table := fleet(kind), rounds=15)
    assert season in results.summary["seasons"]
    assert results.holdout["f1"] > 0.9 if kind == "usual" else results.holdout["mae"] < 0.4
    stream = table[table["device"] == "d1"]
    wanted, seconds = predict(results, stream).frame[output], (stream["time"] - pd.Timestamp(0)).dt.total_seconds()
    with pytest.raises(DataError, match="needs each row's time"):
        predict(results, stream.drop(columns="time"))

    feed = {"flow": stream["flow"].to_numpy(), "time": seconds.to_numpy()}
    np.testing.assert_allclose(session_of(export(results, client="d1")).run([output], feed)[0], wanted, atol=1e-3)
    export(results, tmp_path / "model.h", client="d1")
    (tmp_path / "main.c").write_text(SCORER)
    tool("gcc", *STRICT, "main.c", "-o", "main", "-lm", cwd=tmp_path)
    rows = np.column_stack([seconds % 86_400, stream["time"].dt.day_of_week, stream["flow"]]).astype(np.float32)
    scores = np.frombuffer(tool(str(tmp_path / "main"), given=rows.tobytes()), np.float32)
    np.testing.assert_allclose(scores, wanted, atol=1e-3)
