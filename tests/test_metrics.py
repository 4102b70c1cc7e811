"""Our metrics against scikit-learn's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import metrics as reference

from flwr_iot import metrics
from flwr_iot.clients.scoring import mean_loss


def detector(seed, digits):
    rng = np.random.default_rng(seed)
    y = np.append([0, 1], rng.random(60) < 0.3)
    return y, (rng.normal(size=len(y)) + y).round(digits).astype(np.float32)


@given(st.integers(0, 999), st.integers(0, 3))
def test_detector_with_ties(seed, digits):
    y, scores = detector(seed, digits)
    counted = reference.precision_recall_fscore_support(y, scores > 0.5, average="binary", zero_division=0)[:3]
    ranked = reference.roc_auc_score(y, scores), reference.average_precision_score(y, scores)
    assert list(metrics.measure("binary", y, scores, 0.5).values()) == pytest.approx(
        [reference.accuracy_score(y, scores > 0.5), *counted, *ranked]
    )
    assert mean_loss(scores[:, None], y, "binary") == pytest.approx(
        reference.log_loss(y, 1 / (1 + np.exp(-scores.astype(float)))), rel=1e-5
    )


@given(st.integers(0, 999), st.integers(0, 3))
def test_the_threshold_has_the_best_f1(seed, digits):
    y, scores = detector(seed, digits)
    precision, recall, _ = reference.precision_recall_curve(y, scores)
    best = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-12))
    assert reference.f1_score(y, scores > metrics.best_threshold(y, scores, 0)) == pytest.approx(best)


def test_many_classes():
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=300)
    logits = rng.normal(size=(300, 4)) + np.eye(4)[y] - [0, 0, 0, 9]
    got, chances = metrics.measure("multiclass", y, logits), softmax(logits, axis=1)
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
    assert list(metrics.measure("regression", y, guess).values()) == pytest.approx(expected)


def test_undefined_metrics_are_none():
    assert set(metrics.measure("binary", np.zeros(0, int), np.zeros(0)).values()) == {None}
    assert metrics.measure("binary", np.ones(3, int), np.ones(3))["roc_auc"] is None
    assert metrics.measure("binary", np.zeros(3, int), np.ones(3))["recall"] is None
    assert metrics.measure("regression", np.ones(3), np.ones(3))["r2"] is None
