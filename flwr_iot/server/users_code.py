"""Runs a step of a user's algorithm on the server."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from ..device.federation import Federation
from ..errors import RunFailedError
from ..seeds import seed_globals


@contextmanager
def users_code(federation: Federation, step: str, number: int) -> Iterator[None]:
    """Seed the global generators for a user's algorithm, and name it if it fails."""
    method = federation.method
    if method.source is None:
        yield
        return
    seed_globals(federation.seed, step, number)
    try:
        yield
    except RunFailedError:
        raise
    except Exception:
        raise RunFailedError(f"{method.strategy} failed in {step}: {traceback.format_exc()}") from None
