"""Server optimisers. Each turns the clients' mean change into the model's step, with Flower's formulas."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Moments = Mapping[str, NDArray[Any]]


class ServerOptimizer(Protocol):
    def step(self, change: NDArray[Any], moments: Moments, count: int) -> tuple[NDArray[Any], Moments]:
        """Return one array's step and its new moments. `moments` starts empty, and `count` at 1."""


@dataclass(frozen=True)
class Momentum:
    """Flower's FedAvgM. With no momentum, it scales the mean change by `lr`."""

    lr: float = 1.0
    momentum: float = 0.9

    def step(self, change: NDArray[Any], moments: Moments, count: int) -> tuple[NDArray[Any], Moments]:
        velocity = self.momentum * moments.get("velocity", 0.0) + change
        return self.lr * velocity, {"velocity": velocity}


@dataclass(frozen=True)
class Adam:
    """Flower's FedAdam, whose bias correction counts one round ahead."""

    lr: float = 0.1
    momentum: float = 0.9
    decay: float = 0.99
    tau: float = 1e-3

    def step(self, change: NDArray[Any], moments: Moments, count: int) -> tuple[NDArray[Any], Moments]:
        mean = self.momentum * moments.get("mean", 0.0) + (1 - self.momentum) * change
        square = self._square(moments.get("square", np.zeros(())), change**2)
        return self._rate(count) * mean / (np.sqrt(square) + self.tau), {"mean": mean, "square": square}

    def _square(self, old: NDArray[Any], new: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(self.decay * old + (1 - self.decay) * new)

    def _rate(self, count: int) -> float:
        return float(self.lr * (1 - self.decay ** (count + 1)) ** 0.5 / (1 - self.momentum ** (count + 1)))


@dataclass(frozen=True)
class Yogi(Adam):
    """Flower's FedYogi."""

    lr: float = 0.01

    def _square(self, old: NDArray[Any], new: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(old - (1 - self.decay) * new * np.sign(old - new))

    def _rate(self, count: int) -> float:
        return self.lr
