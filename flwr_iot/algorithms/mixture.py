"""Several networks that predict as one model, held as one set of arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..strategies.updates import Weights

ROWS, LOCAL = "fusion.rows", "local."


def mixture(models: list[Weights]) -> Weights:
    """Return the model whose outputs are the mean of theirs."""
    if len(models) == 1:
        return models[0]
    return {ROWS: np.ones(len(models))} | {LOCAL + key: np.stack([each[key] for each in models]) for key in models[0]}


def local_models(served: Weights) -> list[list[NDArray[Any]]]:
    """Return the models within a mixture; none for ordinary weights."""
    stacks = [array for key, array in served.items() if key.startswith(LOCAL)]
    return [[np.asarray(stack[client]) for stack in stacks] for client in range(len(served.get(ROWS, ())))]
