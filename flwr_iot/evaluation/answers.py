"""The rows on which a model is judged, and what it answers there."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..datasets.dataset import Dataset
from ..datasets.streams import Indices, Mask, changes
from ..device.encoded import Encoded
from ..device.federation import Federation
from ..device.log import Log
from ..device.plan import SplitRule
from ..device.scoring import Models, Scorer
from ..server.fleet import Fleet
from ..server.logs import Logs
from ..tasks import Task
from ..tasks.metrics import Metrics

_MOST_GUESSED_FROM = 1_000_000


@dataclass(frozen=True)
class Answers:
    """For each test row, in the order of the devices' streams."""

    rows: Indices
    """Its number in the whole table."""
    lines: NDArray[np.int64]
    """Its number in its own file."""
    moments: NDArray[np.float64]
    """NaN where the table has no time."""
    written: NDArray[np.float64]
    """The same by the table's own clock, which may have been put back."""
    unseen: Mask
    y: NDArray[np.float64]
    trivial: NDArray[Any]
    """The prediction of a model that looks at no feature."""
    own_trivial: NDArray[Any]
    """The same, by one that knows the device."""
    device: NDArray[Any]
    client: NDArray[np.intp]
    breaks: Mask
    """Where a row does not follow straight on from the one before."""
    scores: NDArray[Any]
    thresholds: NDArray[np.float64]
    """For a quantity, how far its interval reaches to either side."""
    origins: NDArray[np.float64]
    """The threshold of the model that scored the row, before any device raised it for itself."""
    predicted: NDArray[Any]

    @classmethod
    def joined(cls, parts: list["Answers"]) -> "Answers":
        if len(parts) == 1:
            return parts[0]
        return cls(*(np.concatenate([getattr(part, each.name) for part in parts]) for each in fields(cls)))

    def measure(self, task: Task, places: Any = slice(None), ranked: bool = True) -> Metrics:
        scores = self.scores[places] if ranked else None
        if scores is not None and np.ptp(self.origins):  # the turns' models rank together by their margins
            scores = scores - self.origins[places]
        return task.measure(self.y[places], self.predicted[places], scores)


Scored = dict[str, NDArray[Any]]
"""The fields of `Answers` from `device` on."""


def _guess(task: Task, y: NDArray[Any], own: bool) -> Any:
    labels = task.visible(y)
    return task.decide(task.trivial(np.ones(1) if labels is None else labels, own)[None], 0.0)[0]


def as_written(data: Dataset, rows: Any) -> NDArray[np.float64]:
    """Return these rows' times to show. A blank one has the time that was made up for it."""
    moments = np.full(len(rows), np.nan) if data.moments is None else data.moments[rows]
    written = moments if data.written_moments is None else data.written_moments[rows]
    return np.where(np.isnan(written), moments, written)


def _facts(log: Log, rule: SplitRule, part: str, every: int) -> dict[str, Any]:
    data, split = log.data, log.split(rule)
    rows, train = log.streams.in_order(split.holdout if part == "test" else split.validation), data.y[split.train]
    return {
        "rows": log.places[rows], "lines": data.rows[rows], "y": data.y[rows], "hashes": data.row_hashes[rows],
        "moments": np.full(len(rows), np.nan) if data.moments is None else data.moments[rows],
        "written": as_written(data, rows),
        "train": train[::every].copy(), "guess": _guess(rule.task, train, own=True) if len(train) else None,
    }  # fmt: skip


