"""A user's module as the cohort's step needs it: lowered, masked, and with its arrays passed in."""

import copy
import math
import random
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.utils._pytree import tree_map

from ..own_loss import identity
from ..training import Loss, Optimizer, TrainRequest
from .losses import Tensors, forward, own_losses, row_losses
from .lowering import Lowered
from .torch_trainer import first_indices, movable, reproducible, tensor

MODEL = "model:"
"""In a step's state, this marks one of the other models that an algorithm's own loss sees."""


@dataclass(frozen=True)
class StepPlan:
    """All that decides which operations a step takes. Rates, lengths and frozen arrays may differ by client."""

    loss: Loss
    optimizer: Optimizer
    batch_size: int
    pulls: bool
    clips: bool
    corrects: bool
    has_momentum: bool
    decays: bool
    row_shape: tuple[int, ...]
    targets: int
    """For each row."""
    own_loss: Callable[..., torch.Tensor] | None = field(default=None, compare=False)
    own_loss_identity: Hashable = None
    models: tuple[str, ...] = ()
    given: tuple[tuple[str, tuple[int, ...], torch.dtype], ...] = ()

    @classmethod
    def of(cls, request: TrainRequest) -> "StepPlan":
        training, own = request.training, request.own_loss
        more: dict[str, Any] = {}
        if own:
            given = tuple((name, array.shape, tensor(array).dtype) for name, array in own.given.items())
            more = {"own_loss": own.function, "own_loss_identity": identity(own.function), "given": given}
            more["models"] = tuple(own.models)
        return cls(
            training.loss, training.optimizer, training.batch_size,
            pulls=bool(training.proximal_mu), clips=bool(training.clip_norm), corrects=bool(request.correction),
            has_momentum=bool(training.momentum), decays=bool(training.weight_decay),
            row_shape=tuple(request.x.shape[1:]), targets=math.prod(request.y.shape[1:]), **more,
        )  # fmt: skip

    @property
    def kinds(self) -> list[str]:
        """What is kept for each moving array besides its `weights`."""
        needed = {
            "square": self.optimizer != "sgd",
            "mean": self.optimizer == "adam" or self.has_momentum,
            "anchor": self.pulls,
            "correction": self.corrects,
            "total": self.corrects,
        }
        return [kind for kind in needed if needed[kind]]


class MaskedBatchNorm(nn.Module):
    """Batch normalisation whose statistics leave out the rows that only fill up a short batch."""

    mask: torch.Tensor

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.eps, self.momentum = plain.eps, plain.momentum
        for name in ("weight", "bias"):
            self.register_parameter(name, getattr(plain, name))
        for name in ("running_mean", "running_var", "num_batches_tracked"):
            self.register_buffer(name, getattr(plain, name))
        self.register_buffer("mask", torch.ones(1), persistent=False)

    def forward(self: Any, inputs: torch.Tensor) -> torch.Tensor:
        axes, by_channel = (0, *range(2, inputs.ndim)), (-1, *[1] * (inputs.ndim - 2))
        mask = self.mask.view(len(inputs), *[1] * (inputs.ndim - 1))
        count = mask.sum() * inputs[0, 0].numel()
        mean = (inputs * mask).sum(axes) / count
        centred = inputs - mean.view(by_channel)
        variance = (centred.square() * mask).sum(axes) / count
        if self.running_mean is not None:
            self.num_batches_tracked.add_(1)
            rate = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
            self.running_mean.add_(rate * (mean.detach() - self.running_mean))
            self.running_var.add_(rate * (variance.detach() * count / (count - 1) - self.running_var))
        outputs: torch.Tensor = centred * (variance + self.eps).rsqrt().view(by_channel)
        outputs = outputs if self.weight is None else outputs * self.weight.view(by_channel)
        return outputs if self.bias is None else outputs + self.bias.view(by_channel)


