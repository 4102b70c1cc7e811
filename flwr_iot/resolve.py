"""Fills in the settings that were left open, from the data and the strategy."""

from pathlib import Path
from typing import Any

from . import metrics
from .checks import check_against_kind, require
from .clients import default_hidden
from .config import DATA_FRAME, MOST_CLIENTS, Config
from .datasets import TASKS, Dataset, load
from .methods import RECIPE_FOR_REGRESSION, RECIPE_SETTINGS, RECIPE_WIDEST

PAPER = {"clients": 35, "rounds": 100, "local_epochs": 10, "batch_size": 100, "rebalance": "random"}
POSTER = {
    "clients": 4,
    "rounds": 50,
    "local_epochs": 1,
    "batch_size": 32,
    "rebalance": "none",
    "loss": "mse",
    "hidden": (32, 32),
}
BOTH_WORKS = {
    "partition": "iid",
    "optimizer": "rmsprop",
    "lr": 0.001,
    "clip_norm": 0.0,
    "quantiles": False,
    "tune_threshold": False,
}
PAPER_BIN_SIZE = 1000


def reading_arguments(config: Config) -> dict[str, Any]:
    names = (
        "task",
        "target",
        "features",
        "kind",
        "anomaly",
        "client_column",
        "client_per_file",
        "time_column",
        "sort_by",
        "decimal",
    )
    return {name: getattr(config, name) for name in names} | {"timed": config.split == "time"}


def read_data(config: Config) -> Dataset:
    lost = isinstance(config.data, str) and config.data == DATA_FRAME
    require(not lost, "This run was given a DataFrame, which is not stored with it. Pass the data again.")
    return load(config.data, **reading_arguments(config))


def resolve(config: Config, data: Dataset) -> Config:
    """Settle all that depends on the data, except the network's shape, which depends on the encoding."""
    kind = data.target.kind
    defaults: dict[str, Any] = BOTH_WORKS | (POSTER if kind == "regression" else PAPER)
    registers = data.task is not None and TASKS[data.task].registers and not config.autoencoder
    defaults |= {
        "task": data.task,
        "target": data.target.name,
        "kind": kind,
        "bin_size": PAPER_BIN_SIZE if registers else 0,
        "global_test": 0.1 if config.holdout else 0.2,
        "select_by": "accuracy" if config.strategy == "best-local" and kind != "regression" else metrics.headline(kind),
        "keep_best": False,
        "trainer": "torch" if config.model or config.device != "cpu" else "fused",
    }
    if config.strategy == "recipe":
        defaults |= RECIPE_SETTINGS | {"hidden": None} | (RECIPE_FOR_REGRESSION if kind == "regression" else {})
        if config.optimizer not in (None, RECIPE_SETTINGS["optimizer"]):
            defaults["lr"] = BOTH_WORKS["lr"]
    if config.autoencoder:
        defaults |= {"rebalance": "none", "tune_threshold": True, "quantiles": False, "loss": "mse"}
    elif kind != "regression":
        defaults["loss"] = None
    if kind != "binary":
        defaults["tune_threshold"] = False
    if config.model:
        defaults["hidden"] = None
    if data.owners is not None and config.clients != 1:
        count = len(data.owners.categories)
        require(count <= MOST_CLIENTS, f"The table names {count:,} clients, and the limit is {MOST_CLIENTS:,}.")
        require(
            config.clients in (None, count),
            f"The table names {count} clients, so --clients {config.clients} cannot apply.",
        )
        defaults |= {"clients": count, "partition": "column"}
    config = config.but(**{name: value for name, value in defaults.items() if getattr(config, name) is None})
    if config.patience:
        config = config.but(keep_best=True)
    check_against_kind(config)
    if isinstance(config.data, str):
        config = config.but(data=str(Path(config.data).expanduser().absolute()))
    return config


def with_hidden(config: Config, inputs: int) -> Config:
    if config.hidden is not None or config.model:
        return config
    wide = default_hidden(min(inputs, 2 * RECIPE_WIDEST) if config.strategy == "recipe" else inputs)
    # An autoencoder narrows to fewer units than it has inputs, so that it cannot just copy them.
    return config.but(
        hidden=(wide[0], max(1, min(inputs - 1, 16, (inputs + 1) // 2)), wide[1]) if config.autoencoder else wide
    )
