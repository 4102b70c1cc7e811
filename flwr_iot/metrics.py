"""Scores. A model's `scores` are a detector's alarm levels, a classifier's logits, or a regression's values."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .clients.scoring import confusion
from .datasets.target import Kind

Metrics = dict[str, float | None]
"""An undefined metric is None."""

_LEAST_VARIANCE = 1e-200  # dividing by less would overflow

COUNTED = ("accuracy", "precision", "recall", "f1")
RANKED = ("roc_auc", "average_precision")
ERRORS = ("mae", "rmse", "r2")
LOWER_IS_BETTER = ("mae", "rmse", "loss")
LABELS = {
    "accuracy": "Accuracy", "precision": "Precision", "recall": "Recall", "f1": "F1", "roc_auc": "ROC AUC",
    "average_precision": "Average precision", "mae": "MAE", "rmse": "RMSE", "r2": "R²", "loss": "Loss",
}  # fmt: skip


def names(kind: Kind) -> tuple[str, ...]:
    return ERRORS if kind == "regression" else COUNTED + RANKED


def headline(kind: Kind) -> str:
    return "mae" if kind == "regression" else "f1"


def decide(kind: Kind, scores: NDArray[Any], threshold: float) -> NDArray[Any]:
    """Return class indices, or a regression's values."""
    if kind == "regression":
        return scores
    return (scores > threshold).astype(np.int64) if kind == "binary" else np.asarray(scores.argmax(axis=1))


def per_class(counts: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """A class that is never predicted has a precision of 0, as in scikit-learn."""
    hits, actual, predicted = counts.diagonal(), counts.sum(axis=1), counts.sum(axis=0)
    return {
        "precision": hits / np.maximum(predicted, 1),
        "recall": hits / np.maximum(actual, 1),
        "f1": 2 * hits / np.maximum(actual + predicted, 1),
    }


def from_counts(kind: Kind, counts: NDArray[Any]) -> Metrics:
    """Return the anomaly's scores, or the macro mean over the classes that occur or are predicted."""
    counted = (counts.sum(axis=0) + counts.sum(axis=1)) > 0
    counted[0] &= kind != "binary"
    metrics: Metrics = {"accuracy": float(counts.trace() / counts.sum())}
    metrics |= {
        name: float(each[counted].mean()) if counted.any() else None for name, each in per_class(counts).items()
    }
    if kind == "binary" and not counts[1].any():
        metrics["recall"] = None
    return metrics


def alarm_curve(anomalous: NDArray[np.bool_], scores: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return each distinct score from the highest down, with the anomalies and the rows that score at least that."""
    levels, rows = np.unique(scores, return_counts=True)
    positive = np.sort(scores[anomalous])
    return levels[::-1], (len(positive) - np.searchsorted(positive, levels))[::-1], np.cumsum(rows[::-1])


def _areas(anomalous: NDArray[np.bool_], scores: NDArray[Any]) -> tuple[float, float]:
    """Return the ROC AUC and the average precision. scikit-learn's take ten times as long, and a second to import."""
    _, hits, alarms = alarm_curve(anomalous, scores)
    recall, false_rate = np.append(0, hits / hits[-1]), np.append(0, (alarms - hits) / (alarms[-1] - hits[-1]))
    return min(1.0, float(np.trapezoid(recall, false_rate))), min(1.0, float(np.sum(np.diff(recall) * hits / alarms)))


def _ranked(y: NDArray[Any], scores: NDArray[Any]) -> Metrics:
    columns = {1: scores} if scores.ndim == 1 else dict(enumerate(probabilities(scores).T))
    areas = [
        _areas(y == label, column) for label, column in columns.items() if 0 < np.count_nonzero(y == label) < len(y)
    ]
    return dict(zip(RANKED, np.mean(areas, axis=0).tolist(), strict=True)) if areas else dict.fromkeys(RANKED)


def probabilities(logits: NDArray[Any]) -> NDArray[np.float64]:
    odds = np.exp(logits - logits.max(axis=1, keepdims=True), dtype=np.float64)
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))


def measure(
    kind: Kind, y: NDArray[Any], scores: NDArray[Any], threshold: float = 0.0, wanted: Collection[str] = RANKED
) -> Metrics:
    """Return every metric of this kind of problem, but the slow ranked ones only if one is `wanted`."""
    if not len(y):
        return dict.fromkeys(names(kind))
    if kind == "regression":
        errors = scores.astype(np.float64) - y
        square = float(np.mean(errors**2))
        explained = 1 - square / float(y.var()) if y.min() < y.max() and y.var() > _LEAST_VARIANCE else None
        return {"mae": float(np.abs(errors).mean()), "rmse": square**0.5, "r2": explained}
    counts = confusion(y, decide(kind, scores, threshold), 2 if kind == "binary" else scores.shape[1])
    return from_counts(kind, counts) | (_ranked(y, scores) if set(wanted) & set(RANKED) else {})


def trivial(kind: Kind, classes: int, train_y: NDArray[Any], y: NDArray[Any]) -> tuple[str, Metrics]:
    """Return the name and the scores of a model that looks at no feature."""
    if kind == "regression":
        return "always the training mean", measure(kind, y, np.full(len(y), train_y.mean()))
    if kind == "binary":
        return "always anomalous", measure(kind, y, np.ones(len(y)))
    shares = np.bincount(train_y, minlength=classes) / len(train_y)
    return "always the commonest class", measure(kind, y, np.broadcast_to(shares, (len(y), classes)))


def best_threshold(y: NDArray[Any], scores: NDArray[Any], default: float) -> float:
    """Return the threshold with the highest F1, midway between two scores."""
    if not y.any():
        return default
    levels, hits, alarms = alarm_curve(y == 1, scores)
    last = int(np.argmax(hits / (alarms + hits[-1])))
    lowest = levels[last]
    below = levels[last + 1] if last + 1 < len(levels) else lowest - 1 - abs(lowest)
    # Midway between two neighbouring floats may round up to the score that has to stay above the threshold.
    return float(min((lowest + below) / 2, np.nextafter(lowest, below)))
