"""The file in which `predict --state` keeps what each device's next rows will need."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from ..datasets.arrivals import Arrived
from ..errors import SettingsError, require
from ..models.monitor import Monitor
from .checkpoint import Checkpoint
from .folder import partial_files_of, refuse_unwritable


@contextmanager
def held(path: Path) -> Iterator[None]:
    """Hold a state against other processes, which would undo each other's rows."""
    require(not path.is_dir(), f"{path} is a folder. --state names a file.")
    refuse_unwritable(path)
    try:
        lock = FileLock(path.with_name(f".{path.name}.lock"), timeout=0, thread_local=False).acquire()
    except Timeout:
        raise SettingsError(
            f"{path} is in use by another predict. Wait for it to end, or name another --state."
        ) from None
    with lock:
        for left_by_a_kill in partial_files_of(path):
            left_by_a_kill.unlink()
        yield


def _meaning(monitor: Monitor) -> str:
    """Differs where the same numbers in a state would mean something else."""
    model = monitor.model
    telling: Any = {"encoder": True, "history": {"window", "limit", "settled"}, "lags": {"step", "cycle"}}
    encoding = model.blueprint.model_dump(include=telling)
    return hashlib.sha256(json.dumps([encoding, model.debounce, model.blueprint.module is None]).encode()).hexdigest()


def save_state(path: Path, monitor: Monitor, arrived: dict[str, Arrived]) -> None:
    carried, devices = monitor.carried[: len(monitor.places)], arrived.values()
    arrivals = {
        "spans": np.array([(each.first, each.latest) for each in devices], float),
        "counts": np.array([len(each.recent) for each in devices], np.int64),
        "fingerprints": np.array([fingerprint for each in devices for fingerprint in each.recent], np.int64),
        "moments": np.array([moment for each in devices for moment in each.recent.values()], float),
    }
    groups = {"carried": {name: carried[name] for name in carried.dtype.names or ()}, "arrived": arrivals}
    values = {"model": _meaning(monitor), "carried": list(monitor.places), "arrived": list(arrived)}
    Checkpoint(groups, values).save(path)


def load_state(path: Path, monitor: Monitor) -> dict[str, Arrived]:
    """Let `monitor` carry on from the file, if there is one, and return the rows that have arrived."""
    if not path.exists():
        return {}
    try:
        saved = Checkpoint.load(path)
    except SettingsError:
        saved = Checkpoint({}, {})
    require("carried" in saved.groups, f"{path} is not a state file of predict, or is damaged. Name another --state.")
    require(
        saved.values["model"] == _meaning(monitor),
        f"{path} is the state of another model. Name a new --state, and send it the devices' latest rows first.",
    )
    monitor.places = {name: place for place, name in enumerate(saved.values["carried"])}
    monitor.carried = np.zeros(len(monitor.places), monitor.carried.dtype)
    for name, array in saved.groups["carried"].items():
        monitor.carried[name] = array
    stored, arrived, top = saved.groups["arrived"], {}, 0
    devices = zip(saved.values["arrived"], stored["spans"].tolist(), stored["counts"], strict=True)
    for name, (first, latest), count in devices:
        fingerprints, moments = (stored[part][top : top + count].tolist() for part in ("fingerprints", "moments"))
        arrived[name], top = Arrived(first, latest, dict(zip(fingerprints, moments, strict=True))), top + count
    return arrived
