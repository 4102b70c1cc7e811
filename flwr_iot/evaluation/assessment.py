"""Scores the final model on the test rows."""

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from ..clients.scoring import confusion
from ..models.model import Model
from ..seeds import generator
from ..server.logs import Logs
from ..server.setup import Planned
from ..tasks import Task, metrics
from ..tasks.alarms import count_alarms
from .answers import Answers, measured_apart
from .forecasts import Forecasts, better_from_the_past, describe_forecasts, intervals
from .rivals import CONSTANT
from .summary_keys import ScoresSummary, VerdictSummary
from .verdict import Tested, judge

_MOST_RANKED_CLIENTS = 2000
_DAY = 86_400


def by_class(scores: ScoresSummary, labels: tuple[str, ...], counts: NDArray[np.int64]) -> ScoresSummary:
    """Add what follows from the `counts` of rows by actual and predicted class."""
    figures = metrics.per_class(counts.diagonal(), counts.sum(axis=1), counts.sum(axis=0))
    scores["confusion"] = counts.tolist()
    scores["per_class"] = {
        label: {name: float(each[index]) for name, each in figures.items()} | {"rows": int(counts[index].sum())}
        for index, label in enumerate(labels)
    }
    return scores


def in_time(counts: dict[str, Any], rows: float, step: float, model: Model) -> dict[str, Any]:
    """Add to the `counts` of alarms on so many test rows what follows from the seconds between two, if known."""
    days, false_alarms, delay = rows * step / _DAY, counts["false_alarms"], counts["median_delay_rows"]
    return counts | {
        "debounce": list(model.debounce),
        "device_days": days or None,
        "false_alarms_per_device_day": false_alarms / days if days and false_alarms is not None else None,
        "median_delay_seconds": delay * step if step and delay is not None else None,
    }


class Beside(NamedTuple):
    """What else a simulation has measured, or can."""

    rivals: Mapping[str, metrics.Metrics] = {}
    global_model: metrics.Metrics | None = None
    """Its scores without the personal models, where those would hide how good it is."""
    again: Callable[[int], Answers] | None = None
    """Trains the federated arm with another seed."""
    earlier: metrics.Metrics | None = None
    """The scores of the model that `--start-from` began with."""


@dataclass
class Assessment:
    """The final model, and how each arm answered on the rows that decide the result."""

    planned: Planned
    logs: Logs
    devices: list[str]
    """The name of each stream of the logs."""
    clients: list[str]
    model: Model
    arms: dict[str, Answers]
    tested: Tested
    beside: Beside = Beside()  # noqa: RUF009

    @property
    def answers(self) -> Answers:
        return self.arms["federated"]

    @property
    def task(self) -> Task:
        return self.planned.settings.task

    @property
    def step(self) -> float:
        """The usual seconds between two test rows, or 0."""
        steps = np.diff(self.answers.moments)[~self.answers.breaks[1:]]
        timed = self.planned.head.dated and self.tested.in_order and (steps > 0).any()
        return float(np.median(steps[steps > 0])) if timed else 0.0

    def holdout_file(self) -> bytes:
        answers, task = self.answers, self.task
        actual = pa.array(answers.y, from_pandas=True)
        columns = {
            "row": answers.rows, **({"step": answers.steps} if isinstance(answers, Forecasts) else {}),
            "unseen": answers.unseen,
            "actual": actual.cast(pa.int64()) if task.classes else actual,
            "predicted": answers.predicted, **({"score": answers.scores} if task.raises_alarms else {}),
            "client": answers.client,
        }  # fmt: skip
        if task.has_units:
            lowest = lags.lowest if (lags := self.model.blueprint.lags) else -np.inf
            columns["low"] = np.maximum(answers.predicted - answers.thresholds, lowest)
            columns["high"] = answers.predicted + answers.thresholds
        file = io.BytesIO()
        pyarrow.csv.write_csv(pa.table(columns).take(np.argsort(answers.rows, kind="stable")), file)
        return file.getvalue()

    def scores(self, held_out: bool) -> ScoresSummary:
        task, answers, per_client, labels = self.task, self.answers, self._per_client(), self.model.blueprint.labels
        measured = {arm: each.measure(task) for arm, each in self.arms.items()}
        kept_alone = self.planned.settings.method.personal == "alone" and not self.tested.new_devices
        for arm in self.arms.keys() & {"federated" if kept_alone else "alone"}:
            measured[arm] = measured_apart(task, self.arms[arm])
        scores = ScoresSummary(
            holdout=measured["federated"],
            unseen={**answers.measure(task, answers.unseen), "rows": int(answers.unseen.sum())},
            baseline={**task.measure(answers.y, answers.trivial, 0 * answers.scores), "name": task.trivial_name},
            selected_on=not held_out,
            comparison=measured if len(self.arms) > 1 else None,
            rivals={**self.beside.rivals, CONSTANT: task.measure(answers.y, answers.own_trivial, 0 * answers.scores)},
            kept_alone=kept_alone,
            global_model=self.beside.global_model,
            per_client=per_client,
            client_scores=[client["holdout"][task.headline] for client in per_client],
            personal_models=list(self.model.personal),
            threshold=None,
            alarms=None,
        )
        if task.has_units:
            scores["intervals"] = intervals(answers)
        if isinstance(answers, Forecasts) and (lags := self.model.blueprint.lags):
            scores["forecast"], scores["baseline"]["name"] = describe_forecasts(answers, lags), answers.best_rule
            rules = {name: task.measure(answers.y, guess) for name, guess in answers.rules.items()}
            scores["rivals"] = {**self.beside.rivals, **rules}
        elif task.has_units and self.tested.in_order:
            scores["better_from_the_past"] = better_from_the_past(answers, self.planned.head.dated)
        if task.raises_alarms:
            counts = count_alarms(answers.y, answers.predicted == 1, answers.breaks)
            scores["threshold"], scores["alarms"] = (
                self.model.threshold,
                in_time(counts, len(answers.y), self.step, self.model),
            )
        if not task.classes or not self.planned.head.target:
            return scores
        scores["unseen"]["classes"] = dict(zip(labels, task.describe(answers.y[answers.unseen])[1], strict=True))
        known = ~np.isnan(answers.y)
        return by_class(scores, labels, confusion(answers.y[known], answers.predicted[known], len(labels)))

    def verdict(self) -> VerdictSummary:
        rng = generator(self.planned.settings.seed, "verdict")
        return judge(self.task, self.arms, self.clients, self.tested, rng, self.beside.again)

    def _per_client(self) -> list[dict[str, Any]]:
        task, owner = self.task, self.answers.client
        order, ranked = np.argsort(owner, kind="stable"), len(self.clients) <= _MOST_RANKED_CLIENTS
        places = np.split(order, np.cumsum(np.bincount(owner, None, len(self.clients)))[:-1])
        blank = dict.fromkeys(task.all_metrics)
        return [
            {"name": name, "rows": len(own)}
            | {
                "holdout" if arm == "federated" else arm: blank | answers.measure(task, own, ranked)
                for arm, answers in self.arms.items()
            }
            for name, own in zip(self.clients, places, strict=True)
        ]
