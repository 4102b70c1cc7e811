"""The family of the detectors without labels: one matrix and its biases."""

import numpy as np

from ..strategies.updates import Weights
from .network import Network


class Linear(Network):
    """It runs and exports as a network with no hidden layer. With no symmetry to break, it starts from zero."""

    name = "linear"

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        return {key: np.zeros_like(array) for key, array in super().initial_weights(rng).items()}
