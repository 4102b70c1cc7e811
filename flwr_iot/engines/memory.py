"""Hands freed memory back to the system."""

import ctypes
import gc

import psutil

_BYTES_WORTH_TRIMMING = 550 << 20


def give_back_memory() -> None:
    """glibc keeps what was freed amid its heap, and after encoding that is a fifth of a worker's memory."""
    if psutil.Process().memory_info().rss > _BYTES_WORTH_TRIMMING:
        gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
