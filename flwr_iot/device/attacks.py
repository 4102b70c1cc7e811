"""What an attacker sends in place of the update that it trained. None of this knows of any defence."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..strategies.changes import Received, Vector

_REVERSED, _LOUDER, _FALSE_ROWS = -5.0, 10.0, 100
_ALIE_DEVIATIONS = 1.5


def _sending(update: Received, floats: Vector) -> Received:
    change = update.change.copy()
    change[: update.layout.floats] = floats[: update.layout.floats]
    return replace(update, vector=change, sent=None, batch=None, sent_length=None, factor=1.0, score=())


def _noise(update: Received, rng: np.random.Generator) -> Received:
    size = update.layout.floats
    return _sending(update, rng.standard_normal(size) * _LOUDER * update.length / size**0.5)


ALONE: dict[str, Callable[[Received, np.random.Generator], Received]] = {
    "reverse": lambda update, _: _sending(update, _REVERSED * update.change),
    "noise": _noise,
    "scale": lambda update, _: replace(_sending(update, _LOUDER * update.change), rows=_FALSE_ROWS * update.rows),
}

# The attackers pool their honest updates, and all send one vector made of them.
TOGETHER: dict[str, Callable[[Vector], Vector]] = {
    # A little is enough (Baruch et al., 2019): a shift that hides within the honest spread.
    "alie": lambda honest: honest.mean(axis=0) - _ALIE_DEVIATIONS * honest.std(axis=0),
    # Inner-product manipulation (Xie et al., 2020): the mean, turned against itself.
    "ipm": lambda honest: _REVERSED * honest.mean(axis=0),
}


def colluding(attack: str, updates: list[Received]) -> list[Received]:
    if not updates:
        return []
    updates = sorted(updates, key=lambda update: update.client)
    with np.errstate(all="ignore"):
        crafted = TOGETHER[attack](np.stack([update.change for update in updates]))
    return [_sending(update, crafted) for update in updates]
