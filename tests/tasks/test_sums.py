"""What the server makes of devices' sums, against scikit-learn on the rows themselves."""

import numpy as np
import pytest
from sklearn import metrics

from flwr_iot.tasks import Classify, Detect, Regress
from flwr_iot.tasks.sums import ScoreSums, alarm_rule_of, evaluation_of

RNG = np.random.default_rng(0)
OWNER = np.repeat(np.arange(8), 500)
Y = (RNG.random(4000) < 0.2).astype(float)
LOGITS = (RNG.normal(size=4000) + 2.5 * Y - 2).astype(np.float32)


def sums(task, y, outputs, owner=OWNER, ranked=True):
    scores = outputs[:, 0] if outputs.shape[1] == 1 else outputs
    return ScoreSums.of(
        task, owner, y, task.terms(outputs, y.astype(np.float32), y, scores), task.cells(scores, ranked)
    )


def test_a_detectors_threshold_and_scores():
    task = Detect(classes=2, tune_threshold=True)
    found = evaluation_of(task, sums(task, Y, LOGITS[:, None]), "roc_auc")
    precision, recall, _ = metrics.precision_recall_curve(Y, LOGITS)
    assert found.metrics["f1"] == pytest.approx(metrics.f1_score(Y, found.threshold < LOGITS))
    assert found.metrics["f1"] == pytest.approx(np.max(2 * precision * recall / (precision + recall + 1e-12)), abs=2e-3)
    assert found.metrics["roc_auc"] == pytest.approx(metrics.roc_auc_score(Y, LOGITS), abs=1e-4)
    assert found.loss == pytest.approx(metrics.log_loss(Y, 1 / (1 + np.exp(-LOGITS.astype(float)))), rel=1e-5)


def test_a_false_alarm_rate_holds_and_equal_scores_do_not_alarm():
    task = Detect(classes=2, false_alarm_rate=0.05)
    threshold = evaluation_of(task, sums(task, Y, LOGITS[:, None]), "f1").threshold
    assert np.mean(LOGITS[Y == 0] > threshold) == pytest.approx(0.05, abs=0.003)
    assert evaluation_of(task, sums(task, Y, np.full((4000, 1), 0.7, np.float32)), "f1").threshold >= np.float32(0.7)


def test_several_classes_and_a_quantity():
    y = RNG.integers(3, size=4000).astype(float)
    logits, task = (RNG.normal(size=(4000, 3)) + (y[:, None] == np.arange(3))).astype(np.float32), Classify(classes=3)
    found, chances = evaluation_of(task, sums(task, y, logits), "roc_auc").metrics, np.exp(logits.astype(float))
    assert found["f1"] == pytest.approx(metrics.f1_score(y, logits.argmax(axis=1), average="macro"))
    expected = metrics.roc_auc_score(y, chances / chances.sum(axis=1, keepdims=True), multi_class="ovr")
    assert found["roc_auc"] == pytest.approx(expected, abs=1e-4)
    found = evaluation_of(Regress(), sums(Regress(), y, logits[:, :1]), "mae").metrics
    assert (found["mae"], found["r2"]) == pytest.approx(
        (np.abs(y - logits[:, 0]).mean(), metrics.r2_score(y, logits[:, 0]))
    )


def test_the_grouping_of_clients_changes_no_bit():
    task = Detect(classes=2, tune_threshold=True)
    halves = [sums(task, Y[own], LOGITS[own, None], OWNER[own]) for own in (OWNER % 2 == 1, OWNER % 2 == 0)]
    apart, together = (
        evaluation_of(task, each, "f1", True) for each in (ScoreSums.joined(halves), sums(task, Y, LOGITS[:, None]))
    )
    assert (apart.rank, apart.threshold) == (together.rank, together.threshold)


def test_bounding_keeps_a_liar_from_setting_the_threshold_or_the_error():
    task = Detect(classes=2, tune_threshold=True)
    honest = sums(task, Y, LOGITS[:, None])
    liar = ScoreSums(np.array([8]), np.array([[1e9, 1e18]]), np.array([[8, 1, 1, 10**9]]))
    plain, bounded = (evaluation_of(task, ScoreSums.joined([honest, liar]), "f1", each) for each in (False, True))
    best = evaluation_of(task, honest, "f1", bounded=True).metrics["f1"]
    assert best == evaluation_of(task, honest, "f1").metrics["f1"]
    assert (
        metrics.f1_score(Y, plain.threshold < LOGITS)
        < 0.4
        < best - 0.02
        < metrics.f1_score(Y, bounded.threshold < LOGITS)
    )
    assert bounded.loss < 2 < plain.loss


def test_the_alarm_rule_has_the_fewest_false_episodes_that_cost_no_incident():
    device = np.array([[9, 3, 50, 12], [4, 3, 49, 8], [1, 3, 48, 8], [0, 2, 30, 20], [0, 1, 10, 40]])
    task = Detect(classes=2, with_history=True)
    assert alarm_rule_of(task, [device, device]) == task.alarm_rules[2] == (3, 5)
