"""Runs one side of a benchmark in a process of its own, and watches its time and memory."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import psutil
from baselines import work

from flwr_iot import Config
from flwr_iot.settings.config import flag

HERE = Path(__file__).parent
RUN_SIM = [sys.executable, str(HERE.parent / "run_sim.py")]
COMMAND = [sys.executable, "-m", "flwr_iot"]
USERS_CODE = [str(HERE.resolve()), str(HERE.resolve().parent / "examples")]
# A pinned OpenBLAS core type would hold the baselines back.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")} | {
    "FLWR_TELEMETRY_ENABLED": "0",
    "PYTHONPATH": os.pathsep.join(USERS_CODE),
}
sys.path += USERS_CODE


@dataclass
class Measured:
    wall: float = 0.0
    lines: list[tuple[float, str]] = field(default_factory=list)
    memory: list[tuple[float, float]] = field(default_factory=list)
    """Seconds from the start, and the PSS of all processes in MB."""
    seconds: float = 0.0
    """The median round, not counting the first."""
    score: float = 0.0
    outside: float = 0.0
    """The command's time outside its rounds."""

    @property
    def peak(self) -> float:
        return max((size for _, size in self.memory), default=0.0)

    def time_of(self, start: str) -> float:
        return next(moment for moment, line in self.lines if line.startswith(start))


def watch(command: list, every: float = 1.0, **environment: str) -> Measured:
    measured, began, ended = Measured(), time.perf_counter(), threading.Event()

    def sample(root: psutil.Process) -> None:
        while not ended.wait(every):
            with suppress(psutil.Error):
                size = sum(process.memory_full_info().pss for process in (root, *root.children(recursive=True)))
                measured.memory.append((time.perf_counter() - began, size / 1e6))

    with subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=ENVIRONMENT | environment,
    ) as process:
        threading.Thread(target=sample, args=(psutil.Process(process.pid),), daemon=True).start()
        measured.lines = [(time.perf_counter() - began, line) for line in process.stdout]
    measured.wall = time.perf_counter() - began
    ended.set()
    if process.returncode:
        sys.exit("".join(line for _, line in measured.lines))
    return measured


def flags(settings: dict) -> list:
    given = [(name, value) for name, value in settings.items() if value is not None]
    switches = [flag(name if value else f"no_{name}") for name, value in given if isinstance(value, bool)]
    return switches + [word for name, value in given if not isinstance(value, bool) for word in (flag(name), value)]


def ours(settings: dict, every: float = 1.0, **environment: str) -> Measured:
    with tempfile.TemporaryDirectory() as folder:
        measured = watch([*RUN_SIM, *flags(settings), "--out", folder], every, **environment)
        rounds = pd.read_csv(Path(folder, "rounds.csv"))
    measured.seconds, measured.outside = rounds["seconds"][1:].median(), measured.wall - rounds["seconds"].sum()
    measured.score = rounds["f1" if "f1" in rounds else "mae"].iloc[-1]
    return measured


def baseline(name: str, settings: dict) -> Measured:
    with tempfile.TemporaryDirectory() as folder:
        work.export(Config(**settings), Path(folder))
        measured = watch([sys.executable, HERE / "baselines" / f"{name}.py"], WORK=folder, OPENBLAS_NUM_THREADS="1")
    result = json.loads(next(line for _, line in measured.lines if line.startswith("RESULT")).removeprefix("RESULT"))
    measured.seconds, measured.score = result["seconds"], result["score"]
    return measured


def server_seconds(settings: dict, settled: int = 10) -> float:
    """Return the CPU time of all the command's own threads in a round, once start-up has settled."""
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            list(map(str, [*RUN_SIM, *flags(settings), "--out", folder])), stdout=subprocess.DEVNULL, env=ENVIRONMENT
        ) as process,
    ):
        log, marks = Path(folder, "rounds.csv"), []
        for awaited in (settled, settings["rounds"] - 3):
            while (done := log.read_bytes().count(b"\n") - 1 if log.exists() else 0) < awaited:
                if process.poll() is not None:
                    sys.exit("The run ended early.")
                time.sleep(0.05)
            marks.append((done, sum(psutil.Process(process.pid).cpu_times()[:2])))
    (first, before), (last, after) = marks
    return (after - before) / (last - first)
