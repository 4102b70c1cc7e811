"""A trained model, with what each device keeps for itself."""

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from ..datasets.scaling import Scale
from ..errors import require
from ..strategies.updates import Weights
from ..tasks.alarms import NO_DEBOUNCE, Debounce
from .blueprint import Blueprint, Inputs
from .family import Family
from .health import Habits
from .predictor import Predictor

FLEET = ""
"""Stands for any device that the model keeps nothing for."""


@dataclass
class Model:
    blueprint: Blueprint
    shared: Predictor
    """The global model."""
    threshold: float = 0.0
    """A detector's row is above it or not, and then `debounce` decides on the alarm.

    For a quantity, it is how far the interval reaches to either side, in spreads, or 0 for a model that has none.
    """
    debounce: Debounce = NO_DEBOUNCE
    personal: dict[str, Predictor] = field(default_factory=dict)
    """The devices that predict with weights of their own."""
    scales: dict[str, Scale] = field(default_factory=dict)
    """Each known device's own scale, where the blueprint scales by device."""
    thresholds: dict[str, float] = field(default_factory=dict)
    """The devices that have a threshold of their own."""
    normal_quantiles: list[float] = field(default_factory=list)
    """The fleet's threshold for each of `FALSE_ALARM_RATES`, where the model raises alarms."""
    habits: dict[str, Habits] = field(default_factory=dict)
    """What is usual for each known device's sensors, and for `FLEET`."""
    only_personal: bool = False
    """Whether the global model is still the one that the run began with, as under FedProto."""

    def __post_init__(self) -> None:
        if self.blueprint.history is None:  # rows in no known order say nothing about each other's alarms
            self.debounce = NO_DEBOUNCE

    @property
    def weights(self) -> Weights:
        return self.shared.weights

    @property
    def family(self) -> Family:
        return self.shared.family

    def check_serves(self, device: str) -> None:
        require(
            not self.only_personal or device in self.personal,
            "This run's method leaves the global model untrained, so only its own clients have a model. Name one with "
            "--client.",
        )

    def threshold_of(self, device: str) -> float:
        return self.thresholds.get(device, self.threshold)

    def scale_of(self, device: str) -> Any:
        return self.scales.get(device, self.blueprint.fleet_scale or ())

    def habits_of(self, device: str) -> Habits:
        known = self.habits.get(device) or self.habits.get(FLEET)
        return known or Habits.unknown(len(self.blueprint.encoder.numbers))

    def pause_of(self, device: str) -> float:
        """Return the silence after which a device's history restarts. With 0, it never does."""
        history, own = self.blueprint.history, self.habits_of(device)
        if history is None or not history.pause:
            return 0.0
        return history.pause_at(own.pace) if own.pace else history.pause

    @property
    def warm_up(self) -> int:
        """How many of a stream's first rows have too little history behind them, or could not have alarmed."""
        history = self.blueprint.history
        if self.blueprint.lags:
            return self.blueprint.lags.warm_up
        without_a_step = 1 if self.blueprint.totals else 0  # a running total's first row
        return without_a_step + (history.quickest_span + self.debounce[0] - 1 if history else 0)

    def of(self, device: str) -> "Model":
        """Return the model as one device has it: all that is its own stands in place of the fleet's."""
        own: dict[str, Any] = {"fleet_scale": self.scales[device].tolist()} if device in self.scales else {}
        if history := self.blueprint.history:
            own["history"] = history.model_copy(update={"pause": self.pause_of(device)})
        return Model(
            self.blueprint.model_copy(update=own),
            self.personal.get(device, self.shared),
            self.threshold_of(device),
            self.debounce,
            habits={FLEET: self.habits_of(device)} if self.habits else {},
        )

    def scores(self, inputs: Inputs, rows: NDArray[Any], device: str = FLEET) -> NDArray[Any]:
        predictor = self.personal.get(device, self.shared)
        return predictor.scores(self.blueprint.task, inputs.x, rows, inputs.values, inputs.units)
