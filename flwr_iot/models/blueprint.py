"""What the server and every client agree on before training, and the one way from readings to a network's inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from ..algorithms.detectors import Shape
from ..clients.training import Rows
from ..datasets.dataset import Dataset, Schema
from ..datasets.encode import Encoder, Values
from ..datasets.history import History
from ..datasets.lags import Lags
from ..datasets.scaling import Scale, stacked, usual_offsets, without_cycles
from ..datasets.seasons import CALENDAR_INPUTS, calendar
from ..datasets.streams import Indices, Streams, run_starts
from ..datasets.target import Target
from ..datasets.timetable import Timetable, fresh_memory, steps_at
from ..datasets.windows import Windows, behind
from ..tasks import TASKS, Task, Units
from ..tasks.reconstruct import Distance
from .family import Trainable
from .kernels import kernel
from .linear import Linear
from .module import Module
from .network import Correction, Network

_NO_ROW = np.inf


def seconds_of(data: Dataset) -> Values | None:
    """Return the rows' dates as their clocks showed them, where a table has them."""
    if data.moments is None or not data.dated:
        return None
    written = data.written_moments
    return data.moments if written is None else np.where(np.isnan(written), data.moments, written)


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
    calendar: NDArray[np.float32] | None = None
    """The last columns of `x`, where the blueprint has them."""


def beside(*parts: Any) -> Any:
    """Join the blocks of columns that there are, if any."""
    given = [part for part in parts if part is not None]
    if len(given) > 1:
        return np.hstack(given)
    return given[0] if given else None


