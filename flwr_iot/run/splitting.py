"""Decides which rows train, validate and test, and says why."""

from dataclasses import dataclass, replace

import numpy as np

from ..datasets.split import SPLITS, Request, Split, rotation
from ..datasets.streams import Indices, Streams, devices_of, files_are_devices, run_starts
from ..datasets.strictest import strictest
from ..errors import DataError
from ..seeds import generator
from ..settings.resolve import Draft
from ..settings.resolved import Splitting
from ..store import format1
from .table import Loaded

SHUFFLED = ("random", "grouped")
"""The splits that keep no rows together."""

_TEST_ROWS = {
    "time": "the latest rows of each device, after a gap",
    "client": "whole devices that training never saw, each in its turn",
    "blocks": "long runs of consecutive rows, with gaps around them",
    "random": "random rows",
    "grouped": "random rows whose features stand in no training row",
}


@dataclass(frozen=True)
class Division:
    streams: Streams
    devices: list[str]
    split: Split
    folds: list[Split]
    """Where devices are held out in turn, the turns. The run's own model then holds none out."""
    name: str
    """The summary's word for it."""
    in_order: bool
    """Whether the test rows come in runs, so that incidents and episodes mean something."""
    explanation: str
    row_numbers: Indices | None = None


def _held_out_already(loaded: Loaded, streams: Streams, train_rows: int) -> Indices:
    if not train_rows:
        return np.arange(loaded.own_rows, len(streams.order))
    later = np.sort(streams.order[np.arange(len(streams.order)) - run_starts(streams.starts) >= train_rows])
    if not len(later):
        raise DataError(f"No device has more than the {train_rows:,} rows of --train-rows, so none is left to test.")
    return later


def _streams(loaded: Loaded) -> tuple[Streams, list[str]]:
    data = loaded.data
    device, names = devices_of(data, files_are_devices(data))
    if loaded.own_rows == len(device):
        return Streams.of(device, data.moments), names
    # A test table starts its own streams, as it would in `predict`.
    apart = Streams.of(2 * device.astype(np.int64) + (np.arange(len(device)) >= loaded.own_rows), data.moments)
    return replace(apart, device=device), names


def _choose(request: Request, held: Indices, wants_order: bool) -> tuple[str, str]:
    device, named = request.streams.device, request.data.owners is not None
    all_new = named and len(held) and not np.isin(device[held], device[request.rows]).any()
    if all_new and len(np.unique(device[request.rows])) >= 3:
        return "client", "the test rows are from new devices"
    return strictest(request, wants_order)


def divide(draft: Draft, loaded: Loaded, classes: int, supervised: bool) -> Division:
    data, seed, asked = loaded.data, draft.config.seed, draft.values.get("split", "auto")
    if asked == "time" and data.time_fault:
        raise DataError(data.time_fault)
    streams, devices = _streams(loaded)
    settings = draft.group(Splitting, split=asked)
    held = _held_out_already(loaded, streams, settings.train_rows)
    usable = ~np.isnan(data.y) if supervised else np.ones(len(data.y), bool)
    held, usable[held] = held[usable[held]], False
    usable[loaded.own_rows :] = False

    def request(purpose: str) -> Request:
        return Request(
            data, streams, np.flatnonzero(usable), data.y if supervised else None, classes, settings.global_test,
            settings.holdout, settings.gap, generator(seed, purpose),
        )  # fmt: skip

    if usable.sum() < 3:
        raise DataError(f"{usable.sum()} rows are too few to set some aside for scoring.")
    method, reason = asked, ""
    if asked == "auto":
        method, reason = _choose(request("split"), held, bool(settings.gap or settings.train_rows))
    elif draft.config.split == "auto":
        reason = "it is the papers' protocol for this table"
    draft.settle(split=method)
    if draft.config.began_in_format == 1:
        split, folds = format1.split(request("split"), method), []
    else:
        folds = rotation(request("rotation")) if method == "client" and settings.holdout else []
        split = SPLITS[method](request("split"))
    split = replace(split, holdout=held) if len(held) else split
    for each in (split, *folds):
        _refuse_useless(each, method, request("split"), bool(settings.holdout and not folds))

    name, what = method, _TEST_ROWS[method] if folds or method != "client" else "whole devices"
    if len(held):
        name = "time" if settings.train_rows else "given"
        what = (
            f"each device's rows after its first {settings.train_rows:,}"
            if settings.train_rows
            else "those of --test-data"
        )
        explanation = f"The test rows are {what}. The global test set is taken by --split {method}"
    else:
        explanation = (
            f"The test rows are {what if len(devices) > 1 else what.replace(' of each device', '')} (--split {method})"
        )
    explanation += f", because {reason}." if reason else "."
    in_order = bool(len(held)) or method not in SHUFFLED
    return Division(streams, devices, split, folds, name, in_order, explanation, loaded.row_numbers)


def _refuse_useless(split: Split, method: str, request: Request, needs_holdout: bool) -> None:
    if not len(split.global_test) or (needs_holdout and not len(split.holdout)):
        raise DataError(f"With --split {method}, {len(request.rows)} rows are too few to set some aside for scoring.")
    if request.y is not None and request.data.target and not np.ptp(request.y[split.train]):
        name = request.data.target.name
        raise DataError(f"With --split {method}, every training row has the same {name!r}. Try another split.")
