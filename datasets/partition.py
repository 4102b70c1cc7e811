"""Shares the training rows among clients. A partitioner returns the client of each row."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .dataset import Dataset
from .encode import fit_encoder
from .errors import DataError, suggestion
from .fleet import ClientData
from .reading.cells import name_key
from .split import Split
from .statistics import describe
from .streams import Indices, Streams

SMOTE_ROWS = 6  # a row and its five neighbours
_TARGET_BANDS = 10
_MOST_CLUSTERED_ROWS = 50_000


@dataclass(frozen=True)
class Request:
    data: Dataset
    rows: Indices
    clients: int
    rng: np.random.Generator
    alpha: float
    shards: int
    column: str
    labelled: bool
    """Whether a partitioner may look at the targets."""

    @property
    def classes(self) -> int:
        return len(self.data.target.classes) if self.labelled and self.data.target else 0

    @property
    def y(self) -> NDArray[Any]:
        if not self.labelled:
            raise DataError(
                "This --partition shares the rows by their labels, which a run without labels cannot use. "
                "Choose iid, quantity or clusters."
            )
        return self.data.y[self.rows].astype(np.int64 if self.classes else float)

    def shuffled(self) -> Indices:
        return self.rng.permutation(len(self.rows))

    def in_order_of(self, values: NDArray[Any], rows: Indices | None = None) -> Indices:
        """Sort rows by their values, with ties in random order."""
        rows = self.shuffled() if rows is None else rows
        return rows[np.argsort(values[rows], kind="stable")]

    def strata(self) -> list[Indices]:
        """Return the shuffled rows of each class, or of each tenth of a regression's target."""
        order = self.in_order_of(self.y)
        if not self.classes:
            return [self.rng.permutation(band) for band in np.array_split(order, _TARGET_BANDS)]
        return [rows for rows in np.split(order, np.cumsum(np.bincount(self.y))[:-1]) if len(rows)]


def _apportion(total: int, shares: NDArray[Any]) -> NDArray[np.int64]:
    """Return whole counts in proportion to `shares` that add up to `total`."""
    ends = np.cumsum(shares, dtype=np.float64)
    return np.asarray(np.diff(np.rint(ends / ends[-1] * total), prepend=0), np.int64)


def _hand_out(groups: list[Indices], counts: list[NDArray[np.int64]]) -> Indices:
    """Give each group's rows, in order, to the clients in these numbers."""
    owner = np.empty(sum(map(len, groups)), np.intp)
    for rows, sizes in zip(groups, counts, strict=True):
        owner[rows] = np.repeat(np.arange(len(sizes)), sizes)
    return owner


def _equal_runs(order: Indices, clients: int) -> Indices:
    return _hand_out([order], [_apportion(len(order), np.ones(clients))])


def iid(request: Request) -> Indices:
    return _equal_runs(request.shuffled(), request.clients)


def hetero(request: Request) -> Indices:
    """The paper's: each client in turn takes a Gaussian draw's smaller tail as its share of the rows still left."""
    tails = np.array([math.erfc(abs(z) / math.sqrt(2)) / 2 for z in request.rng.standard_normal(request.clients)])
    shares = tails * np.cumprod(np.append(1, 1 - tails[:-1]))
    groups = request.strata() if request.classes else [request.shuffled()]
    largest = max(groups, key=len)
    counts, turn = [], 0
    for rows in groups:
        # The commonest class keeps twice the rows, so that there is something to rebalance.
        reserved = min(len(rows), request.clients * SMOTE_ROWS * (2 if rows is largest else 1))
        floor = np.bincount((turn + np.arange(reserved)) % request.clients, minlength=request.clients)
        counts.append(floor + _apportion(len(rows) - reserved, shares))
        turn += reserved
    return _hand_out(groups, counts)


