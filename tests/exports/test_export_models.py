"""Each kind of model, under ONNX Runtime and as C, against `predict` on a whole stream."""

import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from export_support import STRICT, Header, amend, feeds, session_of, tool, train
from helpers import ROOT

from flwr_iot import Results, SettingsError, export, predict
from flwr_iot.datasets.synthetic_fleet import fleet
from flwr_iot.store.model_files import load_model

CORTEX_M4 = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]
STATUSES = ("ok", "warming-up", "out-of-range", "stuck", "dead")
DEVICE, PAUSED_AT = "pump-02", 250
FEATURES = ("speed", "mode", "flow", "fan", "pressure", "current")  # not in the encoder's order


def pumps(seed, rows=500):
    """Readings that a float holds exactly, with gaps, a code for no reading, words and a boolean."""
    rng = np.random.default_rng(seed)
    frame = fleet(np.random.default_rng(0), devices=3, rows=rows)
    sometimes = rng.random((4, len(frame))) < 0.04
    frame = frame.assign(
        flow=frame["flow"].mask(sometimes[0]),
        pressure=(1013.25 + (frame["pressure"] - 4.2) / 20).mask(sometimes[1], -999.9),
        speed=1e9 + 1e3 * frame["speed"],
        mode=pd.Series(rng.choice(["eco", "full power", "idle"], len(frame))).mask(sometimes[2]),
        fan=pd.Series(rng.choice(["on", "off"], len(frame))).mask(sometimes[3]),
        grade=np.array(["low", "middle", "high"])[np.digitize(frame["current"], [17.5, 18.5])],
        meter=frame["current"].round().groupby(frame["device"]).cumsum().mask(sometimes[1]),
        register=(400 * frame["flow"].mask(sometimes[0])).round(),
    )
    return frame.assign(**{name: frame[name].astype(np.float32).astype(float) for name in frame.select_dtypes(float)})


def stream():
    """One device's rows, with a long silence, and with much that training never met."""
    frame = pumps(1).query("device == @DEVICE").reset_index(drop=True)
    frame.loc[PAUSED_AT:, "time"] += pd.Timedelta(days=9)
    frame.loc[:2, ["flow", "current"]] = np.nan
    frame.loc[[30, 31], "current"] = np.inf, -np.inf
    frame.loc[[400, 420, 440], ["flow", "register"]] = np.repeat([[-(2.0**40)], [2.0**30], [64_000]], 2, axis=1)
    frame.loc[100:160, ["speed", "pressure", "flow", "current", "fan"]] = np.nan
    frame.loc[300:380, ["speed", "register"]] = frame.loc[300, ["speed", "register"]].tolist()
    frame.loc[200:, "meter"] -= 3000  # a new meter
    frame.loc[5::17, "mode"], frame.loc[7::19, "mode"] = "turbo", " ECO"
    return frame


def with_a_daily_cycle(frame):
    steps = (frame["time"] - frame["time"].iloc[0]) * 37
    frame = frame.assign(time=frame["time"].iloc[0] + steps)
    wave = 9 * np.sin(2 * np.pi * steps.dt.total_seconds() / 86_400)
    return frame.assign(**{name: (frame[name] + wave).astype(np.float32).astype(float) for name in ("flow", "current")})


