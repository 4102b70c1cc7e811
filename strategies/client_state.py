"""A client cannot know whether its update was used, so it keeps its state by round, and is told which one counts."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from .updates import Weights

Versions: TypeAlias = dict[int, Weights]
"""A client's state after each of a few rounds."""

USED_ROUND, BEST_ROUND = "used-round", "best-round"
"""In a message's config: the client's last round that the server used, by now and by the time of its best model."""


def _latest(versions: Versions, limit: Any) -> int:
    return max((number for number in versions if number <= limit), default=0)


def state_that_counts(versions: Versions, config: Mapping[str, Any]) -> Weights:
    """A server that does not say is taken to have used every update."""
    return dict(versions.get(_latest(versions, config.get(USED_ROUND, np.inf)), {}))


def with_state(versions: Versions, state: Weights, config: Mapping[str, Any]) -> Versions:
    """Return the versions that the server may still ask for, with this round's `state` among them."""
    if not (state or versions):
        return {}
    needed = {_latest(versions, config.get(key, 0)) for key in (USED_ROUND, BEST_ROUND)}
    number = int(config.get("server-round", 1))
    kept = {each: versions[each] for each in sorted(needed & versions.keys())}
    return kept | {number: {key: np.asarray(array) for key, array in state.items()}}
