"""What the trainers share: the local settings, their contract and the batch order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .own_loss import OwnLoss

Arrays: TypeAlias = list[NDArray[Any]]
Rows: TypeAlias = Any  # a 2-D float32 NumPy array, or a SciPy CSR matrix when most entries are zero
Loss: TypeAlias = Literal["binary", "multiclass", "mse", "mae"]
Optimizer: TypeAlias = Literal["rmsprop", "adam", "sgd"]

# Keras's constants, since both works trained with it.
RMSPROP_DECAY = 0.9
ADAM_BETAS = (0.9, 0.999)
EPSILON = 1e-7
CLIP_EPSILON = 1e-6  # torch's, added to the gradient's length

SHUFFLE_TURNS = 12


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
    momentum: float = 0.0
    """Of SGD, as in torch: a step is the gradient plus this share of the step before."""
    weight_decay: float = 0.0
    """As in torch: the optimiser adds this multiple of the weights to the gradient that it is given."""

    def __post_init__(self) -> None:
        if self.momentum and self.optimizer != "sgd":
            raise ValueError(f"Momentum works only with sgd, but the optimiser is {self.optimizer}.")
        if self.epochs < 0 or self.lr < 0:
            raise ValueError(f"Epochs and the rate cannot be negative, but they are {self.epochs} and {self.lr}.")


@dataclass(frozen=True)
class TrainRequest:
    """One client's local training. No trainer modifies any of its arrays."""

    weights: Arrays
    """In `state_dict` order."""
    x: Rows
    """Usually the whole table, shared by all clients. The torch and cohort trainers also take an array of more
    dimensions, or any object with a `shape` whose `x[rows]` is an array."""
    y: NDArray[Any]
    """One target for each row of `x`."""
    rows: NDArray[Any]
    """The rows of one epoch, which may repeat."""
    training: Training
    seed: int
    """From 0 to 2**63 - 1. Decides the batch order, which is the same in every trainer, and torch's own draws."""
    correction: Arrays | None = None
    """Added to every step's gradient, after clipping. Entries for buffers and frozen arrays are ignored."""
    anchor: Arrays | None = None
    """Where `training.proximal_mu` pulls to, by default `weights`."""
    frozen: frozenset[int] = frozenset()
    """The indices of arrays that do not move. Their gradient counts as zero."""
    own_loss: OwnLoss | None = None
    """Takes the place of `training.loss`."""

    @property
    def steps(self) -> int:
        return self.training.epochs * -(-len(self.rows) // self.training.batch_size)


@dataclass(frozen=True)
class Trained:
    weights: Arrays
    mean_gradient: Arrays | None = None
    """Only with a correction: the mean over steps of the clipped gradient, before the correction. Zero for buffers."""


class Trainer(Protocol):
    """Trains and runs one architecture."""

    at_once: int
    """How many requests it would like in one call."""
    names: list[str]
    """Of the arrays, in the order in which it takes them."""

    def train(self, requests: Sequence[TrainRequest]) -> list[Trained]:
        """Return one result for each request, in their order."""

    def predict(self, weights: Arrays, x: Rows, rows: NDArray[Any] | None = None) -> NDArray[np.float32]:
        """Return the raw outputs of `x[rows]`, or of all of `x`."""

    def embeddings(self, weights: Arrays, x: Rows, rows: NDArray[Any]) -> NDArray[np.float32]:
        """Return what enters the last linear layer for `x[rows]`."""


def shuffled(position: Any, count: Any, seed: Any, epoch: Any) -> Any:
    """Return which of `count` rows comes at `position` in an epoch, by the swap-or-not shuffle.

    It needs no state and only arithmetic that fits int64, so the same code runs on NumPy arrays, on torch tensors and
    in numba.
    """
    key = epoch_key(seed, epoch)
    for turn in range(SHUFFLE_TURNS):
        position = swapped(position, count, key, turn)
    return position


def batches(step: Any, slot: Any, count: Any, seed: Any, size: int, fewest: int) -> tuple[Any, Any]:
    """Return which of `count` rows fills each `slot` of the batch at each `step`, and whether it counts.

    A short batch is filled with its last row, which counts until `fewest` rows do. This runs on NumPy and on torch.
    """
    an_epoch = (count + size - 1) // size
    first = step % an_epoch * size
    drawn = (count - first).clip(max=size)
    return shuffled(first + slot.clip(max=drawn - 1), count, seed, step // an_epoch), slot < drawn.clip(min=fewest)


def epoch_key(seed: Any, epoch: Any) -> Any:
    return hashed(hashed(hashed(seed >> 32) ^ seed & 0xFFFFFFFF) ^ epoch)


def swapped(position: Any, count: Any, key: Any, turn: int) -> Any:
    """Take one turn of the shuffle: a random pivot pairs the positions up, and a hash says which pairs swap."""
    pivot = hashed(key ^ (turn + 1) * 0x9E3779B)
    partner = (pivot * count >> 32) - position
    partner = partner + (partner >> 63 & count)
    swap = -(hashed((pivot ^ abs(partner - position)) & 0xFFFFFFFF) & 1)
    return position ^ (position ^ partner) & swap


def hashed(word: Any) -> Any:
    """Scramble 32 bits."""
    word = (word ^ word >> 16) * 0x45D9F3B & 0xFFFFFFFF
    word = (word ^ word >> 16) * 0x45D9F3B & 0xFFFFFFFF
    return word ^ word >> 16


def existing_rows(x: Rows, rows: NDArray[Any] | None) -> NDArray[np.int64]:
    """Check `rows`, which compiled code and GPUs do not. None stands for all of them."""
    if rows is None:
        return np.arange(x.shape[0], dtype=np.int64)
    rows = np.ascontiguousarray(rows, np.int64)
    if len(rows) and rows.view(np.uint64).max() >= x.shape[0]:  # unsigned, so that a negative row is too large
        raise IndexError(f"A row index is outside the table, which has {x.shape[0]:,} rows.")
    return rows


def dense(x: Rows) -> NDArray[np.float32]:
    return np.asarray(x if isinstance(x, np.ndarray) else x.toarray(), dtype=np.float32)


def mean_outputs(trainer: Trainer, models: Sequence[Arrays], x: Rows, rows: NDArray[Any]) -> NDArray[np.float32]:
    return np.asarray(sum(trainer.predict(model, x, rows) for model in models) / len(models), np.float32)