BASE = {
    "target": "label", "features": FEATURES, "client_column": "device", "split": "time", "rounds": 2, "window": 0,
    "personal": "none", "hidden": (9, 7),
}  # fmt: skip
FROM_SUMS = {"unsupervised": True, "rounds": None, "hidden": None}
TWINS = {"target": "grade", "strategy": "plugs:Twins"}
BUILT_IN = {
    "detector": {"quantiles": False, "hidden": (5, 11, 8, 3)},
    "debounced": {"window": 12, "quantiles": True, "features": ("pressure", "flow", "mode")},
    "classifier": {"target": "grade", "window": 9, "personal": "head"},
    "own scale": {"target": "vibration", "window": 30, "personal": "scale", "features": ("speed", "pressure", "fan")},
    "personal": {"target": "vibration", "personal": "ditto"},
    "mean of two": TWINS,
    "bins": {"features": ("register", "mode", "fan"), "bin_size": 1000, "window": None},
    "words alone": {"features": ("mode",), "strategy": "bounds-fusion"},
    "autoencoder": {"autoencoder": True, "window": 10, "personal": "scale"},
    "covariance": FROM_SUMS,
    "covariance with history": FROM_SUMS | {"window": 20, "personal": "scale"},
    "daily": FROM_SUMS | {"window": 20, "personal": "scale"},
    "daily, with no time": FROM_SUMS | {"window": 0, "personal": "scale"},
    "a total": FROM_SUMS | {"window": 0, "features": None, "exclude": ("cause", "grade", "register")},
    "forecast": FROM_SUMS | {"window": 20, "detector": "forecast"},
    "fusion": {"target": "vibration", "strategy": "bounds-fusion"},
    "fusion with history": {"target": "grade", "strategy": "bounds-fusion", "window": 9},
}
CALIBRATED = ("a total", "debounced", "bins", "windows", "daily", "daily, with no time")
MODULES = {
    "module": {"model": "export_support:dense", "hidden": None, "local_epochs": 1},
    "mean of two modules": TWINS | {"model": "export_support:dense", "hidden": None, "local_epochs": 1},
    "windows": {"model": "export_support:recurrent", "hidden": None, "local_epochs": 1, "window": 5},
}
STORED = {"format 1": ROOT / "tests" / "stored" / "format-1"} | {
    f"format 1, {path.parent.name}": path.parent for path in sorted(ROOT.glob("tests/stored/format-1-*/*/model.json"))
}


@dataclass
class Case:
    folder: Path
    client: str | None
    rows: pd.DataFrame
    expected: pd.DataFrame
    calibrate: pd.DataFrame | None = None

    def check(self, scores, predictions):
        expected = self.expected.get("score", self.expected["prediction"]).to_numpy()
        np.testing.assert_allclose(scores, expected, rtol=3e-5, atol=3e-5 * np.median(np.abs(expected)))
        assert np.ptp(expected) > 0
        if "score" in self.expected:
            assert list(predictions) == self.expected["prediction"].tolist()


