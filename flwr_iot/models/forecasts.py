"""A forecaster's answers: a line for each step from a row, and from a whole table only those of each device's last."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ..datasets.dataset import Dataset
from ..datasets.lags import Lags
from ..datasets.streams import Indices, Streams, devices_of
from .monitor import Judged


def last_rows(block: Dataset, by_file: bool) -> Indices:
    """Return the latest row of each device."""
    streams = Streams.of(devices_of(block, by_file)[0], block.moments)
    return np.asarray(streams.order[np.append(streams.starts[1:], True)])


def latest_of_each(blocks: Iterable[tuple[Dataset, Judged]], by_file: bool) -> Iterator[tuple[Dataset, Judged]]:
    """Go through all blocks of `last_rows`, and then yield each device's from the last block that has one."""
    kept, latest_block = [], dict[str, int]()
    for number, (block, judged) in enumerate(blocks):
        device, names = devices_of(block, by_file)
        owners = [names[each] for each in device.tolist()]
        latest_block |= dict.fromkeys(owners, number)
        kept.append((owners, block, judged))
    for number, (owners, block, judged) in enumerate(kept):
        if (final := np.array([latest_block[owner] == number for owner in owners])).any():
            yield block.take(final), judged.take(final)


def by_step(columns: dict[str, Any], block: Dataset, lags: Lags) -> dict[str, Any]:
    """Give each row a line for each step. Its `time` becomes that of the step."""
    rows, steps = np.repeat(np.arange(len(block.y)), lags.horizon), np.tile(np.arange(lags.horizon) + 1, len(block.y))
    ahead = {name: columns.pop(name).ravel() for name in ("prediction", "low", "high")}
    columns = ahead | {"step": steps} | {name: pa.array(column).take(rows) for name, column in columns.items()}
    if not lags.step or block.moments is None:
        return {name: column for name, column in columns.items() if name != "time"}
    times = block.moments[rows] + steps * lags.step
    if not block.dated:
        return columns | {"time": times}
    unit, ticks = ("us", 1e6) if (times % 1).any() else ("s", 1)
    zone = None if block.zoned_times is None else "UTC"
    return columns | {"time": pa.array(np.rint(times * ticks).astype(np.int64), pa.timestamp(unit, zone))}
