import errno
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import safetensors.numpy
from helpers import COMMAND, ROOT, SMALL, environment, flags, model_bytes, sensors, small_fleet

from flwr_iot import Results, RunFailedError, SettingsError, export, predict
from flwr_iot.evaluation import arms
from flwr_iot.simulation import Run
from flwr_iot.store import checkpoint
from flwr_iot.store.folder import owned


def resume(folder, **changes):
    with Run.resumed(folder, changes) as run:
        return run.finish(report=False)


def assert_same_run(got, expected):
    assert model_bytes(got.folder) == model_bytes(expected.folder)
    pd.testing.assert_frame_equal(got.rounds.drop(columns="seconds"), expected.rounds.drop(columns="seconds"))
    pd.testing.assert_frame_equal(got.clients, expected.clients)
    unsaid = {"seconds": 0, "split_explanation": ""}  # a split that the stored settings name needs no reason
    assert got.summary | unsaid == expected.summary | unsaid


def interrupt_after(number):
    def on_round(row):
        if row["round"] == number:
            raise KeyboardInterrupt

    return on_round


@pytest.mark.parametrize("every_round", [True, False])
@pytest.mark.parametrize(
    "changes",
    [
        {"fraction": 0.5, "dropout": 0.2, "mods": "plugs:counting"},
        {"strategy": "best-local", "rebalance": "smote"},
        {"strategy": "bounds-fusion", "fraction": 0.5},
        {"strategy": "fedavg", "dp_noise": 0.01},
        {"strategy": "fedavg", "server_optimizer": "yogi", "model": "plugs:normalised", "patience": 5},
        {"strategy": "plugs:Halving"},
        {"strategy": "plugs:without_hook"},
        {"strategy": "plugs:Noisy"},
        {"strategy": "scaffold", "fraction": 0.5, "compress": "topk", "personal": "ditto"},
        {"epsilon": 4, "fraction": 0.5},
        {"data": small_fleet(), "target": "label", "features": None, "clients": None, "client_column": "device"},
    ],
    ids=range(11),
)
def test_a_resumed_run_is_the_unbroken_run(run, tmp_path, monkeypatch, changes, every_round):
    monkeypatch.setattr(checkpoint, "_WORK_A_CHECKPOINT", 0 if every_round else 1e9)
    with pytest.raises(KeyboardInterrupt):
        run(**changes, rounds=6, out=tmp_path / "broken", on_round=interrupt_after(3))
    again = {"data": changes["data"]} if "data" in changes else {}
    assert_same_run(resume(tmp_path / "broken", **again), run(**changes, rounds=6))


def test_a_finished_run_can_be_extended_or_left_as_it_is(run):
    assert_same_run(resume(run(rounds=2).folder, rounds=5), run(rounds=5))
    assert_same_run(resume(run().folder), run())


def test_a_dataframe_has_to_be_given_again(run):
    folder = run(data=sensors(), rounds=1).folder
    with pytest.raises(SettingsError, match="Pass the data again"):
        resume(folder)
    assert_same_run(resume(folder, data=sensors(), rounds=3), run())


