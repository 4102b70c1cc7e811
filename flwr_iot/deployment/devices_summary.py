"""The part of a run's summary that comes from the counts which its devices send."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from ..datasets.audit import audit
from ..run.setup import Setup
from ..run.summary import describe_data
from ..tasks import Task
from ..tasks.metrics import Metrics
from .exchange import Counts

_NO_TARGETS = np.zeros(0)


def scores_from(task: Task, counts: Counts) -> Metrics:
    """Raises `ValueError` for counts that no rows of this task could give."""
    blank: Metrics = dict.fromkeys(task.all_metrics)
    none = task.describe(_NO_TARGETS)[1]
    if counts.targets is not None and len(counts.targets) != len(none):
        raise ValueError
    if task.classes and not all(isinstance(rows, int) for rows in counts.targets or ()):
        raise ValueError
    if counts.tally is None:
        return blank
    tally = np.array(counts.tally).reshape(task.tally(np.zeros(1), np.zeros(1, np.intp))[0].shape)
    with np.errstate(all="ignore"):
        scores = task.from_tally(tally)
    if not all(score is None or (isinstance(score, float) and np.isfinite(score)) for score in scores.values()):
        raise ValueError
    return blank | scores


def devices_summary(setup: Setup, names: list[str], counts: Mapping[int, Counts]) -> dict[str, Any]:
    task, division, own = setup.task, setup.division, describe_data(setup)
    everyone = [counts.get(client, Counts()) for client in range(len(names))]
    scores, rows = [scores_from(task, each) for each in everyone], [each.rows for each in everyone]
    notes = [
        "The devices' rows are not on the server. In the audit, the unseen rows and the baseline, the server's global "
        "test set stands in for them."
    ]
    if setup.settings.method.privacy.dp_clip:
        notes.append("Under privacy the devices send no counts, so their rows and their scores are not known here.")
    elif absent := [name for client, name in enumerate(names) if client not in counts]:
        notes.append(f"No counts came from {', '.join(absent)}.")
    summary = {
        "rows": own["rows"] | {"total": own["rows"]["total"] + sum(rows), "train": sum(rows)},
        "notes": own["notes"] + notes,
        "audit": asdict(audit(setup.data, division.streams, [division.split], division.in_order)),
        "client_names": names,
        "client_rows": rows,
        "clients_without_rows": 0,
        "per_client": [
            {"name": name, "rows": each.test_rows, "holdout": measured}
            for name, each, measured in zip(names, everyone, scores, strict=True)
        ],
        "client_scores": [measured[task.headline] for measured in scores],
        "personal_models": [name for name, each in zip(names, everyone, strict=True) if each.personal],
    }
    if setup.data.target:
        key, none = task.describe(_NO_TARGETS)
        summary[key] = [each.targets or none for each in everyone]
        if task.classes:
            in_all = np.sum([list(own["classes"].values()), *summary[key]], axis=0)
            summary["classes"] = dict(zip(own["classes"], in_all.tolist(), strict=True))
    return summary
