"""Compiles the loops that NumPy cannot do at once."""

from collections.abc import Callable
from functools import cache
from typing import Any


@cache
def kernel(loop: Callable[..., None], *arrays: str) -> Any:
    """Each of `arrays` is a type and its axes, such as `float64[:,:]`, with a `!` in front if `loop` writes to it.

    A last axis of `::1` asks for a C-ordered array, which is quicker to go through.
    """
    from numba import types

    from ..clients.trainers.fused.compiling import compiled

    def array_type(text: str) -> Any:
        name, _, axes = text.lstrip("!").partition("[")
        layout = "C" if axes.endswith("::1]") else "A"
        return types.Array(getattr(types, name), axes.count(",") + 1, layout, readonly=text[0] != "!")

    return compiled(loop, tuple(map(array_type, arrays)), lambda: None)
