"""The few values that come with every message of a run."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from flwr.app import ConfigRecord, RecordDict

PLAN_LOST = "it does not have the run's plan"
"""A node's error, on which the server sends the plan again."""

_KEY = "ticket"


@dataclass(frozen=True)
class Ticket:
    run: str
    """Stays the same when a run is resumed, which Flower's own id does not."""
    folder: str
    """The name of the server's folder, which the device's own takes too."""
    origin: str
    """Tells that folder from others of the same name."""
    digest: str
    client: int
    plan: str = ""
    """The plan that has that `digest`, for a node that may not have it yet."""

    def added_to(self, content: RecordDict) -> RecordDict:
        return RecordDict({**content, _KEY: ConfigRecord(asdict(self))})

    @classmethod
    def taken_from(cls, content: RecordDict) -> Self:
        values: Any = content.pop(_KEY)
        return cls(**values)