class MaskedNetwork:
    """A training copy of a module, whose loss counts only the rows of a batch that a mask marks."""

    def __init__(self, module: nn.Module) -> None:
        state = module.state_dict()
        self.names = list(state)
        self.owners = [self.names[index] for index in first_indices(module)]
        """For each name, the one under which its tensor is kept. Tied arrays share that of the first among them."""
        self.like = {name: state[name] for name in self.owners}
        self.moving = [self.names[index] for index in movable(module, frozenset())]
        self._training, self._predicting = _copy(module).train(), _copy(module).eval()
        for parent in list(self._training.modules()):
            for name, part in list(parent.named_children()):
                if type(part) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
                    setattr(parent, name, MaskedBatchNorm(part))
        parts = self._training.named_modules()
        self._masks = [f"{name}.mask" for name, part in parts if isinstance(part, MaskedBatchNorm)]
        self.fewest_rows = 2 if self._masks else 1  # one row has no variance, so it counts twice
        self._buffers = {name for name, _ in self._training.named_buffers()}

    def outputs(self, state: Tensors, inputs: torch.Tensor) -> torch.Tensor:
        """Return what each of the models in `state`, which has clients first, predicts for the same rows."""

        def of_client(state: Tensors) -> Any:
            with Lowered():
                return functional_call(self._predicting, state, (inputs,))

        outputs: torch.Tensor = vmap(of_client, randomness="same")(state)
        return outputs

    def gradients(self, plan: StepPlan, state: dict[str, Tensors], batch: Tensors) -> tuple[Tensors, Tensors]:
        """Return the moving arrays' gradient, and the buffers after the forward pass. Every tensor has clients first.

        `batch` holds `x`, `y` and `mask`.
        """

        def loss(moving: Tensors, state: dict[str, Tensors], batch: Tensors) -> tuple[torch.Tensor, Tensors]:
            buffers = {name: value.clone() for name, value in state["weights"].items() if name in self._buffers}
            weights, mask = state["weights"] | moving | buffers, batch["mask"]
            losses = self._losses(plan, weights, state, batch)
            return (losses * mask).sum() / mask.sum(), {name: weights[name] for name in buffers}

        read = {kind: state[kind] for kind in ("weights", "given", *(MODEL + name for name in plan.models))}
        arguments = ({name: state["weights"][name] for name in self.moving}, read, batch)
        if len(batch["mask"]) > 1:
            result = vmap(grad(loss, has_aux=True), randomness="different")(*arguments)
        else:  # plain products are quicker than batched ones
            result = grad(loss, has_aux=True)(*tree_map(lambda value: value[0], arguments))
            result = tree_map(lambda value: value[None], result)
        return result[0], result[1]

    def _losses(self, plan: StepPlan, weights: Tensors, state: dict[str, Tensors], batch: Tensors) -> torch.Tensor:
        inputs, arrays = batch["x"], weights | dict.fromkeys(self._masks, batch["mask"])
        with Lowered():
            if plan.own_loss is None:
                losses = row_losses(functional_call(self._training, arrays, (inputs,)), batch["y"], plan.loss)
            else:
                seen = forward(self._training, inputs, arrays)
                models = {name: forward(self._predicting, inputs, state[MODEL + name]) for name in plan.models}
                losses = own_losses(plan.own_loss, plan.loss, seen, inputs, batch["y"], weights, models, state["given"])
        weights.update((name, arrays[name]) for name in weights)  # a module may have assigned to a buffer
        return losses

    def check(self, plan: StepPlan, clients: int) -> None:
        """Raise unless a step of that many clients can be taken, and would stay right if it were traced."""
        if plan.own_loss and not plan.own_loss_identity:
            raise ValueError("its loss is a closure. Use a method of the algorithm, and pass its values as `given`.")
        weights = {name: torch.stack([value] * clients) for name, value in self.like.items()}
        device, before, results = weights[self.names[0]].device, self._python_state(), []
        for filler in (0, 1):
            with reproducible(0), warnings.catch_warnings():
                warnings.filterwarnings("error", "There is a performance drop")  # vmap would loop over the clients
                state = {"weights": weights, "given": {name: _made_up(clients, *more) for name, *more in plan.given}}
                state |= {MODEL + name: tree_map(_disturbed, weights) for name in plan.models}
                batch = {
                    "x": torch.rand(clients, 4, *plan.row_shape).index_fill(1, torch.tensor(3), filler),
                    "y": torch.tensor([[0.0], [1.0], [1.0], [filler]]).expand(clients, 4, plan.targets),
                    "mask": torch.tensor([[1.0, 1.0, 1.0, 0.0]] * clients),
                }
                results.append(self.gradients(plan, *tree_map(lambda value: value.to(device), (state, batch))))
        if self._python_state() != before:
            raise ValueError("it counts or draws numbers outside torch.")
        torch.testing.assert_close(*results, equal_nan=True, msg="the rows of a batch affect each other.")

    def _python_state(self) -> list[Any]:
        """Return what a forward pass might change out of a trace's sight."""
        attributes = [value for part in self._training.modules() for value in vars(part).values()]
        numbers = [value for value in attributes if isinstance(value, int | float)]
        draws = [value.bit_generator.state for value in attributes if isinstance(value, np.random.Generator)]
        return [numbers, draws, random.getstate(), [np.asarray(part).tolist() for part in np.random.get_state()]]


def _copy(module: nn.Module) -> nn.Module:
    module = copy.deepcopy(module)
    for part in module.modules():
        if isinstance(part, nn.RNNBase):  # on a GPU, it would gather the arrays passed in for cuDNN
            vars(part)["flatten_parameters"] = lambda: None
    return module


def _made_up(clients: int, shape: Any, dtype: Any) -> torch.Tensor:
    """Floats from 0 to 1, indices of 0, and flags that are set."""
    return torch.rand(clients, *shape).to(dtype)


def _disturbed(value: torch.Tensor) -> torch.Tensor:
    return value * (0.5 + torch.rand_like(value)) if value.is_floating_point() else value
