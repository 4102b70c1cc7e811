"""What a forecast knows of its target's past: plain rules for each step, their mix, and the network's inputs.

A network learns only a correction to the mix, in units of how far off the mix has lately been. So outputs of zero are
a sound forecast, and one model serves devices of any size.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from .seasons import DAY, WEEKDAYS
from .streams import Indices
from .timetable import Floats, Timetable

RECENT, LONG = 24, 168
"""How many readings tell how a device has behaved lately, and over the long run."""
FEWEST_CYCLES = 3
"""Fewer say nothing of how a time of day varies."""
LATELY = 0.75
"""How much the recent changes count in a spread, beside those of the long run."""
LEAST_SPREAD, FURTHEST = 0.01, 6.0

MEDIANS = ((0, 28, 1), (0, 1, 1), (6, 7, 1), (0, 7, 1), (0, 3, 1), (0, 14, 1), (6, 28, 7))
"""Each rule of this kind is the median at the same time in a slice of the earlier cycles, from the latest one."""
USUAL, CYCLE_BEFORE, SEVEN_BEFORE, MEDIAN_OF_SEVEN = range(4)
SHOWN_RULES = USUAL, CYCLE_BEFORE, MEDIAN_OF_SEVEN
LAST, *_, RULES = range(len(MEDIANS), len(MEDIANS) + 6)
"""After the medians come the last reading, the one before, the recent and the long mean, and the usual reading moved
by as much as the last one was unusual."""

_MOST_CYCLES, _ROOMY_WINDOW, _MOST_SHOWN = 28, 2800, 24
_CELLS_AT_ONCE = 1 << 19


@dataclass(frozen=True)
class Outlook:
    """For each row that a forecast starts from. What has a second axis has one entry for each step."""

    last: Floats
    rules: NDArray[np.float32]
    """Each rule's forecast, less `last`."""
    mixed: NDArray[np.float32]
    """Likewise."""
    spread: NDArray[np.float32]
    """About how far off the mix will be."""
    deviation: NDArray[np.float32]
    """How much the readings vary in the long run."""
    inputs: NDArray[np.float32]


