"""One training step of a whole cohort, as a function that changes fixed tensors in place and never waits for a GPU."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.func import functional_call, grad, vmap

from ..training import ADAM_BETAS, CLIP_EPSILON, EPSILON, RMSPROP_DECAY, Loss, Optimizer, shuffled
from .cohort_table import Tensors, inputs_of
from .torch_trainer import loss_of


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
        self._module = copy.deepcopy(module).train()
        for parent in list(self._module.modules()):
            for name, part in list(parent.named_children()):
                if type(part) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
                    setattr(parent, name, MaskedBatchNorm(part))
        parts = self._module.named_modules()
        self._masks = [f"{name}.mask" for name, part in parts if isinstance(part, MaskedBatchNorm)]
        self.fewest_rows = 2 if self._masks else 1  # one row has no variance, so it counts twice
        self._buffers = {name for name, _ in self._module.named_buffers()}

    def gradients(
        self, loss: Loss, moving: Tensors, others: Tensors, inputs: torch.Tensor, y: torch.Tensor, mask: torch.Tensor
    ) -> tuple[Tensors, Tensors]:
        """Return the gradient for `moving`, and the buffers after the forward pass. Every tensor has clients first."""

        def of_client(moving: Tensors, others: Tensors, inputs: Any, y: Any, mask: Any) -> tuple[Any, Tensors]:
            buffers = {name: value.clone() for name, value in others.items() if name in self._buffers}
            state = others | moving | buffers | dict.fromkeys(self._masks, mask)
            each = loss_of(functional_call(self._module, state, (inputs,)), y, loss, "none").reshape(len(mask), -1)
            return (each.mean(1) * mask).sum() / mask.sum(), {name: state[name] for name in buffers}

        result: Any = vmap(grad(of_client, has_aux=True), randomness="different")(moving, others, inputs, y, mask)
        return result[0], result[1]


@dataclass(frozen=True)
class Plan:
    """All that decides which operations a step takes. Rates and lengths may differ by client, and are tensors."""

    loss: Loss
    optimizer: Optimizer
    batch_size: int
    pulls: bool
    clips: bool
    corrects: bool
    has_momentum: bool
    decays: bool
    moving: tuple[str, ...]
    frozen: frozenset[str]
    row_shape: tuple[int, ...]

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


def take_step(network: MaskedNetwork, plan: Plan, state: dict[str, Tensors]) -> None:
    """Advance each client that has steps left.

    `state` holds the `table`, the `clients`' numbers, the `batches` of the next steps, `weights` and the plan's kinds.
    """
    table, clients, weights = state["table"], state["clients"], state["weights"]
    now = clients["step"][:1] % state["batches"]["rows"].shape[1]
    rows, mask = (state["batches"][name].index_select(1, now)[:, 0] for name in ("rows", "mask"))
    moving = {name: weights[name] for name in plan.moving}
    others = {name: value for name, value in weights.items() if name not in moving}
    inputs = inputs_of(table, rows, plan.row_shape)
    gradients, buffers = network.gradients(plan.loss, moving, others, inputs, table["y"][rows], mask)
    active = clients["step"] < clients["steps"]
    clients["step"].add_(1)

    def update(kind: str, name: str, value: torch.Tensor) -> torch.Tensor:
        held = state[kind][name]
        held.copy_(torch.where(_spread(active, held), value, held))
        return value

    if plan.pulls:
        for name, value in moving.items():
            gradients[name] = gradients[name] + _spread(clients["proximal_mu"], value) * (value - state["anchor"][name])
    if plan.clips and gradients:
        length = (
            torch.stack([value.square().reshape(len(value), -1).sum(1) for value in gradients.values()]).sum(0).sqrt()
        )
        scale = (clients["clip_norm"] / (length + CLIP_EPSILON)).clamp(max=1)
        gradients = {name: _spread(scale, value) * value for name, value in gradients.items()}
    for name, gradient in gradients.items():
        if plan.corrects:
            update("total", name, state["total"][name] + gradient)
            gradient = gradient + state["correction"][name]
        if plan.decays:
            gradient = gradient + _spread(clients["weight_decay"], gradient) * weights[name]
        if plan.has_momentum:
            gradient = update("mean", name, gradient + _spread(clients["momentum"], gradient) * state["mean"][name])
        elif plan.optimizer == "rmsprop":
            square = update("square", name, gradient.square().lerp(state["square"][name], RMSPROP_DECAY))
            gradient = gradient / (square.sqrt() + EPSILON)
        elif plan.optimizer == "adam":
            mean = update("mean", name, gradient.lerp(state["mean"][name], ADAM_BETAS[0]))
            square = update("square", name, gradient.square().lerp(state["square"][name], ADAM_BETAS[1]))
            first, second = (_spread(1 - beta ** clients["step"].double(), mean).float() for beta in ADAM_BETAS)
            gradient = mean / first / ((square / second).sqrt() + EPSILON)
        update("weights", name, weights[name] - _spread(clients["lr"], gradient) * gradient)
    for name, value in buffers.items():
        if name not in plan.frozen:
            update("weights", name, value)


def draw_batches(rows: torch.Tensor, clients: Tensors, steps: torch.Tensor, size: int, fewest: int) -> Tensors:
    """Return the `rows` and `mask` of each client's batch at these steps, given all clients' `rows` in turn.

    A short batch is filled with its last row, which counts until `fewest` rows do. This stays out of `take_step`, since
    the compiler takes exponential time over a chain of hashes.
    """
    count, seed, offset = (clients[name][:, None, None] for name in ("count", "seed", "offset"))
    batches, slots = (count + size - 1) // size, torch.arange(max(size, fewest), device=rows.device)
    first = steps[:, None] % batches * size
    drawn = (count - first).clamp(max=size)
    order = shuffled(first + slots.minimum(drawn - 1), count, seed, steps[:, None] // batches)
    return {"rows": rows[offset + order], "mask": slots < drawn.clamp(min=fewest)}


def _spread(by_client: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return by_client.view(-1, *[1] * (like.ndim - 1))
