"""Splits rows into training rows, the server's global test set, and a hold-out on which nothing is chosen."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .dataset import Dataset
from .errors import DataError

Indices = NDArray[np.intp]
_TRAIN, _TEST, _HOLDOUT = range(3)


@dataclass(frozen=True)
class Split:
    train: Indices
    global_test: Indices
    holdout: Indices


def _deal(part: NDArray[Any], rows: Indices, shares: tuple[float, float]) -> None:
    """Give the last of `rows` to the hold-out and those before to the test set: one each at least, given three."""
    test, holdout = (max(round(share * len(rows)), share > 0 and len(rows) > 2) for share in shares)
    train = max(1, len(rows) - test - holdout)
    part[rows[train : train + test]] = _TEST
    part[rows[train + test :]] = _HOLDOUT


def _random(data: Dataset, shares: tuple[float, float], rng: np.random.Generator) -> NDArray[Any]:
    part, rows = np.zeros(len(data.y), np.int8), rng.permutation(len(data.y))
    labels = data.y[rows]
    for stratum in [rows[labels == label] for label in range(len(data.target.classes))] or [rows]:
        _deal(part, stratum, shares)
    return part


def _by_time(data: Dataset, shares: tuple[float, float], _rng: np.random.Generator) -> NDArray[Any]:
    if data.moments is None:
        raise DataError("A split by time needs a table loaded with its times.")
    part = np.zeros(len(data.y), np.int8)
    _deal(part, np.argsort(data.moments, kind="stable"), shares)
    return part


def _by_group(groups: NDArray[Any], what: str, shares: tuple[float, float], rng: np.random.Generator) -> NDArray[Any]:
    codes, distinct = pd.factorize(groups)
    if len(distinct) < 3:
        raise DataError(f"This split needs three {what} or more, and the table has {len(distinct)}.")
    part = np.zeros(len(distinct), np.int8)
    _deal(part, rng.permutation(len(distinct)), shares)
    return np.asarray(part[codes])


def _by_client(data: Dataset, shares: tuple[float, float], rng: np.random.Generator) -> NDArray[Any]:
    if data.owners is None:
        raise DataError("--split client holds whole clients out, so it needs --client-column or --client-per-file.")
    return _by_group(data.owners.codes, "clients", shares, rng)


SPLITS: dict[str, Callable[[Dataset, tuple[float, float], np.random.Generator], NDArray[Any]]] = {
    "random": _random,
    "time": _by_time,
    "client": _by_client,
    "grouped": lambda data, shares, rng: _by_group(data.row_hashes, "distinct rows", shares, rng),
}


def split(
    data: Dataset, method: str = "random", global_test: float = 0.1, holdout: float = 0.1, *, rng: np.random.Generator
) -> Split:
    """Split by a method of `SPLITS`. A random split keeps the classes' shares."""
    part = SPLITS[method](data, (global_test, holdout), rng)
    rows = Split(*(np.flatnonzero(part == which) for which in (_TRAIN, _TEST, _HOLDOUT)))
    if not len(rows.global_test) or (holdout and not len(rows.holdout)):
        raise DataError(f"{len(part)} rows are too few to set some aside for scoring.")
    if data.y[rows.train].min() == data.y[rows.train].max():
        raise DataError(
            f"With --split {method}, every training row has the same {data.target.name!r}. Try another split."
        )
    return rows
