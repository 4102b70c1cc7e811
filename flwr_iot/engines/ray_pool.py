"""Runs clients on long-lived Ray actors. A client stays with one actor, so its data travels once."""

import heapq
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray

from ..errors import RunFailedError
from .host import Answer, Clients, Engine, Host, Job, Pending
from .private import flower_session
from .ray_start import gpu_share, ray_session

_RESTARTS_A_CALL = 5
_START_SECONDS = 600
_BATCHES_A_CHUNK = 2  # the server works on one batch while the next trains; more would only add calls


class _Worker:
    host: Host | None = None

    def run(self, clients: Clients | None, jobs: list[tuple[Any, int, Any]], *contents: bytes) -> list[Answer] | None:
        """Return None if this process is new, and has to be sent its clients."""
        with flower_session(quiet=True):
            if self.host is None:
                if clients is None:
                    return None
                self.host = Host(clients)
            return [self.host.answer(Job(metadata, contents[content], state)) for metadata, content, state in jobs]


def balance(loads: dict[int, float], workers: int) -> list[list[int]]:
    """Give each node, heaviest first, to the worker with the least load so far."""
    shares: list[list[int]] = [[] for _ in range(workers)]
    heap = [(0.0, worker) for worker in range(workers)]
    for node in sorted(loads, key=lambda node: -loads[node]):
        load, worker = heap[0]
        heapq.heapreplace(heap, (load + loads[node], worker))
        shares[worker].append(node)
    return shares


@dataclass(frozen=True, eq=False)
class _Post:
    """An actor, and a reference to the clients that it hosts."""

    actor: Any
    clients: Any


class _Batch:
    def __init__(self, post: _Post, jobs: list[Job], stored: dict[int, tuple[bytes, Any]], first: bool = False) -> None:
        places = {key: place for place, key in enumerate(dict.fromkeys(id(job.content) for job in jobs))}
        light = [(job.metadata, places[id(job.content)], job.state) for job in jobs]
        self.post, self.arguments = post, (light, *(stored[key][1] for key in places))
        self.reference = post.actor.run.remote(post.clients if first else None, *self.arguments)
        self.answers: list[Answer] | None = None

    def wait(self, timeout: float | None) -> bool:
        while self.answers is None:
            try:
                self.answers = ray.get(self.reference, timeout=timeout)
            except ray.exceptions.GetTimeoutError:
                return False
            except ray.exceptions.RayError as error:
                raise RunFailedError(f"A Ray worker failed, and restarting it did not help: {error}") from None
            restarted = self.answers is None
            self.reference = self.post.actor.run.remote(self.post.clients, *self.arguments) if restarted else None
        return True

    def answer(self, index: int, timeout: float | None) -> Answer | None:
        return self.answers[index] if self.wait(timeout) and self.answers else None


class RayEngine:
    def __init__(self, clients: Clients, workers: int, gpus: float) -> None:
        self.workers = workers
        shares = balance({node: clients.loads.get(node, 1) for node in clients.data}, workers)
        worker: Any = ray.remote(_Worker)
        options = worker.options(
            num_cpus=1, num_gpus=gpus, max_restarts=-1, max_task_retries=_RESTARTS_A_CALL, enable_task_events=False
        )
        self.posts = [
            _Post(
                options.remote(), ray.put(replace(clients, data={node: clients.data[node] for node in share}, loads={}))
            )
            for share in shares
        ]
        self._post_of = {node: post for post, share in zip(self.posts, shares, strict=True) for node in share}
        self._stored: dict[int, tuple[bytes, Any]] = {}

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        for batch in [_Batch(post, [], {}, first=True) for post in self.posts]:
            if not batch.wait(max(0, deadline - time.monotonic())):
                raise RunFailedError(
                    f"Ray could not start {self.workers} workers in {_START_SECONDS} s. Are its cores taken?"
                )

    def submit(self, jobs: list[Job], together: bool) -> list[Pending]:
        # Weights go to the object store once, however many chunks and actors need them.
        contents = {id(job.content): job.content for job in jobs}
        stored = self._stored = {
            key: self._stored.get(key) or (content, ray.put(content)) for key, content in contents.items()
        }
        queues = defaultdict(list)
        for index, job in enumerate(jobs):
            queues[self._post_of[job.metadata.dst_node_id]].append(index)
        pending: dict[int, Pending] = {}
        turns = _BATCHES_A_CHUNK if together else max(map(len, queues.values()), default=0)
        for turn in range(turns):
            for post, queue in queues.items():
                # Batches shrink, so that little is left for the server to do after the last.
                first, last = (
                    round(len(queue) * (1 - (1 - end / turns) ** 2)) if together else end for end in (turn, turn + 1)
                )
                if indices := queue[first:last]:
                    batch = _Batch(post, [jobs[index] for index in indices], stored)
                    pending |= {index: partial(batch.answer, place) for place, index in enumerate(indices)}
        return [pending[index] for index in range(len(jobs))]


@contextmanager
def start(clients: Clients, workers: int | None, address: str | None) -> Iterator[Engine]:
    with ray_session(workers, len(clients.data), address) as count:
        engine = RayEngine(clients, count, gpu_share(count, clients.needs_gpu))
        try:
            engine.wait_until_ready()
            yield engine
        finally:
            for post in engine.posts:
                ray.kill(post.actor)
