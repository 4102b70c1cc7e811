"""A device's rows as a node keeps them between messages. Loading them needs no library that reads tables."""

from dataclasses import dataclass, replace

from .. import plugins
from ..algorithms.catalogue import Method
from ..device.cohort import Cohort
from ..device.encoded import Encoded
from ..device.federation import Federation


@dataclass(frozen=True)
class Prepared:
    federation: Federation
    rows: Encoded
    blueprint: str
    """As JSON, with the device's own scale in the place of the fleet's."""
    step: float
    """The usual seconds between two of its rows, or 0."""

    def cohort(self) -> Cohort:
        return Cohort(replace(self.federation, method=with_users_code(self.federation.method)), self.rows)


def with_users_code(method: Method) -> Method:
    """A user's algorithm travels, and is kept, by its name alone."""
    return replace(method, source=plugins.load(method.strategy)) if ":" in method.strategy else method
