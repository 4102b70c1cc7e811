"""Runs clients on Flower's own simulation engine.

That engine lives in a child process, because it reads its telemetry setting on import and shuts down any Ray it finds.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
from ray import cloudpickle

from ..errors import RunFailedError
from .host import Answer, Clients, Engine, Job, Pending
from .processes import end, temporary_folder, uninterrupted, with_descendants
from .ray_start import child_environment, usable_workers


class FlowerEngine:
    def __init__(self, connection: Connection, workers: int, log: Path) -> None:
        self.workers = workers
        self._connection, self._log = connection, log
        self._lock = threading.Lock()

    def submit(self, jobs: list[Job], together: bool) -> list[Pending]:
        answers: list[list[Answer | None]] = []

        def answer(index: int, timeout: float | None) -> Answer | None:
            with self._lock:
                if not answers:
                    answers.append(self.exchange(jobs, timeout or None))
            return answers[0][index]

        return [partial(answer, index) for index in range(len(jobs))]

    def exchange(self, jobs: list[Job], timeout: float | None) -> list[Answer | None]:
        try:
            self._connection.send((jobs, timeout))
            answers: list[Answer | None] | str = self._connection.recv()
        except (EOFError, OSError):
            answers = self._log.read_text(errors="replace")[-2000:]
        if isinstance(answers, str):
            raise RunFailedError(f"Flower's engine failed, and does not restart its workers: {answers}")
        return answers


@contextmanager
def start(clients: Clients, workers: int | None, address: str | None) -> Iterator[Engine]:
    count = min(workers or usable_workers(), len(clients.data))
    ours, theirs = Pipe()
    with ours, temporary_folder() as folder, (folder / "engine.log").open("wb") as log:
        command = [sys.executable, "-m", f"{__package__}.flower_child", str(theirs.fileno())]
        environment = {**os.environ, **child_environment(), "FLWR_HOME": str(folder)}
        with theirs:
            child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, pass_fds=[theirs.fileno()], env=environment,
                start_new_session=True,
            )  # fmt: skip
        with child:
            try:
                ours.send_bytes(cloudpickle.dumps((clients, count, folder)))
                engine = FlowerEngine(ours, count, folder / "engine.log")
                engine.exchange([], None)  # returns once the engine is up
                yield engine
            finally:
                with uninterrupted():
                    end(with_descendants([psutil.Process(child.pid)]))
