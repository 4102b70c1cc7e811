"""Where a real device differs from a simulated one: it reads its own file, and keeps back what rests on few rows."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import RecordDict

from ..datasets.dataset import Schema, load_like
from ..datasets.notes import Note
from ..datasets.statistics import FEWEST_ROWS, Numbers
from ..device.cohort import Cohort
from ..device.encoding import encode
from ..device.federation import Federation
from ..device.log import Log
from ..device.plan import SplitRule
from ..device.replies import reply_to
from ..device.scoring import Models, weights_in_sums
from ..errors import LOG, DataError
from ..tasks.alarms import count_alarms
from .exchange import Counts, Scores, read
from .prepared import Prepared, with_users_code
from .questions import QUESTIONS, Addressee, DevicePlan


def _log(table: Path, schema: Schema, rule: SplitRule, client: int) -> Log:
    data, task = load_like(schema, table), rule.task
    for note in filter(None, [*data.notes, data.time_fault]):
        LOG.warning("%s", note)
    if data.new_labels and task.supervised:
        raise DataError(f"{table} holds the label {next(iter(data.new_labels))!r}, which the run does not know.")
    log = Log.of(replace(data, owners=None), client)
    split = log.split(rule)
    rows = len(log.learnt_from(rule, split)) if len(split.train) else len(split.validation)
    if rows < FEWEST_ROWS:
        raise DataError(
            f"{table} has {rows} rows to train on{', with a target' * task.supervised}. An update from fewer "
            f"than {FEWEST_ROWS} would give their readings away."
        )
    return log


def answer(table: Path, content: RecordDict) -> Note:
    (kind,), asked = (each for each in QUESTIONS if each.__name__ in content), read(Addressee, content)
    question: Any = read(kind, content)
    if "fewest" in kind.model_fields:
        question.fewest = FEWEST_ROWS
    answered: Note = reply_to(_log(table, asked.table, question.rule, asked.client), question)
    return answered


def prepare(table: Path, told: DevicePlan, client: int) -> Prepared:
    blueprint, rule = told.plan.blueprint, told.plan.rule
    federation = Federation(
        blueprint.family, blueprint.shape, rule.task, rule.seed, told.local, told.method, told.schedule, told.clients,
        range(told.clients), expected_steps=told.expected_steps,
    )  # fmt: skip
    log = _log(table, blueprint.table, rule, client)
    rows = encode(log, told.plan, replace(federation, method=with_users_code(told.method)).needs_readings)
    own = blueprint.model_copy(update={"fleet_scale": rows.scales[client].tolist()} if rows.scales else {})
    step = log.streams.usual_step(log.data.moments, np.arange(len(rows.y))) if log.data.dated else 0.0
    return Prepared(federation, rows, own.model_dump_json(), step)


def counts(cohort: Cohort, models: Models, guess: float, step: float) -> Counts:
    """Return how the device's own model does on its test rows."""
    task, y, (own,) = cohort.federation.task, cohort.rows.y, cohort.rows.clients.values()
    # The least and the greatest of a quantity are single readings, so the means of groups stand in for the rows.
    targets = y.reshape(len(y), -1)[own.train, 0]
    targets = targets if task.classes else np.array(Numbers.of(targets, blurred=True).quantiles)
    said = Counts(
        rows=len(y), train=len(own.train), validation=len(own.validation), test=len(own.test),
        targets=task.describe(targets)[1], classes=task.describe(y)[1] if task.classes else [],
        personal=bool(models.personal), step=step,
    )  # fmt: skip
    part = "test" if len(own.test) else "validation"
    if len(getattr(own, part)) < FEWEST_ROWS:
        return said
    tested, _, predicted = cohort.scorer.predictions(models, part)
    y = y[tested.rows]
    if np.count_nonzero(known := ~np.isnan(y)) >= FEWEST_ROWS:
        guesses = np.full(y.shape, guess).astype(predicted.dtype)
        # Errors are sums of readings, and the other tallies only count rows.
        weights = weights_in_sums(task, cohort.rows, tested.rows, tested.owners) if task.has_units else np.ones(len(y))
        said.tally, said.trivial_tally = (
            task.tally(y[known], each[known], rows=weights[np.nonzero(known)[0]])[0].tolist()
            for each in (predicted, guesses)
        )
    if task.raises_alarms:
        alarms = count_alarms(y, predicted == 1, cohort.rows.streams.skips(tested.rows))
        said.alarms = {name: count for name, count in alarms.items() if isinstance(count, int)}
    if task.raises_alarms or task.has_units:
        said.scores = Scores.of(cohort.scorer.sums(models, part, blurred=True))
    return said
