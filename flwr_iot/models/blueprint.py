"""What the server and every client agree on before training, and the one way from readings to a network's inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from ..algorithms.detectors import Shape
from ..clients.training import Rows
from ..datasets.dataset import Schema
from ..datasets.encode import Encoder, Values
from ..datasets.history import History
from ..datasets.scaling import Scale
from ..datasets.streams import Streams, run_starts
from ..datasets.target import Target
from ..datasets.windows import Windows
from ..tasks import TASKS, Task, Units
from .family import Trainable
from .linear import Linear
from .module import Module
from .network import Network


@dataclass
class Inputs:
    """A table's rows, ready for the network."""

    values: Values
    """As `Encoder.compact` gives them, and then scaled by device if the blueprint says so."""
    past: NDArray[np.float32] | None
    """The columns that history adds for the built-in network."""
    x: Rows
    units: Units
    memories: Values = field(default_factory=lambda: np.zeros(0))
    """What each stream would carry on to its next row."""


class Blueprint(BaseModel):
    table: Schema
    encoder: Encoder
    task_name: str
    hidden: tuple[int, ...] = ()
    module: str | None = None
    """The user's factory, which replaces the built-in network and takes history as raw windows."""
    history: History | None = None
    devices: tuple[str, ...] = ()
    """The named devices that had rows to train on."""
    by_file: bool = False
    """Whether each file of a table that names no clients is a device, as far as history goes."""
    fleet_scale: list[list[float]] | None = None
    """If set, each device's numbers and its target are scaled before they are encoded, and this serves a new device."""
    centre: float = 0.0
    spread: float = 1.0
    """Otherwise, a regression learns `(y - centre) / spread`."""

    @property
    def target(self) -> Target | None:
        return self.table.target

    @property
    def labels(self) -> tuple[str, ...]:
        """The classes as a prediction spells them."""
        known = self.target.classes if self.target else ()
        return (*known, *("normal", "anomaly")[len(known) :]) if TASKS[self.task_name].raises_alarms else known

    @property
    def task(self) -> Task:
        """Enough of the task to predict with."""
        return TASKS[self.task_name](classes=len(self.labels))

    @property
    def running_means(self) -> History | None:
        return None if self.module else self.history

    @property
    def shape(self) -> Shape:
        if self.running_means is None:
            return Shape(self.encoder.width)
        firsts = np.cumsum([0, *(feature.width for feature in self.encoder.features)])
        return Shape(
            self.encoder.width,
            tuple(firsts[list(self.encoder.standard)].tolist()),
            tuple(self.running_means.rates),
            self.running_means.gain,
        )

    @property
    def widths(self) -> tuple[int, ...]:
        shape = self.shape
        inputs = shape.encoded + (History.width(len(shape.readings)) if shape.readings else 0)
        return (inputs, *self.hidden, self.task.outputs(inputs, shape.outputs))

    @property
    def family(self) -> Trainable:
        """What clients train. Keep it, since each new one makes its own trainer to predict with."""
        if self.module:
            return Module(self.widths, self.module, self.history.window if self.history else 0)
        return Network(self.widths) if self.hidden else Linear(self.widths)

    def scales_for(self, devices: Sequence[str], known: Mapping[str, Scale]) -> Values | None:
        """Return each device's scale, where the blueprint scales by device."""
        if self.fleet_scale is None:
            return None
        return np.array([known.get(device, self.fleet_scale) for device in devices])

    def scaled(self, values: Values, device: NDArray[Any], scales: Values | None) -> Values:
        if scales is not None:
            values = values.copy(order="F")
            for column, place in enumerate(self.encoder.standard):
                values[:, place] = (values[:, place] - scales[device, 0, column]) / scales[device, 1, column]
        return values

    def inputs(self, features: Any, streams: Streams, scales: Values | None, memories: Values | None = None) -> Inputs:
        """Encode a table. `memories` holds one for each start of a stream that carries on from earlier rows."""
        values, order = self.scaled(self.encoder.compact(features), streams.device, scales), streams.order
        units = Units(self.centre, self.spread)
        if scales is not None:
            units = Units(scales[:, 0, -1], scales[:, 1, -1], streams.device)
        if self.history is None:
            return Inputs(values, None, self.encoder.expand(values), units)
        if self.module:
            windows = Windows(
                self.encoder.expand(values[order]), streams.position, run_starts(streams.starts), self.history.window
            )
            return Inputs(values, None, windows, units)
        past, memories = self.history.columns(self.encoder.deviations(values)[order], streams.starts, memories)
        past = past if (np.diff(order) > 0).all() else past[streams.position]
        return Inputs(values, past, self.encoder.expand(values, past), units, memories)

    def encode_joined(self, joined: Values) -> Rows:
        """Encode rows that hold the values and then the past, as a sampler of new readings makes them."""
        features = len(self.encoder.features)
        return self.encoder.expand(joined[:, :features], joined[:, features:].astype(np.float32))
