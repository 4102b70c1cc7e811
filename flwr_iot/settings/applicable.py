"""Says when each setting has an effect. One that has none is refused, and never ignored."""

from collections.abc import Callable, Mapping
from typing import Any

from .. import plugins
from ..algorithms.catalogue import STRATEGIES, asked_a_round
from ..algorithms.fusion import MOST_CLIENTS as MOST_FUSED_CLIENTS
from ..clients import REBALANCERS
from ..datasets.known import KNOWN_TABLES
from ..datasets.partition import PARTITIONS
from ..datasets.split import SPLITS
from ..errors import SettingsError, require, suggest
from .config import NAMING_CLIENTS, Config, flag

Values = Mapping[str, Any]
"""The settings so far. Looking up one that the table has yet to settle raises `KeyError`."""
Condition = tuple[Callable[[Values], Any], str]


def _is(name: str, *choices: str) -> Condition:
    return lambda values: values[name] in choices, f"needs {flag(name)} {' or '.join(choices)}"


def _with(*names: str) -> Condition:
    return lambda values: any(values[name] for name in names), f"needs {' or '.join(map(flag, names))}"


def _without(name: str, why: str) -> Condition:
    return lambda values: not values[name], f"cannot go with {flag(name)}, {why}"


def _not_for(*strategies: str, why: str) -> Condition:
    return lambda values: values["strategy"] not in strategies, f"cannot go with {' or '.join(strategies)}, {why}"


def is_private(values: Values) -> bool:
    return values["epsilon"] is not None or values["dp_noise"] is not None


def fits_from_sums(values: Values) -> bool:
    return values["unsupervised"] and not values["autoencoder"]


def _chooses_models(values: Values) -> bool:
    return (
        values["keep_best"]
        or values["score_clients"]
        or values["strategy"] == "best-local"
        or ":" in values["strategy"]
    )


_PRIVATE: Condition = (is_private, "needs --epsilon or --dp-noise")
_NOT_PRIVATE: Condition = (
    lambda values: not is_private(values),
    "cannot go with privacy, because the budget would no longer hold",
)
_TRAINS: Condition = (
    lambda values: not fits_from_sums(values),
    "has no effect with --unsupervised, whose detector trains no network. Leave it out, or add --autoencoder",
)
_LABELLED: Condition = (
    lambda values: not (values["unsupervised"] or values["autoencoder"]),
    "needs a model that learns from labels, but this one learns only what is normal",
)
_DETECTS: Condition = (lambda values: values["kind"] == "binary", "needs a target with two classes")
_HAS_LABELS: Condition = (lambda values: values["labelled"], "needs a --target")
_NAMES_NO_CLIENTS: Condition = (
    lambda values: not values["named"] or values["clients"] == 1 or values["partition"] == "column",
    "cannot apply, since the table names its clients",
)
_NO_BINS = _without("bin_size", "which turns every number into a category")
_NO_MIXTURE = _not_for("bounds-fusion", why="which predicts with a mixture of the local models")
_ONE_GLOBAL_MODEL = _not_for("ifca", "fedproto", why="whose clients do not train one global model")
_NO_PROFILES = _without("profiles", "which sets it for each kind of device")
_NO_TEST_DATA = _without("test_data", "which supplies the test rows")

