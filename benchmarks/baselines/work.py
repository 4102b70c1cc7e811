"""The work that a baseline does: the same clients, rows and starting weights as our own run's."""

import json
import multiprocessing
import os
import time
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np

CORES = sorted(os.sched_getaffinity(0))
Arrays = list[np.ndarray]


def export(config: object, folder: Path) -> None:
    """Write a run's inputs for the baselines. They oversample once, where we do so in every round."""
    from flwr_iot.clients.training import dense
    from flwr_iot.device.cohort import Cohort
    from flwr_iot.seeds import generator
    from flwr_iot.server.setup import prepare

    setup = prepare(config)
    ours, rows = setup.federation, setup.fleet.in_one_piece()
    cohort, test = Cohort(ours, rows), rows.part("validation")[0]
    for place, client in enumerate(ours.active):
        drawn = cohort.device(client).rebalancer.draw(np.random.default_rng(client))
        targets = np.nan_to_num(drawn.y[drawn.rows]).reshape(len(drawn.rows), -1)  # a forecast's last ones are unknown
        np.savez(folder / f"{place}.npz", dense(drawn.x[drawn.rows]), targets.astype(np.float32))
    np.savez(folder / "test.npz", dense(rows.x[test]), rows.y[test], *rows.units.at(test))
    np.savez(folder / "start.npz", *ours.family.initial_weights(generator(ours.seed, "weights")).values())
    more = {
        "loss": ours.task.loss,
        "clients": len(ours.active),
        "rows": [len(rows.trained[client]) for client in ours.active],
    }
    (folder / "settings.json").write_text(json.dumps(setup.settings.config.stored() | more))


@cache
def settings() -> SimpleNamespace:
    return SimpleNamespace(**json.loads(Path(os.environ["WORK"], "settings.json").read_text()))


@cache
def arrays(name: int | str) -> Arrays:
    return list(np.load(Path(os.environ["WORK"], f"{name}.npz")).values())


class Scoreboard:
    """Scores each round's model on the test set, and times the rounds."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def add(self, weights: Arrays) -> None:
        x = arrays("test")[0]
        for layer in range(0, len(weights), 2):
            x = (np.maximum(x, 0) if layer else x) @ weights[layer].T + weights[layer + 1]
        self.add_outputs(x)

    def add_outputs(self, x: np.ndarray) -> None:
        _, y, centre, spread = arrays("test")
        if settings().loss == "binary":
            self.score = 2 * np.sum((x[:, 0] > 0) & (y == 1)) / (np.sum(x > 0) + y.sum())
        else:
            self.score = np.nanmean(np.abs(x.reshape(y.shape) * spread + centre - y))
        self.ends.append(time.perf_counter())

    def report(self) -> None:
        seconds = [end - start for start, end in pairwise(self.ends[-settings().rounds :])]
        print("\nRESULT", json.dumps({"seconds": float(np.median(seconds)), "score": float(self.score)}))


def _take_core(free: "multiprocessing.Queue[int]") -> None:
    os.sched_setaffinity(0, [free.get()])


def run_pool(
    train: Callable[[Arrays, int], Arrays], predict: Callable[[Arrays, int], np.ndarray] | None = None
) -> None:
    """FedAvg with no framework: one process on each core, and the largest clients first.

    A network that is no MLP needs `predict`, which gives the outputs for one core's part of the test set.
    """
    rows, weights, board = settings().rows, arrays("start"), Scoreboard()
    order = sorted(range(len(rows)), key=lambda client: -len(arrays(client)[1]))
    fork = multiprocessing.get_context("fork")
    free = fork.Queue()
    for core in CORES:
        free.put(core)
    with fork.Pool(len(CORES), _take_core, (free,)) as pool:
        for _ in range(settings().rounds):
            total = [np.zeros_like(array) for array in weights]
            for client, model in zip(order, pool.imap(partial(train, weights), order), strict=True):
                for into, array in zip(total, model, strict=True):
                    into += np.float32(rows[client] / sum(rows)) * array
            weights = total
            if predict:
                board.add_outputs(np.concatenate(pool.map(partial(predict, weights), range(len(CORES)))))
            else:
                board.add(weights)
    board.report()
