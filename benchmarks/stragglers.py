"""FedBuff against FedAvg where a fifth of 40 clients is ten times slower.

Usage: python benchmarks/stragglers.py [TABLE [ENGINE]], where TABLE is one server's power, by default a synthetic one.
"""

import sys
import tempfile
from typing import Any

import numpy as np
import pandas as pd

from flwr_iot import Config
from flwr_iot.simulation import Run

SEEDS, ROUNDS, CLIENTS, BUFFER = 5, 100, 40, 10


def rounds_of(**settings: Any) -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as out:
        config = Config(task="power", clients=CLIENTS, slow_devices=0.2, slowdown=10, out=out, **settings)
        with Run.new(config) as run:
            return run.finish(report=False).rounds


def seconds_an_update(rounds: pd.DataFrame) -> float:
    return float(rounds["seconds"].sum() / rounds["took_part"].sum())


def main(data: str | None = None, engine: str = "local") -> None:
    ratios = []
    for seed in range(SEEDS):
        shared = {"data": data, "engine": engine, "seed": seed}
        plain = rounds_of(strategy="fedavg", rounds=ROUNDS, **shared)
        buffered = rounds_of(strategy="fedbuff", set={"buffer": BUFFER}, rounds=ROUNDS * CLIENTS // BUFFER, **shared)
        error = plain["mae"].iloc[-1]
        theirs, ours = (each["simulated_seconds"].cumsum()[each["mae"] <= error].min() for each in (plain, buffered))
        ratios.append((ours / theirs, seconds_an_update(buffered) / seconds_an_update(plain)))
        print(f"Seed {seed}: MAE {error:.2f} after {ours:.2f} simulated seconds, against FedAvg's {theirs:.2f}.")
    for name, values in zip(("Simulated time to that error", "Real time an update"), np.transpose(ratios), strict=True):
        print(f"{name}, as a multiple of FedAvg's: {np.median(values):.2f} ({values.min():.2f} to {values.max():.2f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
