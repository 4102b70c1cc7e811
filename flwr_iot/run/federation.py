"""All that a worker needs to train and to score any client. It is sent to each machine once."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..algorithms.catalogue import Method, build
from ..algorithms.detectors import Shape
from ..clients.rebalancing.rebalancer import RawRows
from ..clients.training import Rows
from ..datasets.fleet import ClientData
from ..datasets.streams import Indices
from ..models.family import Trainable
from ..models.module import Module
from ..settings.resolved import FaultRates, LocalWork, Schedule
from ..strategies import Algorithm
from ..strategies.algorithm import ScoreFn
from ..strategies.bounding import Guide
from ..tasks import Task, Units
from .faults import Faults


@dataclass(frozen=True)
class Federation:
    x: Rows
    """The whole table, encoded. Clients hold only the numbers of their rows."""
    y: NDArray[np.float64]
    targets: NDArray[np.float32]
    units: Units
    raw: RawRows | None
    """The readings behind `x`, where a sampler or an algorithm needs them."""
    clients: list[ClientData]
    validation: Indices
    """The global test set."""
    network: Trainable
    shape: Shape
    task: Task
    seed: int
    local: LocalWork
    method: Method
    schedule: Schedule
    fault_rates: FaultRates

    @cached_property
    def active(self) -> list[int]:
        """The clients that have rows to train on. The others sit the run out. On a deployment's server, all."""
        everyone = list(range(len(self.clients)))
        return [client for client in everyone if len(self.clients[client].train)] or everyone

    @cached_property
    def faults(self) -> Faults:
        return Faults(self.fault_rates, self.seed, len(self.clients), self.active)

    @property
    def values(self) -> NDArray[np.float64] | None:
        return None if self.raw is None else self.raw.values[:, : self.raw.features]

    def algorithm(self, score_fn: ScoreFn, guide: Guide | None = None) -> Algorithm:
        return build(self.method, len(self.active), score_fn, self.shape, guide)

    def loads(self) -> dict[int, float]:
        """Return the rows that each client trains on in a round, with a batch an epoch for what any client costs."""

        def rows(own: Indices) -> Any:
            if self.local.rebalance == "none":
                return len(own)
            counts = np.bincount(self.targets[own].astype(np.intp))
            counts = counts[counts > 0]
            return len(counts) * (counts.min() if self.local.rebalance == "undersample" else counts.max())

        batch, epochs = self.local.training.batch_size, self.local.training.epochs
        return {client: epochs * int(rows(self.clients[client].train) + batch) for client in self.active}

    def in_one_place(self, clients: list[ClientData], validation: Indices) -> "Federation":
        """Return a baseline: the same rows, network and care, with nothing to send, to hide or to go wrong."""
        one_by_one = {"trainer": "torch" if isinstance(self.network, Module) else "fused", "device": "cpu"}
        on_the_cpu: dict[str, Any] = one_by_one if self.local.trainer == "cohort" else {}
        return replace(
            self,
            clients=clients,
            validation=validation,
            local=replace(self.local, mods=(), **on_the_cpu),
            method=self.method.in_one_place(),
            schedule=replace(self.schedule, fraction=1.0, min_updates=1, score_clients=False),
            fault_rates=FaultRates(),
        )
