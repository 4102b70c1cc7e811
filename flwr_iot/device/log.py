"""A device's own table, which it splits by the server's rule."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..datasets.blurring import row_weights, without_spikes
from ..datasets.dataset import Dataset
from ..datasets.split import SPLITS, Parts, Split, SplitRequest, by_hash, by_periods, by_role
from ..datasets.streams import Indices, Streams, devices_of, files_are_devices, run_starts
from ..datasets.wild import FEWEST_ROWS
from ..models.totals import with_steps
from ..seeds import generator
from .encoded import NO_ROWS
from .plan import SplitRule

_FAR_AHEAD = 1 << 62
_LEFT_OUT, _SEEDING_ROWS = 0.1, 32


def _flattened(values: NDArray[np.float64], rows: Indices) -> NDArray[np.float64]:
    """Return a column without the spikes that it has among `rows`."""
    own = values[rows]
    known = ~np.isnan(own)
    readings = own[known]
    if (flat := without_spikes(readings)) is not readings:
        values = values.copy()
        values[rows[known]] = flat
    return values


@dataclass
class Log:
    data: Dataset
    number: int | None
    """The device's, or None for a table that names no devices."""
    places: Indices
    """Each row's number in the whole fleet's table."""
    given_from: int = _FAR_AHEAD
    """The rows from this place on came from `--test-data`."""
    parts: Parts | None = None
    thinned: Split | None = None
    """What is left of its split, once it is `blurred`."""

    @classmethod
    def of(cls, data: Dataset, number: int | None = None) -> "Log":
        return cls(data, number, np.arange(len(data.y)))

    def take(self, rows: Indices | slice) -> "Log":
        parts = None if self.parts is None else self.parts[rows]
        return replace(self, data=self.data.take(rows), places=self.places[rows], parts=parts)

    @cached_property
    def by_file(self) -> bool:
        return self.number is None and files_are_devices(self.data)

    @property
    def is_a_devices(self) -> bool:
        """Whether its statistics leave a device. The server's rows and an earlier format's come with their parts."""
        return self.number is not None and self.parts is None

    @property
    def stream_names(self) -> list[str]:
        """Of a table that names no devices."""
        return devices_of(self.data, self.by_file)[1]

    @cached_property
    def streams(self) -> Streams:
        device = devices_of(self.data, self.by_file)[0] if self.number is None else np.zeros(len(self.places), np.int8)
        if not (given := self.places >= self.given_from).any():
            return Streams.of(device, self.data.moments)
        # A test table starts its own streams, as it would in `predict`.
        return replace(Streams.of(2 * device.astype(np.int64) + given, self.data.moments), device=device)

    def features(self, stepped: Sequence[str]) -> pd.DataFrame:
        """Return them with the steps of these running totals in their place."""
        return with_steps(self.data, stepped, self.streams).features

    def request(self, rule: SplitRule) -> tuple[SplitRequest, Indices]:
        """Return the rows that a split may deal out, and those that test whatever it does."""
        task, streams, held = rule.task, self.streams, self.places >= self.given_from
        if rule.train_rows:
            held[streams.order] = np.arange(len(held)) - run_starts(streams.starts) >= rule.train_rows
        usable, rng = (
            task.usable(self.data.y),
            generator(rule.seed, "split", *(() if self.number is None else (self.number,))),
        )
        request = SplitRequest(
            self.data, streams, np.flatnonzero(usable & ~held), task.visible(self.data.y), task.classes,
            rule.validation, rule.holdout, rule.gap, rng, rule.lasting,
            rule.blocks.get(self.number or 0, ()),
        )  # fmt: skip
        return request, np.flatnonzero(usable & held)

    def split(self, rule: SplitRule) -> Split:
        if self.thinned:
            return self.thinned
        if rule.preset and self.parts is not None:
            return Split.preset(self.parts)
        request, held = self.request(rule)
        if not len(request.rows):
            split = Split.of(request.unused())
        elif rule.periods:
            split = by_periods(request, rule.periods, rule.roles[self.number or 0] if rule.roles else None)
        elif rule.method == "client":
            split = by_role(request, rule.roles[self.number or 0])
        elif rule.method == "grouped" and self.number is not None:
            split = by_hash(request, rule.seed)
        else:
            split = SPLITS[rule.method](request)
        return replace(split, holdout=held) if len(held) else split

    def learnt_from(self, rule: SplitRule, split: Split) -> Indices:
        return split.train[rule.task.trains_on(self.data.y[split.train])]

    def blurred(self, rule: SplitRule) -> "Log":
        """Return it without spikes, and without the tenth of each part that draws the lightest `row_weights`.

        This serves the sums that are taken over a sample of rows anyway, in which a row counts wholly or not at all.
        """
        split, data = self.split(rule), self.data
        numbers = {name: column.to_numpy() for name, column in data.features.items() if column.dtype != "category"}
        flat, y, parts = numbers, data.y, []
        for rows in map(self.streams.in_order, (split.train, split.validation)):
            flat = {name: _flattened(values, rows) for name, values in flat.items()}
            y = _flattened(y, rows) if rule.task.has_units else y
            weights = row_weights(len(rows), np.array([values[rows[:_SEEDING_ROWS]] for values in flat.values()]))
            left_out = max(0, min(max(FEWEST_ROWS, int(_LEFT_OUT * len(rows))), len(rows) - FEWEST_ROWS))
            parts.append(np.sort(rows[weights >= np.partition(weights, left_out)[left_out]]) if len(rows) else rows)
        changed = {name: values for name, values in flat.items() if values is not numbers[name]}
        data = replace(data, features=data.features.assign(**changed) if changed else data.features, y=y)
        return replace(self, data=data, thinned=replace(split, train=parts[0], validation=parts[1]))

    def for_the_server(self, rule: SplitRule) -> "Log":
        """Return its validation rows, with the gaps around them, as a log whose history holds no other row."""
        split, kept = self.split(rule), np.ones(len(self.places), bool)
        kept[split.train] = kept[split.holdout] = False
        rows = self.streams.in_order(np.flatnonzero(kept))
        restarts = np.union1d(split.restarts, rows[self.streams.breaks(rows)])
        return self.with_split(Split(split.validation, split.validation, NO_ROWS, restarts)).take(np.sort(rows))

    def with_split(self, split: Split) -> "Log":
        return replace(self, parts=split.parts(len(self.places)))
