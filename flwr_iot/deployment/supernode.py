"""`flwr-iot-supernode`: Flower's SuperNode, but quick to fetch the next message of a run that is under way."""

import os
import time

from flwr.supernode.cli import flower_supernode

from ..engines.private import SUPERNODE_IDLE_SECONDS, supernode_sleeps_by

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
    pace = Pace()
    with supernode_sleeps_by(lambda seconds: time.sleep(pace.pause(seconds, time.monotonic()))):
        flower_supernode()
