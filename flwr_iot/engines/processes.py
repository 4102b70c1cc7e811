"""Leaves no process and no temporary folder behind, however a run ends."""

import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

_LONGEST_TEMP_ROOT = 24  # Ray's sockets lie up to 70 characters below it, and a socket's path holds about 100


@contextmanager
def swapped(owner: Any, **replacements: Any) -> Iterator[None]:
    """Replace attributes of a module or a class until the block ends."""
    before = {name: getattr(owner, name) for name in replacements}
    try:
        for name, replacement in replacements.items():
            setattr(owner, name, replacement)
        yield
    finally:
        for name, original in before.items():
            setattr(owner, name, original)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C and SIGTERM until the block ends, and put back the handlers, which Ray replaces."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    handlers = {
        number: signal.signal(number, lambda sent, _: caught.append(sent)) for number in (signal.SIGINT, signal.SIGTERM)
    }
    install = signal.signal
    try:
        with swapped(signal, signal=lambda number, handler: None if number in handlers else install(number, handler)):
            yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if caught:
        signal.raise_signal(caught[0])


@contextmanager
def temporary_folder() -> Iterator[Path]:
    root = tempfile.gettempdir()
    with ExitStack() as stack:
        with uninterrupted():
            folder = Path(tempfile.mkdtemp(prefix="fi-", dir=root if len(root) <= _LONGEST_TEMP_ROOT else "/tmp"))
            command = [sys.executable, "-P", str(Path(__file__).with_name("sweeper.py")), str(folder)]
            silent: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            sweeper = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **silent)
            )
            stack.callback(sweeper.kill)
            stack.callback(uninterrupted()(shutil.rmtree), folder, ignore_errors=True)
        yield folder


def with_descendants(roots: Iterable[Any]) -> list[Any]:
    family = []
    for root in roots:
        with suppress(psutil.NoSuchProcess):
            family += [root, *root.children(recursive=True)]
    return family


def end(processes: list[Any]) -> None:
    """Kill processes that we started. They hold nothing worth saving."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for _ in range(500):
        processes = [process for process in processes if _is_running(process)]
        if not processes:
            return
        psutil.wait_procs(processes, timeout=0.01)


def _is_running(process: Any) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
