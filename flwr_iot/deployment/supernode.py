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
    pace, ours = Pace(), [sys.executable, "-P", "-c", f"from {__name__} import superexec; superexec()"]
    run_supernode(
        sleep=lambda seconds: time.sleep(pace.pause(seconds, time.monotonic())),
        start_superexec=lambda command: subprocess.Popen([*ours, *command[1:]]),
    )


def superexec() -> None:
    """Each message still gets a process of its own, but as a copy of one that has loaded the libraries already."""
    copies = multiprocessing.get_context("forkserver")
    copies.set_forkserver_preload([f"{__package__}.preloaded"])
    # Flower gives a message's process 30 seconds to start, so take no message until the loading is done.
    (first := copies.Process()).start()
    first.join()
    run_superexec(start_app=lambda command: copies.Process(target=run_client_app, args=[command]).start())