NEEDS: dict[str, list[Condition]] = {
    **{name: [_DETECTS, _HAS_LABELS] for name in ("anomaly", "normal")},
    "train_rows": [_NO_TEST_DATA],
    "holdout": [_NO_TEST_DATA, _without("train_rows", "which holds out all later rows")],
    "gap": [_is("split", "time", "blocks", "client")],
    "partition": [_NAMES_NO_CLIENTS],
    "alpha": [_is("partition", "dirichlet", "quantity")],
    "shards": [_is("partition", "shards")],
    "sort_by": [_is("partition", "sorted")],
    "exchange": [_NOT_PRIVATE],
    "compare": [(lambda values: values["clients"] > 1, "needs two clients or more"), _HAS_LABELS],
    "strategy": [
        (lambda values: not fits_from_sums(values) or values["strategy"] == "fedavg", _TRAINS[1]),
        (
            lambda v: v["strategy"] not in ("fedlc", "fedproto") or not (v["autoencoder"] or v["kind"] == "regression"),
            "fedlc and fedproto need a model that learns classes from labels",
        ),
    ],
    "set": [_TRAINS],
    "window": [_NO_BINS],
    "personal": [
        _NO_MIXTURE,
        (lambda values: not fits_from_sums(values) or values["personal"] in ("scale", "auto"), _TRAINS[1]),
    ],
    "unsupervised": [_DETECTS],
    "autoencoder": [_DETECTS],
    "detector": [(fits_from_sums, "needs --unsupervised, without --autoencoder")],
    "false_alarm_rate": [_DETECTS],
    "quantiles": [_NO_BINS, _TRAINS],
    "top_k": [_is("strategy", "best-local")],
    "proximal_mu": [_is("strategy", "fedprox")],
    "distrust": [_is("strategy", "krum", "trimmed-mean")],
    "bound": [
        (lambda values: not is_private(values), "cannot go with privacy, which clips each update already"),
        (lambda values: values["clients"] > 2, "needs three clients or more, to have a median"),
        _not_for("hierfavg", why="whose server sees only the edges' means"),
        _NO_MIXTURE,
    ],
    "server_optimizer": [_TRAINS, _ONE_GLOBAL_MODEL],
    "server_lr": [_TRAINS, _ONE_GLOBAL_MODEL],
    "server_momentum": [_is("server_optimizer", "momentum", "adam", "yogi"), _ONE_GLOBAL_MODEL],
    "smoothing": [_TRAINS, _NO_MIXTURE, _ONE_GLOBAL_MODEL],
    "min_updates": [_NOT_PRIVATE],
    "select_by": [
        _without("unsupervised", "which does not use labels to choose a model"),
        (_chooses_models, "needs --keep-best, --patience, --score-clients or best-local, or it has nothing to choose"),
    ],
    "tune_threshold": [_DETECTS, _without("unsupervised", "which does not use labels to set the threshold")],
    "keep_best": [_TRAINS],
    "patience": [_TRAINS],
    "score_clients": [_NOT_PRIVATE, _TRAINS],
    "rebalance": [
        (lambda values: values["kind"] != "regression", "needs classes, but the target is a quantity"),
        _LABELLED,
        _not_for("fedlc", why="whose loss already corrects for uneven classes"),
    ],
    **{name: [_TRAINS] for name in ("local_epochs", "batch_size", "optimizer", "lr", "clip_norm", "model", "device")},
    **{name: [_TRAINS] for name in ("trainer", "compress", "slow_devices")},
    "step_seconds": [_TRAINS, _NO_PROFILES],
    "bandwidth": [_NO_PROFILES],
    "momentum": [_TRAINS, _is("optimizer", "sgd"), _not_for("fednova", why="which counts all local steps alike")],
    "weight_decay": [_TRAINS],
    "loss": [
        (lambda v: v["kind"] == "regression" or v["autoencoder"], "applies only to a regression or an autoencoder")
    ],
    "hidden": [_without("model", "which replaces the built-in network"), _TRAINS],
    "delta": [_PRIVATE],
    "dp_clip": [_PRIVATE],
    "dp_side": [_PRIVATE, _without("epsilon", "whose clipping bound adapts on the server")],
    "slowdown": [_with("slow_devices", "slow_links")],
    "flip_labels": [_LABELLED],
    "attack": [_with("poison")],
    "ray_address": [_is("engine", "ray")],
}


