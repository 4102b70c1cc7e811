"""Reads a running total as its steps, since its level only ever tells how old the meter is."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..datasets.dataset import Dataset, Schema
from ..datasets.encode import Values
from ..datasets.streams import Indices, Mask, Streams
from .kernels import kernel

CARRIED = 2
"""What a device carries for each total: its latest reading, and the rows since then, or 0 before the first."""

_PAUSE_STEPS = 10


def steps_of(totals: Values, streams: Streams, carried: Values) -> Values:
    """Return each total's growth a row since its last reading: NaN at a stream's first, and where it was reset.

    `carried` has an entry for each stream, zero if fresh, and is carried on.
    """
    steps = np.full(totals.shape, np.nan)
    loop = kernel(_subtract, "float64[:,:]", "intp[:]", "boolean[:]", "!float64[:,:,:]", "!float64[:,:]")
    loop(totals, streams.order, streams.starts, carried, steps)
    return steps


def _subtract(totals: Values, order: Indices, starts: Mask, carried: Values, steps: Values) -> None:
    stream = -1
    for position in range(len(order)):
        stream += starts[position]
        row = order[position]
        for column in range(totals.shape[1]):
            total, latest, rows = totals[row, column], carried[stream, 0, column], carried[stream, 1, column]
            if np.isnan(total):
                carried[stream, 1, column] = rows + (rows > 0)
                continue
            if rows and total >= latest:
                steps[row, column] = (total - latest) / rows
            carried[stream, 0, column], carried[stream, 1, column] = total, 1


def totals_in(schema: Schema) -> tuple[str, ...]:
    return tuple(column.name for column in schema.columns if column.total)


def with_steps(data: Dataset, names: Sequence[str], streams: Streams) -> Dataset:
    """Return a table to learn from, with each total's steps in its place. `Monitor` takes the totals themselves."""
    if not names:
        return data
    streams = streams.after_pauses(data.moments, _PAUSE_STEPS * streams.usual_step(data.moments, streams.order))
    fresh = np.zeros((np.count_nonzero(streams.starts), CARRIED, len(names)))
    steps = steps_of(data.features[list(names)].to_numpy(np.float64), streams, fresh)
    return replace(data, features=data.features.assign(**dict(zip(names, steps.T, strict=True))))
