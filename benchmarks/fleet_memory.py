"""Peak memory of the default run on synthetic fleets of 0.6 and 6 million rows, on one machine and on two Ray nodes.

python benchmarks/fleet_memory.py          # this machine
python benchmarks/fleet_memory.py --nodes  # two Ray nodes, in a network namespace that holds loopback alone
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
from scipy.signal import lfilter

DEVICES, SENSORS = 20, 5
MOST_GROWTH, MOST_IN_ALL = 0.5, 3e9
RAY = str(Path(sys.executable).with_name("ray"))


def write_fleet(path: Path, rows: int) -> None:
    rng, each = np.random.default_rng(0), rows // DEVICES
    load, faulty = lfilter([0.3], [1, -0.95], rng.normal(size=rows)), np.arange(rows) % 997 < 60
    table = {
        "time": np.tile(np.datetime64("2025-01-01T00:00:00") + np.arange(each) * np.timedelta64(60, "s"), DEVICES),
        "device": np.repeat([f"pump-{number:02}" for number in range(DEVICES)], each),
        "label": faulty.astype(int),
    }
    for sensor in range(SENSORS):
        table[f"sensor_{sensor}"] = (50 + 5 * load + rng.normal(0, 2.5, rows) + 10 * faulty * (sensor == 1)).round(2)
    pyarrow.csv.write_csv(pa.table(table), path)


def pss(root: psutil.Process) -> int:
    return sum(process.memory_full_info().pss for process in (root, *root.children(recursive=True)))


def peaks(table: Path, more: list[str], others: list[psutil.Process]) -> list[int]:
    """Return the server's peak resident memory, and the peak PSS of its tree and of each other one."""
    command = [
        sys.executable,
        "-m",
        "flwr_iot",
        "run",
        "--data",
        table,
        "--target",
        "label",
        "--client-column",
        "device",
    ]
    found = [0] * (2 + len(others))
    with psutil.Popen(
        [*command, "--rounds", "2", "--out", table.with_suffix(""), *more], stdout=subprocess.DEVNULL
    ) as run:
        while run.poll() is None:
            with suppress(psutil.Error, OSError, StopIteration):
                status = Path(f"/proc/{run.pid}/status").read_text().splitlines()
                server = next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
                found = list(map(max, found, [server, *map(pss, (run, *others))]))
            time.sleep(0.3)
    if run.returncode:
        sys.exit("The run failed.")
    return found


def on_one_machine(folder: Path) -> None:
    servers = []
    for rows in (600_000, 6_000_000):
        write_fleet(table := folder / f"{rows}.csv", rows)
        server, everything = peaks(table, [], [])
        servers.append(server)
        print(f"{rows:,} rows: the server {server / 1e6:,.0f} MB, all processes {everything / 1e6:,.0f} MB")
    growth = servers[1] / servers[0] - 1
    print(f"The server grew by {growth:.0%}. Targets met: {growth < MOST_GROWTH and everything < MOST_IN_ALL}")


def on_two_nodes(folder: Path) -> None:
    if any(status.isup for name, status in psutil.net_if_stats().items() if name != "lo"):
        sys.exit("Ray's nodes listen on every interface. Run this under `unshare -n`, with loopback up.")
    write_fleet(table := folder / "fleet.csv", 6_000_000)
    os.environ["RAY_TMPDIR"] = str(folder)  # or later programs would look for this cluster
    start, nodes = [RAY, "start", "--block", "--num-cpus", "1"], []
    head = ["--head", "--port", "6400", "--include-dashboard", "false", "--disable-usage-stats"]
    try:
        for own in (head, ["--address", "127.0.0.1:6400"]):
            nodes.append(psutil.Popen([*start, *own], stdout=subprocess.DEVNULL, cwd=os.sep))
            time.sleep(15)
        idle = list(map(pss, nodes))
        server, _, *busy = peaks(table, ["--ray-address", "127.0.0.1:6400", "--no-compare"], nodes)
    finally:
        for node in nodes:
            node.terminate()
    grown = " and ".join(f"{(after - before) / 1e6:,.0f} MB" for before, after in zip(idle, busy, strict=True))
    print(f"The server {server / 1e6:,.0f} MB. The nodes grew by {grown}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (on_two_nodes if "--nodes" in sys.argv else on_one_machine)(Path(scratch))
