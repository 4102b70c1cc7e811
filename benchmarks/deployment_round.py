"""Times a round of a real deployment: a SuperLink, the proxy and three SuperNodes, all on loopback.

Run it with flwr-iot's commands and nginx on the PATH, and with the ports 8000, 8443 and 9100 to 9102 free.
"""

import argparse
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from numpy.typing import NDArray

NAMES, ROWS, ROUNDS, WARM_UP = ("a", "b", "c"), 1200, 10, 2

IDLE_APP = """from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
import time

client_app = ClientApp()
server_app = ServerApp()
client_app.train()(lambda message, context: Message(RecordDict(), reply_to=message))


@server_app.main()
def main(grid, context):
    from flwr_iot.engines.remote import exchange

    while len(nodes := list(grid.get_node_ids())) < 3:
        time.sleep(0.5)
    for number in range(context.run_config["rounds"] + 1):
        with open(context.run_config["out"] + "/rounds.csv", "a") as log:
            print(number, file=log)
        exchange(grid, [Message(RecordDict(), node, "train") for node in nodes], 600)
"""


def write_table(path: Path, seed: int) -> None:
    rng = np.random.default_rng(seed)
    faulty = (np.arange(ROWS) + 7 * seed) % 60 >= 45
    readings = {"heat": 40 + 9 * faulty + rng.normal(0, 3, ROWS), "load": rng.uniform(0, 100, ROWS)}
    pd.DataFrame(readings).round(2).assign(state=np.where(faulty, "fault", "ok")).to_csv(path, index=False)


def processor_seconds(programs: "list[subprocess.Popen[bytes]]") -> float:
    total = 0.0
    for program in programs:
        for process in psutil.Process(program.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])  # its own, and those of its children that have ended
    return total


def seconds_a_round(folder: Path, with_table: bool, idle: bool) -> NDArray[np.float64]:
    """Return, for each round, the seconds on the clock, and those of the server's and the devices' processors."""
    for seed, name in enumerate((*NAMES, "server")):
        write_table(folder / f"{name}.csv", seed)
    kit, out, started = folder / "kit", folder / "run", []
    deploy = ["flwr-iot", "deploy", "--server", "127.0.0.1", "--devices", ",".join(NAMES), "--out", kit]
    subprocess.run(deploy, check=True, capture_output=True)
    if idle:
        (kit / "server/app/app.py").write_text(IDLE_APP)
        out.mkdir()

    def start(*command: object) -> "subprocess.Popen[bytes]":
        with (folder / f"{len(started)}.log").open("w") as log:
            started.append(subprocess.Popen(list(map(str, command)), stdout=log, stderr=log))
        return started[-1]

    settings = f'target="state" clients=3 rounds={ROUNDS} out="{out}"' + f' data="{folder}/server.csv"' * with_table
    ends: list[tuple[float, float, float]] = []
    try:
        start(kit / "server/start.sh")
        while "is ready" not in (folder / "0.log").read_text() and started[0].poll() is None:
            time.sleep(0.2)
        for place, name in enumerate(NAMES):
            start(kit / f"devices/{name}/start.sh", folder / f"{name}.csv", "--port", 9100 + place)
        run = start(kit / "server/flwr.sh", "run", kit / "server/app", "--stream", "--run-config", settings)
        while len(ends) < ROUNDS - 1:  # the last round has no next one to share its message with
            if run.poll() is not None:
                raise SystemExit((folder / f"{len(started) - 1}.log").read_text())
            done = len((out / "rounds.csv").read_text().splitlines()) - 1 if (out / "rounds.csv").exists() else 0
            if done > len(ends):
                ends.append((time.monotonic(), processor_seconds(started[:1]), processor_seconds(started[1:-1])))
            time.sleep(0.02)
    finally:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    return np.diff(ends[WARM_UP - 1 :], axis=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", action="store_true", help="give the server a table of its own")
    parser.add_argument("--idle", action="store_true", help="send empty messages, to show Flower's share")
    asked = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the programs are stopped then too
    with tempfile.TemporaryDirectory() as temporary:
        seconds = seconds_a_round(Path(temporary), asked.table, asked.idle)
    (clock, server, devices), (least, most) = np.median(seconds, axis=0), np.sort(seconds[:, 0])[[0, -1]]
    print(f"A round takes {clock:.2f} s, from {least:.2f} to {most:.2f}.")
    print(f"It keeps a core busy for {server:.2f} s on the server, and for {devices:.2f} s on the three devices.")
