"""Runs several clients' steps so that their training happens at the same time."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeAlias, TypeVar

from .training import Trained, Trainer, TrainRequest

Result = TypeVar("Result")
Step: TypeAlias = Callable[[Callable[[TrainRequest], Trained]], Result]


class _NotTrainedYet(BaseException):
    def __init__(self, request: TrainRequest) -> None:
        self.request = request


def in_step(trainer: Trainer, steps: Sequence[Step[Result]], together: int = 0) -> Iterator[Result]:
    """Run clients' steps, each given a function to train with, so that their training happens in the same calls.

    A step that asks for training which has not been done is stopped, and run again from its start once it has.
    A trainer that takes one request at a time gets the last `together` on threads, which it must allow.
    """
    if trainer.at_once == 1:
        in_turn = max(0, len(steps) - together)
        yield from (step(lambda request: trainer.train([request])[0]) for step in steps[:in_turn])
        yield from _on_threads(trainer, steps[in_turn:], together) if together else ()
        return
    for top in range(0, len(steps), trainer.at_once):
        trained: dict[int, list[Trained]] = {index: [] for index in range(top, min(len(steps), top + trainer.at_once))}
        results: dict[int, Result] = {}
        while len(results) < len(trained):
            asked = {}
            for index in sorted(trained.keys() - results.keys()):
                try:
                    results[index] = steps[index](_replaying(iter(trained[index])))
                except _NotTrainedYet as wait:
                    asked[index] = wait.request
            for index, result in zip(asked, trainer.train(list(asked.values())) if asked else (), strict=True):
                trained[index].append(result)
        yield from map(results.__getitem__, trained)


def _replaying(done: Iterator[Trained]) -> Callable[[TrainRequest], Trained]:
    def train(request: TrainRequest) -> Trained:
        if (trained := next(done, None)) is None:
            raise _NotTrainedYet(request)
        return trained

    return train


@cache
def _threads(count: int) -> ThreadPoolExecutor:
    """They are kept, since a trainer has memory for each."""
    return ThreadPoolExecutor(count)


def _on_threads(trainer: Trainer, steps: Sequence[Step[Result]], count: int) -> Iterator[Result]:
    """Only the training overlaps. The steps take turns at the rest, since a sampler may seed a global generator."""
    turn = threading.Lock()

    def train(request: TrainRequest) -> Trained:
        turn.release()
        try:
            return trainer.train([request])[0]
        finally:
            turn.acquire()

    def run(step: Step[Result]) -> Result:
        with turn:
            return step(train)

    return iter(list(_threads(count).map(run, steps)))
