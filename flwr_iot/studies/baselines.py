"""What a study measures federation against. `alone` and `centralised` are the arms of a run's own comparison."""

import time
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..datasets.streams import Indices
from ..device.encoded import Encoded
from ..device.federation import Federation
from ..device.scoring import Models, Scorer
from ..errors import require
from ..evaluation.answers import Answers, measured_apart, scored_by
from ..evaluation.comparison import Comparison, exam_of
from ..evaluation.summary import describe_clients, describe_plan
from ..models.predictor import Predictor
from ..server.fleet import Fleet
from ..server.setup import Setup
from ..tasks.alarms import count_alarms
from ..tasks.sums import alarm_rule_of

_ARMS = {"centralised": "pooled", "alone": "alone"}


class _Boosted(Scorer):
    """Gradient boosting on the pooled readings and their history."""

    def __init__(self, federation: Federation, rows: Encoded) -> None:
        super().__init__(federation, rows)
        assert rows.raw is not None
        self.values, train = rows.raw.values, np.sort(rows.part("train")[0])
        self.score = self.task.boosted(self.values[train], rows.y[train], federation.seed % (1 << 32))

    def scores(self, models: Models, rows: Indices, owners: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(self.score(self.values[rows]))


def _boosted(setup: Setup) -> Answers:
    federation, exam, task = setup.federation, exam_of(setup), setup.settings.task
    scorer = _Boosted(federation, Fleet.of_logs(setup.logs, setup.plan, federation.local, True).in_one_piece())
    models, (rows, owners) = Models(Predictor(federation.family, {})), scorer.validation
    models = replace(models, threshold=task.best_threshold(scorer.rows.y[rows], scorer.scores(models, rows, owners)))
    if federation.debounces:
        models = replace(models, debounce=alarm_rule_of(task, scorer.alarm_counts(models)))
    return exam.answers(scored_by(scorer, exam.part, models))


def baseline_summary(name: str, setup: Setup) -> dict[str, Any]:
    began, task = time.perf_counter(), setup.settings.task
    if name in _ARMS:
        answers = Comparison(setup).run([_ARMS[name]])[_ARMS[name]]
    else:
        require(task.supervised, "The boosting baseline needs labels, so it cannot go with --unsupervised.")
        turns = map(setup.fold, range(len(setup.division.folds))) if setup.division.folds else [setup]
        answers = Answers.joined(list(map(_boosted, turns)))
    return {
        **describe_plan(setup),
        **describe_clients(setup),
        "holdout": measured_apart(task, answers) if name == "alone" else answers.measure(task),
        "alarms": count_alarms(answers.y, answers.predicted == 1, answers.breaks) if task.raises_alarms else None,
        "seconds": time.perf_counter() - began,
        "bytes": 0,
        "bytes_up": 0,
    }
