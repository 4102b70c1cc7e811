"""Shares clients out among workers, so that all cores are busy until a round ends."""

import heapq
from collections.abc import Mapping

LAST_TOGETHER = 4
_MANY_EACH = 32
_MISJUDGED, _COST_OF_THREADS = 1.01, 1500  # the second is in trained rows, like the loads


def balance(loads: Mapping[int, float], workers: int) -> list[list[int]]:
    """Give each client, heaviest first, to the worker with the least load so far."""
    shares: list[list[int]] = [[] for _ in range(workers)]
    heap = [(0.0, worker) for worker in range(workers)]
    for client in sorted(loads, key=lambda client: -loads[client]):
        load, worker = heap[0]
        heapq.heapreplace(heap, (load + loads[client], worker))
        shares[worker].append(client)
    return shares


def ends_sooner_together(shares: list[list[int]], loads: Mapping[int, float]) -> bool:
    """Tell whether each worker should train its `LAST_TOGETHER` clients on threads, which the system then spreads.

    Five equal clients on two cores take the time of 2.5 that way, and not of 3. But a large client is held up by the
    others, and ends late by about its lead over the smallest of those that are left with a core each.
    """
    if not len(shares) < sum(map(len, shares)) <= _MANY_EACH * len(shares):
        return False
    totals = [sum(loads[client] for client in share) for share in shares]
    last = sorted((loads[client] for share in shares for client in share[-LAST_TOGETHER:]), reverse=True)
    lead = last[0] - last[: len(shares)][-1]
    return _MISJUDGED * max(totals) > sum(totals) / len(totals) + lead + _COST_OF_THREADS
