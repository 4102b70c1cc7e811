"""BLAS gives other bits on another number of threads, so sums that must be the same everywhere use one."""

from functools import cache
from typing import Any


@cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def one_thread() -> Any:
    return _thread_pools().limit(limits=1)
