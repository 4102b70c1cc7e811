"""What federation is measured against: all rows in one place, and each client on its own."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import metrics
from ..client_app import Device
from ..clients.scoring import confusion
from ..config import Config
from ..job import Job
from ..model import Model
from ..seeds import generator
from ..summary import describe_data

_DATA_SETTINGS = (
    "data",
    "task",
    "target",
    "features",
    "kind",
    "anomaly",
    "decimal",
    "bin_size",
    "split",
    "time_column",
    "global_test",
    "holdout",
    "client_column",
    "client_per_file",
    "seed",
    "engine",
)
_TRAINED_WELL = {
    "strategy": "fedavg", "rounds": 100, "local_epochs": 1, "batch_size": 64, "optimizer": "adam", "lr": 0.003,
    "rebalance": "none", "smoothing": 0.7, "keep_best": True, "quantiles": True,
}  # fmt: skip


def baseline_config(name: str, config: Config, kind: str) -> Config:
    """Return a baseline's settings on the same rows and the same split as `config`."""
    if name == "alone":
        return config if "strategy" in config.model_fields_set else config.but(strategy="fedavg")
    pooled = Config(**{setting: getattr(config, setting) for setting in _DATA_SETTINGS}, clients=1)
    if name == "boosting":
        return pooled.but(strategy="fedavg")
    network = (
        {"model": config.model}
        if config.model
        else {"hidden": config.hidden or ((64, 64) if kind == "regression" else None)}
    )
    return pooled.but(
        **_TRAINED_WELL, **network, tune_threshold=kind == "binary", loss="mae" if kind == "regression" else None
    )


def _pooled(job: Job, y: NDArray[Any], each: list[Callable[[], NDArray[Any]]]) -> metrics.Metrics:
    """Score several models as one, from their pooled counts or errors."""
    kind = job.data.target.kind
    if kind != "regression":
        counts = sum(confusion(y, metrics.decide(kind, scores(), 0.0), len(job.data.target.classes)) for scores in each)
        return metrics.from_counts(kind, np.asarray(counts))
    measured = [metrics.measure(kind, y, scores()) for scores in each]
    mean = {name: float(np.mean([one[name] or 0.0 for one in measured])) for name in ("mae", "r2")}
    return {**mean, "rmse": float(np.mean([(one["rmse"] or 0.0) ** 2 for one in measured])) ** 0.5}


def alone(job: Job) -> metrics.Metrics:
    """Each client does all its rounds of local training, and never hears from the others."""
    config, blueprint, rows = job.config, job.blueprint, job.final_rows
    start = blueprint.initial_weights(generator(config.seed, "weights"))
    trainer, shards = blueprint.trainer(str(config.trainer), config.device), job.shards()

    def scores(client: int) -> NDArray[Any]:
        device, arrays = Device(config, blueprint, trainer, shards[client], client), list(start.values())
        for number in range(1, (config.rounds or 0) + 1):
            arrays = device.client.fit(arrays, {"server-round": number})[0]
        return Model(blueprint, dict(zip(start, arrays, strict=True))).scores(job.values[rows])

    return _pooled(job, job.data.y[rows], [partial(scores, client) for client in shards])


def boosting(job: Job) -> metrics.Metrics:
    """scikit-learn's gradient boosting on the pooled readings, with a threshold chosen on the global test set."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    x, y, kind, train, test = job.values, job.data.y, job.data.target.kind, job.split.train, job.split.global_test
    # Its own early stopping would set aside a stratified share, which a class of one row cannot give.
    settings = {"random_state": job.config.seed % (1 << 32), "early_stopping": False}
    if kind == "regression":
        regressor = HistGradientBoostingRegressor(loss="absolute_error", **settings).fit(x[train], y[train])
        return metrics.measure(kind, y[job.final_rows], regressor.predict(x[job.final_rows]))
    classifier = HistGradientBoostingClassifier(**settings).fit(x[train], y[train])

    def scores(rows: NDArray[Any]) -> NDArray[Any]:
        chances = np.zeros((len(rows), len(job.data.target.classes)), np.float32)
        chances[:, classifier.classes_] = classifier.predict_proba(x[rows])
        return chances[:, 1] if kind == "binary" else np.log(chances + 1e-30)

    threshold = metrics.best_threshold(y[test], scores(test), 0.5) if kind == "binary" else 0.0
    return metrics.measure(kind, y[job.final_rows], scores(job.final_rows), threshold)


WITHOUT_ROUNDS: dict[str, Callable[[Job], metrics.Metrics]] = {"alone": alone, "boosting": boosting}


def summary_of(name: str, job: Job) -> dict[str, Any]:
    began = time.perf_counter()
    return describe_data(job) | {
        "holdout": WITHOUT_ROUNDS[name](job),
        "seconds": time.perf_counter() - began,
        "bytes": 0,
    }
