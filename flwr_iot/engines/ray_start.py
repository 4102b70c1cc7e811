"""Starts a Ray that nothing else can reach, or joins one that is running."""

import logging
import math
import os
import secrets
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import psutil

from ..errors import RunFailedError
from ..plugins import loaded_sources
from .pool import FEW_WORKERS
from .private import (
    core_limit,
    memory_limit,
    ray_on_loopback,
    ray_shutdown_at_once,
    ray_without_agents,
    ray_without_uv,
    reload_ray_settings,
)
from .processes import end, temporary_folder, uninterrupted, with_descendants

_CONNECT_SECONDS = 10
_BYTES_A_WORKER, _DIRECT_BYTES = 700 << 20, 1 << 20
_QUIET: dict[str, Any] = {"logging_level": logging.CRITICAL, "log_to_driver": False}
_NO_REPORTING = {
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # Ray's coming default, which it prints a tip about otherwise
    "RAY_USAGE_STATS_ENABLED": "0",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
}
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def usable_workers() -> int:
    """Return how many workers the cores and memory of this machine or container allow."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else core_limit()
    return max(1, min(allowed, core_limit(), memory_limit() // _BYTES_A_WORKER - 1))


def gpu_share(workers: int, needed: bool) -> float:
    """Return how much of a GPU each worker reserves, so that Ray places it beside one."""
    import ray

    if not needed:
        return 0
    if not (gpus := ray.cluster_resources().get("GPU")):
        raise RunFailedError("Ray finds no GPU for the clients.")
    return float(math.floor(1000 / math.ceil(workers / gpus)) / 1000)


def child_environment() -> dict[str, str]:
    return {
        **_NO_REPORTING,
        **_ONE_THREAD,
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
    }


@contextmanager
def private_ray(cpus: int, folder: Path, agents: bool = True) -> Iterator[None]:
    """Start Ray on loopback, behind a fresh token, with no telemetry. Runtime environments need its `agents`."""
    import ray

    guards = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_enable_metrics_collection": "0",
        "RAY_worker_niceness": "0",  # by default, any other program would take their cores
    }
    if cpus <= FEW_WORKERS:
        guards["RAY_max_direct_call_object_size"] = str(_DIRECT_BYTES)
    started: set[Any] = set()

    def stop() -> None:
        with uninterrupted():
            family = with_descendants(started)
            ray_shutdown_at_once()
            end(family)

    with ExitStack() as stack:
        stack.callback(reload_ray_settings)
        stack.enter_context(_environment(guards))
        reload_ray_settings()
        stack.callback(stop)
        with (
            uninterrupted(),
            ray_on_loopback(),
            ray_without_uv(),
            nullcontext() if agents else ray_without_agents(),
            _environment(child_environment()),
        ):
            before = set(psutil.Process().children())
            try:
                # Naming the TPU count keeps Ray from asking a cloud's metadata service for it.
                ray.init(
                    "local",
                    num_cpus=cpus,
                    resources={"TPU": 0},
                    include_dashboard=False,
                    _temp_dir=str(folder),
                    **_QUIET,
                )
            finally:
                started |= set(psutil.Process().children()) - before
        yield


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _cluster(address: str, folder: Path) -> Iterator[None]:
    import ray

    # The copy follows the links of an editable install, which Ray's upload would leave out.
    modules = []
    for source in {Path(__file__).parents[1], *loaded_sources()}:
        modules.append(str(folder / source.name))
        if source.is_dir():
            shutil.copytree(source, modules[-1], ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(source, modules[-1])
    runtime = {"py_modules": sorted(modules), "env_vars": _NO_REPORTING | _ONE_THREAD}
    handler = signal.getsignal(signal.SIGTERM)
    try:
        try:
            if address != "auto":  # Ray would go on trying a dead address for many minutes
                host, _, port = address.removeprefix("ray://").rpartition(":")
                if not (host and port.isdecimal()):
                    raise ValueError("an address is HOST:PORT, or auto")
                socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
            with _environment(_NO_REPORTING), ray_without_uv():
                ray.init(address, runtime_env=runtime, **_QUIET)
        except (OSError, ValueError, OverflowError, RuntimeError, ray.exceptions.RayError) as error:
            raise RunFailedError(f"Cannot join the Ray cluster at {address}: {error}") from None
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
        yield
    finally:
        ray.shutdown()


@contextmanager
def ray_session(workers: int, most: int, address: str, needs_gpu: bool = False) -> Iterator[tuple[int, bool]]:
    """Use the Ray that is running, join the cluster at `address`, or start one.

    Yields the number of workers, and whether this Ray is our own. With `workers` 0 there is one for each free core, or
    for each GPU. A cluster may be asked for more than it has yet.
    """
    import ray

    with ExitStack() as stack:
        if address and not ray.is_initialized():
            stack.enter_context(_cluster(address, stack.enter_context(temporary_folder())))
        if joined := ray.is_initialized():
            cores = max(1, int(ray.available_resources().get("CPU", 0)))
        else:
            cores = min(workers or usable_workers(), most)
            stack.enter_context(private_ray(cores, stack.enter_context(temporary_folder()), agents=False))
        usual = min(cores, max(1, int(ray.cluster_resources().get("GPU", 0)))) if needs_gpu else cores
        yield min(workers or usual, most, (workers or cores) if address else cores), not joined
