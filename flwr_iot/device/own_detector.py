"""The detector without labels that one device can fit by itself, in a run that learns from labels."""

import numpy as np

from ..algorithms.detectors import Covariance, Matrix
from ..algorithms.finetune import STRETCHES, beyond_noise
from ..clients.training import dense
from ..models.distance import ALARMS_AT, DistanceLogit
from ..models.linear import Linear
from ..models.predictor import Predictor
from ..seeds import generator
from ..tasks.histogram import Histogram, bins_of
from ..tasks.reconstruct import Distance
from .encoded import Encoded
from .federation import Federation

_MOST_INPUTS, _MOST_ROWS = 600, 50_000
_LONGEST_SPAN = 13  # a longer mean goes on alarming long after a fault has ended
_FALSE_ALARM_RATE = 0.01


class _Quick(Covariance):
    """For a long window, in which the quickest running mean is long enough."""

    def lasting(self, covariance: Matrix, errors: Matrix, own: Matrix, means: list[Matrix]) -> tuple[Matrix, Matrix]:
        return super().lasting(covariance, errors, own, [means[0], means[0], means[2]])


def own_detector(federation: Federation, rows: Encoded, client: int) -> Predictor | None:
    if (key := ("detector", client)) not in rows.fitted_alone:
        rows.fitted_alone[key] = _fitted(federation, rows, client)
    detector: Predictor | None = rows.fitted_alone[key]
    return detector


def _fitted(federation: Federation, rows: Encoded, client: int) -> Predictor | None:
    """Labels only say which rows are normal, and where to alarm. Rows too wide, or too few normal ones, give none."""
    shape, task, train = federation.shape, federation.task, rows.clients[client].train[-_MOST_ROWS:]
    if rows.x.ndim != 2 or shape.used > _MOST_INPUTS:
        return None
    x, y = dense(rows.x[train]), rows.y[train] if task.supervised else np.zeros(len(train))
    spans = [2 / rate - 1 for rate in shape.rates]
    quick = bool(spans) and spans[1] > _LONGEST_SPAN
    lingers = 2 * spans[0 if quick else 1] if spans else 0
    normal = np.arange(len(y)) - np.maximum.accumulate(np.where(y == 1, np.arange(len(y)), -np.inf)) > lingers
    if normal.sum() <= shape.outputs:
        return None
    algorithm, plain = (_Quick if quick else Covariance)(shape), Linear((x.shape[1], shape.outputs))
    weights = algorithm.fitted(algorithm.statistics(x[normal]), plain.initial_weights(generator(0, "weights")))
    family = DistanceLogit(federation.family)
    scores = family.outputs(weights, x, np.arange(len(x)))[:, 0] + ALARMS_AT
    rule = Distance(
        classes=2, tune_threshold=not task.false_alarm_rate, with_history=bool(spans),
        false_alarm_rate=task.false_alarm_rate or _FALSE_ALARM_RATE,
    )  # fmt: skip
    threshold = max(rule.threshold(Histogram(y.astype(np.int64), bins_of(scores), np.ones(len(y)))), 1e-6)
    return Predictor(
        family, {key: array * np.float32((ALARMS_AT / threshold) ** 0.5) for key, array in weights.items()}
    )


def better_detector(federation: Federation, rows: Encoded, client: int, rival: Predictor) -> Predictor | None:
    """Return the device's detector, if it gets clearly fewer validation rows wrong than `rival` at its best."""
    task, at = federation.task, rows.clients[client].validation
    if (
        not task.raises_alarms
        or task.learns_the_normal
        or len(at) < STRETCHES
        or not task.can_choose_on(y := rows.y[at])
    ):
        return None
    if (detector := own_detector(federation, rows, client)) is None:
        return None
    theirs, ours = (model.scores(task, rows.x, at, rows.readings, rows.units) for model in (rival, detector))
    gains = (task.decide(theirs, task.best_threshold(y, theirs)) != y).astype(float) - (task.decide(ours, 0.0) != y)
    return detector if beyond_noise(np.array([each.mean() for each in np.array_split(gains, STRETCHES)])) else None
