"""The settings once nothing is left open, in small groups. Each part of a run gets only its own."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..algorithms.catalogue import Method
from ..clients.training import Training
from ..tasks import Task
from .profiles import Profile

if TYPE_CHECKING:  # workers have no use for it, and it is slow to load
    from .config import Config


@dataclass(frozen=True)
class Splitting:
    split: str
    global_test: float
    holdout: float = 0.0
    gap: int = 0
    train_rows: int = 0


@dataclass(frozen=True)
class Sharing:
    clients: int
    partition: str = "iid"
    alpha: float = 0.5
    shards: int = 2
    sort_by: str = ""
    exchange: int = 0


@dataclass(frozen=True)
class Encoding:
    bin_size: int = 0
    quantiles: bool = False
    model: str = ""


@dataclass(frozen=True)
class LocalWork:
    training: Training
    rebalance: str = "none"
    trainer: str = "fused"
    device: str = "cpu"
    mods: tuple[str, ...] = ()


@dataclass(frozen=True)
class Schedule:
    rounds: int
    fraction: float = 1.0
    min_updates: int = 1
    select_by: str = "loss"
    keep_best: bool = False
    patience: int = 0
    score_clients: bool = False
    debounces: bool = False
    """Whether the validation rows come in runs, on which an alarm rule can be chosen."""


@dataclass(frozen=True)
class FaultRates:
    dropout: float = 0.0
    slow_devices: float = 0.0
    slow_links: float = 0.0
    slowdown: float = 1.0
    step_seconds: float = 0.0
    bandwidth: float = float("inf")
    round_timeout: float = 0.0
    flip_labels: float = 0.0
    poison: float = 0.0
    attack: str = "reverse"
    profiles: tuple[Profile, ...] = ()


@dataclass(frozen=True)
class Running:
    engine: str = "local"
    workers: int = 0
    """0 for one a core."""
    ray_address: str = ""
    client_timeout: float = 3600.0
    device: str = "cpu"


@dataclass(frozen=True)
class Settings:
    config: "Config"
    """All of them, as `config.toml` holds them."""
    seed: int
    task: Task
    local: LocalWork
    method: Method
    schedule: Schedule
    faults: FaultRates
    running: Running
    compare: bool
