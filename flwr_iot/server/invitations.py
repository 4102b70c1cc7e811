"""Decides which clients a round asks."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ..algorithms.catalogue import asked_a_round
from ..device.federation import Federation
from ..errors import RunFailedError
from ..seeds import generator
from ..strategies import Choice
from ..strategies.algorithm import overrides
from ..strategies.privacy import SystemRandom
from ..strategies.server_half import ServerHalf
from .users_code import users_code


def invite(federation: Federation, half: ServerHalf, number: int, now: float, busy: Collection[int] = ()) -> list[int]:
    """Return clients that are online, in order. With those that are `busy`, they make up the round's fraction."""
    available = federation.faults.online(now)
    available = [client for client in available if client not in busy] if busy else available
    wanted = min(len(available), asked_a_round(federation.schedule.fraction, len(federation.active)) - len(busy))
    if wanted <= 0:
        return []
    if overrides(half.algorithm, "choose_clients"):
        choice = Choice(
            number, half.state or {}, available, wanted, generator(federation.seed, "choose_clients", number)
        )
        with users_code(federation, "choose_clients", number):
            if (chosen := half.algorithm.choose_clients(choice)) is not None:
                return _checked(list(chosen), available)
    if federation.schedule.fraction == 1:
        return available
    rng: Any = generator(federation.seed, "invite", number) if federation.method.privacy.seeded else SystemRandom()
    draws, chance = rng.random(len(available)), half.algorithm.chance
    # A privacy budget assumes independent draws, and not a fixed number of clients.
    places = np.sort(np.argsort(draws)[:wanted]) if chance is None else np.flatnonzero(draws < chance)
    return [available[place] for place in places]


def _checked(chosen: list[int], available: Sequence[int]) -> list[int]:
    if strays := set(chosen).difference(available):
        raise RunFailedError(f"The method chose client {strays.pop()}, which is not in choice.available.")
    return sorted(set(map(int, chosen)))
