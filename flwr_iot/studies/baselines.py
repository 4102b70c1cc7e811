"""What a study measures federation against. `alone` and `centralised` are the arms of a run's own comparison."""

import time
from typing import Any

import numpy as np

from ..engines.pool import LocalPool
from ..errors import require
from ..run.answers import Answers, Exam
from ..run.comparison import Comparison
from ..run.setup import Setup
from ..run.summary import describe_data
from ..tasks.alarms import count_alarms
from ..tasks.metrics import best_threshold

_ARMS = {"centralised": "pooled", "alone": "alone"}


def _boosted(setup: Setup) -> Answers:
    """Gradient boosting on the pooled readings and their history, with a threshold chosen on the global test set."""
    inputs, task, y, split, exam = setup.inputs, setup.task, setup.data.y, setup.split, Exam.of(setup)
    x = inputs.values if inputs.past is None else np.hstack([inputs.values, inputs.past])
    train = split.train[~np.isnan(y[split.train])]
    score = task.boosted(x[train], y[train], setup.settings.seed % (1 << 32))
    threshold = best_threshold(y[split.global_test], score(x[split.global_test]), 0.0) if task.raises_alarms else 0.0
    return exam.answers(score(x[exam.questions.rows]), np.full(len(exam.questions.rows), threshold))


def baseline_summary(name: str, setup: Setup) -> dict[str, Any]:
    began, task = time.perf_counter(), setup.task
    if name in _ARMS:
        answers = Comparison(setup, [_ARMS[name]]).run(LocalPool())[_ARMS[name]]
    else:
        require(task.supervised, "Boosting learns from labels, which a run without labels cannot use.")
        answers = Answers.joined(
            [_boosted(each) for each in map(setup.fold, range(len(setup.division.folds)))] or [_boosted(setup)]
        )
    return describe_data(setup) | {
        "holdout": answers.measure(task),
        "alarms": count_alarms(answers.y, answers.predicted == 1, answers.breaks) if task.raises_alarms else None,
        "seconds": time.perf_counter() - began,
        "bytes": 0,
        "bytes_up": 0,
    }
