"""The strategies that `--strategy` names."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from flwr.serverapp import strategy as flower

from . import plugins
from .config import Config
from .errors import SettingsError
from .strategies import Adam, BestLocal, Momentum, RuleStrategy, Yogi
from .strategies.fusion import BoundsFusion
from .strategies.rules import Average, ScoreFn, Smoothed

RECIPE_SETTINGS = {
    "optimizer": "sgd", "lr": 0.1, "clip_norm": 2.0, "local_epochs": 5, "batch_size": 16, "rebalance": "none",
    "loss": "mae", "quantiles": True, "tune_threshold": True, "keep_best": True,
    "server_optimizer": "adam", "smoothing": 0.7,
}  # fmt: skip
# A regression is judged by its last few percent, which clients lose by drifting far from one another.
RECIPE_FOR_REGRESSION = {"lr": 0.03, "local_epochs": 1, "batch_size": 32}
RECIPE_WIDEST = 256
RECIPE_OPTIMIZER = Adam(lr=0.05, momentum=0.8, tau=1e-4)

_SERVER_OPTIMIZERS: dict[str, Momentum | Adam] = {
    "plain": Momentum(momentum=0),
    "momentum": Momentum(),
    "adam": Adam(),
    "yogi": Yogi(),
}


def asked_a_round(config: Config, nodes: int) -> int:
    return max(1, round(config.fraction * nodes))


@dataclass(frozen=True)
class Needs:
    """What a strategy may be built from."""

    config: Config
    nodes: int
    score_fn: ScoreFn

    @property
    def asked(self) -> int:
        return asked_a_round(self.config, self.nodes)

    @property
    def sampling(self) -> dict[str, Any]:
        """Arguments of Flower's `FedAvg`. It rounds the fraction down, so the minimum sets the number."""
        return {
            "fraction_train": self.config.fraction, "min_train_nodes": self.asked, "min_available_nodes": self.nodes,
            "fraction_evaluate": 0.0,
        }  # fmt: skip


def _averaging(needs: Needs) -> flower.Strategy:
    config = needs.config
    optimizers = _SERVER_OPTIMIZERS | ({"adam": RECIPE_OPTIMIZER} if config.strategy == "recipe" else {})
    given: dict[str, Any] = {"lr": config.server_lr, "momentum": config.server_momentum}
    optimizer = replace(
        optimizers[config.server_optimizer or "plain"],
        **{name: value for name, value in given.items() if value is not None},
    )
    rule = Average(None if optimizer == optimizers["plain"] else optimizer)
    return RuleStrategy(Smoothed(rule, config.smoothing) if config.smoothing else rule, **needs.sampling)


STRATEGIES: dict[str, Callable[[Needs], flower.Strategy]] = {
    "recipe": _averaging,
    "fedavg": _averaging,
    "best-local": lambda needs: BestLocal(needs.score_fn, top_k=needs.config.top_k, **needs.sampling),
    "bounds-fusion": lambda needs: RuleStrategy(BoundsFusion(), **needs.sampling),
    "fedprox": lambda needs: flower.FedProx(proximal_mu=needs.config.proximal_mu, **needs.sampling),
    "median": lambda needs: flower.FedMedian(**needs.sampling),
    "trimmed-mean": lambda needs: flower.FedTrimmedAvg(beta=needs.config.distrust, **needs.sampling),
    "krum": lambda needs: flower.Krum(num_malicious_nodes=int(needs.config.distrust * needs.asked), **needs.sampling),
}


def _users_own(needs: Needs) -> flower.Strategy:
    reference = needs.config.strategy
    found = plugins.load(reference)
    try:
        if callable(found) and not isinstance(found, flower.Strategy):
            parameters = inspect.signature(found).parameters
            takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
            arguments = {name: value for name, value in needs.sampling.items() if takes_any or name in parameters}
            found = found(**arguments, **({"score_fn": needs.score_fn} if "score_fn" in parameters else {}))
        else:
            found = copy.deepcopy(found)  # so that a second run in this process starts afresh
    except Exception as error:  # the user's code
        raise SettingsError(f"Cannot build {reference}: {type(error).__name__}: {error}") from None
    if not isinstance(found, flower.Strategy):
        raise SettingsError(f"{reference} gives a {type(found).__name__}, not a flwr.serverapp.strategy.Strategy.")
    for name in ("min_available_nodes", "min_train_nodes", "min_evaluate_nodes"):
        if getattr(found, name, 0) > needs.nodes:
            raise SettingsError(
                f"{reference} would wait for ever: its {name} is {getattr(found, name)}, with {needs.nodes} clients."
            )
    return found


def build_strategy(needs: Needs) -> tuple[flower.Strategy, Any]:
    """Return the strategy to run, and the one inside it that holds the state."""
    config = needs.config
    strategy = STRATEGIES.get(config.strategy, _users_own)(needs)
    if config.dp_noise is None:
        return strategy, strategy
    wrapper = {
        "server": flower.DifferentialPrivacyServerSideFixedClipping,
        "client": flower.DifferentialPrivacyClientSideFixedClipping,
    }[config.dp_side]
    return wrapper(strategy, config.dp_noise, config.dp_clip, needs.asked), strategy
