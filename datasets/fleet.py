"""A client's data."""

from typing import NamedTuple

from .streams import Indices


class ClientData(NamedTuple):
    """A client's rows in time order: those that train, that validate and that test."""

    train: Indices
    validation: Indices
    test: Indices
