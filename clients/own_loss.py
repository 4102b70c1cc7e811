"""A loss of an algorithm's own, and what it sees of a batch. Importing this does not load torch."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Pass:
    """What one model makes of a batch."""

    outputs: "Tensor"
    """Its raw outputs, as (rows, outputs)."""
    _embeddings: "Tensor | None"

    @property
    def embeddings(self) -> "Tensor":
        """What enters the last `nn.Linear` that the model runs, as (rows, width)."""
        if self._embeddings is None:
            raise ValueError("A model's embeddings are the inputs of its last nn.Linear, but this one runs none.")
        return self._embeddings

    @property
    def logits(self) -> "Tensor":
        """A classifier's outputs with a column for each class, so that a single output `z` becomes `(0, z)`."""
        if self.outputs.shape[1] > 1:
            return self.outputs
        import torch

        return torch.cat([torch.zeros_like(self.outputs), self.outputs], 1)


@dataclass(frozen=True)
class Batch(Pass):
    """One step's rows as torch tensors, and what the model in training makes of them."""

    inputs: "Tensor"
    labels: "Tensor"
    """A class index for each row, or a regression's scaled values in the shape of `outputs`."""
    loss: "Tensor"
    """The task's usual loss for each row."""
    weights: Mapping[str, "Tensor"]
    """The model in training."""
    models: Mapping[str, Pass]
    """What each of the `models` given to `train` makes of these rows. They predict, and do not learn."""
    given: Mapping[str, "Tensor"]
    """The arrays `given` to `train`."""


@dataclass(frozen=True)
class OwnLoss:
    """A function from a `Batch` to a loss for each of its rows, and what it needs of one client."""

    function: Callable[[Batch], "Tensor"]
    models: Mapping[str, list[NDArray[Any]]] = field(default_factory=dict)
    given: Mapping[str, NDArray[Any]] = field(default_factory=dict)


def identity(function: Callable[..., Any]) -> Hashable | None:
    """Return what tells this function from others, or None if it may hold values that differ between clients.

    A traced step keeps the values that it saw first. An algorithm keeps nothing that changes, so it may be held.
    """
    held = []
    if isinstance(function, MethodType):
        held, function = [function.__self__], function.__func__
    if not isinstance(function, FunctionType) or function.__defaults__ or function.__kwdefaults__:
        return None
    held += [cell.cell_contents for cell in function.__closure__ or ()]
    if not all(hasattr(each, "client_step") for each in held):
        return None
    return (function.__code__, id(function.__globals__), *map(id, held))
