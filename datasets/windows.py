"""Raw windows of history for a user's own model, cut only when a batch asks for them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .streams import Indices, Mask


@dataclass(frozen=True)
class Windows:
    """`windows[rows]` has the shape (rows, window + 1, inputs): the earlier rows, oldest first, and then the row.

    Where a stream is too young, its first row stands in for those before.
    """

    encoded: Any
    """The rows in the order of their streams."""
    position: Indices
    """Where each row stands in `encoded`."""
    first: Indices
    """For each position, where its stream starts."""
    window: int
    ndim = 3

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.position), self.window + 1, self.encoded.shape[1]

    def __getitem__(self, rows: Any) -> NDArray[np.float32]:
        ends = self.position[rows]
        places = np.maximum(ends[:, None] + np.arange(-self.window, 1), self.first[ends, None])
        is_dense = isinstance(self.encoded, np.ndarray)
        cut = self.encoded.take(places.ravel(), axis=0) if is_dense else self.encoded[places.ravel()].toarray()
        return np.asarray(cut).reshape(len(ends), *self.shape[1:])


def behind(tails: NDArray[Any], rows: NDArray[Any], starts: Mask) -> tuple[NDArray[Any], Mask, Indices, NDArray[Any]]:
    """Put each stream's rows behind its earlier ones, of which all `tails` hold equally many.

    Returns all rows, where their streams start, where the given rows stand among them, and each stream's next tail.
    """
    length, firsts = tails.shape[1], np.flatnonzero(starts)
    own = np.arange(len(rows)) + length * np.cumsum(starts)
    joined = np.empty((len(rows) + length * len(firsts), *rows.shape[1:]), tails.dtype)
    joined[own], joined[own[firsts, None] + np.arange(-length, 0)] = rows, tails
    joined_starts = np.zeros(len(joined), bool)
    joined_starts[own[firsts] - length] = True
    lasts = own[np.append(firsts[1:], len(rows)) - 1]
    return joined, joined_starts, own, joined[lasts[:, None] + np.arange(1 - length, 1)]
