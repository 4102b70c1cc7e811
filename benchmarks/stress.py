"""Kills a run's driver or a worker at random moments, resumes it, and compares it with an unbroken run.

python benchmarks/stress.py [KILLS]
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
from measure import RUN_SIM

SETTINGS = [
    "--task",
    "power",
    "--clients",
    "8",
    "--fraction",
    "0.75",
    "--dropout",
    "0.1",
    "--local-epochs",
    "5",
    "--rounds",
    "400",
]
BLOWS = {"SIGKILL": signal.SIGKILL, "SIGTERM": signal.SIGTERM, "Ctrl-C": signal.SIGINT, "worker": signal.SIGKILL}


def outcome(folder: Path) -> tuple[bytes, str]:
    return (folder / "model.safetensors").read_bytes(), pd.read_csv(folder / "rounds.csv").drop(
        columns="seconds"
    ).to_csv()


def leftovers(temp: Path) -> list[psutil.Process]:
    """Every process of a run names the temporary folder that it was given, or holds a file in it."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if str(temp) in " ".join([*process.cmdline(), *(file.path for file in process.open_files())]):
                found.append(process)
    return found


def strike(driver: subprocess.Popen, blow: str) -> bool:
    with suppress(psutil.Error, ProcessLookupError, IndexError):
        if blow == "worker":
            family = psutil.Process(driver.pid).children(recursive=True)
            random.choice([process for process in family if "ray::_Worker" in "".join(process.cmdline()[:1])]).kill()
        elif blow == "Ctrl-C":
            os.killpg(driver.pid, BLOWS[blow])
        else:
            driver.send_signal(BLOWS[blow])
        return True
    return False


def main(kills: int, root: Path, temp: Path) -> None:
    environment = os.environ | {"TMPDIR": str(temp)}
    began = time.monotonic()
    subprocess.run([*RUN_SIM, *SETTINGS, "--out", root / "whole"], check=True, capture_output=True, env=environment)
    whole, expected = time.monotonic() - began, outcome(root / "whole")
    dealt, runs = Counter[str](), 0
    while dealt.total() < kills:
        folder, runs = root / str(runs), runs + 1
        while not (folder / "summary.json").exists():
            arguments = ["--resume", folder] if (folder / "config.toml").exists() else [*SETTINGS, "--out", folder]
            driver = subprocess.Popen(
                [*RUN_SIM, *arguments],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env=environment,
                start_new_session=True,
            )
            blow = "worker"
            while blow == "worker" and dealt.total() < kills:
                try:
                    driver.wait(random.uniform(0.5, 0.8 * whole))
                    break
                except subprocess.TimeoutExpired:
                    blow = random.choice(list(BLOWS))
                    dealt[blow] += strike(driver, blow)
            errors = driver.communicate(timeout=300)[1].decode()
            assert driver.returncode in ((0,) if blow == "worker" else (0, 130, -BLOWS[blow])), (
                blow,
                driver.returncode,
                errors,
            )
            assert "Traceback" not in errors, (blow, errors)
            deadline = time.monotonic() + (5 if blow == "SIGKILL" else 0)
            while (left := [*leftovers(temp), *temp.glob("fi-*")]) and time.monotonic() < deadline:
                time.sleep(0.2)
            assert not left, (blow, left)
        assert outcome(folder) == expected, f"run {runs} differs"
        print(f"{dealt.total()} kills in {runs} runs, all identical: {dict(dealt)}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory(dir="/tmp") as short:
        main(int(sys.argv[1]) if sys.argv[1:] else 50, Path(scratch), Path(short))
