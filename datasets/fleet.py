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
