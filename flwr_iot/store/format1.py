"""What a run of format 1 needs in order to carry on: its features, its split and its checkpoint."""

import json
import zlib
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from ..clients import Outcome
from ..datasets.dataset import Dataset
from ..datasets.reading.cells import name_key
from ..datasets.split import SPLITS, Split, SplitRequest, by_group
from .checkpoint import Checkpoint
from .logs import CsvLog, log_was_changed, mark_of
from .model_files import DESCRIPTION_FILE

_DATE_PARTS = ("year", "month", "day", "hour", "minute", "second")


def stored_features(folder: Path) -> list[str] | None:
    with suppress(OSError, ValueError, KeyError):
        return [each["name"] for each in json.loads((folder / DESCRIPTION_FILE).read_bytes())["encoder"]["features"]]
    return None


def date_parts(data: Dataset) -> list[str]:
    """Return the columns that are now read as time, and were then read like any other."""
    return [name for name in data.left_out if name_key(name) in _DATE_PARTS]


def features(data: Dataset) -> list[str]:
    """Return the columns that were not taken for constants or row counters."""

    def left_out(values: Any) -> bool:
        steps = np.diff(values[:100_000])
        return np.ptp(values) == 0 or (len(steps) >= 20 and max(np.mean(steps == 1), np.mean(steps == -1)) > 0.9)

    return [
        name for name, column in data.features.items() if column.dtype == "category" or not left_out(column.to_numpy())
    ]


def split(request: SplitRequest, method: str) -> Split:
    """Time ran across the whole table with no gap, and devices were held out in one draw."""
    data = request.data
    if method == "client" and data.owners is not None:
        return by_group(request, data.owners.codes, "clients")
    if method != "time":
        return SPLITS[method](request)
    parts = request.unused()
    request.deal(parts, request.rows if data.moments is None else np.argsort(data.moments, kind="stable"))
    return Split.of(parts)


def fingerprints(data: Dataset, timed: bool) -> set[str]:
    """Return those that this table may have had. Times were kept in the table's own unit, and `3.0` was a word."""
    times: list[Any] = [None]
    if timed:
        in_seconds = [] if data.moments is None else [np.rint(data.moments * unit) for unit in (1e3, 1e6, 1e9)]
        times = [np.arange(len(data.y)), data.moments, *in_seconds]
    respelt = data.features.copy()
    for name, column in respelt.select_dtypes("category").items():
        respelt[name] = column.cat.rename_categories(lambda word: word + ".0" * word.lstrip("-").isdecimal())
    return {
        replace(data, features=features, moments=moments).fingerprint()
        for moments, features in product(times, (data.features, respelt))
    }


def as_format_2(saved: Checkpoint, logs: dict[str, CsvLog], averages: bool, prefix: str) -> Checkpoint:
    """`averages` says that the strategy's state, now under `prefix`, is our server optimiser's and smoothing's."""
    groups, marks = dict(saved.groups), {}
    for name, (size, checksum) in saved.values["logs"].items():
        content = logs[name].content()[:size]
        if (len(content), zlib.crc32(content)) != (size, checksum):
            raise log_was_changed(logs[name].path)
        marks[name] = mark_of(content)

    def renamed(key: str) -> str:
        return key.replace("smooth/", "smoothed:", 1) if key.startswith("smooth/") else f"stepped:{key}"

    groups["algorithm"] = {
        prefix + (renamed(key) if averages else key): array for key, array in groups.pop("strategy").items()
    }
    outcomes = groups["tallies"]["rebalancing"]
    groups["tallies"] = groups["tallies"] | {
        "rebalancing": np.pad(outcomes, ((0, 0), (0, len(Outcome) - outcomes.shape[1]))),
        "held_back": np.zeros(len(outcomes)),
    }
    return replace(saved, groups=groups, values=saved.values | {"logs": marks, "choices": {"accounted": False}})