class Lags(BaseModel):
    horizon: int
    step: float = 0.0
    """In the unit of the table's time. With 0, rows are the steps."""
    dated: bool = False
    cycle: int = 1
    """In steps. With 1 there is none, and the medians are of the latest readings."""
    centre: float = 0.0
    """Stands in for the last reading, where there has been none."""
    resolution: float = 1e-6
    """The least that a device's readings are taken to vary by."""
    never_negative: bool = False
    mix: list[list[float]] = []
    """For each step, the weight of each rule."""
    growth: list[float] = []
    """For each step, the factor that makes the spread the mix's mean error."""

    @property
    def cycles(self) -> int:
        """How many are remembered. Long cycles get fewer, so that a device's memory stays small."""
        return min(_MOST_CYCLES, WEEKDAYS * max(1, _ROOMY_WINDOW // (WEEKDAYS * self.cycle)))

    @property
    def window(self) -> int:
        return max(self.cycles * self.cycle + 1, LONG)

    @property
    def warm_up(self) -> int:
        return max(RECENT, FEWEST_CYCLES * self.cycle)

    @property
    def phases(self) -> int:
        """How many of the steps differ in their place in the cycle."""
        return min(self.horizon, self.cycle)

    @cached_property
    def same_times(self) -> NDArray[np.intp]:
        """The lags of the same time in earlier cycles: first for the latest step, and then for each of the `phases`."""
        return self.cycle * np.arange(1, self.cycles + 1) - np.arange(self.phases + 1)[:, None]

    @cached_property
    def long_lags(self) -> NDArray[np.intp]:
        """Where the long run is sampled. Each of these also has the step before it in the window."""
        return np.linspace(0, max(WEEKDAYS * self.cycle, LONG - 1) - 1, LONG - 1).round().astype(np.intp)

    @cached_property
    def shown(self) -> NDArray[np.intp]:
        """The steps, counted from 0, whose rules are inputs."""
        return np.linspace(0, self.phases - 1, min(self.phases, _MOST_SHOWN)).round().astype(np.intp)

    @property
    def lowest(self) -> float:
        return 0.0 if self.never_negative else -np.inf

    @property
    def width(self) -> int:
        return RECENT + 3 + (1 + len(SHOWN_RULES)) * len(self.shown)

    def with_rule(self, rule: int) -> "Lags":
        """Return these lags with one plain rule in place of the mix."""
        mix = np.tile(np.eye(RULES)[rule], (self.horizon, 1)).tolist()
        return self.changed(mix=mix, growth=[1.0] * self.horizon)

    def changed(self, **changes: Any) -> "Lags":
        return Lags(**self.model_dump() | changes)  # a copy would keep what has been cached

    @property
    def plain_rules(self) -> dict[str, int]:
        """Those that anybody would try, by name."""
        rules = {"the last reading": LAST}
        if self.cycle == 1:
            return rules | {f"the median of the last {self.cycles} steps": USUAL}
        days = round(self.cycle * self.step / DAY) if self.dated else 0
        unit, before = {1: ("days", "yesterday"), WEEKDAYS: ("weeks", "last week")}.get(days, ("cycles", "a cycle ago"))
        rules |= {f"the same time {before}": CYCLE_BEFORE}
        rules |= {"the same time last week": SEVEN_BEFORE} if days == 1 else {}
        medians = {WEEKDAYS: MEDIAN_OF_SEVEN, self.cycles: USUAL}
        return rules | {f"the median of that time over {cycles} {unit}": rule for cycles, rule in medians.items()}

    def outlooks(self, table: Timetable, rows: Indices) -> Iterator[Outlook]:
        """Yield those of `rows`, a bounded number at a time."""
        cells = self.same_times.size + 2 * LONG + RULES * self.horizon
        for own in np.array_split(rows, 1 + len(rows) * cells // _CELLS_AT_ONCE):
            yield self._outlook(table, own)

    def _outlook(self, table: Timetable, rows: Indices) -> Outlook:
        last = np.nan_to_num(table.last[rows], nan=self.centre)

        def before(lags: NDArray[np.intp]) -> NDArray[np.float32]:
            """Less the last reading, so that a high level costs no digits."""
            return (table.before(rows, lags).T - last).T.astype(np.float32)

        recent, long, same = before(np.arange(RECENT)), before(self.long_lags), before(self.same_times)
        level, long_level = _mean(recent, 0), _mean(long, 0)
        deviation = _mean(np.abs(long - long_level), 0) + np.float32(self.resolution)
        long_change = _mean(np.abs(long - before(self.long_lags + 1)), deviation) + np.float32(self.resolution)
        change = LATELY * _mean(np.abs(np.diff(recent)), long_change) + (1 - LATELY) * long_change

        usual = median(same, 0)
        medians = np.stack([usual, *(median(same[..., slice(*cycles)], usual) for cycles in MEDIANS[1:])], axis=-1)
        scatter = _mean(np.abs(same - usual[..., None]), deviation[..., None], FEWEST_CYCLES)[..., 0]
        spread = np.sqrt(scatter) * np.sqrt(change) + LEAST_SPREAD * long_change
        others = np.broadcast_arrays(0 * level, np.nan_to_num(recent[:, 1:2]), level, long_level, usual - usual[:, :1])
        phase = 1 + np.arange(self.horizon) % self.cycle
        rules = np.concatenate([medians, np.stack(others, axis=-1)], axis=-1)[:, phase]
        unusual = -usual[:, :1] / spread[:, :1]
        mixed = (rules * np.array(self.mix, np.float32)).sum(axis=-1)
        spread = spread[:, phase] * np.array(self.growth, np.float32)

        shown = self.shown
        inputs = [
            np.nan_to_num((recent - level) / deviation), (level - long_level) / deviation, np.log(change / long_change),
            unusual, (rules[:, shown, USUAL] - level) / deviation,
            *((rules[:, shown, rule] - mixed[:, shown]) / (2 * spread[:, shown]) for rule in SHOWN_RULES),
        ]  # fmt: skip
        return Outlook(
            last, rules, mixed, spread, deviation, np.hstack(inputs, dtype=np.float32).clip(-FURTHEST, FURTHEST)
        )


def _mean(values: NDArray[Any], otherwise: Any, fewest: int = 1) -> NDArray[np.float32]:
    """Of the known values along the last axis, which stays."""
    known = ~np.isnan(values)
    count = known.sum(axis=-1, keepdims=True, dtype=np.float32)
    total = np.where(known, values, 0).sum(axis=-1, keepdims=True)
    return np.asarray(np.where(count >= fewest, total / np.maximum(count, 1), otherwise))


def median(values: NDArray[Any], otherwise: Any) -> NDArray[Any]:
    """Of the known values along the last axis. NumPy's `nanmedian` takes ten times as long."""
    ordered = np.sort(values, axis=-1)
    middle = (ordered[..., (values.shape[-1] - 1) // 2] + ordered[..., values.shape[-1] // 2]) / 2
    gaps = np.isnan(ordered[..., -1])
    partial = ordered[gaps]
    count, rows = np.count_nonzero(~np.isnan(partial), axis=-1), np.arange(len(partial))
    middle[gaps] = (partial[rows, (count - 1) // 2] + partial[rows, count // 2]) / 2
    return np.asarray(np.where(np.isnan(middle), otherwise, middle))
