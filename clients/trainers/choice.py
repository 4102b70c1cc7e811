"""The one place that picks a trainer."""

from collections.abc import Callable, Sequence
from typing import Any

from ..network import mlp
from ..training import Trainer

TRAINERS = ("auto", "fused", "torch", "cohort")


def trainer_for(
    factory: Callable[[int, int], Any] | None, widths: Sequence[int], name: str, device: str, expected_steps: int
) -> Trainer:
    """Return a trainer of the module `factory(widths[0], widths[-1])`, or without a factory of `mlp(widths)`.

    Args:
        name: One of `TRAINERS`.
        expected_steps: The optimiser's steps over all clients and rounds. Trainers round differently, so it must not
            depend on how the clients are shared out.
    """
    if name not in TRAINERS:
        raise ValueError(f"There is no trainer called {name!r}. Choose from {', '.join(TRAINERS)}.")
    if name == "fused" and (factory or device != "cpu"):
        raise ValueError("The fused trainer runs the built-in network alone, and only on the CPU.")
    if name in ("auto", "fused") and not factory and device == "cpu":
        from .fused import FusedTrainer

        return FusedTrainer(widths)

    from .cohort import CohortTrainer
    from .torch_trainer import TorchTrainer, reproducible

    with reproducible(0):
        module = factory(widths[0], widths[-1]) if factory else mlp(widths)
    together = name == "cohort" or (name == "auto" and device != "cpu")
    return CohortTrainer(module, device) if together else TorchTrainer(module, device)
