"""A timeline for each device, as paths for the page's template to draw. There are too many for matplotlib."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..datasets.streams import Indices, Mask, changes
from ..device.encoding import inputs_of
from ..device.log import Log
from ..device.plan import Plan
from ..evaluation.answers import Answers, as_written
from ..evaluation.assessment import Assessment
from ..models.model import Model
from ..tasks.alarms import count_alarms, episodes
from .alarms import Episodes, by_log, models_at, when
from .tables import counted

if TYPE_CHECKING:  # workers draft the timelines, and have no use for matplotlib
    from .devices import DeviceScores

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


class _Asked(NamedTuple):
    """One device's timeline, as far as the server knows it."""

    answers: Answers
    drivers: list[int] | None
    """The features behind its alarms, if the model raises any."""
    model: Model
    client: str


class _Drafter:
    """Drafts the timelines of one log, where that lies."""

    def __init__(self, log: Log, plan: Plan, in_turns: bool) -> None:
        self.log, self.plan, self.in_turns, self.data, self.streams = log, plan, in_turns, log.data, log.streams
        self.split, self.part = log.split(plan.rule), np.full(len(log.places), -1, np.int8)
        self.part[self.split.train], self.part[self.split.validation] = range(2)
        self.device_at = self.streams.device[self.streams.order]

    def _readings(self, rows: Indices, followed: NDArray[Any], drivers: Iterable[int]) -> list[Lane]:
        """Show the sensors behind the alarms, and then those that move most closely with the model's answer."""
        encoder, sample = self.plan.blueprint.encoder, slice(None, None, 1 + len(rows) // 500)
        values = np.nan_to_num(encoder.compact(self.data.features.iloc[rows[sample]]))
        with np.errstate(all="ignore"):
            centred, answer = values - values.mean(axis=0), np.nan_to_num(followed[sample] - followed.mean())
            closeness = np.nan_to_num(np.abs(answer @ centred) / np.linalg.norm(centred, axis=0), nan=-1)
        lanes = []
        for place in list(dict.fromkeys([*drivers, *np.argsort(-closeness, kind="stable").tolist()]))[:_READINGS]:
            column = self.data.features[name := encoder.features[place].name].array[rows]
            worded = column.dtype == "category"
            series = np.where(column.codes < 0, np.nan, column.codes) if worded else np.asarray(column, float)
            lanes.append(_lane(name, {"reading": series}, column.categories if worded else ()))
        return lanes

    def _with_context(self, rows: Indices, asked: _Asked) -> tuple[Indices, NDArray[Any]]:
        """Return the rows to draw and their predictions. A device with few test rows also shows what led to them."""
        predicted, end = asked.answers.predicted, self.streams.position[rows[0]]
        if asked.drivers is not None or len(rows) >= _FEWEST_ROWS or self.in_turns:
            return rows, predicted
        first = max(np.searchsorted(self.device_at, self.device_at[end]), end - _CONTEXT_ROWS)
        before = self.streams.order[first:end]
        before = before[np.flatnonzero(np.append(True, self.part[before] >= 0))[-1] :]
        if not len(before):
            return rows, predicted
        scores = asked.model.scores(inputs_of(self.log, self.plan, self.split)[0], before, asked.client)
        return np.append(before, rows), np.append(self.plan.rule.task.decide(scores, asked.model.threshold), predicted)

    def _strip(self, device: int, incidents: bool) -> dict[str, str]:
        rows = self.streams.order[slice(*np.searchsorted(self.device_at, [device, device + 1]))]
        parts = {name: spans(self.part[rows] == index) for index, name in enumerate(_PARTS)}
        return parts | ({"incident": spans(self.data.y[rows] == 1)} if incidents else {})

    def timeline(self, asked: _Asked) -> Timeline:
        """Its name and its standing are left for the server."""
        answers, data, alarms = asked.answers, self.data, asked.drivers is not None
        self.part[tested := np.searchsorted(self.log.places, answers.rows)] = _PARTS.index("test")
        rows, predicted = self._with_context(tested, asked)
        if alarms:
            margins = answers.scores.astype(float) - answers.thresholds
            lanes = [*self._readings(rows, margins, asked.drivers or ()), _score_lane(margins)]
        else:
            sparse = np.count_nonzero(~np.isnan(data.y[rows])) < _FEWEST_ROWS
            lines = {"actual dot" if sparse else "actual": data.y[rows], "model": predicted.astype(float)}
            target = _lane(data.target.name if data.target else "", lines, self.plan.blueprint.labels, tall=True)
            lanes = [*self._readings(rows, lines["model"], ()), target]
        jumps, ends = 1 + np.flatnonzero(np.diff(self.streams.position[rows]) > max(1, len(rows) // 25)), rows[[0, -1]]
        return Timeline(
            "",
            " · ".join(filter(None, _alarm_words(answers))) if alarms else "",
            False,
            self._strip(int(self.streams.device[rows[0]]), alarms),
            lanes,
            spans(data.y[rows] == 1) if alarms else "",
            spans(predicted == 1) if alarms else None,
            "".join(f"M{x} 0V{HEIGHT}" for x in np.unique(jumps * WIDTH // len(rows))),
            when(as_written(data, ends), data.rows[ends], data.dated),
        )


def _alarm_words(answers: Answers) -> list[str]:
    counts = count_alarms(answers.y, answers.predicted == 1, answers.breaks)
    if counts["incidents"] is None or not (counts["incidents"] or counts["episodes"]):
        return [counted(counts["episodes"], "alarm") if counts["episodes"] else "no alarm"]
    return [
        f"{counts['caught']:,} of {counts['incidents']:,} caught" * bool(counts["incidents"]),
        f"{counts['false_alarms']:,} false" * bool(counts["false_alarms"]),
    ]


def _draft(log: Log, plan: Plan, in_turns: bool, asked: dict[int, _Asked]) -> dict[int, Timeline]:
    drafter = _Drafter(log, plan, in_turns)
    return {first: drafter.timeline(each) for first, each in asked.items()}


def timelines(assessment: Assessment, devices: "DeviceScores", found: Episodes | None) -> tuple[list[Timeline], int]:
    """Return the timelines in the order of the devices' table, and how many devices were tested."""
    answers, planned = assessment.answers, assessment.planned
    firsts = np.flatnonzero(changes(answers.device))
    lasts = dict(zip(firsts.tolist(), [*firsts[1:].tolist(), len(answers.y)], strict=True))
    if are_clients := assessment.devices == devices.names == assessment.clients:
        rank = np.argsort(devices.order(found.by_client() if found else None))
        firsts = firsts[np.argsort(rank[answers.device[firsts]])]
    firsts = firsts[:MOST_TIMELINES]

    def ask(first: int) -> _Asked:
        own = Answers(**{name: column[first : lasts[first]] for name, column in vars(answers).items()})
        model, (client,) = models_at(assessment, np.array([first]))
        return _Asked(own, found.drivers_between(first, lasts[first]) if found else None, model, client)

    own = {
        log: ({first: ask(first) for first in places.tolist()},) for log, places in by_log(assessment, firsts).items()
    }
    visited = assessment.logs.visit(_draft, planned.plan, bool(planned.division.folds), own=own)
    drafts, drawn = {first: draft for part in visited.values() for first, draft in part.items()}, []
    for first in firsts.tolist():
        draft, device = drafts[first], int(answers.device[first])
        standing = " · ".join(filter(None, [devices.standing(device) if are_clients else "", draft.standing]))
        loses = are_clients and devices.gains is not None and bool(devices.gains[device] < 0)
        drawn.append(
            replace(draft, name=assessment.devices[device] or "The table's rows", standing=standing, loses=loses)
        )
    return drawn, len(lasts)
