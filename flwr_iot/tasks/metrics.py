"""The metrics, and the curves that they come from."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Metrics = dict[str, float | None]
"""An undefined metric is None."""

COUNTED = ("accuracy", "precision", "recall", "f1")
RANKED = ("roc_auc", "average_precision")
ERRORS = ("mae", "rmse", "r2")
LOWER_IS_BETTER = ("mae", "rmse", "loss")
LABELS = {
    "accuracy": "Accuracy", "precision": "Precision", "recall": "Recall", "f1": "F1", "roc_auc": "ROC AUC",
    "average_precision": "Average precision", "mae": "MAE", "rmse": "RMSE", "r2": "R²", "loss": "Loss",
}  # fmt: skip


def signed(name: str, value: Any) -> Any:
    """Turn a metric so that higher is better, or back."""
    return -value if name in LOWER_IS_BETTER else value


def per_class(hits: NDArray[Any], actual: NDArray[Any], predicted: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """A class that is never predicted has a precision of 0, as in scikit-learn."""
    return {
        "precision": hits / np.maximum(predicted, 1),
        "recall": hits / np.maximum(actual, 1),
        "f1": 2 * hits / np.maximum(actual + predicted, 1),
    }


def alarm_curve(
    anomalous: NDArray[np.bool_], scores: NDArray[Any], rows: NDArray[Any] | None = None
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return each distinct score from the highest down, with the anomalies and the rows that score at least that.

    With `rows`, each entry stands for so many.
    """
    levels, places = np.unique(scores, return_inverse=True)
    hits = np.bincount(places, anomalous * (1 if rows is None else rows))
    return levels[::-1], np.cumsum(hits[::-1]), np.cumsum(np.bincount(places, rows)[::-1])


def _areas(anomalous: NDArray[np.bool_], scores: NDArray[Any], rows: NDArray[Any] | None) -> tuple[float, float]:
    """Return the ROC AUC and the average precision. scikit-learn's take ten times as long, and a second to import."""
    _, hits, alarms = alarm_curve(anomalous, scores, rows)
    recall, false_rate = np.append(0, hits / hits[-1]), np.append(0, (alarms - hits) / (alarms[-1] - hits[-1]))
    return min(1.0, float(np.trapezoid(recall, false_rate))), min(1.0, float(np.sum(np.diff(recall) * hits / alarms)))


def ranked(columns: Iterable[tuple[NDArray[np.bool_], NDArray[Any], NDArray[Any] | None]]) -> Metrics:
    """Return the mean areas over classes, each given as the arguments of `alarm_curve`."""
    areas = [_areas(*column) for column in columns if 0 < np.count_nonzero(column[0]) < len(column[0])]
    return dict(zip(RANKED, np.mean(areas, axis=0).tolist(), strict=True)) if areas else dict.fromkeys(RANKED)


def probabilities(logits: NDArray[Any]) -> NDArray[np.float64]:
    odds = np.exp(logits - logits.max(axis=1, keepdims=True), dtype=np.float64)
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))
