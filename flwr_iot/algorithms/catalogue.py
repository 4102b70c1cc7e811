"""Builds the algorithm that the settings name, and wraps it in the personal, private and server steps that they ask."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from flwr.serverapp.strategy import Strategy

from ..errors import SettingsError, require, suggest
from ..strategies import (
    Adam,
    Algorithm,
    AlgorithmStrategy,
    Best,
    Bounded,
    Compressed,
    Momentum,
    Private,
    Smoothed,
    Stepped,
    Yogi,
)
from ..strategies.algorithm import ScoreFn, innermost, overrides
from ..strategies.privacy import ClippedOnClients
from ..strategies.refusals import check_parts, check_without_a_clock
from . import flowers
from .detectors import DETECTORS, Shape
from .ditto import Ditto
from .fedbuff import FedBuff
from .fedlc import FedLC
from .fednova import FedNova
from .fedper import FedPer
from .fedproto import FedProto
from .fedprox import FedProx
from .finetune import FineTuned
from .fusion import BoundsFusion
from .hierfavg import HierFAVG
from .ifca import IFCA
from .moon import Moon
from .oort import Oort
from .scaffold import Scaffold

Builder = Callable[..., Any]

# A builder gets whichever of `_offers`, and of the user's `--set`, it has a parameter for.
STRATEGIES: dict[str, Builder] = {
    "recipe": Algorithm,
    "fedavg": Algorithm,
    "best-local": Best,
    "fedprox": FedProx,
    "scaffold": Scaffold,
    "fednova": FedNova,
    "median": flowers.median,
    "trimmed-mean": flowers.trimmed_mean,
    "krum": flowers.krum,
    "bounds-fusion": BoundsFusion,
    "fedbuff": FedBuff,
    "hierfavg": HierFAVG,
    "ifca": IFCA,
    "oort": Oort,
    "moon": Moon,
    "fedlc": FedLC,
    "fedproto": FedProto,
}
PERSONAL: dict[str, Builder | None] = {
    "auto": lambda inner: FineTuned(inner, cautious=True),
    "none": None,
    "scale": None,  # it changes the rows, and not the training
    "finetune": FineTuned,
    "head": FedPer,
    "ditto": Ditto,
    "alone": None,  # the comparison trains those models
}
SERVER_OPTIMIZERS: dict[str, Momentum | Adam] = {
    "plain": Momentum(momentum=0),
    "momentum": Momentum(),
    "adam": Adam(),
    "yogi": Yogi(),
}


@dataclass(frozen=True)
class Privacy:
    dp_noise: float = 0.0
    dp_clip: float = 0.0
    """0 where there is no privacy."""
    dp_side: str = "server"
    epsilon: float = 0.0
    delta: float = 0.0
    seeded: bool = True


@dataclass(frozen=True)
class Method:
    strategy: str = "fedavg"
    source: Any = None
    """What a `pkg.module:name` stands for."""
    set: Mapping[str, Any] = field(default_factory=dict)
    top_k: int = 1
    proximal_mu: float = 0.1
    distrust: float = 0.2
    detector: str = ""
    personal: str = "none"
    compress: str = "none"
    bound: bool = False
    privacy: Privacy = Privacy()
    optimizer: Momentum | Adam = SERVER_OPTIMIZERS["plain"]
    smoothing: float = 0.0
    fraction: float = 1.0
    min_updates: int = 1
    dropout: float = 0.0
    lr: float = 0.0
    reports_loss: bool = False
    """Whether clients also send the loss of the model that they were given, by which QFedAvg weighs them."""

    def in_one_place(self) -> "Method":
        """Return the method for pooled rows: the same steps, without those that federate, defend or hide."""
        personal = "finetune" if self.personal in ("head", "ditto") else self.personal
        return Method(detector=self.detector, personal=personal, optimizer=self.optimizer, smoothing=self.smoothing)


def asked_a_round(fraction: float, clients: int) -> int:
    return max(1, round(fraction * clients))


def _offers(method: Method, score_fn: ScoreFn) -> dict[str, Any]:
    unaltered = not (method.bound or method.privacy.dp_clip) and method.compress == "none"
    return {
        "top_k": method.top_k,
        "proximal_mu": method.proximal_mu,
        "distrust": method.distrust,
        "score_fn": score_fn,
        "client_learning_rate": method.lr,
        "exact": unaltered,
    }


def _sampling(method: Method, clients: int) -> dict[str, Any]:
    """Arguments of Flower's `FedAvg`. It rounds the fraction down, so the minimum sets the number."""
    return {
        "fraction_train": method.fraction, "min_train_nodes": asked_a_round(method.fraction, clients),
        "min_available_nodes": clients, "fraction_evaluate": 0.0,
    }  # fmt: skip


class _Maker:
    """Calls builders, and notes which of the user's arguments they took."""

    def __init__(self, method: Method) -> None:
        self.given, self.unused, self.known = method.set, set(method.set), set[str]()

    def __call__(self, builder: Builder, name: str, offers: Mapping[str, Any], loosely: Mapping[str, Any] = {}) -> Any:
        parameters = inspect.signature(builder).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        self.known |= parameters.keys() - offers.keys()
        arguments = {key: value for key, value in offers.items() if key in parameters}
        arguments |= {key: value for key, value in {**loosely, **self.given}.items() if takes_any or key in parameters}
        self.unused -= arguments.keys()
        for key in self.given.keys() & parameters.keys():
            default, value = parameters[key].default, self.given[key]
            if isinstance(default, int | float) and not isinstance(value, int | float):
                raise SettingsError(f"--set {key}={value}: {name} takes a number for {key}.")
        try:
            return builder(**arguments)
        except Exception as error:  # the user's code, or the user's arguments
            advice = " Give it with --set NAME=VALUE." if "required" in str(error) else ""
            cause = f"{type(error).__name__}: {str(error).rstrip('.')}"
            raise SettingsError(f"Cannot build {name}: {cause}.{advice}") from None


