"""The tensors that a cohort's step changes in place, and the way into them from requests and out again."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..training import Arrays, Trained, TrainRequest
from .cohort_network import MODEL, MaskedNetwork, StepPlan
from .losses import Tensors
from .torch_trainer import tensor

_RATES = ("lr", "proximal_mu", "clip_norm", "momentum", "weight_decay")


class CohortState:
    """Every tensor has a place for each of `capacity` clients. The spare places have no steps to take."""

    def __init__(self, network: MaskedNetwork, plan: StepPlan, capacity: int) -> None:
        def stacked(names: Any) -> Tensors:
            return {name: like[name].new_zeros(capacity, *like[name].shape) for name in names}

        like, self._network, self._plan, self.capacity = network.like, network, plan, capacity
        self.device = like[network.names[0]].device
        self.tensors = {kind: stacked(like) for kind in ("weights", *(MODEL + name for name in plan.models))}
        self.tensors |= {kind: stacked(network.moving) for kind in plan.kinds}
        self.tensors["given"] = {
            name: torch.zeros(capacity, *shape, dtype=dtype, device=self.device) for name, shape, dtype in plan.given
        }
        self.tensors["clients"] = {name: tensor(column).to(self.device) for name, column in self._columns([]).items()}

    def load(self, cohort: Sequence[TrainRequest]) -> None:
        for name, column in self._columns(cohort).items():
            self.tensors["clients"][name].copy_(tensor(column))
        starts = [self._start(request) for request in cohort]
        for kind in self.tensors.keys() - {"clients"}:
            for name, stack in self.tensors[kind].items():
                if kind not in starts[0]:
                    stack.zero_()
                    continue
                arrays = [start[kind][name] for start in starts]
                source = arrays[0][None] if all(array is arrays[0] for array in arrays) else np.stack(arrays)
                if source.shape[1:] != stack.shape[1:]:
                    raise ValueError(
                        f"The network expects {name} of shape {tuple(stack.shape[1:])}, not {source.shape[1:]}."
                    )
                stack[: len(cohort)] = tensor(source).to(self.device)

    def results(self, count: int) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Return the first clients' weights, which the next cohort overwrites, and their mean gradients if any."""
        owners = self._network.owners
        weights = [self.tensors["weights"][name][:count] for name in owners]
        if not self._plan.corrects:
            return weights, []
        steps, totals = self.tensors["clients"]["steps"].clamp(min=1), self.tensors["total"]
        means = {name: (total.movedim(0, -1) / steps).movedim(-1, 0)[:count] for name, total in totals.items()}
        return weights, [means.get(name, torch.zeros_like(like)) for name, like in zip(owners, weights, strict=True)]

    def _start(self, request: TrainRequest) -> dict[str, Any]:
        """Return the arrays that a request brings, by kind and name. The other kinds start at zero."""
        models: dict[str, Arrays] = {"weights": request.weights, "anchor": request.anchor or request.weights}
        if request.correction:
            models["correction"] = request.correction
        if own := request.own_loss:
            models |= {MODEL + name: arrays for name, arrays in own.models.items()}
        named = {kind: dict(zip(self._network.names, arrays, strict=True)) for kind, arrays in models.items()}
        return named | {"given": own.given if own else {}}

    def _columns(self, cohort: Sequence[TrainRequest]) -> dict[str, NDArray[Any]]:
        columns = {name: np.zeros(self.capacity, np.int64) for name in ("step", "steps", "seed", "count", "offset")}
        columns |= {name: np.zeros(self.capacity, np.float32) for name in _RATES}
        columns["frozen"] = np.zeros((self.capacity, len(self._network.like)), bool)
        offset, kept = 0, list(self._network.like)
        for place, request in enumerate(cohort):
            numbers = {"steps": request.steps, "seed": request.seed, "count": len(request.rows), "offset": offset}
            for name, number in (numbers | {name: getattr(request.training, name) for name in _RATES}).items():
                columns[name][place] = number
            for index in request.frozen:
                columns["frozen"][place, kept.index(self._network.owners[index])] = True
            offset += len(request.rows)
        return columns


def fetched(weights: list[torch.Tensor], mean_gradients: list[torch.Tensor]) -> list[Trained]:
    """Copy results off the device, for each client."""
    stacks = [[value.cpu().numpy() for value in stack] for stack in (weights, mean_gradients) if stack]
    return [
        Trained(*([array[place, ...].copy() for array in stack] for stack in stacks))
        for place in range(len(weights[0]))
    ]