def unmet(name: str, values: Values) -> str | None:
    """Return why a setting would have no effect, as far as is known yet."""
    for holds, complaint in NEEDS.get(name, ()):
        try:
            if not holds(values):
                return complaint
        except KeyError:
            continue
    return None


def check_alone(config: Config) -> None:
    """Refuse what can be refused without reading the table."""
    tables: dict[str, Any] = {
        "task": KNOWN_TABLES, "split": ["auto", "client", *SPLITS], "partition": [*PARTITIONS, "column"],
        "rebalance": REBALANCERS,
        **({} if ":" in config.strategy else {"strategy": STRATEGIES}),
    }  # fmt: skip
    for name, table in tables.items():
        if (value := getattr(config, name)) is not None and value not in table:
            raise SettingsError(f"Unknown {flag(name)} {value!r}. {suggest(value, table)}")
    naming = [name for name in NAMING_CLIENTS if getattr(config, name)]
    require(len(naming) < 2, f"Choose one of {' and '.join(map(flag, naming))}.")
    require(
        not (config.patience and config.keep_best is False),
        "--patience always keeps the best round's model, so it cannot go with --no-keep-best.",
    )
    require(
        not (config.false_alarm_rate and config.tune_threshold and not config.autoencoder),
        "Choose one of --false-alarm-rate and --tune-threshold: each sets the threshold.",
    )
    require(
        config.trainer != "fused" or not config.model, "The fused trainer cannot run a --model. Leave --trainer out."
    )
    require(
        config.trainer != "fused" or config.device == "cpu",
        "The fused trainer runs only on a CPU. Leave --trainer out.",
    )
    require(
        not (config.model and config.autoencoder and config.window not in (None, 0, "auto")),
        "An autoencoder's --model reconstructs single rows, so it takes no --window.",
    )
    if config.horizon:
        _check_forecast(config)
    for reference in filter(None, (config.model, *(config.mods or ()))):
        require(
            config.engine == "local" or not reference.startswith("__main__") or plugins.is_object(reference),
            f"Workers cannot import {reference}. Pass it as an object, move it to a module, or use the local engine.",
        )
    if config.device == "cuda" and not config.ray_address:
        import torch

        require(torch.cuda.is_available(), "--device cuda: torch finds no GPU on this machine. Use --device cpu.")


def _check_forecast(config: Config) -> None:
    not_a_quantity = config.kind not in (None, "regression") or config.label_from_file or config.incidents is not None
    conflicts = {
        "classes or anomaly detection: it forecasts a quantity": not_a_quantity
        or config.unsupervised
        or config.autoencoder,
        f"--split {config.split}: a forecast is tested on later rows": config.split not in ("auto", "time"),
        "a shorter --gap: training rows would see the test rows' targets": config.gap is not None
        and config.gap < (config.horizon or 0),
        "--window: a forecast chooses its own history": config.window not in (None, 0, "auto"),
        "--personal scale: each forecast has its own scale already": config.personal == "scale",
        "--bin-size or --quantiles": config.bin_size or config.quantiles,
        "--exchange or bounds-fusion, which work on single rows": config.exchange or config.strategy == "bounds-fusion",
    }
    for conflict, holds in conflicts.items():
        require(not holds, f"--horizon cannot go with {conflict}.")


def check_quorum(config: Config, clients_with_rows: int) -> None:
    asked = asked_a_round(config.fraction, clients_with_rows)
    for name in ("min_updates", "top_k"):
        needed = getattr(config, name)
        require(needed <= asked, f"{flag(name)} {needed} is more than the {asked} clients of a round.")
    require(
        asked > 2 or config.strategy not in ("krum", "trimmed-mean"),
        f"{config.strategy} needs at least three clients a round to leave one out, and there are {asked}.",
    )
    require(
        config.strategy != "bounds-fusion" or clients_with_rows <= MOST_FUSED_CLIENTS,
        f"bounds-fusion keeps a model for each client, so its limit is {MOST_FUSED_CLIENTS:,} clients.",
    )
