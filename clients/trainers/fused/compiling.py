"""Compiles the kernels, and keeps them in numba's cache wherever that works."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from filelock import FileLock
from numba import njit
from numba.core.event import Listener, install_listener
from numba.core.runtime import rtsys
from numba.extending import register_jitable

from .simd import LANES

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}, "_nrt": False, "no_cfunc_wrapper": True}

Function = TypeVar("Function", bound=Callable[..., Any])


def inner(function: Function) -> Function:
    """Mark a function that only compiled code calls."""
    return cast(Function, register_jitable(**_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """Mark one that is copied into each caller, so that constant arguments take their branches out of its loops."""
    return cast(Function, register_jitable(forceinline=True, **_OPTIONS)(function))


def compiled(function: Callable[..., Any], signature: Any, announce: Callable[[], None]) -> Any:
    """Load `function` from the cache, or `announce` that it must be compiled and do so while other processes wait."""
    # numba notices edits to the function's own file alone, but names its cache files after the function.
    function.__qualname__ = f"{function.__name__}_{_sources():08x}"
    with install_listener("numba:compile", _Announcer(announce)):
        try:
            kernel = njit(cache=True, nogil=True, **_OPTIONS)(function)
            with FileLock(Path(kernel.stats.cache_path, "compiling.lock")):
                with suppress(Exception):  # a damaged cache file can raise nearly anything
                    _load_or_compile(kernel, signature)
                if not kernel.signatures:
                    kernel.recompile()  # empties the cache
                    kernel.compile(signature)
        except (RuntimeError, OSError):  # no folder can be written
            kernel = njit(signature, nogil=True, **_OPTIONS)(function)
    kernel.disable_compile()  # so that writable arrays pass as read-only ones
    return kernel


def _load_or_compile(kernel: Any, signature: Any) -> None:
    """numba's own way to its cache first imports all that it can compile, which takes ten times as long."""
    with suppress(AttributeError):  # there is nothing in the cache, or these private names have moved
        rtsys.initialize(kernel.targetctx)
        kernel.add_overload(kernel._cache._load_overload(signature, kernel.targetctx))
    kernel.compile(signature)


def _sources() -> int:
    here = Path(__file__).parent
    files = [*sorted(here.glob("*.py")), here.parents[1] / "training.py"]
    return zlib.crc32(b"".join(file.read_bytes() for file in files), LANES)


class _Announcer(Listener):  # type: ignore[misc]
    def __init__(self, announce: Callable[[], None]) -> None:
        self._announce = announce

    def on_start(self, event: Any) -> None:
        self._announce()

    def on_end(self, event: Any) -> None:
        pass
