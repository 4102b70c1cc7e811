"""A client's data."""

from dataclasses import dataclass

from .streams import Indices


@dataclass(frozen=True)
class ClientData:
    """A client's name, and its rows of the table in time order: those that train, that validate and that test."""

    name: str
    train: Indices
    validation: Indices
    test: Indices

    def by_itself(self, number: int) -> list["ClientData"]:
        """Return a fleet in which only this client has rows. It keeps its number, which seeds its random draws."""
        return [*[ClientData("", *[self.train[:0]] * 3)] * number, self]
