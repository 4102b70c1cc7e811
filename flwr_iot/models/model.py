"""A trained model, with what each device keeps for itself."""

from dataclasses import dataclass, field, replace
from typing import Any

from numpy.typing import NDArray

from ..datasets.scaling import Scale
from ..strategies.updates import Weights
from ..tasks.alarms import NO_DEBOUNCE, Debounce
from .blueprint import Blueprint, Inputs
from .family import Family
from .predictor import Predictor

FLEET = ""
"""Stands for any device that the model keeps nothing for."""


@dataclass
class Model:
    blueprint: Blueprint
    shared: Predictor
    """The global model."""
    threshold: float = 0.0
    """A detector's row is above it or not, and then `debounce` decides on the alarm."""
    debounce: Debounce = NO_DEBOUNCE
    personal: dict[str, Predictor] = field(default_factory=dict)
    """The devices that predict with weights of their own."""
    scales: dict[str, Scale] = field(default_factory=dict)
    """Each known device's own scale, where the blueprint scales by device."""
    thresholds: dict[str, float] = field(default_factory=dict)
    """The devices that have a threshold of their own."""
    normal_quantiles: dict[str, list[float]] = field(default_factory=dict)
    """The score that each of `FALSE_ALARM_RATES` of the normal rows exceed, for `FLEET` and those in `thresholds`."""

    @property
    def weights(self) -> Weights:
        return self.shared.weights

    @property
    def family(self) -> Family:
        return self.shared.family

    def threshold_of(self, device: str) -> float:
        return self.thresholds.get(device, self.threshold)

    def of(self, device: str) -> "Model":
        """Return the model as one device has it: all that is its own stands in place of the fleet's."""
        scale = {"fleet_scale": self.scales[device].tolist()} if device in self.scales else {}
        quantiles = self.normal_quantiles.get(device if device in self.thresholds else FLEET)
        return replace(
            self, blueprint=self.blueprint.model_copy(update=scale), shared=self.personal.get(device, self.shared),
            threshold=self.threshold_of(device), normal_quantiles={FLEET: quantiles} if quantiles else {},
            personal={}, scales={}, thresholds={},
        )  # fmt: skip

    def scores(self, inputs: Inputs, rows: NDArray[Any], device: str = FLEET) -> NDArray[Any]:
        predictor = self.personal.get(device, self.shared)
        return predictor.scores(self.blueprint.task, inputs.x, rows, inputs.values, inputs.units)
