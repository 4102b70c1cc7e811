"""Every random draw comes from the run's seed and the draw's place, never from what was drawn before."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def generator(seed: int, purpose: str, *place: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *place)))


def seed_globals(seed: int, purpose: str, *place: int) -> None:
    """Seed the global generators, which Flower's strategies and mods draw from."""
    key = repr((seed, purpose, place))
    random.seed(key)
    np.random.seed(zlib.crc32(key.encode()))


@contextmanager
def globals_restored() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