def _seen(log: Log, rule: SplitRule, wanted: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return those of the `wanted` hashes, which are sorted, that its training rows have."""
    own = log.data.row_hashes[log.split(rule).train]
    return np.unique(own[wanted[np.minimum(np.searchsorted(wanted, own), len(wanted) - 1)] == own])


def _scored(rows: Encoded, federation: Federation, part: str, models: Models) -> Scored | None:
    return scored_by(Scorer(federation, rows), part, models) if len(rows.part(part)[0]) else None


def scored_by(scorer: Scorer, part: str, models: Models) -> Scored:
    rows, (tested, scores, predicted) = scorer.rows, scorer.predictions(models, part)
    thresholds = models.threshold_of(tested.owners)
    by_the_fleets_model = bool(models.shared.weights) & ~np.isin(tested.owners, list(models.personal))
    origins = np.where(by_the_fleets_model, models.threshold, thresholds)
    device = rows.streams.device[tested.rows]
    if scorer.task.has_units:
        thresholds = (np.transpose(rows.units.at(tested.rows)[1]) * thresholds).T
    return {
        "device": device, "client": tested.owners, "breaks": rows.streams.skips(tested.rows), "scores": scores,
        "thresholds": thresholds, "origins": origins, "predicted": predicted,
    }  # fmt: skip


def in_stream_order(workers: list[Scored | None]) -> Scored:
    parts = [part for part in workers if part]
    order = np.argsort(np.concatenate([part["device"] for part in parts]), kind="stable")
    return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}


def _ranked_names(task: Task) -> list[str]:
    return [name for name in task.all_metrics if name not in task.quick_metrics]


def sums_by_client(task: Task, y: NDArray[Any], scored: Scored) -> NDArray[np.float64]:
    """Return a row for each client: its number, its metrics that rank scores, and its tally."""
    known = np.unique(np.nonzero(~np.isnan(y))[0])
    known, found = known[np.argsort(scored["client"][known], kind="stable")], []
    for own in np.split(known, np.flatnonzero(changes(scored["client"][known]))[1:]) if len(known) else ():
        ranked, tally = task.ranked(y[own], scored["scores"][own]), task.tally(y[own], scored["predicted"][own])[0]
        found.append([scored["client"][own[0]], *map(ranked.get, _ranked_names(task)), *tally])
    width = 1 + len(_ranked_names(task)) + task.tally(y[:0], scored["predicted"][:0]).shape[1]
    return np.array(found, np.float64).reshape(-1, width)


def metrics_of(task: Task, sums: NDArray[np.float64]) -> Metrics:
    """Separate models score on scales of their own, so a metric that ranks scores is the mean of the devices'."""
    if not len(sums):
        return dict.fromkeys(task.all_metrics)
    names = _ranked_names(task)
    defined = {name: column[~np.isnan(column)] for name, column in zip(names, sums[:, 1:].T, strict=False)}
    ranked = {name: float(each.mean()) if len(each) else None for name, each in defined.items()}
    return task.from_tally(sums[:, 1 + len(names) :].sum(axis=0)) | ranked


def measured_apart(task: Task, answers: Answers) -> Metrics:
    """Measure answers that each device gave with a model of its own."""
    return metrics_of(task, sums_by_client(task, answers.y, vars(answers))) | answers.measure(task, ranked=False)


class Exam:
    """The test rows of some logs. Where there are none, the validation rows stand in."""

    def __init__(self, logs: Logs, fleet: Fleet, rule: SplitRule, federation: Federation) -> None:
        self.fleet, self.federation = fleet, federation.in_one_place(federation.active)
        self.part = "test" if any(size.test for size in fleet.sizes.values()) else "validation"
        every = 1 + sum(size.train for size in fleet.sizes.values()) // _MOST_GUESSED_FROM
        facts = list(logs.visit(_facts, rule, self.part, every).values())
        joined = {name: np.concatenate([each[name] for each in facts]) for name in facts[0] if name != "guess"}
        train, hashes = joined.pop("train"), joined.pop("hashes")
        seen = np.concatenate(list(logs.visit(_seen, rule, np.unique(hashes)).values()))
        fleets = _guess(rule.task, train, own=True)
        guesses = [fleets if each["guess"] is None else each["guess"] for each in facts]
        self.known: dict[str, Any] = joined | {
            "unseen": ~np.isin(hashes, seen),
            "trivial": np.broadcast_to(_guess(rule.task, train, own=False), hashes.shape),
            "own_trivial": np.repeat(guesses, [len(each["y"]) for each in facts]),
        }

    def scored(self, models: Models) -> Scored:
        return in_stream_order(self.fleet.on_streams(_scored, self.federation, self.part, models=models))

    def answers(self, scored: Scored) -> Answers:
        return Answers(**self.known, **scored)

    def measure(self, models: Models) -> Metrics:
        return self.answers(self.scored(models)).measure(self.federation.task)