class Blueprint(BaseModel):
    table: Schema
    encoder: Encoder
    task_name: str
    hidden: tuple[int, ...] = ()
    module: str | None = None
    """The user's factory, which replaces the built-in network and takes history as raw windows."""
    history: History | None = None
    lags: Lags | None = None
    """A forecast's view of its target's past. It has no other history."""
    calendar: bool = False
    """Whether the time of day and the weekday are inputs."""
    daily_scale: bool = False
    """Whether what is usual at each hour is taken off a device's readings and its quantity, where there are labels."""
    devices: tuple[str, ...] = ()
    """The named devices that had rows to train on."""
    by_file: bool = False
    """Whether each file of a table that names no clients is a device, as far as history goes."""
    fleet_scale: list[list[float]] | None = None
    """If set, each device's numbers and its target are scaled before they are encoded, and this serves a new device."""
    stepped: tuple[str, ...] = ()
    """The running totals that were learnt as their steps."""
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
        return TASKS[self.task_name](classes=len(self.labels), horizon=self.lags.horizon if self.lags else 0)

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
        inputs += (self.lags.width if self.lags else 0) + CALENDAR_INPUTS * self.calendar
        return (inputs, *self.hidden, self.task.outputs(inputs, shape.outputs))

    @property
    def family(self) -> Trainable:
        """What clients train. Keep it, since each new one makes its own trainer to predict with."""
        if self.module:
            return Module(self.widths, self.module, self.history.window if self.history else 0)
        if self.lags:
            return Correction(self.widths)
        return Network(self.widths) if self.hidden else Linear(self.widths)

    @property
    def totals(self) -> list[int]:
        """The places of the features that are the steps of a running total."""
        return [place for place, feature in self.encoder.numbers.items() if feature.name in self.stepped]

    @property
    def needs_order(self) -> bool:
        return bool(self.history or self.totals or self.lags)

    def lacks_its_time(self, data: Dataset) -> bool:
        if self.lags and self.lags.step:
            return data.moments is None or data.dated != self.lags.dated
        return self.calendar and seconds_of(data) is None

    @property
    def follows_the_day(self) -> bool:
        """Whether a device's scale takes off its daily cycle. With labels, the cycle may be what there is to learn."""
        return self.daily_scale or self.task_name == Distance.name

    def clock_of(self, data: Dataset) -> Values | None:
        """Return the `seconds` that `inputs` takes. A forecast's steps are in the time that passed, dated or not."""
        return data.moments if self.lags else seconds_of(data)

    def scales_for(self, devices: Sequence[str], known: Mapping[str, Scale]) -> Values | None:
        """Return each device's scale, where the blueprint scales by device."""
        if self.fleet_scale is None:
            return None
        return stacked([known.get(device, self.fleet_scale) for device in devices])

    def scaled(
        self, values: Values, device: NDArray[Any], scales: Values | None, seconds: Values | None = None
    ) -> Values:
        """`seconds` are the rows' dates, which scales with a daily cycle need."""
        if scales is None:
            return values
        values, places = values.copy(order="F"), list(self.encoder.standard)
        if scales.shape[1] > 2:
            values[:, places] = without_cycles(values[:, places], scales[:, :, :-1], device, seconds)
        for column, place in enumerate(places):
            values[:, place] = (values[:, place] - scales[device, 0, column]) / scales[device, 1, column]
        return values

    def fresh_memory(self) -> Values:
        """Return what a stream carries before its first row: running means, or for raw windows no rows at all."""
        if self.history is None:
            return fresh_memory(self.lags.window) if self.lags else np.zeros(0)
        if self.module:
            return np.full((self.history.window, len(self.encoder.features)), _NO_ROW)
        return self.history.fresh(len(self.encoder.standard))

    def inputs(
        self, features: Any, streams: Streams, scales: Values | None, memories: Values | None = None,
        seconds: Values | None = None,
    ) -> Inputs:  # fmt: skip
        """Encode a table. `memories` holds one for each start of a stream, if they carry on from earlier rows."""
        return self.inputs_of(self.encoder.compact(features), streams, scales, memories, seconds)

    def inputs_of(
        self, values: Values, streams: Streams, scales: Values | None, memories: Values | None, seconds: Values | None
    ) -> Inputs:
        """Do as `inputs` does, for what `Encoder.compact` gave."""
        if self.lags:
            return self.forecast_inputs(values, streams, memories, seconds, np.arange(len(values)))
        dates = calendar(seconds) if self.calendar and seconds is not None else None
        values, order = self.scaled(values, streams.device, scales, seconds), streams.order
        units = Units(self.centre, self.spread)
        if scales is not None:
            units = Units(scales[:, 0, -1], scales[:, 1, -1], streams.device)
        if scales is not None and scales.shape[1] > 2 and self.task.has_units and seconds is not None:
            usual = usual_offsets(scales[:, :, -1:], streams.device, seconds)[:, 0]
            centre, spread = units.at(slice(None))
            units = Units(centre + usual, spread, np.arange(len(usual)))
        if self.history is None:
            return Inputs(values, None, self.encoder.expand(values, dates), units, calendar=dates)
        if self.module:
            return self._in_windows(values, streams, units, self.history.window, memories)
        deviations = self.encoder.deviations(values)[order]
        past, memories = self.history.columns(deviations, streams.starts, memories, kernel)
        past = past if (np.diff(order) > 0).all() else past[streams.position]
        return Inputs(values, past, self.encoder.expand(values, beside(past, dates)), units, memories, dates)

    @property
    def target_place(self) -> int:
        """Of a forecast's target among the encoder's features."""
        return [feature.name for feature in self.encoder.features].index(self.target.name if self.target else "")

    def forecast_inputs(
        self, values: Values, streams: Streams, memories: Values | None, moments: Values | None, rows: Indices
    ) -> Inputs:
        """Return the inputs of the forecasts that start from `rows`. The other rows are only their past."""
        lags = self.lags
        assert lags is not None
        steps = steps_at(None if moments is None else moments[streams.order], lags.step)
        readings = values[streams.order, self.target_place]
        table = Timetable.of(readings, steps, streams.starts, lags.window, memories=memories)
        rules = list(lags.plain_rules.values())
        parts = [
            (each.inputs, each.last[:, None] + each.mixed, each.spread, each.rules[..., rules] - each.mixed[..., None])
            for each in lags.outlooks(table, streams.position[rows])
        ]
        # Every round picks rows of these, and they come ordered by column.
        past, centre, spread, plain = (np.ascontiguousarray(np.concatenate(each)) for each in zip(*parts, strict=True))
        units = Units(centre, spread, np.arange(len(rows)), lags.lowest, plain)
        values = values[rows]
        dates = calendar(moments[rows]) if self.calendar and moments is not None else None
        return Inputs(values, past, self.encoder.expand(values, beside(past, dates)), units, table.memories, dates)

    def _in_windows(self, values: Values, streams: Streams, units: Units, window: int, tails: Values | None) -> Inputs:
        rows, starts, position = values[streams.order], streams.starts, streams.position
        if tails is not None:
            tails = np.where(tails == _NO_ROW, rows[starts][:, None], tails)
            rows, starts, own, tails = behind(tails, rows, starts)
            position = own[position]
        windows = Windows(self.encoder.expand(rows), position, run_starts(starts), window)
        return Inputs(values, None, windows, units, np.zeros(0) if tails is None else tails)

    def encode_joined(self, joined: Values) -> Rows:
        """Encode rows that hold the values and then the past, as a sampler of new readings makes them."""
        features = len(self.encoder.features)
        return self.encoder.expand(joined[:, :features], joined[:, features:].astype(np.float32))
