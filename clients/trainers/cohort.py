"""The cohort trainer: all of a call's clients train at once, with `vmap` over clients. It is meant for a GPU."""

import logging
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..training import Arrays, Rows, Trained, TrainRequest, dense, existing_rows
from .cohort_network import MaskedNetwork, StepPlan
from .cohort_program import Program, capacity_for
from .cohort_state import fetched
from .cohort_table import DeviceTable, inputs_of
from .torch_trainer import TorchTrainer, reason_of, reproducible, tensor

_log = logging.getLogger(__name__)

MOST_FLOATS = 1 << 29
"""For the clients' weights, optimiser state and activations, and as many again for the table."""
_MOST_CLIENTS, _COPIES_OF_WEIGHTS, _COPIES_OF_ACTIVATIONS = 4096, 9, 3
_PROGRAMS_KEPT = 4


class CohortTrainer:
    """Trains `module` as `TorchTrainer` does, and hands over to that where `vmap` cannot run the module.

    A module's own draws, such as dropout, follow from the seeds of all the clients that train together.
    """

    def __init__(self, module: torch.nn.Module, device: str = "cpu") -> None:
        self._single, self.device = TorchTrainer(module, device), device
        self.names, self._table = self._single.names, DeviceTable(device, MOST_FLOATS)
        self._state_floats = _COPIES_OF_WEIGHTS * sum(value.numel() for value in module.state_dict().values())
        self.at_once = max(1, min(_MOST_CLIENTS, MOST_FLOATS // max(1, self._state_floats)))
        self._programs: dict[StepPlan, Program] = {}
        self._vectorises: dict[StepPlan, bool] = {}
        self._floats_a_row: dict[tuple[int, ...], int] = {}

    def weights(self) -> Arrays:
        return self._single.weights()

    def predict(self, weights: Arrays, x: Rows, rows: NDArray[Any] | None = None) -> NDArray[np.float32]:
        return self._single.predict(weights, x, rows)

    def embeddings(self, weights: Arrays, x: Rows, rows: NDArray[Any]) -> NDArray[np.float32]:
        return self._single.embeddings(weights, x, rows)

    def train(self, requests: Sequence[TrainRequest]) -> list[Trained]:
        results: dict[int, Trained] = {}
        for indices, weights, mean_gradients in self._train(requests):
            results.update(zip(indices, fetched(weights, mean_gradients), strict=True))
        return [results[index] for index in range(len(requests))]

    def train_stack(self, requests: Sequence[TrainRequest]) -> "Stack":
        """Train one or more requests that share their starting weights, and leave the results on the device."""
        start = requests[0].weights
        for request in requests:
            if not all(a is b or np.array_equal(a, b) for a, b in zip(request.weights, start, strict=True)):
                raise ValueError("The requests of a stack must share their starting weights.")
        like = [self._network.like[name] for name in self._network.owners]
        models = [value.new_empty(len(requests), *value.shape) for value in like]
        for indices, weights, _ in self._train(requests):
            places = torch.tensor(indices, device=self.device)
            for stack, part in zip(models, weights, strict=True):
                stack[places] = part
        return Stack(self, [tensor(array).to(value) for array, value in zip(start, like, strict=True)], models)

    def outputs(self, stack: "Stack", x: Rows, rows: NDArray[Any] | None) -> NDArray[np.float32]:
        """See `Stack.outputs`."""
        rows, shape = existing_rows(x, rows), tuple(x.shape[1:])
        if not len(rows) or not any(self._vectorises.values()):
            return np.stack([self.predict(stack.weights(index), x, rows) for index in range(len(stack))])
        state, parts = dict(zip(self._network.owners, stack.models, strict=True)), []
        at_once = max(1, MOST_FLOATS // (_COPIES_OF_ACTIVATIONS * len(stack) * self._activations(shape)))
        with reproducible(0), torch.no_grad():
            for block in np.split(rows, range(at_once, len(rows), at_once)):
                if self._table.holds(x):
                    inputs = inputs_of(self._table.tensors, tensor(block).to(self.device), shape)
                else:
                    inputs = tensor(dense(x[block])).to(self.device)
                outputs = self._network.outputs(state, inputs)
                parts.append(outputs.reshape(len(stack), len(block), -1).float().cpu().numpy())
        return np.concatenate(parts, axis=1)

    @cached_property
    def _network(self) -> MaskedNetwork:
        return MaskedNetwork(self._single.module)

    def _train(self, requests: Sequence[TrainRequest]) -> Iterator[tuple[list[int], list[Any], list[Any]]]:
        """Yield the indices of some requests, with their weights and any mean gradients as tensors, clients first.

        The tensors are overwritten by the next cohort.
        """
        groups: dict[StepPlan, list[int]] = {}
        for index in sorted(range(len(requests)), key=lambda index: -requests[index].steps):
            groups.setdefault(StepPlan.of(requests[index]), []).append(index)
        for plan, group in groups.items():
            for indices in self._cohorts(plan, requests, group):
                cohort = [requests[index] for index in indices]
                too_large = len(cohort) == 1 and self._floats_to_send(cohort)[0] > MOST_FLOATS
                if too_large or not self._can_vectorise(plan):
                    yield indices, *self._train_singly(cohort)
                else:
                    yield indices, *self._train_together(plan, cohort)

    def _cohorts(self, plan: StepPlan, requests: Sequence[TrainRequest], group: list[int]) -> Iterator[list[int]]:
        """Split a group where its state or its rows would take too much memory."""
        activations = _COPIES_OF_ACTIVATIONS * plan.batch_size * self._activations(plan.row_shape)
        floats = (1 + len(plan.models)) * (self._state_floats + activations)
        most_clients = min(_MOST_CLIENTS, MOST_FLOATS // floats)
        cohort, sent = list[int](), 0
        for index, more in zip(group, self._floats_to_send([requests[index] for index in group]), strict=True):
            if cohort and (len(cohort) >= most_clients or sent + more > MOST_FLOATS):
                yield cohort
                cohort, sent = [], 0
            cohort.append(index)
            sent += more
        yield cohort

    def _floats_to_send(self, requests: list[TrainRequest]) -> list[int]:
        a_row = 0 if self._table.fits_whole(requests) else math.prod(requests[0].x.shape[1:])
        return [a_row * len(request.rows) for request in requests]

    def _train_singly(self, cohort: list[TrainRequest]) -> tuple[list[Any], list[Any]]:
        def stacked(models: list[Arrays]) -> list[torch.Tensor]:
            return [tensor(np.stack(arrays)).to(self.device) for arrays in zip(*models, strict=True)]

        results = self._single.train(cohort)
        return stacked([each.weights for each in results]), stacked([each.mean_gradient or [] for each in results])

    def _train_together(self, plan: StepPlan, cohort: list[TrainRequest]) -> tuple[list[Any], list[Any]]:
        rows = self._table.load(cohort)
        program = self._programs.pop(plan, None)
        if program is None or not program.serves(len(cohort), self._table.tensors):
            program = Program(self._network, plan, capacity_for(len(cohort)), self._table.tensors)
        self._programs = dict([*self._programs.items(), (plan, program)][-_PROGRAMS_KEPT:])
        program.run(cohort, rows)
        return program.state.results(len(cohort))

    def _activations(self, shape: tuple[int, ...]) -> int:
        """Count the floats that one row and its forward pass take."""
        if shape not in self._floats_a_row:
            sizes = [2 * math.prod(shape)]

            def count(_module: Any, _inputs: Any, output: Any) -> None:
                sizes.extend(
                    part.numel()
                    for part in (output if isinstance(output, tuple) else [output])
                    if torch.is_tensor(part)
                )

            layers = [part for part in self._single.module.modules() if not any(part.children())]
            hooks = [layer.register_forward_hook(count) for layer in layers]
            try:
                self.predict(self.weights(), np.zeros((2, *shape), np.float32))
            finally:
                for hook in hooks:
                    hook.remove()
            self._floats_a_row[shape] = sum(sizes) // 2
        return self._floats_a_row[shape]

    def _can_vectorise(self, plan: StepPlan) -> bool:
        if plan not in self._vectorises:
            try:
                self._network.check(plan, clients=2)
                self._vectorises[plan] = True
            except Exception as error:  # vmap has no one way of refusing
                _log.warning("This model cannot train all clients at once, so they take turns: %s", reason_of(error))
                self._vectorises[plan] = False
        return self._vectorises[plan]


class Stack:
    """The trained models of some requests, in their order, on the device."""

    def __init__(self, trainer: CohortTrainer, start: list[torch.Tensor], models: list[torch.Tensor]) -> None:
        self._trainer, self._start, self.models = trainer, start, models

    def __len__(self) -> int:
        return len(self.models[0])

    def lengths(self) -> NDArray[np.float64]:
        """Return the L2 norm of each client's change, over all floating-point arrays."""
        pairs = zip(self._changes(slice(None)), self.models, strict=True)
        squares = [change.square().sum(1) for change, model in pairs if model.is_floating_point()]
        lengths: NDArray[np.float64] = torch.stack(squares).sum(0).sqrt().cpu().numpy()
        return lengths

    def weighted_sum(self, factors: NDArray[Any]) -> NDArray[np.float64]:
        """Return the sum of factor times change, as all arrays in a row. A factor of 0 ignores even a NaN."""
        if len(factors) != len(self):
            raise ValueError(f"There are {len(self)} models, but {len(factors)} factors.")
        counted = np.flatnonzero(factors)
        places, shares = (
            tensor(array).to(self.models[0].device) for array in (counted, np.asarray(factors, float)[counted])
        )
        with reproducible(0):
            total: NDArray[np.float64] = torch.cat([shares @ change for change in self._changes(places)]).cpu().numpy()
        return total

    def outputs(self, x: Rows, rows: NDArray[Any] | None = None) -> NDArray[np.float32]:
        """Return every model's raw outputs for `x[rows]`, shaped (clients, rows, outputs)."""
        return self._trainer.outputs(self, x, rows)

    def weights(self, index: int) -> Arrays:
        return [model[index].cpu().numpy().copy() for model in self.models]

    def _changes(self, clients: Any) -> Iterator[torch.Tensor]:
        for model, start in zip(self.models, self._start, strict=True):
            yield model.reshape(len(model), -1)[clients].double() - start.flatten().double()
