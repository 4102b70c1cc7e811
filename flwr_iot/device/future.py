"""What came after each row of a device's log, for a forecast to be trained and scored on."""

from typing import NamedTuple

import numpy as np

from ..datasets.lags import Lags
from ..datasets.split import Split
from ..datasets.streams import Indices, changes
from ..datasets.timetable import Floats, Timetable, steps_at
from .log import Log


class Laid(NamedTuple):
    """A log in the order of its streams."""

    table: Timetable
    ends: Indices
    """For each row, the last one of its stream and its part. No forecast is trained or scored beyond that."""

    def future(self, positions: Indices, horizon: int) -> Floats:
        return self.table.after(positions, horizon, self.ends[positions])


def laid_out(log: Log, split: Split, lags: Lags) -> Laid:
    order, positions = log.streams.order, np.arange(len(log.places))
    starts = log.streams.starts | np.isin(order, split.restarts)
    moments = None if log.data.moments is None else log.data.moments[order]
    table = Timetable.of(log.data.y[order], steps_at(moments, lags.step), starts, lags.window, lags.horizon)
    part = np.zeros(len(order), np.int8)
    for number, rows in enumerate((split.train, split.validation, split.holdout), 1):
        part[log.streams.position[rows]] = number
    stream, dealt, ends = np.cumsum(starts), np.flatnonzero(part), positions.copy()
    firsts = changes(part[dealt]) | changes(stream[dealt])
    ends[dealt] = dealt[np.append(firsts[1:], True)[: len(dealt)]][np.cumsum(firsts) - 1]
    return Laid(table, ends)
