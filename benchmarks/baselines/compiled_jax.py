"""JAX on a bare process pool, with a client's whole local training as one compiled loop."""

from collections.abc import Callable
from functools import cache

import numpy as np
import work


@cache
def compiled() -> Callable:
    import jax  # after the fork, so that each process sizes its thread pool to its one core
    import optax

    settings = work.settings()
    optimizer = {
        "rmsprop": optax.rmsprop(settings.lr, 0.9, 1e-7, eps_in_sqrt=False),
        "adam": optax.adam(settings.lr, eps=1e-7),
        "sgd": optax.sgd(settings.lr),
    }[settings.optimizer]
    loss_of = optax.sigmoid_binary_cross_entropy if settings.loss == "binary" else optax.squared_error

    def loss(weights: list, values: jax.Array, targets: jax.Array) -> jax.Array:
        for layer in range(0, len(weights), 2):
            values = (jax.nn.relu(values) if layer else values) @ weights[layer] + weights[layer + 1]
        return loss_of(values, targets).mean()

    def local_training(weights: list, x: jax.Array, y: jax.Array, schedule: jax.Array, steps: int) -> list:
        def step(number: int, state: tuple) -> tuple:
            change, moments = optimizer.update(
                jax.grad(loss)(state[0], x[schedule[number]], y[schedule[number]]), state[1]
            )
            return optax.apply_updates(state[0], change), moments

        weights = [array.T for array in weights]
        return [array.T for array in jax.lax.fori_loop(0, steps, step, (weights, optimizer.init(weights)))[0]]

    return jax.jit(local_training)


@cache
def on_device(client: int) -> list:
    """Pad every client to the largest, so that there is one shape to compile for."""
    import jax

    most = max(len(work.arrays(other)[1]) for other in range(work.settings().clients))
    return [jax.device_put(np.pad(array, ((0, most - len(array)), (0, 0)))) for array in work.arrays(client)]


def train(start: work.Arrays, client: int) -> work.Arrays:
    settings, (x, y), rows = work.settings(), on_device(client), len(work.arrays(client)[1])
    size, epochs, rng = settings.batch_size, settings.local_epochs, np.random.default_rng()
    # Compiled shapes are fixed, so a short last batch is filled from the start of its epoch.
    batches = np.concatenate([np.resize(rng.permutation(rows), (-(-rows // size), size)) for _ in range(epochs)])
    schedule = np.zeros((epochs * -(-len(y) // size), size), np.int32)
    schedule[: len(batches)] = batches
    return list(map(np.asarray, compiled()(start, x, y, schedule, len(batches))))


if __name__ == "__main__":
    work.run_pool(train)
