"""What rebalancing can come to."""

from enum import IntEnum

NEIGHBOURS = 5


class Outcome(IntEnum):
    """What rebalancing came to on one client in one round."""

    AS_ASKED = 0
    ONE_CLASS = 1
    TOO_FEW = 2
    REFUSED = 3
    COLLAPSED = 4
    UNCHANGED = 5

    @property
    def description(self) -> str:
        return (
            "rebalanced as asked",
            "held one class, and trained on its rows as they are",
            "had too few rows of a class for the method, and used random oversampling",
            "had rows on which the method can generate nothing, and used random oversampling",
            "had a generator whose modes collapsed, and used random oversampling",
            "had a sampler that changed nothing, and trained on its rows as they are",
        )[self]


class ModeCollapseError(RuntimeError):
    """A generator's rows cover too little of the real ones."""
