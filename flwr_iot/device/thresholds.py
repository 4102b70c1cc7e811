"""What the devices' validation scores say beyond the fleet's threshold: those for other rates, and each one's own."""

from dataclasses import replace

import numpy as np

from ..datasets.streams import changes
from ..tasks import Task
from ..tasks.alarms import FALSE_ALARM_RATES, own_threshold
from ..tasks.histogram import Histogram
from ..tasks.reconstruct import Reconstruct
from ..tasks.sums import ScoreSums
from .federation import Federation

_FEWEST_ROWS = 20  # fewer have no quartiles to speak of


def normal_quantiles(task: Task, histogram: Histogram | None) -> list[float]:
    """Return the threshold that the task would choose for each of `FALSE_ALARM_RATES`."""
    if histogram is None:
        return []
    tasks = (replace(task, false_alarm_rate=rate, tune_threshold=False) for rate in FALSE_ALARM_RATES)
    return [each.threshold(histogram) for each in tasks]


def has_own_thresholds(federation: Federation) -> bool:
    """Without labels, a device that is scaled by its own rows may also be noisier than the fleet."""
    task, method = federation.task, federation.method
    return not task.supervised and task.with_history and method.personal == "scale" and not method.privacy.dp_clip


def own_thresholds(task: Task, fleets: float, sums: ScoreSums | None) -> dict[int, float]:
    """Return those that differ from the fleet's."""
    if sums is None or not isinstance(task, Reconstruct):
        return {}
    counts, found = sums.counts[np.argsort(sums.counts[:, 0], kind="stable")], {}
    for own in np.split(counts, np.flatnonzero(changes(counts[:, 0]))[1:]):
        client, label, cell, rows = own.T
        if rows.sum() >= _FEWEST_ROWS:
            by_itself = task.by_lower_half(Histogram(label, cell, rows.astype(np.float64)))
            found[int(client[0])] = own_threshold(fleets, by_itself, int(rows.sum()))
    return {client: threshold for client, threshold in found.items() if threshold != fleets}
