"""A timeline for each device, as paths for the page's template to draw. There are too many for matplotlib."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..datasets.streams import Indices, Mask, changes
from ..run.summary import Assessment
from ..tasks.alarms import count_alarms, episodes
from .alarms import Episodes, when
from .devices import Devices
from .tables import counted

MOST_TIMELINES = 100
WIDTH, HEIGHT = 1000, 100
"""Of a lane's own coordinates, which the page stretches."""

_COLUMNS = 250
_READINGS = 3
_FEWEST_ROWS, _CONTEXT_ROWS = 20, 300
_PARTS = ("train", "validation", "test")


@dataclass(frozen=True)
class Lane:
    label: str
    extent: str
    lines: dict[str, str]
    """A path for each of the page's styles."""
    tall: bool = False


@dataclass(frozen=True)
class Timeline:
    name: str
    standing: str
    loses: bool
    log: dict[str, str]
    """Among all the device's rows, those of each part and its incidents."""
    lanes: list[Lane]
    incidents: str
    alarms: str | None
    seams: str
    """Where rows were left out between two that are drawn side by side."""
    ends: list[str]


def spans(flags: Mask) -> str:
    """Return a box for each run of flagged rows. A column is flagged if any of its rows is, so a lone row shows."""
    columns = min(len(flags), _COLUMNS)
    flagged = np.logical_or.reduceat(flags, np.arange(columns) * len(flags) // columns)
    starts, ends = (edge * WIDTH // columns for edge in episodes(flagged, np.zeros(columns, bool)))
    return "".join(f"M{start} 0H{end}V{HEIGHT}H{start}z" for start, end in zip(starts, ends, strict=True))


def _heights(values: NDArray[Any], low: float, high: float) -> NDArray[np.float64]:
    shares = (values - low) / (high - low) if high > low else np.full(len(values), 0.5)
    return np.asarray(HEIGHT * (0.94 - 0.88 * shares))


def trace(values: NDArray[Any], low: float, high: float) -> str:
    """Return a line through the values. Many are thinned to each column's lowest and highest, so a spike shows."""
    x = (np.arange(len(values)) + 0.5) / len(values)
    if len(values) > 2 * _COLUMNS:
        firsts = np.arange(_COLUMNS) * len(values) // _COLUMNS
        ends = np.column_stack([np.fmin.reduceat(values, firsts), np.fmax.reduceat(values, firsts)])
        values, x = ends.ravel(), np.repeat((np.arange(_COLUMNS) + 0.5) / _COLUMNS, 2)
    known = np.isfinite(values)
    points = np.rint(np.column_stack([x[known] * WIDTH, _heights(values[known], low, high)])).astype(int)
    starts, ends = episodes(np.ones(len(points), bool), ~np.append(False, known[:-1])[known])
    # A step of no length leaves a dot where a value has no neighbour.
    return "".join(
        "M{} {}l0 0 ".format(*points[start]) + " ".join(map(str, np.diff(points[start:end], axis=0).ravel().tolist()))
        for start, end in zip(starts, ends, strict=True)
    )


def _extent(*series: NDArray[Any]) -> tuple[float, float]:
    values = np.concatenate(series)
    values = values[np.isfinite(values)]
    return (float(values.min()), float(values.max())) if len(values) else (np.nan, np.nan)


def _written_extent(low: float, high: float) -> str:
    """Use just enough digits to tell the ends apart."""
    if np.isnan(low):
        return "no readings"
    size = max(abs(low), abs(high))
    digits = int(np.clip(np.log10(size / (high - low)) + 2, 3, 7)) if high > low else 4
    digits = max(digits, len(f"{size:.0f}")) if size < 1e6 else digits
    return " to ".join(dict.fromkeys(f"{end:,.{digits}g}".replace("e+0", "e") for end in (low, high)))


def _lane(label: str, lines: dict[str, NDArray[Any]], words: Sequence[Any], tall: bool = False) -> Lane:
    """With `words`, the values are places among those."""
    low, high = _extent(*lines.values())
    if len(words) and low <= high:
        extent = " to ".join(dict.fromkeys(str(words[int(end)]) for end in (low, high)))
    else:
        extent = _written_extent(low, high)
    return Lane(label, extent, {style: trace(values, low, high) for style, values in lines.items()}, tall)


def _score_lane(margins: NDArray[Any]) -> Lane:
    """An incident's score may be a thousand times the threshold, so distances from that are drawn compressed."""
    usual = np.median(np.abs(margins[margins <= 0] if (margins <= 0).any() else margins))
    compressed = np.arcsinh(margins / (usual or 1))
    low, high = _extent(compressed, np.zeros(1))
    level = f"M0 {_heights(np.zeros(1), low, high)[0]:.0f}H{WIDTH}"
    return Lane("score", "", {"threshold": level, "model": trace(compressed, low, high)}, tall=True)


class _Drafter:
    def __init__(self, assessment: Assessment, devices: Devices, found: Episodes | None) -> None:
        self.assessment, self.devices, self.found = assessment, devices, found
        self.setup, self.answers = assessment.setup, assessment.answers
        self.streams, split = self.setup.division.streams, self.setup.split
        self.part = np.full(len(self.setup.data.y), -1, np.int8)
        self.part[split.train], self.part[split.global_test], self.part[self.answers.rows] = range(len(_PARTS))
        self.device_at = self.streams.device[self.streams.order]
        self.columns = dict(self.setup.data.features.items())

    def _readings(self, rows: Indices, followed: NDArray[Any], drivers: Iterable[int]) -> list[Lane]:
        """Show the sensors behind the alarms, and then those that move most closely with the model's answer."""
        features, sample = self.assessment.model.blueprint.encoder.features, slice(None, None, 1 + len(rows) // 500)
        values = np.nan_to_num(self.setup.inputs.values[rows[sample]]).astype(float)
        with np.errstate(all="ignore"):
            centred, answer = values - values.mean(axis=0), np.nan_to_num(followed[sample] - followed.mean())
            closeness = np.nan_to_num(np.abs(answer @ centred) / np.linalg.norm(centred, axis=0), nan=-1)
        lanes = []
        for place in list(dict.fromkeys([*drivers, *np.argsort(-closeness, kind="stable").tolist()]))[:_READINGS]:
            column = self.columns[features[place].name].array[rows]
            worded = column.dtype == "category"
            series = np.where(column.codes < 0, np.nan, column.codes) if worded else np.asarray(column, float)
            lanes.append(_lane(features[place].name, {"reading": series}, column.categories if worded else ()))
        return lanes

    def _with_context(self, first: int, last: int) -> tuple[Indices, NDArray[Any]]:
        """Return the rows to draw and their predictions. A device with few test rows also shows what led to them."""
        setup, rows, predicted = self.setup, self.answers.rows[first:last], self.answers.predicted[first:last]
        if self.found or len(rows) >= _FEWEST_ROWS or setup.division.folds:
            return rows, predicted
        end = self.streams.position[rows[0]]
        before = self.streams.order[
            max(np.searchsorted(self.device_at, self.device_at[end]), end - _CONTEXT_ROWS) : end
        ]
        before = before[np.flatnonzero(np.append(True, self.part[before] >= 0))[-1] :]
        if not len(before):
            return rows, predicted
        model, client = self.assessment.model, setup.clients[self.answers.client[first]].name
        earlier = setup.task.decide(model.scores(setup.inputs, before, client), model.threshold)
        return np.append(before, rows), np.append(earlier, predicted)

    def _log(self, device: int) -> dict[str, str]:
        rows = self.streams.order[slice(*np.searchsorted(self.device_at, [device, device + 1]))]
        parts = {name: spans(self.part[rows] == index) for index, name in enumerate(_PARTS)}
        return parts | ({"incident": spans(self.setup.data.y[rows] == 1)} if self.found else {})

    def _alarm_words(self, own: slice) -> list[str]:
        counts = count_alarms(self.answers.y[own], self.answers.predicted[own] == 1, self.answers.breaks[own])
        if counts["incidents"] is None or not (counts["incidents"] or counts["episodes"]):
            return [counted(counts["episodes"], "alarm") if counts["episodes"] else "no alarm"]
        return [
            f"{counts['caught']:,} of {counts['incidents']:,} caught" * bool(counts["incidents"]),
            f"{counts['false_alarms']:,} false" * bool(counts["false_alarms"]),
        ]

    def timeline(self, first: int, last: int, client: int | None) -> Timeline:
        answers, data, own = self.answers, self.setup.data, slice(first, last)
        rows, predicted = self._with_context(first, last)
        device, words = int(self.streams.device[rows[0]]), [self.devices.standing(client) if client is not None else ""]
        if self.found:
            margins = answers.scores[own].astype(float) - answers.thresholds[own]
            lanes = [*self._readings(rows, margins, self.found.drivers_between(first, last)), _score_lane(margins)]
            words += self._alarm_words(own)
        else:
            sparse = np.count_nonzero(~np.isnan(data.y[rows])) < _FEWEST_ROWS
            lines = {"actual dot" if sparse else "actual": data.y[rows], "model": predicted.astype(float)}
            target = _lane(data.target.name if data.target else "", lines, self.setup.blueprint.labels, tall=True)
            lanes = [*self._readings(rows, lines["model"], ()), target]
        jumps = 1 + np.flatnonzero(np.diff(self.streams.position[rows]) > max(1, len(rows) // 25))
        gains = self.devices.gains
        return Timeline(
            self.setup.division.devices[device] or "The table's rows",
            " · ".join(filter(None, words)),
            client is not None and gains is not None and bool(gains[client] < 0),
            self._log(device),
            lanes,
            spans(data.y[rows] == 1) if self.found else "",
            spans(predicted == 1) if self.found else None,
            "".join(f"M{x} 0V{HEIGHT}" for x in np.unique(jumps * WIDTH // len(rows))),
            when(data, rows[[0, -1]]),
        )


def timelines(assessment: Assessment, devices: Devices, found: Episodes | None) -> tuple[list[Timeline], int]:
    """Return the timelines in the order of the devices' table, and how many devices were tested."""
    division, answers = assessment.setup.division, assessment.answers
    device = division.streams.device[answers.rows]
    firsts = np.flatnonzero(changes(device))
    lasts, order = np.append(firsts[1:], len(device)), np.arange(len(firsts))
    if are_clients := division.devices == devices.names and not assessment.deployed:
        rank = np.argsort(devices.order(found.by_client() if found else None))
        order = np.argsort(rank[device[firsts]])
    drafter = _Drafter(assessment, devices, found)
    return [
        drafter.timeline(firsts[each], lasts[each], int(device[firsts[each]]) if are_clients else None)
        for each in order[:MOST_TIMELINES]
    ], len(firsts)
