"""Reads a fleet that nobody holds whole: a large table in blocks, or a file on each device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .dataset import Dataset, Reading, Source, load
from .outlines import Outline, agreed_schema, outline

__all__ = ["Outline", "TableInBlocks", "agreed_schema", "load_in_blocks", "outline"]


@dataclass(frozen=True)
class TableInBlocks:
    head: Dataset
    """No rows, but all that is known of the table as a whole."""
    client_rows: NDArray[np.int64] | None
    """How many rows each client has, by its code in `head.owners`."""
    rows: int
    has_anomalies: bool
    """Whether some row's `y` is 1."""
    blocks: Callable[[], Iterator[Dataset]]
    """Yields the rows in the table's order, as often as it is called."""


def load_in_blocks(source: "Source | None", reading: Reading) -> TableInBlocks:
    """Read what `load` reads, as blocks of rows."""
    data = load(source, reading)
    client_rows = None if data.owners is None else np.bincount(data.owners.codes, minlength=len(data.owners.categories))
    head = data.take(np.arange(0))
    return TableInBlocks(head, client_rows, len(data.y), bool((data.y == 1).any()), lambda: iter([data]))
