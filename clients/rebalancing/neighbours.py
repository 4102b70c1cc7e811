"""A nearest-neighbours estimator for imbalanced-learn that searches once for each question."""

import hashlib
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn import config_context
from sklearn.neighbors import NearestNeighbors
from threadpoolctl import ThreadpoolController

from ..training import Rows

_THREAD_POOLS = ThreadpoolController()
_SEARCH_MEBIBYTES = 64


def _digest(x: Rows) -> bytes:
    digest = hashlib.sha1(repr(x.shape).encode(), usedforsecurity=False)
    for part in [x] if isinstance(x, np.ndarray) else [x.data, x.indices, x.indptr]:
        digest.update(np.ascontiguousarray(part).data)
    return digest.digest()


class RememberedNeighbours:
    """A client's rows never change, so SMOTE and ADASYN ask for the same neighbours in every round."""

    def __init__(self, n_neighbors: int) -> None:
        self.n_neighbors = n_neighbors
        self._answers: dict[bytes, NDArray[np.intp]] = {}

    def __sklearn_clone__(self) -> Self:
        return self  # the samplers clone their estimator on every call, which would wipe its memory

    def fit(self, x: Rows) -> Self:
        self._rows = x
        return self

    def kneighbors(self, x: Rows, return_distance: bool = False) -> NDArray[np.intp]:
        if return_distance:
            raise ValueError("Only the neighbours' indices are remembered.")
        question = _digest(self._rows) + _digest(x)
        if question not in self._answers:
            # The thread count would decide ties between equally near rows.
            with _THREAD_POOLS.limit(limits=1), config_context(working_memory=_SEARCH_MEBIBYTES):
                self._answers[question] = self._search().kneighbors(x, return_distance=False)
        return self._answers[question]

    def kneighbors_graph(self, x: Rows) -> Any:
        return self._search().kneighbors_graph(x)

    def _search(self) -> Any:
        return NearestNeighbors(n_neighbors=self.n_neighbors).fit(self._rows)
