"""JAX on a bare process pool, with a client's whole local training as one compiled loop."""

from collections.abc import Callable
from functools import cache

import numpy as np
import work


def users_model() -> str:
    return (vars(work.settings()).get("model") or "").partition(":")[2]


def forward(weights: list, values: object) -> object:
    import jax
    import jax_networks

    if model := users_model():
        return getattr(jax_networks, model)(weights, values)
    for layer in range(0, len(weights), 2):
        values = (jax.nn.relu(values) if layer else values) @ weights[layer] + weights[layer + 1]
    return values


@cache
def trainer() -> Callable:
    import jax  # after the fork, so that each process sizes its thread pool to its one core
    import optax

    settings = work.settings()
    optimizer = {
        "rmsprop": optax.rmsprop(settings.lr, 0.9, 1e-7, eps_in_sqrt=False),
        "adam": optax.adam(settings.lr, eps=1e-7),
        "sgd": optax.sgd(settings.lr),
    }[settings.optimizer]
    if decay := vars(settings).get("weight_decay"):
        optimizer = optax.chain(optax.add_decayed_weights(decay), optimizer)
    if settings.clip_norm:
        optimizer = optax.chain(optax.clip_by_global_norm(settings.clip_norm), optimizer)
    loss_of = {
        "binary": optax.sigmoid_binary_cross_entropy,
        "mse": optax.squared_error,
        "mae": lambda outputs, targets: abs(outputs - targets),
    }[settings.loss]

    def loss(weights: list, values: jax.Array, targets: jax.Array) -> jax.Array:
        return loss_of(forward(weights, values), targets).mean()

    def local_training(weights: list, x: jax.Array, y: jax.Array, schedule: jax.Array, steps: int) -> list:
        def step(number: int, state: tuple) -> tuple:
            gradient = jax.grad(loss)(state[0], x[schedule[number]], y[schedule[number]])
            change, moments = optimizer.update(gradient, state[1], state[0])
            return optax.apply_updates(state[0], change), moments

        weights = [array.T for array in weights]
        return [array.T for array in jax.lax.fori_loop(0, steps, step, (weights, optimizer.init(weights)))[0]]

    return jax.jit(local_training)


@cache
def most_rows() -> int:
    return max(len(work.arrays(client)[1]) for client in range(work.settings().clients))


@cache
def on_device(client: int) -> list:
    """Pad every client to the largest, so that there is one shape to compile for."""
    import jax

    most = most_rows()
    return [jax.device_put(np.resize(array, (most, *array.shape[1:]))) for array in work.arrays(client)]


def schedule_of(client: int, most: int) -> tuple[np.ndarray, int]:
    """Return a round's batches, padded to those of a client with `most` rows, and how many of them count."""
    settings, rows = work.settings(), len(work.arrays(client)[1])
    size, epochs, rng = settings.batch_size, settings.local_epochs, np.random.default_rng()
    # Compiled shapes are fixed, so a short last batch is filled from the start of its epoch.
    batches = np.concatenate([np.resize(rng.permutation(rows), (-(-rows // size), size)) for _ in range(epochs)])
    schedule = np.zeros((epochs * -(-most // size), size), np.int32)
    schedule[: len(batches)] = batches
    return schedule, len(batches)


def train(start: work.Arrays, client: int) -> work.Arrays:
    x, y = on_device(client)
    return list(map(np.asarray, trainer()(start, x, y, *schedule_of(client, len(y)))))


@cache
def predictor() -> Callable:
    import jax

    return jax.jit(lambda weights, values: forward([array.T for array in weights], values))


def predict(weights: work.Arrays, part: int) -> np.ndarray:
    return np.asarray(predictor()(weights, np.array_split(work.arrays("test")[0], len(work.CORES))[part]))


if __name__ == "__main__":
    work.run_pool(train, predict if users_model() else None)
