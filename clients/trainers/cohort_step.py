"""One training step of a whole cohort, as a function that changes fixed tensors in place and never waits for a GPU."""

import torch

from ..training import ADAM_BETAS, CLIP_EPSILON, EPSILON, RMSPROP_DECAY
from .cohort_network import MaskedNetwork, StepPlan
from .losses import Tensors


def take_step(network: MaskedNetwork, plan: StepPlan, state: dict[str, Tensors]) -> None:
    """Advance each client that has steps left. `state` holds a `CohortState`'s tensors, and this step's `batch`."""
    clients, weights = state["clients"], state["weights"]
    gradients, buffers = network.gradients(plan, state, state["batch"])
    active = clients["step"] < clients["steps"]
    moves = dict(zip(weights, (active[:, None] & ~clients["frozen"]).unbind(1), strict=True))
    clients["step"].add_(1)

    def update(kind: str, name: str, value: torch.Tensor) -> torch.Tensor:
        held = state[kind][name]
        held.copy_(torch.where(_spread(moves[name], held), value, held))
        return value

    if plan.pulls:
        for name, gradient in gradients.items():
            drift = weights[name] - state["anchor"][name]
            gradients[name] = gradient + _spread(clients["proximal_mu"], drift) * drift
    if plan.clips and gradients:
        squares = {name: value.square().reshape(len(value), -1).sum(1) for name, value in gradients.items()}
        length = sum(square.where(moves[name], 0) for name, square in squares.items()) ** 0.5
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
        update("weights", name, value)


def _spread(by_client: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return by_client.view(-1, *[1] * (like.ndim - 1))
