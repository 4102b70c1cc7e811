"""Times flwr-iot beside the baselines, and holds it to its targets.

    python benchmarks/speed.py [SUITE ...] [--data Train_Test_IoT_Modbus.csv]

The exit status is 1 if a target is missed. Run it on an idle Linux machine.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from baselines.work import CORES
from measure import COMMAND, RUN_SIM, Measured, baseline, flags, ours, server_seconds, watch

import flwr_iot
from flwr_iot.datasets.dataset import Reading, load
from flwr_iot.datasets.encode import fit_encoder
from flwr_iot.datasets.known import KNOWN_TABLES
from flwr_iot.datasets.statistics import describe
from flwr_iot.datasets.synthetic_fleet import fleet
from flwr_iot.datasets.synthetic_meters import meters

ROUNDS = 11  # the first few share the cores with the loading of the report's libraries
missed: list[str] = []


def judge(what: str, value: float, unit: str, least: float = -np.inf, most: float = np.inf) -> None:
    target = f"at least {least:g}" if least > -np.inf else f"at most {most:g}"
    if not (met := least <= value <= most):
        missed.append(what)
    print(f"{what}: {value:.2f}{unit} ({target}) {'met' if met else 'MISSED'}", flush=True)


def show(name: str, side: Measured) -> Measured:
    print(f"  {name:<34}{side.seconds:8.3f} s a round   score {side.score:.3f}   peak {side.peak:6.0f} MB", flush=True)
    return side


def ratio(name: str, settings: dict, mine: Measured) -> float:
    theirs = show(name, baseline(name, settings))
    same_method = settings.get("strategy") == "fedavg"  # a baseline leaves out the recipe's work on the server
    if same_method and abs(theirs.score - mine.score) > max(0.05, 0.1 * mine.score):
        missed.append(f"a score like {name}'s")
        print("  The scores differ: the two sides did not do the same work.")
    return theirs.seconds / mine.seconds


def modbus(paper: dict, _folder: Path) -> None:
    for clients, least in ((5, 5), (35, 5), (100, 5), (1000, 8)):
        settings = paper | {"clients": clients}
        mine = show(f"flwr-iot, {clients} clients", ours(settings))
        judge(f"{clients} clients against JAX", ratio("compiled_jax", settings, mine), "×", least=least)
        if clients <= 100:
            judge(f"{clients} clients against stock Flower", ratio("stock_flower", settings, mine), "×", least=10)


def synthetic_fleet(folder: Path, devices: int = 20, rows: int = 4000) -> dict:
    fleet(np.random.default_rng(0), devices, rows).drop(columns="cause").to_csv(folder / "fleet.csv", index=False)
    return {"data": str(folder / "fleet.csv"), "target": "label", "client_column": "device"}


def recipe_shapes(folder: Path) -> dict[str, dict]:
    pumps = synthetic_fleet(folder) | {"compare": False}
    power = pumps | {"target": "current", "exclude": "label"}
    cases = {
        "fleet, history": pumps | {"window": 108},
        "fleet": pumps | {"window": 0},
        "fleet, history, dense": pumps | {"window": 36, "quantiles": False},
        "fleet regression, history": power | {"window": 36},
        "fleet regression": power | {"window": 0},
        "weather": {"task": "weather"},
        "gps-tracker, 300 clients": {"task": "gps-tracker", "clients": 300},
    }
    return {name: settings | {"rounds": 3 * ROUNDS} for name, settings in cases.items()}


def judge_median(what: str, ratios: list[float], least: float) -> None:
    judge(f"{what}: the median of {', '.join(f'{each:.1f}' for each in ratios)}", statistics.median(ratios), "×", least)


def recipe(_paper: dict, folder: Path) -> None:
    ratios = [ratio("compiled_jax", case, show(name, ours(case))) for name, case in recipe_shapes(folder).items()]
    judge_median("The recipe against JAX", ratios, least=3)


def networks(_paper: dict, folder: Path) -> None:
    """Times a user's own networks, on batches of 16 windows of 17 rows."""
    plain = synthetic_fleet(folder) | {
        "strategy": "fedavg", "rounds": ROUNDS, "local_epochs": 2, "batch_size": 16, "optimizer": "sgd", "lr": 0.1,
        "clip_norm": 2, "rebalance": "none", "compare": False,
    }  # fmt: skip
    for name in ("convolution", "lstm", "gru"):
        settings, cache = plain | {"model": f"windowed:{name}", "window": 16}, str(folder / "cache")
        cold, warm = (ours(settings, XDG_CACHE_HOME=cache) for _ in range(2))
        judge(f"A user's {name} against JAX", ratio("compiled_jax", settings, show(name, warm)), "×", least=2)
        print(f"  The whole command took {warm.wall:.1f} s, and {cold.wall:.1f} s when it had to compile.")
    plain |= {"rounds": 3 * ROUNDS}
    built_in = show("--hidden 64,64", ours(plain | {"hidden": "64,64"}))
    users = show("the same as a --model", ours(plain | {"model": "users_mlp:mlp"}))
    judge("A user's MLP against the built-in one", users.seconds / built_in.seconds, "×", most=1.1)


