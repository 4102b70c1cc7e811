"""Hands freed memory back to the system."""

import ctypes
import gc

import psutil

_BYTES_WORTH_TRIMMING = 550 << 20


def give_back_memory(collect: bool = False) -> None:
    """glibc keeps what was freed amid its heap, and after encoding that is a fifth of a worker's memory.

    Only a worker should `collect` its garbage first. A user's process may hold millions of objects to go through.
    """
    if psutil.Process().memory_info().rss > _BYTES_WORTH_TRIMMING:
        if collect:
            gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
