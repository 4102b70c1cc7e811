"""Fills in the settings that were left open, and refuses those that do not go together."""

from pathlib import Path
from typing import Any

from . import metrics
from .clients import REBALANCERS, default_hidden
from .config import DATA_FRAME, MOST_CLIENTS, Config, flag
from .datasets import PARTITIONS, SPLITS, TASKS, Dataset, load
from .errors import SettingsError, suggest
from .methods import RECIPE_FOR_REGRESSION, RECIPE_SETTINGS, RECIPE_WIDEST, STRATEGIES, asked_a_round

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
MOST_FUSED_CLIENTS = 1000

# Settings that mean nothing unless another has one of these values.
_NEEDS = {
    "alpha": ("partition", "dirichlet", "quantity"),
    "shards": ("partition", "shards"),
    "sort_by": ("partition", "sorted"),
    "time_column": ("split", "time"),
    "top_k": ("strategy", "best-local"),
    **dict.fromkeys(
        ("server_optimizer", "server_lr", "server_momentum", "smoothing"), ("strategy", "fedavg", "recipe")
    ),
    "proximal_mu": ("strategy", "fedprox"),
    "distrust": ("strategy", "krum", "trimmed-mean"),
    "dp_noise": ("strategy", "fedavg", "fedprox"),
    "ray_address": ("engine", "ray"),
}


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise SettingsError(message)


def check(config: Config) -> None:
    """Refuse what can be refused without reading the data."""
    tables: dict[str, Any] = {"task": TASKS, "split": SPLITS, "partition": PARTITIONS, "rebalance": REBALANCERS}
    for name, table in (tables | ({} if ":" in config.strategy else {"strategy": STRATEGIES})).items():
        value = getattr(config, name)
        if value is not None and value not in table:
            raise SettingsError(f"Unknown {flag(name)} {value!r}. {suggest(value, table)}")
    for name, (other, *values) in _NEEDS.items():
        used = getattr(config, name) != Config.model_fields[name].default
        _require(
            not used or getattr(config, other) in values, f"{flag(name)} needs {flag(other)} {' or '.join(values)}."
        )
    _require(
        config.dp_noise is None or not (config.smoothing or config.server_optimizer or config.server_lr),
        "--dp-noise is sized for a plain mean, so it cannot go with a server optimiser or --smoothing.",
    )
    plain = config.server_optimizer == "plain" or (config.strategy == "fedavg" and config.server_optimizer is None)
    _require(not (plain and config.server_momentum), "--server-momentum needs a --server-optimizer other than plain.")
    _require(
        config.dp_noise is not None or (config.dp_clip, config.dp_side) == (1.0, "server"),
        "--dp-clip and --dp-side need --dp-noise.",
    )
    _require(
        not (config.client_column and config.client_per_file), "Choose one of --client-column and --client-per-file."
    )
    if config.client_column or config.client_per_file:
        _require(
            config.partition in (None, "column") or config.clients == 1,
            f"The table names its clients, so --partition {config.partition} cannot apply.",
        )
    _require(
        config.trainer != "fused" or not config.model,
        "The fused trainer runs the built-in network alone, not a --model.",
    )
    _require(config.trainer != "fused" or config.device == "cpu", "The fused trainer runs on the CPU alone.")
    _require(not (config.model and config.hidden), "--hidden shapes the built-in network, which --model replaces.")
    if config.device == "cuda" and not config.ray_address:
        import torch

        _require(torch.cuda.is_available(), "--device cuda: torch finds no GPU.")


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
    _require(not lost, "This run was given a DataFrame, which is not stored with it. Pass the data again.")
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
        "keep_best": config.patience is not None,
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
        _require(count <= MOST_CLIENTS, f"The table names {count:,} clients, and the limit is {MOST_CLIENTS:,}.")
        _require(
            config.clients in (None, count),
            f"The table names {count} clients, so --clients {config.clients} cannot apply.",
        )
        defaults |= {"clients": count, "partition": "column"}
    config = config.but(**{name: value for name, value in defaults.items() if getattr(config, name) is None})
    _check_against_kind(config)
    if isinstance(config.data, str):
        config = config.but(data=str(Path(config.data).expanduser().absolute()))
    return config


def _check_against_kind(config: Config) -> None:
    kind = config.kind or "binary"
    choices = (*metrics.names(kind), "loss")
    _require(
        config.select_by in choices,
        f"--select-by {config.select_by!r} is not a metric of this target. Choose from: {', '.join(choices)}.",
    )
    _require(
        kind != "regression" or config.rebalance == "none",
        f"--rebalance needs classes, but {config.target!r} is read as a quantity.",
    )
    _require(kind == "binary" or not config.tune_threshold, "--tune-threshold needs a target with two classes.")
    _require(kind == "binary" or not config.autoencoder, "--autoencoder needs a target with two classes.")
    _require(
        not config.autoencoder or config.rebalance == "none",
        "An autoencoder trains on normal rows alone, so it cannot rebalance.",
    )
    _require(
        not config.loss or kind == "regression" or config.autoencoder, "--loss applies to regression and autoencoders."
    )
    too_many = config.strategy == "bounds-fusion" and (config.clients or 0) > MOST_FUSED_CLIENTS
    _require(
        not too_many, f"bounds-fusion keeps a model for each client, so its limit is {MOST_FUSED_CLIENTS:,} clients."
    )


def check_quorum(config: Config, clients_with_rows: int) -> None:
    asked = asked_a_round(config, clients_with_rows)
    for name in ("min_updates", "top_k"):
        _require(
            getattr(config, name) <= asked,
            f"{flag(name)} {getattr(config, name)} is more than the {asked} clients of a round.",
        )


def with_hidden(config: Config, inputs: int) -> Config:
    if config.hidden is not None or config.model:
        return config
    wide = default_hidden(min(inputs, 2 * RECIPE_WIDEST) if config.strategy == "recipe" else inputs)
    # An autoencoder narrows to fewer units than it has inputs, so that it cannot just copy them.
    return config.but(
        hidden=(wide[0], max(1, min(inputs - 1, 16, (inputs + 1) // 2)), wide[1]) if config.autoencoder else wide
    )
