"""Finds the strictest split that a table can bear, and says why."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .split import SPLITS, Request
from .streams import Indices, Streams, changes

_MOST_ROWS, _STRETCH, _MOST_COLUMNS, _LONGEST_LAG = 60_000, 3000, 60, 200
_NOISE_DEVIATIONS = 4.75  # chance exceeds this once in a million lags
_FAINT_CORRELATION = 0.05
_LEAST_SHARE = 1 / 3  # of a class's share in the whole table
_COMMON_CLASS_ROWS = 10
_MOST_OUTSIDE = 0.2
_FEWEST_DEVICES, _FEWEST_WITH_A_CLASS = 5, 3
_MANY_TWINS = 0.2


def _correlation(values: NDArray[Any], device: NDArray[Any]) -> float:
    """Return the strongest correlation, at any lag, of a row's rank with later ones', less what chance would give."""
    ranks = pd.Series(values).rank().fillna(len(values) / 2).to_numpy()
    ranks = ranks - (np.bincount(device, ranks) / np.bincount(device))[device]
    if len(ranks) < 8 or not (power := ranks @ ranks) > 1e-6:
        return 0.0
    spectrum = np.abs(np.fft.rfft(ranks, 1 << (len(ranks) + _LONGEST_LAG).bit_length())) ** 2
    lags = np.fft.irfft(spectrum)[1 : 1 + min(_LONGEST_LAG, len(ranks) // 4)] / power
    # Where a few rows hold all the variance, as a rare class does, any two of them would look like a pattern.
    rarity = 4 * np.max(ranks**2) / power
    chance = _NOISE_DEVIATIONS / len(ranks) ** 0.5 + rarity + (device[-1] + 1) / len(ranks)
    return float(np.abs(lags).max()) if np.abs(lags).max() > max(chance, _FAINT_CORRELATION) else 0.0


def dependence(columns: Mapping[str, Any], streams: Streams, rows: Indices) -> tuple[str, float]:
    """Return a column in which a device's neighbouring rows are alike, and that correlation; 0 if there is none."""
    rows = streams.in_order(rows)
    rows = rows[np.arange(len(rows)) // _STRETCH % -(-len(rows) // _MOST_ROWS) == 0]
    device, found = np.cumsum(changes(streams.device[rows])) - 1, ("", 0.0)
    for name, column in list(columns.items())[:: -(-len(columns) // _MOST_COLUMNS)]:
        values = np.asarray(column.cat.codes if column.dtype == "category" else column)[rows]
        if (found := max(found, (name, _correlation(values, device)), key=lambda each: each[1]))[1] > 0.5:
            break
    return found


def follows_on(features: pd.DataFrame, streams: Streams, rows: Indices) -> bool:
    return dependence(dict(features.items()), streams, rows)[1] > 0


def _twins_beyond_chance(request: Request) -> float:
    """Return the share of rows that repeat another, less the share that would if the columns were unrelated."""
    rows = request.rows[:_MOST_ROWS]
    sample, rng = request.data.features.iloc[rows], np.random.default_rng(0)
    if (twins := pd.Series(request.data.row_hashes[rows]).duplicated().mean()) < _MANY_TWINS:
        return 0.0
    mixed = pd.DataFrame({name: column.array[rng.permutation(len(rows))] for name, column in sample.items()})
    return float(twins - mixed.duplicated().mean())


def _against_the_latest_rows(request: Request) -> str | None:
    split, y = SPLITS["time"](request), request.y
    parts = {"earliest": split.train, "latest": split.holdout if request.holdout else split.global_test}
    if not len(parts["latest"]):
        return "no device has enough rows to give up its latest"
    if y is None or request.data.target is None:
        return None
    if not request.classes:
        outside = np.mean((y[parts["latest"]] < y[split.train].min()) | (y[parts["latest"]] > y[split.train].max()))
        return f"{outside:.0%} of the latest targets lie outside the earlier ones" if outside > _MOST_OUTSIDE else None
    everywhere = np.bincount(y[request.rows].astype(np.intp), None, request.classes)
    for when, rows in (parts | {"later": split.global_test}).items():
        held = np.bincount(y[rows].astype(np.intp), None, request.classes)
        short = (held < _LEAST_SHARE * len(rows) * everywhere / everywhere.sum()) & (everywhere >= _COMMON_CLASS_ROWS)
        if short.any():
            label = int(np.argmax(short))
            amount = "too few rows" if held[label] else "no row"
            return f"the {when} rows hold {amount} of the class {request.data.target.classes[label]!r}"
    return None


def _bears_holding_out_devices(request: Request) -> bool:
    devices = request.streams.by_device(request.rows) if request.data.owners is not None else []
    if len(devices) < _FEWEST_DEVICES or request.y is None or not request.classes:
        return len(devices) >= _FEWEST_DEVICES
    holders = sum(np.bincount(request.y[rows].astype(np.intp), None, request.classes) > 0 for rows in devices)
    return bool(np.all((np.asarray(holders) >= _FEWEST_WITH_A_CLASS) | (np.asarray(holders) == 0)))


def strictest(request: Request, in_order: bool = False) -> tuple[str, str]:
    """Return a method of `SPLITS`, and the reason for it. `in_order` says that the rows' order is known to matter."""
    data = request.data
    target = {data.target.name: request.y} if data.target and request.y is not None else {}
    column, correlation = dependence(target | dict(data.features.items()), request.streams, request.rows)
    if not correlation and not in_order:
        if (twins := _twins_beyond_chance(request)) >= _MANY_TWINS:
            return "grouped", f"neighbouring rows are independent, but {twins:.0%} of the rows are copies of others"
        return "random", "neighbouring rows are independent, in every column"
    why = f"neighbouring rows are alike ({column!r} has a correlation of {correlation:.2f})"
    why = why if correlation else "rows have a history"
    if (against := _against_the_latest_rows(request)) is None:
        return "time", why
    return "client" if _bears_holding_out_devices(request) else "blocks", f"{why}, but {against}"
