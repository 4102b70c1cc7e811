"""Compiles a traced step to a shared library with torch's AOTInductor, and keeps it for later runs."""

import hashlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from llvmlite.binding import get_host_cpu_features

from .tracing import Traced

_LIBRARY = "step.so"
_OPTIONS: dict[str, Any] = {
    "compile_threads": 1,
    "cpp.threads": 1,
    "cpp.use_decompose_tanh": True,
}


def native(traced: Traced) -> Callable[[list[torch.Tensor]], Any]:
    """Load the step from the cache, or compile it while other processes wait."""
    try:
        folder = cache_folder() / _fingerprint(traced)
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock")).acquire()
    except (OSError, RuntimeError):  # there is no home folder, or it cannot be written
        with tempfile.TemporaryDirectory() as scratch:
            return _compiled(traced, Path(scratch, "step"))
    with lock:
        with suppress(RuntimeError):  # it is missing or damaged
            return _loaded(folder)
        return _compiled(traced, folder)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "flwr-iot", "steps")


def _compiled(traced: Traced, folder: Path) -> Callable[[list[torch.Tensor]], Any]:
    from torch._inductor import aot_compile

    unfinished = folder.with_suffix(".unfinished")
    for stale in (folder, unfinished):
        shutil.rmtree(stale, ignore_errors=True)
    unfinished.mkdir()
    options = _OPTIONS | {"aot_inductor.output_path": str(unfinished / _LIBRARY)}
    with warnings.catch_warnings(action="ignore"):  # they concern torch's own code
        aot_compile(traced.graph, tuple(traced.examples), options=options)
    return _loaded(unfinished.rename(folder))


def _loaded(folder: Path) -> Callable[[list[torch.Tensor]], Any]:
    runner: Any = torch._C._aoti.AOTIModelContainerRunnerCpu(str(folder / _LIBRARY), 1)
    run: Callable[[list[torch.Tensor]], Any] = runner.run
    return run


def _fingerprint(traced: Traced) -> str:
    """Hash all that the library depends on. A cluster's machines may share a home folder, but not a processor."""
    graph = traced.graph
    constants = [getattr(graph, node.target) for node in graph.graph.find_nodes(op="get_attr")]
    forms = [(each.shape, each.stride(), each.dtype) for each in (*traced.examples, *constants)]
    machine = (torch.__version__, torch.backends.cpu.get_cpu_capability(), get_host_cpu_features().flatten())
    described = (graph.code, forms, [each.tolist() for each in constants], _OPTIONS, machine)
    return hashlib.sha256(repr(described).encode()).hexdigest()[:32]
