"""Runs clients on long-lived Ray actors. A client stays with one actor, so its data travels once."""

import heapq
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import ray

from ..errors import RunFailedError
from .host import Answer, Clients, Engine, Host, Job, Pending
from .private import flower_session
from .processes import ray_session

_RESTARTS_A_CALL = 5
_START_SECONDS = 600
_BATCHES_A_CHUNK = 3  # the server works on one batch while the next trains; more would only add calls


class _Worker(Host):
    def run(self, jobs: list[tuple[Any, int, Any]], *contents: bytes) -> list[Answer]:
        with flower_session(quiet=True):
            return [self.answer(Job(metadata, contents[content], state)) for metadata, content, state in jobs]


def balance(loads: dict[int, float], workers: int) -> list[list[int]]:
    """Give each node, heaviest first, to the worker with the least load so far."""
    shares: list[list[int]] = [[] for _ in range(workers)]
    heap = [(0.0, worker) for worker in range(workers)]
    for node in sorted(loads, key=lambda node: -loads[node]):
        load, worker = heap[0]
        heapq.heapreplace(heap, (load + loads[node], worker))
        shares[worker].append(node)
    return shares


class _Batch:
    def __init__(self, reference: Any) -> None:
        self.reference = reference
        self.answers: list[Answer] = []

    def wait(self, timeout: float | None) -> bool:
        if self.reference is not None:
            try:
                self.answers = ray.get(self.reference, timeout=timeout)
            except ray.exceptions.GetTimeoutError:
                return False
            except ray.exceptions.RayError as error:
                raise RunFailedError(f"A Ray worker failed, and restarting it did not help: {error}") from None
            self.reference = None
        return True

    def answer(self, index: int, timeout: float | None) -> Answer | None:
        return self.answers[index] if self.wait(timeout) else None


class RayEngine:
    def __init__(self, clients: Clients, workers: int, gpus: float) -> None:
        self.workers = workers
        shares = balance({node: clients.loads.get(node, 1) for node in clients.data}, workers)
        # A restarted actor is built from these again, so they are kept for the whole run.
        self._hosted = [ray.put(replace(clients, data={node: clients.data[node] for node in share}, loads={})) for share in shares]
        worker: Any = ray.remote(_Worker)
        options = worker.options(num_cpus=1, num_gpus=gpus, max_restarts=-1, max_task_retries=_RESTARTS_A_CALL)
        self.actors = [options.remote(hosted) for hosted in self._hosted]
        self._actor_of = {node: actor for actor, share in zip(self.actors, shares, strict=True) for node in share}
        self._stored: dict[int, tuple[bytes, Any]] = {}

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        for batch in [_Batch(actor.run.remote([])) for actor in self.actors]:
            if not batch.wait(max(0, deadline - time.monotonic())):
                raise RunFailedError(f"Ray could not start {self.workers} workers in {_START_SECONDS} s. Are its cores taken?")

    def submit(self, jobs: list[Job], together: bool) -> list[Pending]:
        # Weights go to the object store once, however many chunks and actors need them.
        contents = {id(job.content): job.content for job in jobs}
        stored = self._stored = {key: self._stored.get(key) or (content, ray.put(content)) for key, content in contents.items()}
        queues = defaultdict(list)
        for index, job in enumerate(jobs):
            queues[self._actor_of[job.metadata.dst_node_id]].append(index)
        pending: dict[int, Pending] = {}
        turns = _BATCHES_A_CHUNK if together else max(map(len, queues.values()), default=0)
        for turn in range(turns):
            for actor, queue in queues.items():
                # Batches shrink, so that little is left for the server to do after the last.
                first, last = (round(len(queue) * (1 - (1 - end / turns) ** 2)) if together else end for end in (turn, turn + 1))
                if indices := queue[first:last]:
                    batch = _send(actor, [jobs[index] for index in indices], stored)
                    pending |= {index: partial(batch.answer, place) for place, index in enumerate(indices)}
        return [pending[index] for index in range(len(jobs))]


def _send(actor: Any, jobs: list[Job], stored: dict[int, tuple[bytes, Any]]) -> _Batch:
    places = {key: place for place, key in enumerate(dict.fromkeys(id(job.content) for job in jobs))}
    light = [(job.metadata, places[id(job.content)], job.state) for job in jobs]
    return _Batch(actor.run.remote(light, *(stored[key][1] for key in places)))


@contextmanager
def start(clients: Clients, workers: int | None, address: str | None) -> Iterator[Engine]:
    with ray_session(workers, len(clients.data), address) as count:
        engine = RayEngine(clients, count, clients.gpu_share(count, ray.cluster_resources()))
        try:
            engine.wait_until_ready()
            yield engine
        finally:
            for actor in engine.actors:
                ray.kill(actor)
