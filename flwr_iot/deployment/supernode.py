"""`flwr-iot-supernode`: Flower's SuperNode, but quick to fetch each message of a run, and quick to start work on it."""

import multiprocessing
import os
import subprocess
import sys
import time

from ..engines.private import (
    SUPERNODE_IDLE_SECONDS,
    look_again_soon_for_parts,
    run_client_app,
    run_superexec,
    run_supernode,
)

_BUSY_SECONDS, _STAYS_BUSY_SECONDS = 0.1, 10.0


class Pace:
    """Flower waits three seconds between looks for a message, and that was most of a round. An idle node still does."""

    def __init__(self) -> None:
        self._busy_until = 0.0

    def pause(self, asked: float, now: float) -> float:
        if asked < SUPERNODE_IDLE_SECONDS:  # it is waiting for its own app's reply
            self._busy_until = now + _STAYS_BUSY_SECONDS
        return _BUSY_SECONDS if now < self._busy_until else asked


def main() -> None:
    os.environ.setdefault("FLWR_SUPEREXEC_TASK_POLL_INTERVAL", "0.25")  # on the device's own loopback
    look_again_soon_for_parts()
    pace = Pace()
    run_supernode(lambda seconds: time.sleep(pace.pause(seconds, time.monotonic())), _start_superexec)


def _start_superexec(command: list[str]) -> None:
    """Wait until it is ready. The node connects only then, so its loading does not count against `client-timeout`."""
    waiting, ready = os.pipe()
    code = f"from {__name__} import superexec; superexec({ready})"
    subprocess.Popen([sys.executable, "-P", "-c", code, *command[1:]], pass_fds=[ready])
    os.close(ready)
    os.read(waiting, 1)
    os.close(waiting)


def superexec(ready: int) -> None:
    """Each message still gets a process of its own, but as a copy of one that has loaded the libraries already."""
    copies = multiprocessing.get_context("forkserver")
    copies.set_forkserver_preload([f"{__package__}.preloaded"])
    (first := copies.Process()).start()
    first.join()
    os.close(ready)
    run_superexec(start_app=lambda command: copies.Process(target=run_client_app, args=[command]).start())
