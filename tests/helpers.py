"""Shared by the tests."""

import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]
REAL_DATA = Path(os.environ.get("FLWR_IOT_DATA", ROOT.parent / "shared" / "data"))
COMMAND = [sys.executable, "-m", "flwr_iot"]
NO_TELEMETRY = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "RAY_USAGE_STATS_ENABLED": "0"}


def real(name):
    if not (REAL_DATA / name).exists():
        pytest.skip(f"the real table {name} is not in FLWR_IOT_DATA")
    return REAL_DATA / name


def environment(**extra):
    """Let a child process find this environment's commands, and the tests' own plug-ins."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return {**os.environ, "PATH": path, "PYTHONPATH": str(ROOT / "tests"), "COLUMNS": "200", **extra}


def cli(*arguments, status=0, cwd=None, **extra):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, cwd=cwd, env=environment(**extra), timeout=300
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


@cache
def _namespace():
    # The process namespace ends whatever the command leaves running.
    command = [
        "unshare",
        *["--map-root-user"] * (os.geteuid() != 0),
        "--net",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
    ]
    command += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]
    try:
        subprocess.run([*command, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return command


def isolated(command, cwd=None, env=None):
    """Run a command in a network that holds loopback alone, and return its output."""
    if _namespace() is None:
        pytest.skip("this system gives no network namespaces")
    env = env or environment(**NO_TELEMETRY)
    done = subprocess.run(
        [*_namespace(), *map(str, command)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=cwd,
        env=env,
        timeout=500,
    )
    assert done.returncode == 0, done.stdout[-6000:]
    return done.stdout


def sensors(rows=900, seed=0):
    """A small synthetic table with a target of each kind. Tests name their features, so the others do not leak."""
    rng = np.random.default_rng(seed)
    heat, load, mode = (
        rng.normal(40, 8, rows).round(2),
        rng.uniform(0, 100, rows).round(1),
        rng.choice(["eco", "full power"], rows),
    )
    strain = (heat - 40) / 8 + (load - 50) / 30 + (mode == "eco") * 0.5
    return pd.DataFrame(
        {
            "heat": heat,
            "load": load,
            "mode": mode,
            "fan": rng.choice(["on", "off"], rows),
            "site": rng.choice(["north", "south", "west"], rows),
            "state": np.where(strain + rng.normal(0, 0.2, rows) > 1.5, "Fault", "ok"),
            "level": np.array(["low", "middle", "high"])[np.digitize(strain, [-0.5, 1])],
            "watts": (200 + 30 * strain + rng.normal(0, 2, rows)).round(1),
        }
    )


SMALL = {"target": "state", "features": ("heat", "load", "mode", "fan"), "clients": 4, "rounds": 3, "engine": "local"}


@contextmanager
def studies_in_process():
    """A study gives the same results without Ray, which would take longer to start than a test's runs take."""
    import sklearn.ensemble  # noqa: F401  (a limit reaches only the libraries that are loaded)
    from threadpoolctl import threadpool_limits

    from flwr_iot.engines.pool import LocalPool

    # One thread, as on a worker. On busy cores, boosting's threads would spend their time waiting for each other.
    with pytest.MonkeyPatch.context() as patch, threadpool_limits(1):
        patch.setattr("flwr_iot.studies.runner.open_pool", lambda *settings: nullcontext(LocalPool()))
        patch.setattr("flwr_iot.studies.trials.session_folder", lambda: None)
        yield


def flags(settings):
    words = []
    for name, value in settings.items():
        words += [
            "--" + name.replace("_", "-"),
            *([] if value is True else [",".join(value) if isinstance(value, tuple) else value]),
        ]
    return words


def model_bytes(folder):
    return (Path(folder) / "model.safetensors").read_bytes()


def small_fleet(devices=4, rows=500, seed=0, **more):
    """A synthetic fleet, without the column that names each incident's cause."""
    from flwr_iot.datasets.synthetic_fleet import fleet

    return fleet(np.random.default_rng(seed), devices, rows, **more).drop(columns="cause")


FLEET = {"target": "label", "client_column": "device", "rounds": 3, "compare": False, "engine": "local"}


@contextmanager
def plain_sums():
    """Within this, or in a test that it decorates, devices in this process count every row once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("flwr_iot.datasets.blurring._LIGHTEST", 1.0)
        patch.setattr("flwr_iot.datasets.blurring._HEAVIEST", 1.0)
        yield


def flat(weights):
    return np.concatenate(list(weights.values()), axis=None)


def prepared(config):
    """A run's setup, with its encoded `rows` in one piece, and its `clients` and `split` as rows of the table."""
    from flwr_iot.server.setup import prepare

    return with_rows(prepare(config))


def with_rows(setup):
    from flwr_iot.datasets.fleet import ClientData

    setup.rows = rows = setup.fleet.in_one_piece()
    setup.clients = [ClientData(*(rows.places[part] for part in own)) for own in rows.clients.values()]
    setup.split = ClientData(*(np.sort(np.concatenate(part)) for part in zip(*setup.clients, strict=True)))
    return setup