def methods(paper: dict, _folder: Path) -> None:
    plain = show("fedavg, random", ours(paper))
    for changes, most in (
        ({"partition": "hetero"}, 1.1),
        ({"strategy": "best-local", "partition": "hetero"}, 1.1),
        ({"strategy": "scaffold"}, 1.3),
        ({"rebalance": "smote"}, 1.5),
        ({"rebalance": "adasyn"}, 1.5),
    ):
        name = ", ".join(changes.values())
        judge(
            f"{name} against the plain round", show(name, ours(paper | changes)).seconds / plain.seconds, "×", most=most
        )
    show("--engine flower", ours(paper | {"engine": "flower"}))


def server(paper: dict, _folder: Path) -> None:
    for strategy in ("fedavg", "best-local"):
        costs = {
            clients: server_seconds(paper | {"strategy": strategy, "clients": clients, "rounds": rounds})
            for clients, rounds in ((35, 80), (1000, 25))
        }
        a_client = (costs[1000] - costs[35]) / 965
        judge(f"The server's CPU time in a round of {strategy}", 1e3 * (costs[35] - 35 * a_client), " ms", most=3)
        judge("  and for each client", 1e6 * a_client, " µs", most=10)


def features(_paper: dict, folder: Path) -> None:
    """Times whole commands, on the synthetic fleet and on one ten times as large."""
    for devices, rows in ((20, 4000), (100, 8000)):
        pumps, walls = synthetic_fleet(folder, devices, rows), {}
        plain = pumps | {"compare": False, "window": 0, "personal": "none"}
        cases = {
            "plain": plain, "history": plain | {"window": 108}, "personal": pumps | {"compare": False},
            "comparison": pumps, "covariance": pumps | {"unsupervised": True},
            "forecast detector": pumps | {"unsupervised": True, "detector": "forecast"},
            "forecast": pumps | {"target": "current", "exclude": "label", "horizon": 24},
            "fedbuff": plain | {"strategy": "fedbuff"},
            "autoencoder": pumps | {"unsupervised": True, "autoencoder": True, "compare": False},
            "privacy": pumps | {"compare": False, "epsilon": 8}, "topk": pumps | {"compare": False, "compress": "topk"},
        }  # fmt: skip
        commands = {name: ["run", *flags(case), "--out", folder / f"{name}{rows}"] for name, case in cases.items()}
        commands["inspect"] = ["inspect", *flags(pumps), "--out", folder / f"inspect{rows}"]
        commands["predict"] = ["predict", folder / f"personal{rows}", pumps["data"], "--out", folder / "out.csv"]
        for name, words in commands.items():
            walls[name] = (measured := watch([*COMMAND, *words])).wall
            print(f"  {devices * rows:,} rows, {name}: {measured.wall:.1f} s, {measured.peak:.0f} MB", flush=True)
        judge("The comparison against the federated run", walls["comparison"] / walls["personal"], "×", most=3)


