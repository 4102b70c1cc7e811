"""Runs exported models under ONNX Runtime and gcc, and holds the users' models that the export tests train."""

import json
import shutil
import subprocess

import numpy as np
import onnxruntime
import pandas as pd
import pytest

from flwr_iot import Config
from flwr_iot.datasets.reading.cells import level
from flwr_iot.simulation import Run

STRICT = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Wdouble-promotion", "-Wconversion", "-Wshadow", "-Werror"]

# Takes rows of floats: whether to reset, the time of day, and the readings. Gives the score, class, alarm and statuses.
_SCORER = """
#include <stdio.h>
#include "model.h"
int main(void) {
    model_state state;
    float row[2 + MODEL_INPUTS], out[5] = {0};
    while (fread(row, sizeof row, 1, stdin)) {
        if (row[0] > 0) model_reset(&state);
        model_clock(&state, row[1]);
        out[0] = model_score(&state, row + 2);
        out[3] = (float)model_status(&state);
        out[4] = (float)model_reading_status(&state, 0);
#if MODEL_CLASSES
        out[1] = (float)model_class(&state);
#endif
#ifdef MODEL_THRESHOLD
        out[2] = (float)model_alarm(&state);
#endif
        fwrite(out, sizeof out, 1, stdout);
    }
    return 0;
}
"""
_DESCRIBER = """
#include <stdio.h>
#include "model.h"
static void show(const char *text) {
    putchar('"');
    while (*text) printf("%02x", (unsigned char)*text++);
    printf("\\",");
}
int main(void) {
    printf("%.9g, [", (double)MODEL_PAUSE);
    for (int i = 0; i < MODEL_INPUTS; i++) {
        putchar('[');
        show(model_name(i));
        for (int k = 0; model_word(i, k); k++) show(model_word(i, k));
        printf("],");
    }
    putchar('[');
#if MODEL_CLASSES
    for (int k = 0; k < MODEL_CLASSES; k++) show(model_label(k));
#endif
    printf("]]");
    return 0;
}
"""


def train(out, **settings):
    with Run.new(Config(**{"engine": "local", "compare": False, **settings}, out=out)) as run:
        return run.finish(report=False).folder


def amend(folder, **changes):
    described = json.loads((folder / "model.json").read_text())
    (folder / "model.json").write_text(json.dumps(described | changes))


def tool(program, *arguments, cwd=None, given=None):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    done = subprocess.run([program, *map(str, arguments)], cwd=cwd, input=given, capture_output=True, timeout=120)
    assert (done.returncode, done.stderr.decode(errors="replace")) == (0, "")
    return done.stdout


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options)


def feeds(session, frame):
    return {
        each.name: frame[each.name].fillna("").to_numpy(object)
        if each.type == "tensor(string)"
        else frame[each.name].to_numpy(float)
        for each in session.get_inputs()
    }


class Header:
    """A folder's `model.h`, compiled. All that it knows of the model, it learns from the header."""

    def __init__(self, folder):
        self.folder = folder
        self.pause, texts = json.loads(f"[{self._run(_DESCRIBER, '-O0').decode().replace(',]', ']')}]")
        *readings, self.labels = ([bytes.fromhex(text).decode() for text in each] for each in texts)
        self.words = {name: words for name, *words in readings}

    def _run(self, source, *flags, given=None):
        (self.folder / "main.c").write_text(source)
        tool("gcc", *STRICT, *flags, "main.c", "-o", "main", "-lm", cwd=self.folder)
        return tool(str(self.folder / "main"), given=given)

    def score(self, frame, resets=(0,), seconds=np.nan):
        columns = [frame.index.isin(frame.index[list(resets)]), np.full(len(frame), seconds % 86_400)]
        for name, words in self.words.items():
            indices = {"off": 0, "on": 1} | {word: index for index, word in enumerate(words)}
            cells = frame[name]
            columns.append(cells.fillna("").map(level).map(indices).fillna(-1).mask(cells.isna()) if words else cells)
        checks = ["-O1", "-fsanitize=undefined,float-cast-overflow", "-fno-sanitize-recover"]
        out = self._run(_SCORER, *checks, given=np.column_stack(columns).astype(np.float32).tobytes())
        names = ["score", "class", "alarm", "status", "first"]
        return pd.DataFrame(np.frombuffer(out, np.float32).reshape(-1, len(names)), columns=names)


def dense(inputs, outputs):
    from torch import nn

    return nn.Sequential(nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, outputs))


def recurrent(inputs, outputs):
    from torch import nn

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.last = nn.GRU(inputs, 6, batch_first=True), nn.Linear(6, outputs)

        def forward(self, x):
            return self.last(self.cell(x)[0][:, -1])

    return Recurrent()


def counts_its_rows(inputs, outputs):
    from torch import nn

    class Counting(nn.Linear):
        def forward(self, x):
            return super().forward(x.reshape(len(x), -1))

    return Counting(inputs, outputs)
