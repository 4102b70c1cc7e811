"""How a run trains. The server and every worker hold the same, and it has no rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ..algorithms.catalogue import Method, build
from ..algorithms.detectors import Shape
from ..clients import REBALANCERS
from ..models.family import Trainable
from ..settings.resolved import FaultRates, LocalWork, Schedule
from ..strategies import Algorithm
from ..strategies.algorithm import ScoreFn
from ..strategies.updates import Weights
from ..tasks import Task
from ..tasks.alarms import NO_DEBOUNCE
from .faults import Faults


@dataclass(frozen=True)
class Federation:
    family: Trainable
    shape: Shape
    task: Task
    seed: int
    local: LocalWork
    method: Method
    schedule: Schedule
    clients: int
    active: Sequence[int]
    """The clients that have rows to train on. The others sit the run out."""
    fault_rates: FaultRates = FaultRates()  # noqa: RUF009
    expected_steps: int = 0
    """Of the whole run, by which a trainer knows whether compiling would pay."""
    start: Weights | None = None
    """An earlier run's model, to begin with."""

    @cached_property
    def faults(self) -> Faults:
        return Faults(self.fault_rates, self.seed, self.clients, self.active)

    @property
    def debounces(self) -> bool:
        return self.schedule.debounces and self.task.alarm_rules != (NO_DEBOUNCE,)

    @property
    def needs_readings(self) -> bool:
        sampler = REBALANCERS[self.local.rebalance]
        return bool((sampler and sampler.on_readings) or self.algorithm().needs_readings)

    def algorithm(self, score_fn: ScoreFn | None = None) -> Algorithm:
        return build(self.method, len(self.active), score_fn or _no_rows, self.shape)

    def in_one_place(self, active: Sequence[int]) -> "Federation":
        """Return a baseline: the same network and care, with nothing to send, to hide or to go wrong."""
        trainer = "auto" if self.local.trainer == "cohort" else self.local.trainer
        return replace(
            self,
            active=active,
            start=None,
            local=replace(self.local, mods=(), trainer=trainer, device="cpu"),
            method=self.method.in_one_place(),
            schedule=replace(self.schedule, fraction=1.0, min_updates=1, score_clients=False),
            fault_rates=FaultRates(),
        )


def _no_rows(_arrays: object) -> float:
    raise ValueError("the server has no rows to score it on")