def cores(paper: dict, _folder: Path) -> None:
    if len(CORES) < 16:
        print("16 cores against 2 workers: not measured, since this machine has fewer.")
        return
    two, many = (show(f"{count} workers", ours(paper | {"clients": 100, "workers": count})) for count in (2, 16))
    judge("16 cores against 2 workers", two.seconds / many.seconds, "×", least=7)


def gpu(paper: dict, folder: Path) -> None:
    import torch

    if not torch.cuda.is_available():
        print("A GPU against JAX: not measured, since torch finds none.")
        return
    cases = {f"{clients} clients": paper | {"clients": clients} for clients in (5, 35, 100, 1000)}
    for name, case in (cases | recipe_shapes(folder)).items():
        mine = show(name, ours(case | {"device": "cuda"}))
        judge(f"{name} on a GPU against JAX", ratio("vectorised_jax", case, mine), "×", least=2)


def torch_trainer(paper: dict, _folder: Path) -> None:
    judge(
        "--trainer torch against the bare pool",
        ratio("bare_torch", paper, show("--trainer torch", ours(paper | {"trainer": "torch"}))),
        "×",
        least=1,
    )


# Inputs, hidden widths, batch, optimiser, target, local epochs, and whether large matrix products dominate.
SHAPES = [
    (8, "16", 16, "sgd", "label", 20, False),
    (2, "32,32", 32, "rmsprop", "value", 20, False),
    (20, "64,64,64", 64, "adam", "label", 20, False),
    (12, "48,48,48,48", 1024, "adam", "value", 20, False),
    (50, "128,128", 128, "sgd", "value", 10, False),
    (30, "256", 256, "adam", "label", 10, False),
    (30, "512,512", 16, "adam", "value", 1, False),
    (100, "256,256,256,256", 512, "sgd", "label", 2, True),
    (64, "512,512", 1024, "adam", "value", 3, True),
]


def shapes(_paper: dict, folder: Path) -> None:
    rng, ratios = np.random.default_rng(0), []
    for inputs, hidden, batch, optimizer, target, epochs, large in SHAPES:
        x = rng.normal(size=(40_960, inputs))
        value = np.sin(x[:, 0]) + x[:, 1] + rng.normal(0, 0.3, len(x))
        pd.DataFrame(x).add_prefix("x").assign(y=value if target == "value" else value > 0).to_parquet(
            folder / "synthetic.parquet"
        )
        settings = {
            "data": str(folder / "synthetic.parquet"),
            "target": "y",
            "strategy": "fedavg",
            "clients": 8,
            "rounds": ROUNDS,
            "hidden": hidden,
            "batch_size": batch,
            "optimizer": optimizer,
            "lr": 0.02 if optimizer == "sgd" else 0.001,
            "local_epochs": epochs,
            "rebalance": "none",
        }
        ratios.append(ratio("compiled_jax", settings, show(f"{inputs}→{hidden} {optimizer} {batch}", ours(settings))))
        if large:
            judge(f"Large products, {hidden}, against JAX", ratios[-1], "×", least=1 / 1.1)
    judge_median("Other shapes against JAX", ratios, least=3)


def forecaster(_paper: dict, folder: Path) -> None:
    """Times its network as `shapes` does the others, and then its default round, in which training counts for less."""
    as_a_shape = {"strategy": "fedavg", "preset": "recipe", "bound": False, "local_epochs": 20, "rounds": ROUNDS}
    for devices, days, changes in ((8, 214, as_a_shape), (20, 365, {}), (12, 70, {})):
        meters(np.random.default_rng(0), devices, days).to_csv(folder / "meters.csv", index=False)
        settings = {
            "data": str(folder / "meters.csv"), "target": "load", "client_column": "meter", "horizon": 24,
            "rounds": 3 * ROUNDS, "compare": False, "personal": "none",
        } | changes  # fmt: skip
        mine = show(f"{devices} meters, {days} days", ours(settings))
        what = "The forecaster's shape" if changes else "Its default round"
        judge(f"{what} against JAX", ratio("compiled_jax", settings, mine), "×", least=3)


