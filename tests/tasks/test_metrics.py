"""Our metrics against scikit-learn's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import metrics as reference

from flwr_iot.clients.scoring import mean_loss
from flwr_iot.tasks import TASKS
from flwr_iot.tasks.alarms import count_alarms, debounced
from flwr_iot.tasks.histogram import bins_of


def measure(name, y, scores, threshold=0.0):
    task = TASKS[name](classes=scores.shape[1] if scores.ndim > 1 else 2)
    return task.measure(y.astype(float), task.decide(scores, threshold), scores)


def detector(seed, digits):
    rng = np.random.default_rng(seed)
    y = np.append([0, 1], rng.random(60) < 0.3)
    return y, (rng.normal(size=len(y)) + y).round(digits).astype(np.float32)


@given(st.integers(0, 999), st.integers(0, 3))
def test_detector_with_ties(seed, digits):
    y, scores = detector(seed, digits)
    counted = reference.precision_recall_fscore_support(y, scores > 0.5, average="binary", zero_division=0)[:3]
    ranked = reference.roc_auc_score(y, scores), reference.average_precision_score(y, scores)
    assert list(measure("detect", y, scores, 0.5).values()) == pytest.approx(
        [reference.accuracy_score(y, scores > 0.5), *counted, *ranked]
    )
    assert mean_loss(scores[:, None], y, "binary") == pytest.approx(
        reference.log_loss(y, 1 / (1 + np.exp(-scores.astype(float)))), rel=1e-5
    )


@given(st.integers(0, 999), st.integers(0, 3))
def test_the_threshold_has_the_best_f1(seed, digits):
    y, scores = detector(seed, digits)
    precision, recall, _ = reference.precision_recall_curve(y, bins_of(scores))
    best = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-12))
    assert reference.f1_score(y, scores > TASKS["detect"](2).best_threshold(y, scores)) == pytest.approx(best)


def test_many_classes():
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=300)
    logits = rng.normal(size=(300, 4)) + np.eye(4)[y] - [0, 0, 0, 9]
    got, chances = measure("classify", y, logits), softmax(logits, axis=1)
    macro = reference.precision_recall_fscore_support(y, logits.argmax(axis=1), average="macro", zero_division=0)[:3]
    assert [got["precision"], got["recall"], got["f1"]] == pytest.approx(macro)
    assert got["roc_auc"] == pytest.approx(reference.roc_auc_score(y, chances, multi_class="ovr"))
    assert mean_loss(logits, y, "multiclass") == pytest.approx(reference.log_loss(y, chances))


def test_regression():
    y, guess = np.random.default_rng(0).normal(size=(2, 50))
    expected = [
        reference.mean_absolute_error(y, guess),
        reference.root_mean_squared_error(y, guess),
        reference.r2_score(y, guess),
    ]
    assert list(measure("regress", y, guess).values()) == pytest.approx(expected)


def test_undefined_metrics_are_none():
    assert set(measure("detect", np.zeros(0, int), np.zeros(0)).values()) == {None}
    assert measure("detect", np.ones(3, int), np.ones(3))["roc_auc"] is None
    assert measure("detect", np.zeros(3, int), np.ones(3))["recall"] is None
    assert measure("regress", np.ones(3), np.ones(3))["r2"] is None


@pytest.mark.parametrize("name", ["detect", "classify", "regress"])
def test_tallies_add_up_to_the_pooled_metrics(name):
    rng, task = np.random.default_rng(0), TASKS[name](classes={"detect": 2, "classify": 5, "regress": 0}[name])
    y, predicted = rng.integers(task.classes, size=(2, 200)) if task.classes else rng.normal(size=(2, 200))
    tallies = task.tally(y.astype(float), predicted, rng.integers(7, size=200), 7)
    pooled = task.measure(y.astype(float), predicted)
    assert task.from_tally(tallies.sum(axis=0)) == pytest.approx(pooled)
    assert task.headlines(tallies.sum(axis=0)) == pytest.approx(pooled[task.headline])


def flags(text):
    return np.array([character != "." for character in text])


def test_alarms_by_hand():
    y, alarming, breaks = flags("..###...###.###....."), flags("#..###.......#..##.#"), flags("#................#..")
    assert count_alarms(y.astype(float), alarming, breaks) == {
        "episodes": 6,
        "incidents": 3,
        "caught": 2,
        "false_alarms": 4,
        "false_alarm_rate": 5 / 11,
        "median_delay_rows": 1,
    }


def test_debouncing_by_hand():
    assert debounced(flags("#.##..##.").astype(int), flags("#......#."), (2, 3)).tolist() == flags("..###....").tolist()