@pytest.mark.parametrize("writes", [3, 6, 10, 15])
def test_a_full_disk_loses_nothing(run, tmp_path, monkeypatch, writes):
    left = iter(range(writes))

    def fill_up(descriptor):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RunFailedError, match=r"No space left.*--resume"):
        patch.setattr(checkpoint, "_WORK_A_CHECKPOINT", 0)
        patch.setattr(os, "fsync", fill_up)
        run(out=tmp_path / "full")
    if (tmp_path / "full/checkpoint.safetensors").exists():
        with (tmp_path / "full/rounds.csv").open("a") as file:
            file.write("9,0.0")  # half a row
    assert_same_run(resume(tmp_path / "full"), run())


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize(
    ("spoil", "changes", "message"),
    [
        (lambda folder: flip_last_byte(folder / "checkpoint.safetensors"), {}, "checkpoint.*is damaged"),
        (lambda folder: os.truncate(folder / "checkpoint.safetensors", 500), {}, "checkpoint.*is damaged"),
        (lambda folder: (folder / "checkpoint.safetensors").unlink(), {}, "checkpoint.*is missing"),
        (lambda folder: flip_last_byte(folder / "rounds.csv"), {}, "rounds.csv was changed"),
        (
            lambda folder: (folder / "config.toml").write_text(
                (folder / "config.toml").read_text().replace("seed = 0", "seed = 1")
            ),
            {},
            "--seed 0",
        ),
        (lambda folder: (folder / "config.toml").write_text("format = 99"), {}, "format 99"),
        (lambda folder: None, {"data": sensors(seed=1)}, "data has changed"),
        (lambda folder: None, {"lr": 0.5}, "--lr cannot change"),
        (lambda folder: None, {"rounds": 2}, "3 rounds already"),
    ],
    ids=range(9),
)
def test_resume_refuses_says_why_and_writes_nothing(run, spoil, changes, message):
    spoil(folder := run().folder)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(SettingsError, match=message):
        resume(folder, **changes)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_folder_in_use_is_refused(run):
    with owned(folder := run().folder), pytest.raises(SettingsError, match="in use"):
        resume(folder)


def test_an_extended_run_never_looks_finished_beside_old_results(run):
    export(folder := run(rounds=2).folder)
    with pytest.raises(KeyboardInterrupt), Run.resumed(folder, {"rounds": 5}) as extended:
        extended.finish(interrupt_after(3))
    assert not {"summary.json", "model.onnx", "model.json", "holdout.csv"} & {path.name for path in folder.iterdir()}
    assert_same_run(resume(folder), run(rounds=5))


