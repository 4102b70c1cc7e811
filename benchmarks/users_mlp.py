"""The built-in network of `--hidden 64,64`, as a user would pass it to `--model`."""

from torch import nn


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))
