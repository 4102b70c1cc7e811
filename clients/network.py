"""The fully connected ReLU network of both works."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from .training import Arrays

if TYPE_CHECKING:
    import torch

NARROWEST_HIDDEN = 64


def default_hidden(inputs: int) -> tuple[int, int]:
    """Two layers of half the input width, as in the paper, with a floor for narrow inputs."""
    width = max(inputs // 2, NARROWEST_HIDDEN)
    return width, width


def initial_weights(widths: Sequence[int], rng: np.random.Generator) -> Arrays:
    """Draw Glorot-uniform matrices and zero biases."""
    weights: Arrays = []
    for fan_in, fan_out in pairwise(widths):
        limit = (6 / (fan_in + fan_out)) ** 0.5
        weights += [rng.uniform(-limit, limit, (fan_out, fan_in)).astype(np.float32), np.zeros(fan_out, np.float32)]
    return weights


def weight_names(widths: Sequence[int]) -> list[str]:
    """Return the `state_dict` keys of `mlp(widths)`, without loading torch."""
    return [f"{2 * layer}.{part}" for layer in range(len(widths) - 1) for part in ("weight", "bias")]


def mlp(widths: Sequence[int]) -> "torch.nn.Sequential":
    """Build the network as a plain torch module. `widths` runs from the inputs to the outputs."""
    from torch import nn

    layers = [part for fan_in, fan_out in pairwise(widths) for part in (nn.Linear(fan_in, fan_out), nn.ReLU())]
    return nn.Sequential(*layers[:-1])
