import errno
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest
from helpers import COMMAND, ROOT, SMALL, environment, flags, model_bytes, sensors

from flwr_iot import Results, RunFailedError, SettingsError, predict, recorder
from flwr_iot.folder import owned
from flwr_iot.simulation import Run


def resume(folder, **changes):
    with Run.resumed(folder, changes) as run:
        return run.finish(report=False)


def assert_same_run(got, expected):
    assert model_bytes(got.folder) == model_bytes(expected.folder)
    pd.testing.assert_frame_equal(got.rounds.drop(columns="seconds"), expected.rounds.drop(columns="seconds"))
    pd.testing.assert_frame_equal(got.clients, expected.clients)
    assert got.summary | {"seconds": 0} == expected.summary | {"seconds": 0}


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
    ],
    ids=range(7),
)
def test_a_resumed_run_is_the_unbroken_run(run, tmp_path, monkeypatch, changes, every_round):
    monkeypatch.setattr(recorder, "_WORK_A_CHECKPOINT", 0 if every_round else 1e9)
    with pytest.raises(KeyboardInterrupt):
        run(**changes, rounds=6, out=tmp_path / "broken", on_round=interrupt_after(3))
    assert_same_run(resume(tmp_path / "broken"), run(**changes, rounds=6))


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
        patch.setattr(recorder, "_WORK_A_CHECKPOINT", 0)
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


def test_a_stored_run_of_format_1_opens_whole(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "run")
    results, table = Results(folder), folder / "synthetic.csv"
    scores = predict(folder, pd.read_csv(table).iloc[pd.read_csv(folder / "holdout.csv")["row"]]).scores
    assert scores == pytest.approx(results.holdout)
    before = results.rounds
    pd.testing.assert_frame_equal(resume(folder, rounds=3).rounds[:2], before)


@pytest.mark.parametrize(
    ("engine", "number"),
    [("ray", signal.SIGINT), ("ray", signal.SIGTERM), ("ray", signal.SIGKILL), ("flower", signal.SIGKILL)],
)
def test_a_killed_run_leaves_nothing_and_resumes(run, table, tmp_path, engine, number):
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
    assert_same_run(resume(tmp_path / "killed", engine="local"), run(**settings))