def skewed(request: Request) -> Indices:
    """The poster's: equal sizes, half the clients IID, and the others each a range of the remaining rows' targets."""
    plain = min(request.clients // 2, max(0, request.clients - 2))  # one client alone would hold the whole range
    order, sizes = request.shuffled(), _apportion(len(request.rows), np.ones(request.clients))
    rest = sizes[:plain].sum()
    order[rest:] = request.in_order_of(request.y, order[rest:])
    return _hand_out([order], [sizes])


def dirichlet(request: Request) -> Indices:
    """Each class is shared out in its own Dirichlet proportions. A client may be left with no rows."""
    groups, alphas = request.strata(), np.full(request.clients, request.alpha)
    return _hand_out(groups, [_apportion(len(rows), request.rng.dirichlet(alphas)) for rows in groups])


def quantity(request: Request) -> Indices:
    """IID rows, in Dirichlet proportions above one row each."""
    shares = request.rng.dirichlet(np.full(request.clients, request.alpha))
    return _hand_out([request.shuffled()], [1 + _apportion(len(request.rows) - request.clients, shares)])


def shards(request: Request) -> Indices:
    """Rows sorted by target are cut into shards, and each client draws a few."""
    count = request.clients * request.shards
    if count > len(request.rows):
        raise DataError(
            f"{len(request.rows):,} training rows cannot make {request.shards} shards for each client. "
            "Lower --shards or --clients."
        )
    return (request.rng.permutation(count) % request.clients)[_equal_runs(request.in_order_of(request.y), count)]


def _sort_key(request: Request) -> NDArray[Any]:
    data = request.data
    if not request.column or (data.target and name_key(request.column) == name_key(data.target.name)):
        return request.y
    columns = {**dict(data.features.items()), **data.sort_keys}
    for name, column in columns.items():
        if name_key(name) == name_key(request.column):
            values = pd.Categorical(column).codes if column.dtype == "category" else np.asarray(column)
            return np.asarray(values[request.rows])
    raise DataError(f"There is no column {request.column!r} to sort by. {suggestion(request.column, columns)}")


def sorted_by(request: Request) -> Indices:
    """Each client holds its own range of one column, by default the target."""
    return _equal_runs(request.in_order_of(_sort_key(request)), request.clients)


def _encoded(request: Request, rows: Indices) -> Any:
    encoder = fit_encoder(describe(request.data.features, request.rows))
    return encoder.expand(encoder.compact(request.data.features.iloc[rows]))


def clusters(request: Request) -> Indices:
    """Each client holds one k-means cluster of the standardised features."""
    from sklearn.cluster import KMeans
    from threadpoolctl import threadpool_limits

    distinct = len(pd.unique(request.data.row_hashes[request.rows]))
    if distinct < request.clients:
        raise DataError(
            f"The training rows hold {distinct:,} distinct readings: too few for {request.clients:,} clusters. "
            "Lower --clients."
        )
    x = _encoded(request, request.rows)
    sample = request.shuffled()[: max(_MOST_CLUSTERED_ROWS, 5 * request.clients)]
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):  # a cluster may end up empty
        start = "k-means++" if request.clients <= 1000 else "random"
        means = KMeans(request.clients, init=start, n_init=1, max_iter=30, random_state=request.rng.integers(1 << 31))
        return np.asarray(means.fit(x[sample]).predict(x), np.intp)


PARTITIONS: dict[str, Callable[[Request], Indices]] = {
    "iid": iid,
    "hetero": hetero,
    "skewed": skewed,
    "dirichlet": dirichlet,
    "quantity": quantity,
    "shards": shards,
    "sorted": sorted_by,
    "clusters": clusters,
}


def _like_training_rows(request: Request, method: str, owner: Indices, rows: Indices) -> Indices:
    """Give each of `rows` to the client of a training row like it, so that a client is tested on what it would see."""
    others = replace(request, rows=rows)
    if method == "clusters":
        from sklearn.metrics import pairwise_distances_argmin

        sample = request.shuffled()[: max(2000, 5 * request.clients)]
        nearest = pairwise_distances_argmin(_encoded(request, rows), _encoded(request, request.rows[sample]))
        return np.asarray(owner[sample][nearest])
    draws = request.rng.random(len(rows))
    if method in ("iid", "quantity") or (method != "sorted" and not request.labelled):
        return owner[(draws * len(owner)).astype(np.intp)]
    known, wanted = (_sort_key(each) if method == "sorted" else each.y for each in (request, others))
    order = np.argsort(known, kind="stable")
    first, last = (np.searchsorted(known[order], wanted, side) for side in ("left", "right"))
    return owner[order[np.minimum(first + (draws * (last - first)).astype(np.intp), len(owner) - 1)]]


def share_out(request: Request, method: str, split: Split, streams: Streams) -> list[ClientData]:
    """Give each row of the split to exactly one client. `request.rows` are its training rows."""
    if request.clients > len(request.rows):
        raise DataError(
            f"{len(request.rows):,} training rows cannot be shared among {request.clients:,} clients. Lower --clients."
        )
    owner = PARTITIONS[method](request)

    def grouped(rows: Indices, owners: Indices) -> list[Indices]:
        in_time = np.argsort(streams.position[rows], kind="stable")
        order = in_time[np.argsort(owners[in_time].astype(np.min_scalar_type(request.clients)), kind="stable")]
        return np.split(rows[order], np.cumsum(np.bincount(owners, minlength=request.clients))[:-1])

    held = [
        grouped(rows, _like_training_rows(request, method, owner, rows) if len(rows) else rows)
        for rows in (split.validation, split.holdout)
    ]
    return list(map(ClientData, grouped(request.rows, owner), *held))
