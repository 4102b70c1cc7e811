"""Raw windows of history for a user's own model, cut only when a batch asks for them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .streams import Indices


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
        cut = self.encoded[places.ravel()]
        return np.asarray(cut if isinstance(cut, np.ndarray) else cut.toarray()).reshape(len(ends), *self.shape[1:])
