"""A forecaster's exports against `predict`, on whole streams."""

import re

import numpy as np
import pandas as pd
import pytest
from export_support import STRICT, session_of, tool, train

from flwr_iot import export
from flwr_iot.datasets.synthetic_meters import meters
from flwr_iot.prediction import Stream

COLUMNS = ["prediction", "low", "high"]

# Takes rows of doubles: the time, and then the readings. Gives each step's prediction and interval.
FORECASTER = """
#include <stdio.h>
#include "model.h"
int main(void) {
    static model_state state;
    double row[1 + MODEL_INPUTS];
    float readings[MODEL_INPUTS];
    model_reset(&state);
    while (fread(row, sizeof row, 1, stdin)) {
        for (int i = 0; i < MODEL_INPUTS; i++) readings[i] = (float)row[1 + i];
        model_forecast(&state, row[0], readings);
        for (int step = 1; step <= MODEL_HORIZON; step++) {
            const float out[] = {model_prediction(&state, step), model_low(&state, step), model_high(&state, step)};
            fwrite(out, sizeof out, 1, stdout);
        }
    }
    return 0;
}
"""
FIRMWARE = """
#include "model.h"
static model_state state;
float step(double time, const float *readings, int ahead) {
    if (!readings) model_reset(&state);
    else model_forecast(&state, time, readings);
    return model_low(&state, ahead) + model_high(&state, ahead);
}
"""
CORTEX_M4 = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]
KINDS = {"hourly": {"horizon": 30}, "rows": {"horizon": 2, "personal": "none"}}


@pytest.fixture(scope="module", params=KINDS)
def case(request, tmp_path_factory):
    """Return a run, a stream with gaps, blanks and several readings in one step, and its forecasts."""
    rng, settings = np.random.default_rng(0), {"target": "load", "client_column": "meter", **KINDS[request.param]}
    table, stream = meters(rng, 3, 30), meters(rng, 1, 40)
    steps = rng.choice([15, 60, 120], len(stream), p=[0.1, 0.8, 0.1])
    steps[[700, 900]] = 3000, 60_000
    stream["time"] = stream["time"][0] + pd.to_timedelta(steps.cumsum(), "min")
    stream.loc[[0, 1, *range(300, 330)], "load"] = np.nan
    if request.param == "rows":
        table, stream = (
            each.drop(columns="time").assign(load=each["temperature"] - each["load"]) for each in (table, stream)
        )
        table["load"] = table["load"].diff(24) + 5
    folder = train(tmp_path_factory.mktemp("run"), data=table, rounds=3, **settings)
    seconds = (stream["time"] - pd.Timestamp(0)).dt.total_seconds() if "time" in stream else 0.0
    wanted = Stream(folder).predict_many(stream)[COLUMNS].to_numpy().reshape(len(stream), -1, len(COLUMNS))
    return folder, stream.assign(time=seconds), wanted


def test_onnx_matches_predict_in_calls_of_any_length(case):
    folder, stream, wanted = case
    session, state, parts = session_of(export(folder, client="meter-01")), {}, []
    for rows in np.split(np.arange(len(stream)), [1, 1, 2, 310, 700]):
        feed = {each.name: stream[each.name].to_numpy(float)[rows] for each in session.get_inputs()}
        *outputs, state["state"] = session.run([*COLUMNS, "next_state"], feed | state)
        parts.append(np.dstack(outputs))
    np.testing.assert_allclose(np.concatenate(parts), wanted, rtol=1e-4, atol=1e-4)


def test_the_header_matches_predict(case):
    folder, stream, wanted = case
    export(folder, folder / "model.h", client="meter-01")
    (folder / "main.c").write_text(FORECASTER)
    checks = ["-O1", "-fsanitize=undefined,float-cast-overflow", "-fno-sanitize-recover"]
    tool("gcc", *STRICT, *checks, "main.c", "-o", "main", "-lm", cwd=folder)
    out = tool(str(folder / "main"), given=stream[["time", "temperature", "load"]].to_numpy(float).tobytes())
    np.testing.assert_allclose(np.frombuffer(out, np.float32).reshape(wanted.shape), wanted, rtol=1e-3, atol=1e-3)
    tool("g++", *STRICT[1:], "-fsyntax-only", "-x", "c++", "main.c", cwd=folder)


def test_the_header_needs_no_more_than_it_says_and_fits_a_microcontroller(case, tmp_path):
    export(case[0], tmp_path / "model.h", tell=(told := []).append)
    flash, ram, state, stack = (int(each.replace(",", "")) for each in re.findall(r"(?<= )\d[\d,]*", told[-1]))
    (tmp_path / "firmware.c").write_text(FIRMWARE)
    linked = ["-nostartfiles", "--specs=nano.specs", "-Wl,--entry=step", "-lm", "-o", "firmware"]
    tool("arm-none-eabi-gcc", *STRICT, *CORTEX_M4, "-O2", "-fstack-usage", "firmware.c", *linked, cwd=tmp_path)
    text, data, bss = map(int, tool("arm-none-eabi-size", "firmware", cwd=tmp_path).splitlines()[1].split()[:3])
    frames = sum(int(line.split("\t")[1]) for line in next(tmp_path.glob("*.su")).read_text().splitlines())
    print(text, data, bss, frames, flash, state, stack)
    assert text + data <= flash < 512_000
    assert bss <= state
    assert frames <= stack
    assert ram == state + stack < 16_000
