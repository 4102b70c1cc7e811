"""The one place that picks a trainer. It loads torch only for a trainer that needs it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..network import mlp
from ..training import Trainer

TRAINERS = ("auto", "fused", "torch", "cohort")


def trainer_for(
    factory: Callable[[int, int], Any] | None, widths: Sequence[int], name: str, device: str, expected_steps: int
) -> Trainer:
    """Return a trainer of the module `factory(widths[0], widths[-1])`, or without a factory of `mlp(widths)`.

    Args:
        name: One of `TRAINERS`. "auto" is "fused" for a stack of linear layers and ReLUs on a CPU, and else "cohort".
        expected_steps: The optimiser's steps over all clients and rounds. Trainers round differently, so it must not
            depend on how the clients are shared out.
    """
    if name not in TRAINERS:
        raise ValueError(f"There is no trainer called {name!r}. Choose from {', '.join(TRAINERS)}.")
    may_fuse = name in ("auto", "fused") and device == "cpu"
    if may_fuse and not factory:
        from .fused import FusedTrainer

        return FusedTrainer(widths, partial(trainer_for, None, widths, "cohort", device, expected_steps))

    from .cohort import CohortTrainer
    from .compiled import CompiledTrainer
    from .stacks import linear_stack
    from .torch_trainer import TorchTrainer, reproducible

    with reproducible(0):
        module = factory(widths[0], widths[-1]) if factory else mlp(widths)
    if may_fuse and (stack := linear_stack(module)):
        from .fused import FusedTrainer

        general = partial(CompiledTrainer, module, expected_steps)
        return FusedTrainer(stack.widths, general, stack.flattens, list(module.state_dict()))
    if name == "fused":
        raise ValueError("The fused trainer needs a CPU, and takes only linear layers with ReLUs between them.")
    if name == "torch":
        return TorchTrainer(module, device)
    return CompiledTrainer(module, expected_steps) if device == "cpu" else CohortTrainer(module, device)