def commands(_paper: dict, folder: Path) -> None:
    """Times the whole default command, in turn with that of the checkout that RELEASE names, if it names one."""
    scripts = [RUN_SIM]
    if release := os.environ.get("RELEASE"):
        scripts.append([Path(release, ".venv/bin/python"), Path(release, "run_sim.py")])
    for devices in (20, 100):
        words = flags(synthetic_fleet(folder, devices))
        turns = [
            [watch([*script, *words, "--out", tempfile.mkdtemp(dir=folder)], every=600).wall for script in scripts]
            for _ in range(5)
        ]
        now, *before = np.median(turns, axis=0)
        print(f"  {devices} devices: {now:.1f} s", flush=True)
        for seconds in before:
            judge(f"{devices} devices against the release's {seconds:.1f} s", now / seconds, "×", most=1 / 3)


def start(paper: dict, folder: Path) -> None:
    judge("--help", statistics.median(watch([*RUN_SIM, "--help"]).wall for _ in range(3)), " s", most=0.4)
    cold, *warm = (ours(paper | {"rounds": 2}, every=60, NUMBA_CACHE_DIR=str(folder / "cache")) for _ in range(4))
    first_round = statistics.median(run.time_of("Round 1/") for run in warm)
    judge("The very first run, more by", cold.time_of("Round 1/") - first_round, " s", most=15)
    for name, runs in (("Modbus", warm), ("power", [ours({"task": "power"}, every=60) for _ in range(3)])):
        judge(f"The {name} command outside its rounds", statistics.median(run.outside for run in runs), " s", most=4.3)


