"""The parts of a run's summary that come from the counts which its devices send."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..evaluation.assessment import in_time
from ..evaluation.forecasts import describe_lags
from ..evaluation.summary import with_targets
from ..evaluation.summary_keys import ClientsSummary, ScoresSummary
from ..models.model import Model
from ..server.setup import Planned
from ..tasks import Task
from ..tasks.metrics import RANKED, Metrics
from ..tasks.regress import INTERVAL_LEVEL, coverage
from ..tasks.sums import ScoreSums, evaluation_of
from .exchange import Counts

_NO_TARGETS = np.zeros(0)


def _measured(task: Task, tallies: Sequence[list[float] | None]) -> Metrics:
    blank: Metrics = dict.fromkeys(task.all_metrics)
    if not (given := [tally for tally in tallies if tally is not None]):
        return blank
    tally = np.sum(given, axis=0).reshape(task.tally(np.zeros(1), np.zeros(1, np.intp))[0].shape)
    with np.errstate(all="ignore"):
        scores = task.from_tally(tally)
    if not all(score is None or (isinstance(score, float) and np.isfinite(score)) for score in scores.values()):
        raise ValueError
    return blank | scores


def _joined(task: Task, fleet: Sequence[Counts]) -> ScoreSums | None:
    return ScoreSums.joined([each.scores.sums(task, client) for client, each in enumerate(fleet)])


def scores_from(task: Task, fleet: Sequence[Counts]) -> Metrics:
    """Raises `ValueError` for counts that no rows of this task could give."""
    none = task.describe(_NO_TARGETS)[1]
    for counts in fleet:
        whole = not task.classes or all(isinstance(rows, int) for rows in counts.targets or ())
        if not whole or len(counts.targets or none) != len(none) or len(counts.classes) not in (0, task.classes):
            raise ValueError
    _measured(task, [each.trivial_tally for each in fleet])
    sums = _joined(task, fleet)
    ranked = evaluation_of(task, sums, RANKED[0]).metrics if sums and task.raises_alarms else {}
    return _measured(task, [each.tally for each in fleet]) | {name: ranked[name] for name in RANKED if name in ranked}


def describe_devices(planned: Planned, names: list[str], fleet: Sequence[Counts]) -> ClientsSummary:
    task = planned.settings.task
    parts = {"total": "rows", "train": "train", "global_test": "validation", "holdout": "test"}
    summary = ClientsSummary(
        rows={key: sum(getattr(each, part) for each in fleet) for key, part in parts.items()}, server_rows=0,
        client_names=names, client_rows=[each.train for each in fleet], rows_shared=0,
        clients_without_rows=len(names) - len(planned.federation.active),
        wild_statistics={names[client]: column for client, column in planned.wild.items()},
    )  # fmt: skip
    targets = [each.targets or task.describe(_NO_TARGETS)[1] for each in fleet]
    return with_targets(
        summary, planned, targets, np.sum([each.classes or [0] * task.classes for each in fleet], axis=0)
    )


def _alarms(fleet: Sequence[Counts], model: Model) -> dict[str, Any]:
    counts: dict[str, Any] = {"episodes": 0} | dict.fromkeys(
        ("incidents", "caught", "false_alarms", "median_delay_rows")
    )
    for name in list(counts)[:-1]:
        given = [each.alarms[name] for each in fleet if name in each.alarms]
        counts[name] = sum(given) if given else counts[name]
    hits, actual, _ = np.sum([each.tally or [0] * 9 for each in fleet], axis=0).reshape(3, -1)
    counts["false_alarm_rate"] = float(1 - hits[0] / actual[0]) if actual[0] else None
    return in_time(counts, sum((each.test or each.validation) * each.step for each in fleet if each.alarms), 1.0, model)


def by_device(task: Task, names: list[str], fleet: Sequence[Counts], scores: ScoresSummary) -> ScoresSummary:
    own = [scores_from(task, [each]) for each in fleet]
    return {
        **scores,
        "per_client": [
            {"name": name, "rows": each.test, "holdout": measured}
            for name, each, measured in zip(names, fleet, own, strict=True)
        ],
        "client_scores": [measured[task.headline] for measured in own],
        "personal_models": [name for name, each in zip(names, fleet, strict=True) if each.personal],
    }


def fleets_scores(task: Task, fleet: Sequence[Counts], model: Model) -> ScoresSummary:
    """No device knows which of its test rows another has trained on, so there are no scores on unseen rows."""
    scores = scores_from(task, fleet)
    summary = ScoresSummary(
        holdout=scores, unseen={}, selected_on=not any(each.test for each in fleet), comparison=None, per_client=[],
        baseline={**_measured(task, [each.trivial_tally for each in fleet]), "name": task.trivial_name},
        client_scores=[], personal_models=[], threshold=model.threshold if task.raises_alarms else None,
        alarms=_alarms(fleet, model) if task.raises_alarms else None,
    )  # fmt: skip
    if model.blueprint.lags:
        summary["forecast"] = describe_lags(model.blueprint.lags)
    if task.has_units and (sums := _joined(task, fleet)):
        cells, rows = sums.counts[:, 2:].T
        summary["intervals"] = {"level": INTERVAL_LEVEL, "coverage": coverage(cells, rows, model.threshold)}
    return summary
