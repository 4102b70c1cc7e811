"""Scores models on the server's global test set."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import metrics
from .client_app import training_loss
from .clients.scoring import mean_loss
from .config import Config
from .model import Blueprint, Scorer
from .strategies.updates import Weights

_NORMAL_QUANTILE = 0.95


@dataclass(frozen=True)
class Verdict:
    metrics: metrics.Metrics
    loss: float
    threshold: float
    rank: tuple[float, float]
    """Higher is better: the metric that chooses, and then the loss."""


class Judge:
    def __init__(self, config: Config, blueprint: Blueprint, values: NDArray[np.float64], y: NDArray[Any]) -> None:
        self.config, self.kind, self.values, self.y = config, blueprint.target.kind, values, y
        self.scorer, self.x = Scorer(blueprint), blueprint.encoder.expand(values)
        # An autoencoder is meant to reconstruct anomalies badly, so they stay out of its loss.
        self._loss_rows = y == 0 if blueprint.autoencoder and not y.all() else slice(None)
        self._targets = blueprint.training_targets(self.x, y)[self._loss_rows]

    def verdict(self, weights: Weights) -> Verdict:
        outputs = self.scorer.outputs(weights, self.values, self.x)
        if not math.isfinite(loss := self._loss(outputs)) or not np.isfinite(outputs).all():
            return Verdict({}, math.inf, 0.0, (math.nan, math.nan))
        scores, chooser = self.scorer.scores(outputs, self.x), str(self.config.select_by)
        threshold = float(np.quantile(scores[self._loss_rows], _NORMAL_QUANTILE)) if self.config.autoencoder else 0.0
        if self.config.tune_threshold:
            threshold = metrics.best_threshold(self.y, scores, threshold)
        measured = metrics.measure(self.kind, self.y, scores, threshold, wanted=[chooser]) | {"loss": loss}
        return Verdict(measured, loss, threshold, (self.signed(measured[chooser] or 0.0), -loss))

    def signed(self, value: float) -> float:
        """Turn the choosing metric into a rank, or back."""
        return -value if self.config.select_by in metrics.LOWER_IS_BETTER else value

    def _loss(self, outputs: NDArray[np.float32]) -> float:
        with np.errstate(all="ignore"):
            return mean_loss(outputs[self._loss_rows], self._targets, training_loss(self.config))