def _users_own(method: Method, clients: int, score_fn: ScoreFn, make: _Maker) -> Algorithm:
    name, found = method.strategy, method.source
    if callable(found) and not isinstance(found, Strategy):
        offers = {"score_fn": score_fn, "client_learning_rate": method.lr}
        found = make(found, name, offers, _sampling(method, clients))
    else:
        found = copy.deepcopy(found)  # so that a second run in this process starts afresh
    if isinstance(found, Algorithm):
        return found
    if not isinstance(found, Strategy):
        raise SettingsError(
            f"{name} gives a {type(found).__name__}, not a flwr.serverapp.strategy.Strategy or an Algorithm."
        )
    if isinstance(found, AlgorithmStrategy) and overrides(found.algorithm, "client_step"):
        raise SettingsError(f"{name} holds an algorithm with a client half. Give that as the --strategy.")
    if method.fraction < 1 and getattr(found, "fraction_train", None) != method.fraction:
        raise SettingsError(f"{name} does its own sampling, so --fraction cannot apply. Set its fraction_train.")
    for least in ("min_available_nodes", "min_train_nodes", "min_evaluate_nodes"):
        if getattr(found, least, 0) > clients:
            raise SettingsError(
                f"{name} would wait for ever: its {least} is {getattr(found, least)}, but there are only {clients} "
                "clients. Lower it."
            )
    return flowers.FlowerStrategy(found, name)


def _private(algorithm: Algorithm, method: Method, clients: int) -> Algorithm:
    privacy = method.privacy
    try:
        return Private(
            algorithm, privacy.dp_noise, clients * (1 - method.dropout), chance=method.fraction, clip=privacy.dp_clip,
            adaptive=privacy.epsilon > 0, seeded=privacy.seeded,
        )  # fmt: skip
    except ValueError as error:
        raise SettingsError(f"--strategy {method.strategy} cannot be made private. {error}") from None


def build(method: Method, clients: int, score_fn: ScoreFn, shape: Shape) -> Algorithm:
    make = _Maker(method)
    algorithm: Algorithm
    if method.detector:
        algorithm = DETECTORS[method.detector](shape)
    elif method.source is not None:
        algorithm = _users_own(method, clients, score_fn, make)
    else:
        algorithm = make(STRATEGIES[method.strategy], method.strategy, _offers(method, score_fn))
    if personal := PERSONAL[method.personal]:
        algorithm = make(partial(personal, algorithm), method.personal, {})
    if method.privacy.dp_side == "client":
        algorithm = ClippedOnClients(algorithm, method.privacy.dp_clip)
    if method.compress != "none":
        codec: Any = method.compress
        compressed = partial(Compressed, algorithm, codec)
        algorithm = make(compressed, codec, {}) if codec == "topk" else compressed()
    if make.unused:
        name = min(make.unused)
        hint = suggest(name, sorted(make.known)) if make.known else "It takes none."
        raise SettingsError(f"--set {name}: {method.strategy} has no such argument. {hint}")
    if method.privacy.dp_clip:
        algorithm = _private(algorithm, method, clients)
    _check_sizes(algorithm, method, clients)
    try:
        check_parts(algorithm := _with_server_steps(algorithm, method))
    except ValueError as error:
        raise SettingsError(f"--strategy {method.strategy}: {error}") from None
    return algorithm


def _with_server_steps(algorithm: Algorithm, method: Method) -> Algorithm:
    if method.optimizer != SERVER_OPTIMIZERS["plain"]:
        algorithm = Stepped(algorithm, method.optimizer)
    if method.smoothing:
        algorithm = Smoothed(algorithm, method.smoothing)
    return Bounded(algorithm) if method.bound else algorithm


def _check_sizes(algorithm: Algorithm, method: Method, clients: int) -> None:
    """A default shrinks to fit a small fleet, but a size that the user asked for does not."""
    if algorithm.async_buffer:
        at_work, size = asked_a_round(method.fraction, clients), algorithm.async_buffer
        require(
            size <= at_work or "buffer" not in method.set,
            f"--set buffer={size} could never fill, since only {at_work} clients train at a time. Make it smaller.",
        )
        require(size >= method.min_updates, f"--min-updates {method.min_updates} is more than the buffer of {size}.")
    if algorithm.edge_tier and "edges" in method.set:
        count = algorithm.edge_tier.count
        require(count <= clients, f"--set edges={count} is more than the {clients} clients.")


def check_deployable(strategy: str) -> None:
    """Refuse one of our own methods by its name, before a deployment waits for its devices."""
    if (builder := STRATEGIES.get(strategy, Algorithm)) in (FedBuff, HierFAVG, Oort):
        try:
            check_without_a_clock(builder())
        except ValueError as error:
            raise SettingsError(str(error)) from None


def client_half(method: Method, algorithm: Algorithm) -> Method:
    """Return what workers need. A user's Flower strategy stays on the server, and need not be picklable."""
    if not isinstance(innermost(algorithm), flowers.FlowerStrategy):
        return method
    ours = {name: value for name, value in method.set.items() if name in _wrappers_arguments(method)}
    return replace(method, strategy="fedavg", source=None, set=ours, reports_loss=True)


def _wrappers_arguments(method: Method) -> set[str]:
    builders = [PERSONAL[method.personal], Compressed if method.compress == "topk" else None]
    return {name for builder in builders if builder for name in inspect.signature(builder).parameters}