@pytest.fixture(scope="module")
def case_of(tmp_path_factory):
    @cache
    def made(kind):
        folder = tmp_path_factory.mktemp("export") / "run"
        if kind in STORED:
            shutil.copytree(STORED[kind], folder)
            rows = pd.read_csv(Results(STORED[kind]).config.data)
            rows = rows.astype(dict.fromkeys(rows.select_dtypes(float), np.float32))
            return Case(folder, None, rows, predict(folder, rows).frame)
        settings, rows = BASE | (BUILT_IN | MODULES)[kind], stream()
        model = load_model(train(folder, data=pumps(0), **settings))
        assert model.blueprint.stepped == ("meter",) * (kind == "a total")
        assert (DEVICE in model.scales) == (settings["personal"] == "scale")
        assert (DEVICE in model.personal) == (settings["personal"] in ("head", "ditto") or "mean of two" in kind)
        normal = pumps(2).query("device == @DEVICE") if kind in CALIBRATED else None
        if "daily" in kind:
            rows, normal = with_a_daily_cycle(rows), with_a_daily_cycle(normal)
            rows = rows.drop(columns="time") if "no time" in kind else rows
        if model.blueprint.task.raises_alarms:  # so that it often alarms, and no score is near the threshold
            scores = np.unique(predict(folder, rows, calibrate=normal).frame["score"])
            scores = scores[len(scores) // 3 : 2 + 2 * len(scores) // 3]
            widest = np.diff(scores).argmax()
            amend(folder, threshold=float(scores[widest : widest + 2].mean()), debounce=[3, 5], thresholds={})
        return Case(folder, DEVICE, rows, predict(folder, rows, calibrate=normal).frame, normal)

    return made


def seconds(rows):
    return (rows["time"] - pd.Timestamp(0)).dt.total_seconds().to_numpy()


def resets(rows, pause):
    silences = rows["time"].diff().dt.total_seconds() if pause else []
    return [0, *np.flatnonzero(np.array(silences) > pause)]


@pytest.mark.parametrize("kind", [*BUILT_IN, *MODULES, *STORED])
def test_onnx_matches_predict_whole_and_in_pieces(case_of, kind):
    case = case_of(kind)
    path = export(case.folder, client=case.client, calibrate=case.calibrate)
    onnx.checker.check_model(path, full_check=True)
    session = session_of(path)
    assert [each.name for each in session.get_inputs()] == Results(case.folder).summary["features"]
    fresh = resets(case.rows, float(session.get_modelmeta().custom_metadata_map.get("pause", 0)))
    assert (PAUSED_AT in fresh) == bool(Results(case.folder).model.blueprint.history)
    assert ("time" in [each.name for each in session.get_overridable_initializers()]) == ("daily" in kind)

    for cuts in ([], [1, 2, 4, 4, 11, 120, 121, 330]):
        pieces, state = [], {}
        for top, end in pairwise(sorted([*fresh, *cuts, len(case.rows)])):
            given = feeds(session, case.rows.iloc[top:end]) | ({} if top in fresh else state)
            given |= {"time": seconds(case.rows.iloc[top:end])} if kind == "daily" else {}
            got = dict(zip((each.name for each in session.get_outputs()), session.run(None, given), strict=True))
            state = {session.get_overridable_initializers()[-1].name: got.pop("next_state")}
            pieces.append(pd.DataFrame(got))
        whole = pd.concat(pieces)
        case.check(whole.get("score", whole["prediction"]), whole["prediction"])
        assert whole["status"].tolist() == case.expected["status"].tolist()
    if kind in CALIBRATED:
        assert all(whole["status"].str.contains(word).any() for word in ("ok", "dead", "out-of-range"))


@pytest.mark.parametrize("kind", [*BUILT_IN, *STORED])
def test_c_matches_predict(case_of, kind):
    case = case_of(kind)
    header = Header(export(case.folder, case.folder / "model.h", client=case.client, calibrate=case.calibrate).parent)
    assert list(header.words) == Results(case.folder).summary["features"]
    got = header.score(case.rows, resets(case.rows, header.pause), seconds(case.rows) if kind == "daily" else np.nan)
    gravest = case.expected["status"].str.split(":").str[0]
    assert [STATUSES[int(each)] for each in got["status"]] == gravest.tolist()
    first = re.escape(next(iter(header.words)))
    named = case.expected["status"].str.extract(rf"([a-z-]+): (?:[^;]*, )?{first}(?:[,;]|$)")[0].fillna("ok")
    assert [STATUSES[int(each)] for each in got["first"]] == named.tolist()
    case.check(got["score"], (header.labels[int(index)] for index in got["class"]))
    if "sensors" in case.expected:
        assert got["alarm"].tolist() == (case.expected["prediction"] == header.labels[1]).tolist()


@pytest.mark.parametrize("kind", ["personal", "own scale"])
def test_with_no_client_it_is_a_new_devices_model_and_says_so(case_of, kind, tmp_path):
    case, told = case_of(kind), []
    rows = case.rows[:PAUSED_AT].assign(device="pump-99")
    new = Case(case.folder, None, rows, predict(case.folder, rows).frame)
    assert not np.allclose(new.expected["prediction"], case.expected["prediction"][:PAUSED_AT], rtol=1e-3)
    session = session_of(export(case.folder, tmp_path / "model.onnx", tell=told.append))
    new.check(session.run(["prediction"], feeds(session, rows))[0], ())
    assert "a new device" in told.pop()
    export(case.folder, tmp_path / "model.onnx", client=DEVICE, tell=told.append)
    assert told == []


def test_the_longest_window_does_not_drift_in_single_precision(case_of, tmp_path):
    folder = shutil.copytree(case_of("own scale").folder, tmp_path / "run")
    amend(folder, history={"window": 100_000})
    rows = case_of("own scale").rows.loc[[300] * 60_000].drop(columns="time").reset_index(drop=True)
    got = Header(export(folder, tmp_path / "model.h", client=DEVICE).parent).score(rows)
    Case(folder, DEVICE, rows, predict(folder, rows).frame).check(got["score"], ())


def test_c_refuses_a_users_model(case_of, tmp_path):
    with pytest.raises(SettingsError, match=r"only the built-in network.*as \.onnx"):
        export(case_of("module").folder, tmp_path / "model.h")
    assert list(tmp_path.iterdir()) == []


def test_a_module_that_torch_would_record_wrongly_is_refused(tmp_path):
    settings = BASE | MODULES["module"] | {"model": "export_support:counts_its_rows", "rounds": 1}
    with pytest.raises(SettingsError, match=r"x\.shape\[0\] for len\(x\)"):
        export(train(tmp_path / "run", data=pumps(0, rows=200), **settings))


_FIRMWARE = """
#include "model.h"
#include "model.h"
model_state device;
void start(void) { model_reset(&device); }
float step(const float *readings) { return model_score(&device, readings); }
const char *text(int i, int k) {
#if MODEL_CLASSES
    if (i < 0) return model_label(k);
#endif
    return k < 0 ? model_name(i) : model_word(i, k);
}
"""


@pytest.mark.parametrize("level", ["-Os", "-O2"])
@pytest.mark.parametrize("kind", ["detector", "debounced", "classifier", "bins", "daily", "fusion with history"])
def test_the_printed_needs_hold_on_a_cortex_m4(case_of, kind, level, tmp_path):
    told = []
    export(
        case_of(kind).folder, tmp_path / "model.h", client=DEVICE, calibrate=case_of(kind).calibrate, tell=told.append
    )
    flash, ram, state, stack = (int(each.replace(",", "")) for each in re.findall(r"(?<= )\d[\d,]*", told[-1]))
    (tmp_path / "firmware.c").write_text(_FIRMWARE)
    tool("arm-none-eabi-gcc", *STRICT, *CORTEX_M4, level, "-fstack-usage", "-c", "firmware.c", cwd=tmp_path)
    bare = ["-nostartfiles", "--specs=nano.specs", "-Wl,--entry=step"]
    tool("arm-none-eabi-gcc", *CORTEX_M4, *bare, "firmware.o", "-lm", "-o", "firmware.elf", cwd=tmp_path)
    sizes = tool("arm-none-eabi-size", "firmware.o", "firmware.elf", cwd=tmp_path).splitlines()[1:]
    (_, own_data, own_bss), (text, data, _) = (map(int, line.split()[:3]) for line in sizes)
    frames = [line.split("\t") for line in (tmp_path / "firmware.su").read_text().splitlines()]
    used = sum(int(size) for _, size, _ in frames)

    assert text + data <= flash <= text + data + 1500
    assert (own_data, own_bss, ram) == (0, state, state + stack)
    assert {how for _, _, how in frames} == {"static"}
    assert used <= stack <= used + 400
    called = tool("arm-none-eabi-nm", "--undefined-only", "--just-symbols", "firmware.o", cwd=tmp_path).decode()
    assert set(called.split()) <= {"expf", "memset", "memcpy", "memmove"}  # gcc makes the last three of plain loops


@pytest.mark.parametrize("kind", ["debounced", "fusion with history"])
def test_the_header_compiles_unused_twice_over_and_as_cpp(case_of, kind, tmp_path):
    export(case_of(kind).folder, tmp_path / "model.h")
    (tmp_path / "one.c").write_text(_FIRMWARE)
    (tmp_path / "two.c").write_text('#include "model.h"\nint main(void) { return 0; }\n')
    tool("gcc", *STRICT, "-O3", "-Wfloat-equal", "-Wvla", "one.c", "two.c", "-lm", "-o", "both", cwd=tmp_path)
    tool("gcc", *STRICT, "-c", "-x", "c", "model.h", cwd=tmp_path)
    assert tool(str(tmp_path / "both")) == b""
    fast = subprocess.run(["gcc", "-ffast-math", "-c", "one.c"], cwd=tmp_path, capture_output=True, text=True)
    assert "without -ffast-math" in fast.stderr
    tool("g++", *STRICT[1:], "-fsyntax-only", "-x", "c++", "one.c", cwd=tmp_path)


def test_two_models_share_a_source_file_under_their_files_names(case_of, tmp_path):
    for kind, name in (("debounced", "Pump-A.h"), ("fusion", "2nd.h")):
        export(case_of(kind).folder, tmp_path / name)
    (tmp_path / "both.c").write_text(
        '#include "Pump-A.h"\n#include "2nd.h"\npump_a_state a;\nmodel_2nd_state b;\n'
        "int main(void) { pump_a_reset(&a), model_2nd_reset(&b); return PUMP_A_INPUTS != 3 || MODEL_2ND_INPUTS != 6; }"
    )
    tool("gcc", *STRICT, "both.c", "-lm", "-o", "both", cwd=tmp_path)
    assert tool(str(tmp_path / "both")) == b""
