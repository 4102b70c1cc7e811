"""Refuses settings that do not go together."""

from typing import Any

from . import metrics
from .clients import REBALANCERS
from .config import Config, flag
from .datasets import PARTITIONS, SPLITS, TASKS
from .errors import SettingsError, suggest
from .methods import STRATEGIES, asked_a_round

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


def require(condition: Any, message: str) -> None:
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
        require(
            not used or getattr(config, other) in values, f"{flag(name)} needs {flag(other)} {' or '.join(values)}."
        )
    require(
        config.dp_noise is None or not (config.smoothing or config.server_optimizer or config.server_lr),
        "--dp-noise is sized for a plain mean, so it cannot go with a server optimiser or --smoothing.",
    )
    plain = config.server_optimizer == "plain" or (config.strategy == "fedavg" and config.server_optimizer is None)
    require(not (plain and config.server_momentum), "--server-momentum needs a --server-optimizer other than plain.")
    require(
        config.dp_noise is not None or (config.dp_clip, config.dp_side) == (1.0, "server"),
        "--dp-clip and --dp-side need --dp-noise.",
    )
    require(
        not (config.client_column and config.client_per_file), "Choose one of --client-column and --client-per-file."
    )
    if config.client_column or config.client_per_file:
        require(
            config.partition in (None, "column") or config.clients == 1,
            f"The table names its clients, so --partition {config.partition} cannot apply.",
        )
    require(
        config.trainer != "fused" or not config.model,
        "The fused trainer runs the built-in network alone, not a --model.",
    )
    require(config.trainer != "fused" or config.device == "cpu", "The fused trainer runs on the CPU alone.")
    require(not (config.model and config.hidden), "--hidden shapes the built-in network, which --model replaces.")
    for reference in filter(None, (config.model, *(config.mods or ()))):
        require(
            config.engine == "local" or not reference.startswith("__main__"),
            f"Workers cannot import {reference}. Move it to a module, or use the local engine.",
        )
    if config.device == "cuda" and not config.ray_address:
        import torch

        require(torch.cuda.is_available(), "--device cuda: torch finds no GPU.")


def check_against_kind(config: Config) -> None:
    kind = config.kind or "binary"
    choices = (*metrics.names(kind), "loss")
    require(
        config.select_by in choices,
        f"--select-by {config.select_by!r} is not a metric of this target. Choose from: {', '.join(choices)}.",
    )
    require(
        kind != "regression" or config.rebalance == "none",
        f"--rebalance needs classes, but {config.target!r} is read as a quantity.",
    )
    require(kind == "binary" or not config.tune_threshold, "--tune-threshold needs a target with two classes.")
    require(kind == "binary" or not config.autoencoder, "--autoencoder needs a target with two classes.")
    require(
        not config.autoencoder or config.rebalance == "none",
        "An autoencoder trains on normal rows alone, so it cannot rebalance.",
    )
    require(
        not config.loss or kind == "regression" or config.autoencoder, "--loss applies to regression and autoencoders."
    )
    too_many = config.strategy == "bounds-fusion" and (config.clients or 0) > MOST_FUSED_CLIENTS
    require(
        not too_many, f"bounds-fusion keeps a model for each client, so its limit is {MOST_FUSED_CLIENTS:,} clients."
    )


def check_quorum(config: Config, clients_with_rows: int) -> None:
    asked = asked_a_round(config, clients_with_rows)
    for name in ("min_updates", "top_k"):
        require(
            getattr(config, name) <= asked,
            f"{flag(name)} {getattr(config, name)} is more than the {asked} clients of a round.",
        )
