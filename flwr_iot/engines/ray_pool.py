"""A pool of long-lived Ray actors."""

import gc
import itertools
import pickle
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import ray
from ray.cloudpickle import dumps

from .. import plugins
from ..errors import LOG, DataError, RunFailedError, SettingsError
from .memory import give_back_memory
from .pool import FEW_WORKERS, Future, Pool
from .ray_start import gpu_share, ray_session, usable_workers
from .relay import Poster, warnings_relayed

_RESTARTS_A_CALL = 5
_INLINE_BYTES = 95_000  # Ray sends an argument of up to 100 kB within a call, up to 10 MB in all
_YOUNG_OBJECTS = 20_000  # between garbage collections, which would take a fifth of the imports' time
_START_SECONDS, _QUIET_SECONDS = 600, 20


@dataclass(frozen=True)
class _Resident:
    key: int
    recipe: Any
    """A reference to the function that makes it, and its arguments."""


class _Worker:
    def __init__(self, modules: Sequence[str], objects: dict[str, bytes], board: str) -> None:
        LOG.addHandler(Poster(board))
        plugins.with_objects(objects)
        self._residents: dict[int, Any] = {}
        gc.set_threshold(_YOUNG_OBJECTS)
        for module in modules:
            pkgutil.resolve_name(module)

    def _value(self, argument: Any) -> Any:
        if isinstance(argument, bytes):
            argument = pickle.loads(argument)
        if isinstance(argument, ray.ObjectRef):  # Ray resolves none that is within a resident's recipe
            return ray.get(argument)
        if not isinstance(argument, _Resident):
            return argument
        if argument.key not in self._residents:
            make, arguments = self._value(argument.recipe)
            self._residents[argument.key] = make(*map(self._value, arguments))
            give_back_memory(collect=True)
        return self._residents[argument.key]

    def keep(self, *chunks: bytes) -> Any:
        return pickle.loads(b"".join(chunks))

    def forget(self, resident: Any) -> None:
        self._residents.pop((pickle.loads(resident) if isinstance(resident, bytes) else resident).key, None)
        give_back_memory(collect=True)

    def call(self, function: bytes, *arguments: Any) -> Any:
        return self._value(function)(*map(self._value, arguments))


@dataclass(frozen=True, eq=False)
class _RayFuture:
    reference: Any

    def result(self, timeout: float | None = None) -> Any:
        return _values([self], timeout)[0]


def _values(futures: Sequence[Future], timeout: float | None = None) -> list[Any]:
    try:
        return list(ray.get(list(map(_for_ray, futures)), timeout=timeout))
    except ray.exceptions.GetTimeoutError:
        raise TimeoutError from None
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), RunFailedError | SettingsError | DataError | MemoryError):
            raise cause from None
        raise RunFailedError(f"A Ray worker failed, and restarting it did not help: {error}") from None


def _machine() -> str:
    return str(ray.get_runtime_context().get_node_id())


class RayPool:
    """Ray pickles each argument anew for each call, but for bytes. So what is sent again and again goes as bytes."""

    results = staticmethod(_values)

    def __init__(self, workers: int, gpus: float, modules: Sequence[str], own_ray: bool, board: str) -> None:
        worker: Any = ray.remote(_Worker)
        options = worker.options(
            num_cpus=1, num_gpus=gpus, max_restarts=-1, max_task_retries=_RESTARTS_A_CALL, enable_task_events=False
        )
        self.workers = workers
        self.actors = [options.remote(modules, plugins.objects(), board) for _ in range(workers)]
        self._for_two = [actor.call.options(num_returns=2) for actor in self.actors]
        self._keys, self._own_ray, self._pickled = itertools.count(), own_ray, lru_cache(dumps)
        self.has_every_core = own_ray and workers >= usable_workers()

    @cached_property
    def machines(self) -> list[list[int]]:
        """Also waits until every worker is up."""
        asked = [self.call(worker, _machine) for worker in range(self.workers)]
        references = [each.reference for each in asked]
        if ray.wait(references, num_returns=self.workers, timeout=_QUIET_SECONDS)[1]:
            LOG.warning("Waiting up to %s s for the cluster to find %s cores.", _START_SECONDS, self.workers)
            if ray.wait(references, num_returns=self.workers, timeout=_START_SECONDS)[1]:
                raise RunFailedError(
                    f"Ray could not start {self.workers} workers in {_START_SECONDS} s. Are its cores taken?"
                )
        machines = defaultdict(list)
        for worker, machine in enumerate(asked):
            machines[machine.result()].append(worker)
        return list(machines.values())

    def put(self, value: Any) -> Any:
        return ray.put(dumps(value) if isinstance(value, bytes) else value)

    def put_at(self, worker: int, value: Any) -> _RayFuture:
        # Small arguments travel within the call, and leave no pages of the object store mapped in this process. Ray
        # would keep those of a call that it may retry for as long as the result.
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        chunks = (data[top : top + _INLINE_BYTES] for top in range(0, len(data), _INLINE_BYTES))
        return _RayFuture(self.actors[worker].keep.options(max_task_retries=0).remote(*chunks))

    def to_all(self, value: Any) -> Any:
        return dumps(value) if self._own_ray and self.workers <= FEW_WORKERS else self.put(value)

    def resident(self, make: Callable[..., Any], *arguments: Any) -> Any:
        key, recipe = next(self._keys), ray.put((make, list(map(_reference, arguments))))
        # A pickled reference keeps its object until Ray ends, which a user's own Ray may never do.
        return dumps(_Resident(key, dumps(recipe))) if self._own_ray else _Resident(key, recipe)

    def forget(self, resident: Any) -> None:
        for actor in self.actors:
            actor.forget.options(num_returns=0).remote(resident)  # Ray would print a result that a kill cut short

    def give_back_memory(self) -> None:
        _values([self.call(worker, give_back_memory, True) for worker in range(self.workers)])
        give_back_memory()

    def call(self, worker: int, function: Callable[..., Any], *arguments: Any) -> _RayFuture:
        return _RayFuture(self.actors[worker].call.remote(self._pickled(function), *map(_for_ray, arguments)))

    def call_for_two(self, worker: int, function: Callable[..., Any], *arguments: Any) -> tuple[Future, Future]:
        first, second = self._for_two[worker].remote(self._pickled(function), *map(_for_ray, arguments))
        return _RayFuture(first), _RayFuture(second)

    def first_done(self, futures: Sequence[Future]) -> Future:
        waiting = {_for_ray(future): future for future in futures}
        return waiting[ray.wait(list(waiting), fetch_local=False)[0][0]]


def _reference(argument: Any) -> Any:
    return argument.reference if isinstance(argument, _RayFuture) else argument


def _for_ray(argument: Any) -> Any:
    """A tuple is a small record, which Ray's own serialiser would take longer over."""
    return dumps(argument) if isinstance(argument, tuple) else _reference(argument)


@contextmanager
def ray_pool(workers: int, most: int, address: str, needs_gpu: bool, modules: Sequence[str] = ()) -> Iterator[Pool]:
    with ray_session(workers, most, address, needs_gpu) as (count, own), warnings_relayed() as board:
        pool = RayPool(count, gpu_share(count, needs_gpu), modules, own, board)
        try:
            yield pool
        finally:
            for actor in pool.actors:
                ray.kill(actor)