def synthetic_modbus(path: Path, rows: int, stamps: bool = True) -> str:
    rng = np.random.default_rng(rows)
    frame = pd.concat([KNOWN_TABLES["modbus"].stand_in(rng) for _ in range(-(-rows // 50_000))])[:rows]
    frame = (
        frame.assign(ts=1_556_208_840 + np.arange(rows), date="25-Apr-19", time=" 09:14:00 ")
        if stamps
        else frame.drop(columns="type")
    )
    frame.to_csv(path, index=False)
    return str(path)


def scale(paper: dict, folder: Path) -> None:
    runs = {}
    for clients in (1000, 10_000):
        table = synthetic_modbus(folder / "synthetic.csv", 290 * clients)
        runs[clients] = show(
            f"{clients:,} clients", ours(paper | {"data": table, "clients": clients, "rounds": 2, "workers": 2})
        )
    judge("10,000 clients on 2.9 million rows", runs[10_000].peak / 1000, " GB", most=2)
    judge("Their round against ten of 1,000 clients", runs[10_000].seconds / runs[1000].seconds / 10, "×", most=1.5)
    long = ours(paper | {"rounds": 1000, "local_epochs": 1})
    sizes = [
        size for moment, size in long.memory if long.time_of("Round 1/") + 3 < moment < long.time_of("Round 1000/")
    ]
    judge(f"Growth over 1,000 rounds, from {sizes[0]:.0f} MB", sizes[-1] / sizes[0], "×", most=1.05)


def limits(_paper: dict, folder: Path) -> None:
    """Holds commands near the documented limits to 5 GB."""
    rng = np.random.default_rng(0)
    for rows in (30_000, 300_000):
        labels = rng.integers(1000, size=rows)
        frame = pd.DataFrame({"a": labels % 32, "b": labels // 32}) + rng.normal(0, 0.3, (rows, 2))
        frame.assign(y=[f"k{label}" for label in labels]).to_csv(folder / f"{rows}.csv", index=False)
    classes, brief = ["--data", folder / "30000.csv", "--target", "y"], ["--rounds", 1, "--local-epochs", 1]
    commands = {
        "inspect with 1,000 classes": ["inspect", *classes],
        "run with them": ["run", *classes, *brief],
        "predict with them": ["predict", folder / "1", folder / "300000.csv"],
        "--exchange 5 with 3,500 clients": ["run", "--task", "weather", "--exchange", 5, "--clients", 3500, *brief],
    }
    for place, (name, words) in enumerate(commands.items()):
        judge(name, watch([*COMMAND, *words, "--out", folder / str(place)], every=0.2).peak / 1000, " GB", most=5)


def best_time(call: Callable, *arguments: object) -> float:
    times = []
    for _ in range(2):
        began = time.perf_counter()
        call(*arguments)
        times.append(time.perf_counter() - began)
    return min(times)


def tables(paper: dict, folder: Path) -> None:
    def read_and_encode(path: str) -> None:
        data = load(path, Reading())
        encoder = fit_encoder(describe(data.features), 1000)
        encoder.expand(encoder.compact(data.features))

    began = time.perf_counter()
    run = flwr_iot.simulate(flwr_iot.Config(task="power", engine="local", out=folder / "small"))
    print(f"  simulate() on the power table, engine local: {time.perf_counter() - began:.1f} s")
    run = flwr_iot.simulate(flwr_iot.Config(**paper | {"rounds": 1, "engine": "local", "out": folder / "run"})).folder
    print(
        "  inspect on the Modbus table: "
        f"{watch([*COMMAND, 'inspect', *filter(None, [paper['data']]), '--out', folder / 'a']).wall:.1f} s"
    )
    for layout, stamps in (("TON_IoT's layout", True), ("numbers alone", False)):
        million = synthetic_modbus(folder / "million.csv", 1_000_000, stamps)
        reading = best_time(pd.read_csv, million)
        judge(
            f"predict on a million rows in {layout}, against {reading:.2f} s of pandas",
            best_time(flwr_iot.predict, run, million, folder / "out.csv") / reading,
            "×",
            most=2,
        )
        own = best_time(load, million, Reading())
        print(
            f"  Against our own reader's {own:.2f} s: "
            f"{best_time(flwr_iot.predict, run, million, folder / 'out.csv') / own:.2f}×"
        )
        large = synthetic_modbus(folder / "large.csv", 5_000_000, stamps)
        reading = best_time(pd.read_csv, large)
        judge(
            f"Reading and encoding 5 million rows in {layout}, against {reading:.2f} s of pandas",
            best_time(read_and_encode, large) / reading,
            "×",
            most=2,
        )
        for rows, path in ((1, million), (5, large)) if stamps else ():
            for name, words in (
                ("inspect", [path, "--out", folder / f"b{rows}"]),
                ("predict", [run, path, "--out", folder / "out.csv"]),
            ):
                command = watch([*COMMAND, name, *words], every=0.2)
                print(
                    f"  The {name} command on {rows} million rows: {command.wall:.1f} s, {command.peak:.0f} MB",
                    flush=True,
                )


SUITES = {
    suite.__name__: suite
    for suite in (
        modbus, recipe, networks, methods, server, torch_trainer, shapes, forecaster, commands, start, scale, limits,
        features, tables, cores, gpu,
    )
}  # fmt: skip

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", default=list(SUITES), help=", ".join(SUITES))
    parser.add_argument("--data", help="the real Modbus table; without it, the synthetic stand-in")
    arguments = parser.parse_args()
    print(
        f"{len(CORES)} cores, {'real' if arguments.data else 'synthetic'} Modbus data. Every other table is synthetic."
    )
    for name in arguments.suites:
        with tempfile.TemporaryDirectory() as scratch:
            SUITES[name]({"data": arguments.data, "strategy": "fedavg", "rounds": ROUNDS}, Path(scratch))
    sys.exit(f"Missed: {'; '.join(missed)}" if missed else 0)