def test_a_comparison_carries_on_from_the_arms_that_ended(run, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    expected = run(compare=True)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("flwr_iot.evaluation.comparison._scored_alone", interrupt)
        run(compare=True, out=tmp_path / "broken")
    with monkeypatch.context() as patch:
        patch.setattr(arms, "pooled", interrupt)
        assert_same_run(resume(tmp_path / "broken"), expected)
    assert_same_run(resume(tmp_path / "broken", rounds=5), run(compare=True, rounds=5))


STORED = ["format-1", *(f"format-1-kinds/{kind}" for kind in ("time", "client", "fusion", "private"))]
FORMAT_2 = ["blocks", "scaffold", "client"]


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/stored", tmp_path / "stored")


@pytest.mark.parametrize("name", STORED)
def test_a_run_of_format_1_opens_predicts_the_same_and_exports(stored, name):
    results, held = Results(stored / name), pd.read_csv(stored / name / "holdout.csv")
    prediction = predict(results.folder, pd.read_csv(results.config.data, dtype={"grade": str}).iloc[held["row"]])
    column = "score" if "score" in held else "predicted"
    assert prediction.frame[column.replace("predicted", "prediction")].tolist() == pytest.approx(
        held[column].tolist(), rel=1e-5
    )
    assert prediction.scores == pytest.approx(results.holdout, rel=1e-5)
    assert (results.summary["verdict"], len(results.clients) > 0, export(results.folder).exists()) == (None, True, True)


@pytest.mark.parametrize("name", STORED)
def test_a_run_of_format_1_resumes_with_its_own_settings(stored, name):
    old = Results(stored / name)
    rounds, encoder, config = old.rounds, old.model.blueprint.encoder, old.config
    held = pd.read_csv(old.folder / "holdout.csv")
    for total in (3, 4):  # the second time, from what the first has written
        new = resume(old.folder, rounds=total)
        pd.testing.assert_frame_equal(new.rounds[list(rounds)][:2], rounds)
        assert (len(new.rounds), new.model.blueprint.encoder) == (total, encoder)
        assert pd.read_csv(new.folder / "holdout.csv")[["row", "actual"]].equals(held[["row", "actual"]])
    kept = ("strategy", "split", "lr", "hidden", "server_optimizer", "smoothing", "dp_noise")
    assert [getattr(new.config, key) for key in kept if getattr(config, key)] == [
        getattr(config, key) for key in kept if getattr(config, key)
    ]
    assert (new.summary["window"], new.summary["comparison"], new.summary["privacy"]) == (0, None, None)


@pytest.mark.parametrize("name", FORMAT_2)
def test_a_run_of_format_2_predicts_the_same_and_resumes_on_its_own_split(stored, name):
    old = Results(stored / "format-2" / name)
    rounds, blueprint, held = old.rounds, old.model.blueprint, pd.read_csv(old.folder / "holdout.csv")
    expected = pd.read_csv(stored / f"format-2/{name}-predictions.csv")["score"]
    assert predict(old, old.config.data).frame["score"][::10].tolist() == pytest.approx(expected.tolist(), abs=1e-4)
    assert (old.summary["server_rows"], export(old.folder).exists()) == (None, True)
    for total in (3, 4):
        new = resume(old.folder, rounds=total)
        pd.testing.assert_frame_equal(new.rounds[list(rounds)][:2], rounds)
        assert (len(new.rounds), new.model.blueprint.encoder) == (total, blueprint.encoder)
        assert pd.read_csv(new.folder / "holdout.csv")["row"].equals(held["row"])


def test_format_2s_clients_keep_their_state_and_an_unfinished_run_its_rounds(stored):
    later = safetensors.numpy.load_file(stored / "format-2/scaffold-after-4-rounds.safetensors")
    for name in ("model.json", "model.safetensors", "summary.json", "holdout.csv"):
        (stored / "format-2/scaffold" / name).unlink()
    for key, array in resume(stored / "format-2/scaffold", rounds=4).model.weights.items():
        np.testing.assert_allclose(array, later[key], atol=1e-4)


def test_an_earlier_formats_run_refuses_other_data(stored):
    table = pd.read_csv(stored / "format-2/synthetic.csv")
    with pytest.raises(SettingsError, match="data has changed"):
        resume(stored / "format-2/blocks", data=table[:-1], rounds=3)


def test_format_1s_server_state_carries_over(stored):
    saved = checkpoint.Checkpoint.load(stored / "format-1/checkpoint.safetensors").groups["strategy"]
    with Run.resumed(stored / "format-1", {"rounds": 3}) as resumed:
        resumed.finish(report=False)
        assert resumed.server.half.state["stepped:count"] == saved["count"] + 1 == 3


def test_an_unfinished_run_of_format_1_finds_its_features_again(stored):
    summary = resume(stored / "format-1-kinds/unfinished").summary
    assert (summary["rounds"], "day" in summary["features"], "hour" in summary["features"]) == (3, True, False)


@pytest.mark.parametrize(
    ("engine", "number"),
    [("ray", signal.SIGINT), ("ray", signal.SIGTERM), ("ray", signal.SIGKILL), ("flower", signal.SIGKILL)],
)
def test_a_killed_run_leaves_nothing_and_resumes(run, table, tmp_path, monkeypatch, engine, number):
    settings = {"rounds": 40, "mods": ("plugs:slow", "plugs:counting")}
    command = [
        *COMMAND,
        "run",
        *flags(SMALL | settings | {"engine": engine, "data": table, "out": tmp_path / "killed"}),
    ]
    with subprocess.Popen(
        list(map(str, command)),
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
    ) as driver:
        assert any(line.startswith("Round 1/") for line in driver.stdout)
        time.sleep(0.3)
        family = psutil.Process(driver.pid).children(recursive=True)
        (folder,) = {
            word.partition("=")[2] for process in family for word in process.cmdline() if word.startswith("--temp_dir=")
        }
        os.killpg(driver.pid, number) if number == signal.SIGINT else driver.send_signal(number)
        output = driver.stdout.read()
    assert driver.returncode == (-number if number == signal.SIGKILL else 130)
    assert "Traceback" not in output
    alive = psutil.wait_procs(family, timeout=4 if number == signal.SIGKILL else 0)[1]
    assert not [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
    assert not Path(folder).exists()
    # Only the run that is killed needs to be slow.
    monkeypatch.setattr("plugs.slow", lambda message, context, call_next: call_next(message, context))
    assert_same_run(resume(tmp_path / "killed", engine="local"), run(**settings))
