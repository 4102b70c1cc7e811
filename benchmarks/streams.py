"""Times a stream on one core, and exits with a failure if it misses a target.

python benchmarks/streams.py
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import flwr_iot
from flwr_iot.datasets.synthetic_fleet import fleet

DEVICES, ROWS, LONE_ROWS = 100, 3000, 300
LEAST_ROWS_A_SECOND, MOST_MILLISECONDS, MOST_GROWTH = 5000, 10, 1.1


def measure(run, lines, header, state):
    """Return a lone row's median milliseconds, the rows a second in a flood, and how memory grew in its second half."""
    command = [sys.executable, "-m", "flwr_iot", "predict", run, "-", "--state", state]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as stream:

        def answer(some):
            began = time.perf_counter()
            stream.stdin.write(b"".join(some))
            stream.stdin.flush()
            for _ in some:
                stream.stdout.readline()
            return time.perf_counter() - began

        stream.stdin.write(header)
        answer(lines[:1])
        stream.stdout.readline()
        lone = []
        for line in lines[1:LONE_ROWS]:
            time.sleep(0.02)
            lone.append(answer([line]))
        flood, seconds, memory = lines[LONE_ROWS:], 0.0, []
        for top in range(0, len(flood), 400):  # as many as both pipes hold
            seconds += answer(flood[top : top + 400])
            memory.append(psutil.Process(stream.pid).memory_info().rss)
    return 1000 * np.median(lone), len(flood) / seconds, memory[-1] / memory[len(memory) // 2]


def main():
    frame = fleet(np.random.default_rng(0), DEVICES, ROWS).drop(columns=["cause", "label"])
    log, met = frame.sort_values("time", kind="stable").astype({"time": str}), True
    header, *rows = log.to_csv(index=False).encode().splitlines(keepends=True)
    objects = [json.dumps(row).encode() + b"\n" for row in log.to_dict("records")]
    with tempfile.TemporaryDirectory() as folder:
        settings = {"client_column": "device", "unsupervised": True, "engine": "local", "compare": False}
        run = flwr_iot.simulate(flwr_iot.Config(data=frame, out=Path(folder, "run"), **settings)).folder
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        for name, lines, first in (("CSV", rows, header), ("JSON Lines", objects, b"")):
            milliseconds, rate, growth = measure(run, lines, first, Path(folder, name))
            print(f"{name}: a lone row in {milliseconds:.1f} ms, {rate:,.0f} rows a second, memory ×{growth:.2f}")
            met &= milliseconds <= MOST_MILLISECONDS and rate >= LEAST_ROWS_A_SECOND and growth <= MOST_GROWTH
    sys.exit(not met)


if __name__ == "__main__":
    main()
