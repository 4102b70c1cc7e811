"""What both trainers share: the local settings, the batch order and the trainer's contract."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Arrays: TypeAlias = list[NDArray[Any]]
Rows: TypeAlias = Any  # a 2-D float32 NumPy array, or a SciPy CSR matrix when most entries are zero
Loss: TypeAlias = Literal["binary", "multiclass", "mse", "mae"]
Optimizer: TypeAlias = Literal["rmsprop", "adam", "sgd"]

# Keras's constants, since both works trained with it.
RMSPROP_DECAY = 0.9
ADAM_BETAS = (0.9, 0.999)
EPSILON = 1e-7

_MOST_INDICES_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class Training:
    """How a client trains in one round. The optimiser starts afresh each round."""

    loss: Loss = "binary"
    optimizer: Optimizer = "rmsprop"
    lr: float = 0.001
    epochs: int = 10
    batch_size: int = 100
    proximal_mu: float = 0.0
    """FedProx: the loss gains `mu / 2` times the squared distance from the round's starting weights."""
    clip_norm: float = 0.0
    """Longer gradients are scaled down to this length; 0 leaves them alone."""


class Trainer(Protocol):
    """Trains and runs one architecture. Weights go in and out as arrays in `state_dict` order."""

    def train(
        self, weights: Arrays, x: Rows, y: NDArray[Any], orders: Iterable[NDArray[Any]], training: Training, seed: int
    ) -> Arrays:
        """Take one step for each batch of `orders`, whose every row lists the rows of `x` for one epoch."""

    def predict(self, weights: Arrays, x: Rows) -> NDArray[np.float32]:
        """Return the raw outputs, one row for each row of `x`."""


def epoch_orders(rows: NDArray[Any], epochs: int, rng: np.random.Generator) -> Iterator[NDArray[np.int64]]:
    """Shuffle `rows` once for each epoch, in blocks of epochs that keep memory bounded."""
    at_once = max(1, _MOST_INDICES_AT_ONCE // max(1, len(rows)))
    for done in range(0, epochs, at_once):
        block = np.tile(rows.astype(np.int64, copy=False), (min(at_once, epochs - done), 1))
        yield rng.permuted(block, axis=1, out=block)


def dense(x: Rows) -> NDArray[np.float32]:
    return np.asarray(x if isinstance(x, np.ndarray) else x.toarray(), dtype=np.float32)
