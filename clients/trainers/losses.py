"""A batch's loss in torch: the task's, or an algorithm's own."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from ..own_loss import Batch, Pass
from ..training import Loss

Tensors = dict[str, Tensor]

_LOSSES: dict[str, Callable[..., Tensor]] = {
    "binary": functional.binary_cross_entropy_with_logits,
    "multiclass": functional.cross_entropy,
    "mse": functional.mse_loss,
    "mae": functional.l1_loss,
}


def loss_of(outputs: Tensor, targets: Tensor, loss: Loss, reduction: str = "mean") -> Tensor:
    targets = targets.long().flatten() if loss == "multiclass" else targets.view_as(outputs)
    return _LOSSES[loss](outputs, targets, reduction=reduction)


def row_losses(outputs: Tensor, targets: Tensor, loss: Loss) -> Tensor:
    return loss_of(outputs, targets, loss, "none").reshape(len(targets), -1).mean(1)


def forward(module: nn.Module, inputs: Tensor, state: Tensors | None = None) -> Pass:
    """Run `module`, with `state` in place of its own arrays if that is given."""
    entered: list[Tensor] = []

    def note(_layer: nn.Module, arguments: tuple[Any, ...]) -> None:
        entered.extend(arguments[:1])

    hooks = [part.register_forward_pre_hook(note) for part in module.modules() if isinstance(part, nn.Linear)]
    try:
        outputs = functional_call(module, state, (inputs,)) if state else module(inputs)
    finally:
        for hook in hooks:
            hook.remove()
    return Pass(outputs.reshape(len(inputs), -1), entered[-1].reshape(len(inputs), -1) if entered else None)


def own_losses(
    function: Callable[[Batch], Tensor], loss: Loss, seen: Pass, inputs: Tensor, targets: Tensor, weights: Tensors,
    models: Mapping[str, Pass], given: Tensors,
) -> Tensor:  # fmt: skip
    """Return what an algorithm's function makes of each row. One number for the batch stands for all its rows."""
    labels = targets.long().flatten() if loss in ("binary", "multiclass") else targets.view_as(seen.outputs)
    usual = row_losses(seen.outputs, targets, loss)
    losses = function(
        Batch(**vars(seen), inputs=inputs, labels=labels, loss=usual, weights=weights, models=models, given=given)
    )
    if not torch.is_tensor(losses) or losses.shape not in ((), usual.shape):
        found = f"the shape {tuple(losses.shape)}" if torch.is_tensor(losses) else type(losses).__name__
        raise ValueError(f"A loss must return a tensor with one number for each of {len(inputs)} rows, not {found}.")
    return losses.expand_as(usual)
