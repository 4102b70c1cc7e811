"""The networks of `examples/windowed.py` in JAX. Their weights come in torch's order, each one transposed."""

import jax
import jax.numpy as jnp


def convolution(weights: list, windows: jax.Array) -> jax.Array:
    """It is written as a product, which JAX runs faster on a CPU than its own convolution."""
    kernel, bias, hidden, hidden_bias, head, head_bias = weights
    starts = windows.shape[1] - len(kernel) + 1
    taps = jnp.concatenate([windows[:, first : first + starts] for first in range(len(kernel))], 2)
    patterns = jax.nn.relu(taps @ kernel.reshape(-1, len(bias)) + bias)
    summary = jnp.concatenate([patterns.mean(1), patterns[:, -1]], 1)
    return jax.nn.relu(summary @ hidden + hidden_bias) @ head + head_bias


def lstm(weights: list, windows: jax.Array) -> jax.Array:
    of_input, of_hidden, input_bias, hidden_bias, head, head_bias = weights

    def step(state: tuple, from_input: jax.Array) -> tuple:
        add, keep, new, show = jnp.split(from_input + state[0] @ of_hidden, 4, 1)
        cell = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(add) * jnp.tanh(new)
        return (jax.nn.sigmoid(show) * jnp.tanh(cell), cell), None

    zeros, from_inputs = jnp.zeros((len(windows), len(of_hidden))), windows @ of_input + (input_bias + hidden_bias)
    return jax.lax.scan(step, (zeros, zeros), from_inputs.swapaxes(0, 1))[0][0] @ head + head_bias


def gru(weights: list, windows: jax.Array) -> jax.Array:
    of_input, of_hidden, input_bias, hidden_bias, head, head_bias = weights

    def step(hidden: jax.Array, from_input: jax.Array) -> tuple:
        reset, keep, new = jnp.split(from_input, 3, 1)
        hidden_reset, hidden_keep, hidden_new = jnp.split(hidden @ of_hidden + hidden_bias, 3, 1)
        new = jnp.tanh(new + jax.nn.sigmoid(reset + hidden_reset) * hidden_new)
        return new + jax.nn.sigmoid(keep + hidden_keep) * (hidden - new), None

    zeros, from_inputs = jnp.zeros((len(windows), len(of_hidden))), windows @ of_input + input_bias
    return jax.lax.scan(step, zeros, from_inputs.swapaxes(0, 1))[0] @ head + head_bias
