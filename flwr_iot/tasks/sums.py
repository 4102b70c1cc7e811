"""What devices say of a model's scores on their own rows, and what the server makes of that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..datasets.streams import changes
from ..datasets.wild import upper_quartile
from . import metrics
from .alarms import NO_DEBOUNCE, Debounce
from .histogram import BINS, Histogram
from .task import Task, Values

_FEWEST_BOUNDED = 3
_MOST_ROWS, _MOST_ERROR = 2.0, 3.0  # in upper quartiles of the devices
_F1_TO_SPARE = 0.01
_FEW_ROWS = 30  # a mean or a count of fewer varies a lot by chance


@dataclass(frozen=True)
class ScoreSums:
    """Each client's own sums. Those of different clients are put side by side, so their grouping changes no bit."""

    clients: NDArray[np.int64]
    totals: NDArray[np.float64]
    """For each client, the sums of the task's `terms`."""
    counts: NDArray[np.int64]
    """Four columns: a client, a class, one of the task's `cells`, and the number of such rows."""

    @classmethod
    def of(cls, task: Task, owner: Values, y: Values, terms: Values, cells: Values) -> "ScoreSums":
        """The rows of each `owner` stand together."""
        firsts = np.flatnonzero(changes(owner))
        totals = np.add.reduceat(terms, firsts, dtype=np.float64) if len(firsts) else np.zeros((0, terms.shape[1]))
        shape = int(owner.max(initial=0)) + 1, task.classes + 1, BINS * (task.classes + 1)
        label = np.fmin(y, task.classes).astype(np.int64) if task.classes else np.zeros_like(owner)
        keys, rows = np.unique((owner * shape[1] + label)[:, None] * shape[2] + cells, return_counts=True)
        return cls(owner[firsts], totals, np.column_stack([*np.unravel_index(keys, shape), rows]))

    @classmethod
    def joined(cls, parts: Sequence["ScoreSums | None"]) -> "ScoreSums | None":
        if not (given := [each for each in parts if each]):
            return None
        clients, totals, counts = (np.concatenate([getattr(each, name) for each in given]) for name in vars(given[0]))
        order = np.argsort(clients)
        return cls(clients[order], totals[order], counts)


@dataclass(frozen=True)
class Evaluation:
    metrics: metrics.Metrics
    loss: float
    threshold: float
    rank: tuple[float, float]
    """Higher is better: the metric that chooses, and then the loss."""
    telling: bool = True
    """Rows that lack a class would favour the model that never predicts it."""
    histogram: Histogram | None = None


def most_allowed(figures: NDArray[Any], quartiles: float = _MOST_ROWS) -> Any:
    """Return how high one device's figure may count, where up to a quarter of them could be made up."""
    return quartiles * upper_quartile(figures)


def _bounded_totals(task: Task, totals: NDArray[np.float64]) -> NDArray[np.float64]:
    totals = totals[totals[:, 0] > 0]
    if len(totals) < _FEWEST_BOUNDED:
        return totals
    rows, errors = totals[:, :1], slice(1, 1 + task.error_terms)
    means = totals / rows
    most = most_allowed(means[:, errors], _MOST_ERROR) * np.maximum(1, _FEW_ROWS / rows)
    most[:, 0] = np.maximum(most[:, 0], _MOST_ERROR)  # most devices' loss may be near 0, and an honest one's near 1
    means[:, errors] = np.minimum(means[:, errors], most)
    return np.asarray(means * np.minimum(rows, max(_FEW_ROWS, most_allowed(rows[:, 0]))))


def _bounded_rows(sums: ScoreSums, by_class: bool) -> NDArray[np.float64]:
    """Scale down what a device claims of each class, if that is far more than the others that have any."""
    client, label, _, rows = sums.counts.T
    place, label = np.searchsorted(sums.clients, client), label * by_class
    groups, group = np.unique(label * len(sums.clients) + place, return_inverse=True)
    claimed, most = np.bincount(group, rows), most_allowed(np.bincount(place, rows))
    share = np.ones(len(groups))
    for holders in np.split(np.arange(len(groups)), np.flatnonzero(changes(groups // len(sums.clients)))[1:]):
        share[holders] = max(_FEW_ROWS, min(most, most_allowed(claimed[holders]))) / claimed[holders]
    return np.asarray(np.ceil(rows * np.minimum(share, 1)[group] * 1024) / 1024)  # so that sums of these are exact


def evaluation_of(task: Task, sums: ScoreSums | None, select_by: str, bounded: bool = False) -> Evaluation:
    """With `bounded`, no device counts for much more than the others, whatever rows or errors it claims."""
    if sums is None:
        return Evaluation({}, 0.0, 0.0, (0.0, 0.0), telling=False)
    ranked, rows = select_by in metrics.RANKED, sums.counts[:, 3].astype(np.float64)
    bounded = bounded and len(sums.clients) >= _FEWEST_BOUNDED
    if bounded and len(rows):
        rows = _bounded_rows(sums, task.supervised)
    with np.errstate(all="ignore"):
        totals = (_bounded_totals(task, np.nan_to_num(sums.totals, nan=np.inf)) if bounded else sums.totals).sum(axis=0)
    if not np.isfinite(totals).all():
        return Evaluation({}, math.inf, 0.0, (math.nan, math.nan))
    histogram = Histogram(sums.counts[:, 1], sums.counts[:, 2], rows)
    measured, threshold = task.from_sums(totals, histogram, ranked)
    loss, merit = measured["loss"] or 0.0, metrics.signed(select_by, measured[select_by] or 0.0)
    telling = task.can_choose_on(histogram.y if len(rows) else totals)
    return Evaluation(measured, loss, threshold, (merit, -loss), telling, histogram)


def alarm_rule_of(task: Task, devices: Sequence[NDArray[np.int64]], bounded: bool = False) -> Debounce:
    """Return the shortest rule with the fewest false episodes that costs no incident and no F1.

    Each device has a row for each rule: false episodes, incidents caught, anomalous rows caught, and rows got wrong.
    """
    if not devices:
        return NO_DEBOUNCE
    counts = np.array(devices)
    if bounded and len(counts) >= _FEWEST_BOUNDED:
        claims = counts.max(axis=1, keepdims=True)
        most = [most_allowed(each[each > 0]) if each.any() else 0 for each in claims[:, 0].T]
        counts = np.rint(counts * np.minimum(1, np.maximum(most, _FEW_ROWS) / np.maximum(claims, 1)))
    false_episodes, caught, hits, wrong = counts.sum(axis=0).T
    f1 = 2 * hits / np.maximum(1, 2 * hits + wrong)
    harmless = (caught >= caught[0]) & (f1 >= f1[0] - _F1_TO_SPARE)
    return task.alarm_rules[int(np.argmin(np.where(harmless, false_episodes, np.inf)))]
