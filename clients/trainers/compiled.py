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

from ..training import Trained, TrainRequest, batches, dense, existing_rows
from .cohort_network import MaskedNetwork, Plan
from .cohort_state import CohortState, fetched
from .cohort_step import take_step
from .native import native
from .torch_trainer import TorchTrainer, reason_of, reproducible
from .tracing import Traced

_log = logging.getLogger(__name__)

FEWEST_STEPS_TO_COMPILE = 20_000
"""Compiling takes 10 to 30 s, and saves up to a millisecond a step."""
_STEPS_TO_REPAY_AN_OPERATION = 20
_FLOATS_STAGED, _MOST_STEPS_STAGED, _SHUFFLED_AT_ONCE = 1 << 18, 256, 1 << 14
_PROGRAMS_KEPT = 8


class CompiledTrainer(TorchTrainer):
    """Trains `module` as `TorchTrainer` does, and leaves to that what cannot be traced.

    Args:
        expected_steps: Of the whole run. With too few to repay compiling, the traced step is interpreted.
    """

    def __init__(self, module: torch.nn.Module, expected_steps: int) -> None:
        super().__init__(module)
        self.expected_steps = expected_steps
        self._program = lru_cache(_PROGRAMS_KEPT)(self._new_program)

    def _train(self, request: TrainRequest) -> Trained:
        # Rounding up lets clients smaller than a batch share a program, and so does always pulling, if only by 0.
        batch_size = min(request.training.batch_size, max(128, 1 << len(request.rows).bit_length()))
        program = self._program(replace(Plan.of(request), batch_size=batch_size, pulls=True))
        return program.train(request) if program else super()._train(request)

    @cached_property
    def _network(self) -> MaskedNetwork:
        return MaskedNetwork(self.module)

    def _new_program(self, plan: Plan) -> "_Program | None":
        try:
            self._network.check(plan, clients=1)
            return _Program(self._network, plan, self.expected_steps)
        except Exception as error:  # neither tracing nor compiling has one way of refusing
            _log.warning("The training step cannot be compiled, and runs more slowly: %s", reason_of(error))
            return None


class _Program:
    """One plan's step. Batches are copied to a stage of its own, so it is the same for every kind and size of table."""

    def __init__(self, network: MaskedNetwork, plan: Plan, expected_steps: int) -> None:
        self._state, self._size, self._fewest = CohortState(network, plan, 1), plan.batch_size, network.fewest_rows
        self._slots = slots = max(self._size, self._fewest)
        staged = min(_MOST_STEPS_STAGED, 1 + _FLOATS_STAGED // (slots * math.prod(plan.row_shape)))
        shapes = {"x": plan.row_shape, "y": (plan.targets,), "mask": ()}
        stage = {name: torch.ones(staged, 1, slots, *shape) for name, shape in shapes.items()}
        states = [self._state.tensors | {"batch": {name: stage[name][at] for name in stage}} for at in range(staged)]
        with reproducible(0):
            traced = Traced(partial(take_step, network, plan), states[0])
            repays = expected_steps >= max(FEWEST_STEPS_TO_COMPILE, _STEPS_TO_REPAY_AN_OPERATION * traced.operations)
            self._step: Callable[[list[torch.Tensor]], Any] = native(traced) if repays else traced
        self._arguments = list(map(traced.arguments, states))
        self._stage = {name: values.numpy().reshape(staged * slots, *shapes[name]) for name, values in stage.items()}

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
