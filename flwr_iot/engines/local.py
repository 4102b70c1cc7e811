"""Runs clients in the calling process, one after another."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from .host import Answer, Clients, Engine, Host, Job, Pending


class LocalEngine:
    """A client runs when its answer is asked for, and cannot be cut short."""

    workers = 1

    def __init__(self, clients: Clients) -> None:
        self._host = Host(clients)
        self._lock = threading.Lock()

    def submit(self, jobs: list[Job], together: bool) -> list[Pending]:
        return [partial(self._answer, job) for job in jobs]

    def _answer(self, job: Job, _timeout: float | None) -> Answer:
        with self._lock:
            # As on the other engines, a client that raises leaves its state as it was.
            return self._host.answer(replace(job, state=copy.deepcopy(job.state)))


@contextmanager
def start(clients: Clients, workers: int | None, address: str | None) -> Iterator[Engine]:
    yield LocalEngine(clients)
