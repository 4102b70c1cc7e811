"""Server optimisers. Each turns the clients' mean change into the model's step, with Flower's formulas."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from .algorithm import Algorithm, Wrapper
from .rounds import Round, Step
from .sums import Total
from .updates import Weights, like, trainable

Moments = Mapping[str, NDArray[Any]]


class ServerOptimizer(Protocol):
    def step(self, change: NDArray[Any], moments: Moments, count: int) -> tuple[NDArray[Any], Moments]:
        """Return one array's step and its new moments. `moments` starts empty, and `count` at 1."""


@dataclass(frozen=True)
class Momentum:
    """A server optimiser with the formula of Flower's FedAvgM. Without momentum, it scales the mean change by `lr`."""

    lr: float = 1.0
    momentum: float = 0.9

    def step(self, change: NDArray[Any], moments: Moments, count: int) -> tuple[NDArray[Any], Moments]:
        velocity = self.momentum * moments.get("velocity", 0.0) + change
        return self.lr * velocity, {"velocity": velocity}


@dataclass(frozen=True)
class Adam:
    """A server optimiser with the formula of Flower's FedAdam, whose bias correction counts one round ahead."""

    lr: float = 0.1
    momentum: float = 0.9
    decay: float = 0.99
    tau: float = 1e-3

    def step(self, change: NDArray[Any], moments: Moments, count: int) -> tuple[NDArray[Any], Moments]:
        mean = self.momentum * moments.get("mean", 0.0) + (1 - self.momentum) * change
        square = self._square(moments.get("square", np.zeros((), change.dtype)), change**2)
        return self._rate(count) * mean / (np.sqrt(square) + self.tau), {"mean": mean, "square": square}

    def _square(self, old: NDArray[Any], new: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(self.decay * old + (1 - self.decay) * new)

    def _rate(self, count: int) -> float:
        return float(self.lr * (1 - self.decay ** (count + 1)) ** 0.5 / (1 - self.momentum ** (count + 1)))


@dataclass(frozen=True)
class Yogi(Adam):
    """A server optimiser with the formula of Flower's FedYogi."""

    lr: float = 0.01

    def _square(self, old: NDArray[Any], new: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(old - (1 - self.decay) * new * np.sign(old - new))

    def _rate(self, count: int) -> float:
        return self.lr


class Stepped(Wrapper):
    """Adds a server optimiser to `inner`: the change that `inner` would make serves as `optimizer`'s gradient."""

    needs_one_model = True

    def __init__(self, inner: Algorithm, optimizer: ServerOptimizer) -> None:
        super().__init__(inner)
        self.optimizer = optimizer

    def after(self, step: Step, own: Weights, round: Round, total: Total) -> tuple[Step, Weights]:
        weights, count = dict(step.weights or {}), int(own.get("count", 0)) + 1
        state: Weights = {"count": np.asarray(count)}
        for key in trainable(round.weights):
            current = round.weights[key]
            change = np.subtract(weights[key], current, dtype=np.result_type(current, np.float32))
            moments = {name.partition("/")[0]: old for name, old in own.items() if name.partition("/")[2] == key}
            moved, moments_after = self.optimizer.step(np.asarray(change), moments, count)
            weights[key] = like(current, current + moved)
            state |= {f"{name}/{key}": moment for name, moment in moments_after.items()}
        return replace(step, weights=weights), state


def stepped(algorithm: Algorithm, optimizer: ServerOptimizer | None) -> Algorithm:
    return algorithm if optimizer is None else Stepped(algorithm, optimizer)


class Smoothed(Wrapper):
    """Predicts with a running mean of the rounds' models, while clients go on training the latest one.

    Args:
        memory: The weight of the old mean in each round's new one.
    """

    needs_one_model = True

    def __init__(self, inner: Algorithm, memory: float) -> None:
        super().__init__(inner)
        self.memory = memory

    def after(self, step: Step, own: Weights, round: Round, total: Total) -> tuple[Step, Weights]:
        served = dict(step.served or step.weights or {})
        for key in trainable(served):
            served[key] = like(served[key], self.memory * own.get(key, served[key]) + (1 - self.memory) * served[key])
        return replace(step, served=served), served
