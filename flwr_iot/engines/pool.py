"""The contract of a set of workers, and the one that is this process."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from .memory import give_back_memory

FEW_WORKERS = 4
"""Up to this many, the server exchanges values with each directly. For more, Ray's object store is quicker."""


class Future(Protocol):
    def result(self, timeout: float | None = None) -> Any:
        """Wait for the value, or raise `TimeoutError`."""


class Pool(Protocol):
    """Any argument of a call may be what `put`, `to_all`, `resident` or another call returned, but no plain bytes."""

    workers: int
    has_every_core: bool
    """Whether the workers may use all of their machine, and not just one core each."""

    @property
    def machines(self) -> list[list[int]]:
        """The workers, by the machine that they are on."""

    def put(self, value: Any) -> Any:
        """Send a value once, however many calls need it."""

    def put_at(self, worker: int, value: Any) -> Future:
        """Send a value to lie on one worker's machine alone, where it outlives the worker. Under 10 MB is best."""

    def to_all(self, value: Any) -> Any:
        """Send a round's value, which each worker needs once, in whichever way is quickest."""

    def resident(self, make: Callable[..., Any], *arguments: Any) -> Any:
        """Have each worker call `make` when it first needs the result, and keep that. A restarted one does so again."""

    def forget(self, resident: Any) -> None:
        """Let the workers free what `resident` made."""

    def give_back_memory(self) -> None:
        """Have the workers and this process hand what they have freed back to the system."""

    def call(self, worker: int, function: Callable[..., Any], *arguments: Any) -> Future:
        """Start a call. It is made again if its worker dies, so it must change nothing."""

    def call_for_two(self, worker: int, function: Callable[..., Any], *arguments: Any) -> tuple[Future, Future]:
        """The same for a function that returns a pair. Each half travels only to where it is needed."""

    def results(self, futures: Sequence[Future], timeout: float | None = None) -> list[Any]:
        """Wait for all the values at once, or raise `TimeoutError`."""

    def first_done(self, futures: Sequence[Future]) -> Future: ...


class _Later:
    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any], lock: Any) -> None:
        self._waiting, self._lock = [(function, arguments)], lock

    def result(self, timeout: float | None = None) -> Any:
        with self._lock:
            for function, arguments in self._waiting:
                self._value = function(*(each.result() if isinstance(each, _Later) else each for each in arguments))
            self._waiting = []
            return self._value


class LocalPool:
    """A call is made when its result is asked for, and cannot be cut short."""

    has_every_core = False

    def __init__(self) -> None:
        self.workers, self.machines, self._lock = 1, [[0]], threading.RLock()

    def put(self, value: Any) -> Any:
        return value

    to_all = put

    def put_at(self, worker: int, value: Any) -> Future:
        return self.call(worker, lambda: value)

    def resident(self, make: Callable[..., Any], *arguments: Any) -> Any:
        return _Later(make, arguments, self._lock)

    def forget(self, resident: Any) -> None:
        pass

    give_back_memory = staticmethod(give_back_memory)

    def call(self, worker: int, function: Callable[..., Any], *arguments: Any) -> Future:
        return _Later(function, arguments, self._lock)

    def call_for_two(self, worker: int, function: Callable[..., Any], *arguments: Any) -> tuple[Future, Future]:
        first, second = self.call(worker, function, *arguments).result()
        return self.call(worker, lambda: first), self.call(worker, lambda: second)

    def results(self, futures: Sequence[Future], timeout: float | None = None) -> list[Any]:
        return [future.result() for future in futures]

    def first_done(self, futures: Sequence[Future]) -> Future:
        return futures[0]


class Job(NamedTuple):
    key: Any
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    worker: int | None = None
    """The only one that can do it, since its data lies there."""


def as_completed(pool: Pool, jobs: Sequence[Job]) -> Iterator[tuple[Any, Future]]:
    """Give each idle worker the first job that it can do, and yield each job's key and result as it ends."""
    waiting, running = list(jobs), dict[Future, tuple[int, Job]]()
    idle = [worker for machine in pool.machines for worker in machine]
    while waiting or running:
        for worker in list(idle):
            place = next((place for place, job in enumerate(waiting) if job.worker in (None, worker)), None)
            if place is not None:
                job = waiting.pop(place)
                running[pool.call(worker, job.function, *job.arguments)] = worker, job
                idle.remove(worker)
        worker, job = running.pop(future := pool.first_done(list(running)))
        idle.append(worker)
        yield job.key, future
