"""The cohort's step on a CPU: traced, compiled, and taken for one client at a time.

A cohort of one is the only grouping that no engine or count of workers can change, and it pads no client to another.
"""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._pytree import tree_map

from ..training import Trained, TrainRequest, batches, dense, existing_rows
from .cohort_network import MaskedNetwork, StepPlan
from .cohort_state import CohortState, fetched
from .cohort_step import take_step
from .native import native
from .torch_trainer import TorchTrainer, reason_of, reproducible
from .tracing import Traced

_log = logging.getLogger(__name__)

FEWEST_STEPS_TO_COMPILE = 20_000
"""Compiling takes 10 s or more, and saves up to a millisecond a step."""
_STEPS_TO_REPAY_AN_OPERATION = 40
_FLOATS_STAGED, _MOST_STEPS_STAGED, _SHUFFLED_AT_ONCE = 1 << 18, 256, 1 << 14
_PROGRAMS_KEPT = 8
_ROUNDING = 1e-3


class CompiledTrainer(TorchTrainer):
    """Trains `module` as `TorchTrainer` does, and leaves to that what cannot be traced.

    Args:
        expected_steps: Of the whole run. With too few to repay compiling, it trains eagerly.
    """

    def __init__(self, module: torch.nn.Module, expected_steps: int) -> None:
        super().__init__(module)
        self.expected_steps = expected_steps

    def _train(self, request: TrainRequest) -> Trained:
        if self.expected_steps < FEWEST_STEPS_TO_COMPILE:
            return super()._train(request)
        # Rounding up lets clients smaller than a batch share a program, and so does always pulling, if only by 0.
        batch_size = min(request.training.batch_size, max(128, 1 << len(request.rows).bit_length()))
        program = self._program(replace(StepPlan.of(request), batch_size=batch_size, pulls=True))
        return program.train(request) if program else super()._train(request)

    @cached_property
    def _network(self) -> MaskedNetwork:
        return MaskedNetwork(self.module)

    @cached_property
    def _program(self) -> Callable[[StepPlan], "_Program | None"]:
        return lru_cache(_PROGRAMS_KEPT)(self._new_program)

    def _new_program(self, plan: StepPlan) -> "_Program | None":
        try:
            self._network.check(plan, clients=1)
            program = _Program(self._network, plan)
            if self.expected_steps < _STEPS_TO_REPAY_AN_OPERATION * program.traced.operations:
                return None
            program.compile()
            return program
        except Exception as error:  # neither tracing nor compiling has one way of refusing
            _log.warning("The training step cannot be compiled, and runs more slowly: %s", reason_of(error))
            return None


class _Program:
    """One plan's step. Batches are copied to a stage of its own, so it is the same for every kind and size of table."""

    def __init__(self, network: MaskedNetwork, plan: StepPlan) -> None:
        self._state, self._size, self._fewest = CohortState(network, plan, 1), plan.batch_size, network.fewest_rows
        self._slots = slots = max(self._size, self._fewest)
        staged = min(_MOST_STEPS_STAGED, 1 + _FLOATS_STAGED // (slots * math.prod(plan.row_shape)))
        shapes = {"x": plan.row_shape, "y": (plan.targets,), "mask": ()}
        stage = {name: torch.ones(staged, 1, slots, *shape) for name, shape in shapes.items()}
        states = [self._state.tensors | {"batch": {name: stage[name][at] for name in stage}} for at in range(staged)]
        self._eager_step, self._first_state = partial(take_step, network, plan), states[0]
        with reproducible(0):
            self.traced = Traced(self._eager_step, self._first_state)
        self._arguments = list(map(self.traced.arguments, states))
        self._stage = {name: values.numpy().reshape(staged * slots, *shapes[name]) for name, values in stage.items()}

    def compile(self) -> None:
        with reproducible(0):
            self._step = native(self.traced)
        self._check()

    def _check(self) -> None:
        """A trace keeps whatever Python read from a batch, such as its classes. So try it on another batch."""
        with reproducible(0):
            start = {kind: tree_map(_made_up, tensors) for kind, tensors in self._first_state.items()}
            start["batch"]["y"].random_(2)
        for stack in start["weights"].values():
            if stack.is_floating_point() and stack[0].ndim > 1:  # with one sign, a matrix would saturate its layer
                stack -= stack.mean()
        for name, column in start["clients"].items():
            column.fill_(name in ("steps", "lr", "clip_norm"))
        changes = []
        for step in (self._eager_step, lambda state: self._step(self.traced.arguments(state))):
            state = tree_map(torch.clone, start)
            with reproducible(0):
                step(state)
            changes.append(
                torch.cat([(state["weights"][name] - old).ravel() for name, old in start["weights"].items()])
            )
        eager, compiled = (change.nan_to_num(0, 0, 0) for change in changes)
        if (compiled - eager).norm() > _ROUNDING * eager.norm():
            raise ValueError("what it does depends on the values in a batch.")

    def train(self, request: TrainRequest) -> Trained:
        self._state.load([request])
        with reproducible(request.seed):
            for rows, mask in self._stagefuls(request):
                self._stage["x"][: len(rows)] = dense(request.x[rows])
                self._stage["y"][: len(rows)] = dense(request.y[rows]).reshape(len(rows), -1)
                self._stage["mask"][: len(rows)] = mask
                for arguments in self._arguments[: len(rows) // self._slots]:
                    self._step(arguments)
        return fetched(*self._state.results(1))[0]

    def _stagefuls(self, request: TrainRequest) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        """Yield the rows and the mask of as many batches in turn as the stage holds."""
        listed, room = existing_rows(request.x, request.rows), len(self._stage["mask"])
        steps_at_once, slots = len(self._arguments) * max(1, _SHUFFLED_AT_ONCE // room), np.arange(self._slots)
        for first in range(0, request.steps, steps_at_once):
            steps = np.arange(first, min(request.steps, first + steps_at_once))[:, None]
            places, mask = map(np.ravel, batches(steps, slots, len(listed), request.seed, self._size, self._fewest))
            for top in range(0, len(places), room):
                yield listed[places[top : top + room]], mask[top : top + room]


def _made_up(like: torch.Tensor) -> torch.Tensor:
    """Small positive numbers, as variances must be, or zeros for indices."""
    return torch.rand_like(like) / 4 if like.is_floating_point() else torch.zeros_like(like)
