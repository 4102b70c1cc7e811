"""A device's rows as a node keeps them between messages. Loading them needs no library that reads tables."""

from dataclasses import dataclass, replace

from .. import plugins
from ..algorithms.catalogue import Method
from ..datasets.streams import Streams
from ..run.cohort import Cohort
from ..run.federation import Federation


@dataclass(frozen=True)
class Encoded:
    federation: Federation
    """Its last client is this device, and the others have no rows."""
    streams: Streams
    blueprint: str
    """As JSON, with the device's own scale in the place of the fleet's."""

    @property
    def client(self) -> int:
        return len(self.federation.clients) - 1

    def cohort(self) -> Cohort:
        return Cohort(replace(self.federation, method=with_users_code(self.federation.method)))


def with_users_code(method: Method) -> Method:
    """A user's algorithm travels, and is kept, by its name alone."""
    return replace(method, source=plugins.load(method.strategy)) if ":" in method.strategy else method
