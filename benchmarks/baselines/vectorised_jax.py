"""JAX on one GPU: the compiled local training, vectorised over all clients, with their mean in the same program."""

import compiled_jax
import jax
import numpy as np
import work


@jax.jit
def one_round(weights: list, shares: jax.Array, test: jax.Array, *clients: jax.Array) -> tuple:
    trained = jax.vmap(compiled_jax.trainer(), (None, 0, 0, 0, 0))(weights, *clients)
    weights = [jax.numpy.tensordot(shares, stack, 1) for stack in trained]
    return weights, compiled_jax.forward([array.T for array in weights], test)


if __name__ == "__main__":
    jax.config.update("jax_default_matmul_precision", "highest")
    settings, board, weights = work.settings(), work.Scoreboard(), work.arrays("start")
    everyone, test = range(settings.clients), jax.device_put(work.arrays("test")[0])
    x, y = map(jax.numpy.stack, zip(*map(compiled_jax.on_device, everyone), strict=True))
    shares = np.float32(settings.rows) / sum(settings.rows)
    for _ in range(settings.rounds):
        batches = zip(*(compiled_jax.schedule_of(client, y.shape[1]) for client in everyone), strict=True)
        weights, outputs = one_round(weights, shares, test, x, y, *map(np.array, batches))
        board.add_outputs(np.asarray(outputs))
    board.report()
