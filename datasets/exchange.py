"""Bounds-expanding data exchange: clients give up a few rows at the edges of their ranges."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import refuse_above
from .streams import Indices

MOST_COPIES = 200_000_000


def _edge_rows(values: NDArray[Any], count: int) -> Indices:
    """Return up to `count` rows, taking the lowest and the highest of each column in turn."""
    ends = [np.argsort(sign * column, kind="stable")[:count] for column in values.T for sign in (1, -1)]
    return np.array(list(dict.fromkeys(np.column_stack(ends).ravel().tolist()))[:count], np.intp)


def exchange(values: NDArray[Any], parts: list[Indices], count: int) -> tuple[list[Indices], int]:
    """Each client offers `count` rows, and takes every offered row that lies outside its own bounds.

    Return the clients' rows afterwards, and the number of rows that left their owner.
    """
    offered = np.concatenate([rows[_edge_rows(values[rows], count)] for rows in parts if len(rows)])
    refuse_above(
        len(offered) * len(parts), MOST_COPIES, "rows on offer to clients", "This --exchange", "Share fewer rows."
    )
    edges, offered = values[offered], offered.astype(np.int32)
    widened, taken = [], np.zeros(len(offered), bool)
    for rows in parts:
        if len(rows):
            own = values[rows]
            outside = ((edges < np.fmin.reduce(own)) | (edges > np.fmax.reduce(own))).any(axis=1)
            rows, taken = np.concatenate([rows, offered[outside]], dtype=np.int32), taken | outside
        widened.append(rows)
    return widened, int(taken.sum())
