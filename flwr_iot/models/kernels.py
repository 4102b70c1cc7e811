"""Compiles the loops that go along a device's rows."""

from collections.abc import Callable
from functools import cache
from typing import Any


@cache
def kernel(loop: Callable[..., None], *arrays: str) -> Any:
    """Each of `arrays` is a type and its axes, such as `float64[:,:]`, with a `!` in front if `loop` writes to it."""
    from numba import types

    from ..clients.trainers.fused.compiling import compiled

    signature = tuple(
        types.Array(getattr(types, each.lstrip("!").partition("[")[0]), each.count(":"), "A", readonly=each[0] != "!")
        for each in arrays
    )
    return compiled(loop, signature, lambda: None)
