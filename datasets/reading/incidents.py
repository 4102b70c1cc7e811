"""Labels a table's rows from a separate table of incidents, such as a maintenance log."""

from collections.abc import Collection
from pathlib import PurePosixPath

import numpy as np
import pandas as pd

from ..errors import DataError, counted
from . import dates
from .blocks import FileRules
from .codes import Values
from .columns import timestamps
from .moments import Time, TimeColumns, is_named_as_end, is_named_as_start, read_time, spelt_clocks
from .options import Reading
from .owners import client_key
from .sources import Source, is_table_name, read_blocks, source_name, table_stem
from .spelling import Spelling
from .table import Table

_DEVICE_NAMES = ("device", "client", "site", "machine", "asset", "unit", "meter", "sensor", "file", "id")
_MOST_NAMED = 5


class Incidents:
    """Labels one block of rows after another, and remembers which incidents have met a row."""

    def __init__(self, source: Source, client_column: str | None) -> None:
        rules = FileRules()
        self.table = Table(read_blocks(source, rules, None, False), source_name(source), Spelling(), rules)
        if not self.table.size:
            raise DataError(f"{self.table.name} lists no incident.")
        self.client_column, self.matched = client_column, np.zeros(self.table.size, bool)
        self.clocks = self._clocks()

    def _clocks(self) -> list[tuple[str, ...]]:
        """Return the columns of the start, and those of the end."""
        table = self.table
        stamps = [name for name in timestamps(table, ()) if table.sample(name)]
        starts = [name for name in table.columns if is_named_as_start(name)]
        ends = [name for name in table.columns if is_named_as_end(name)]
        if starts and ends:
            clocks = [
                next(iter(spelt_clocks(table, [name for name in names if name in stamps])), (names[0],))
                for names in (starts, ends)
            ]
        elif len(clocks := spelt_clocks(table, stamps)) != 2:
            raise DataError(f"{table.name} needs a column 'start' and a column 'end', with each incident's times.")
        return clocks

    def _spans(self, time: Time) -> tuple[Values, Values]:
        """Return each incident's first and last moment, on the clock of the readings."""
        table, readings = self.table, []
        for order in [time.clock.order] if time.clock.order else [dates.DAY_FIRST, dates.MONTH_FIRST]:
            readings.append(
                [read_time(table, TimeColumns(each, order, time.clock.days), settled=True) for each in self.clocks]
            )
        # The start may prove which way the end is read, or the reverse.
        readings = [pair for pair in readings if len({each.clock.order for each in pair} - {None}) < 2] or readings
        (start, end), other = readings[0], readings[-1][0]
        assert start.moments is not None and end.moments is not None and other.moments is not None
        if (blank := np.isnan(start.moments)).any():
            raise DataError(f"{table.place(int(blank.argmax()), start.clock.columns[0])}: the incident has no start.")
        if not np.array_equal(start.moments, other.moments):
            raise DataError(
                f"{table.name}: the dates could have their day or their month first. Write them as year-month-day."
            )
        only_one_has_a_zone = (start.wall_clock and time.zoned is not None) or (
            time.wall_clock and start.zoned is not None
        )
        if start.dated != time.dated or only_one_has_a_zone:
            raise DataError(
                f"{table.name} must give its times as the readings do: as dates or numbers, with a zone or without."
            )
        name = end.clock.columns[-1]
        codes, cells = table.coded(name)
        is_day = np.array([end.dated and ":" not in cell and dates.is_date_alone(cell) for cell in cells.to_pylist()])
        is_blank = np.array(list(map(dates.is_blank, cells.to_pylist())))
        last = np.where(is_day[codes], np.nextafter(end.moments + dates.DAY, 0), end.moments)
        last[np.isnan(last) & is_blank[codes]] = np.inf
        if (wrong := ~(last >= start.moments)).any():
            raise DataError(f"{table.place(int(wrong.argmax()), name)}: the end is not a time after the start.")
        return start.moments, last

    def _devices(self, clients: Collection[str]) -> list[str] | None:
        """Return the device of each incident, from the column that is named for it or holds the clients' names."""
        table, known = self.table, {name for client in clients for name in _names_of(client)}
        others = [name for name in table.columns if not any(name in clock for clock in self.clocks)]
        holding = [name for name in others if known & set(table.words(name, client_key)[0].categories)]
        named = [own for name in (self.client_column, *_DEVICE_NAMES) if name and (own := table.lookup(name))]
        candidates = [name for name in named if name in holding] + holding if holding else named
        if not candidates:
            if len(clients) > 1:
                raise DataError(f"No column of {table.name} names the incidents' devices. Add one called 'device'.")
            return None
        column = candidates[0]
        words = table.words(column, client_key)[0]
        if words.isna().any():
            raise DataError(f"{table.place(int(words.isna().argmax()), column)}: the incident names no device.")
        if not clients and len(words.categories) > 1:
            raise DataError(
                f"{table.name} names several devices in {column!r}, but the readings name none. "
                "Add --client-column, --client-per-file or --client-per-folder."
            )
        return list(words) if clients else None

    def labels(self, time: Time, owners: pd.Categorical | None, clients: Collection[str]) -> Values:
        """Return 1 for a row within an incident, its ends included, 0 for any other, and NaN for one with no time."""
        if time.moments is None:
            raise DataError(f"--incidents needs each row's time. {time.fault or 'Name its column with --time-column.'}")
        (starts, ends), devices = self._spans(time), self._devices(clients)
        y, everyone = np.where(np.isnan(time.moments), np.nan, 0), np.arange(len(time.moments))
        pairs = [(everyone, np.arange(len(starts)))]
        if devices and owners is not None:
            by_device = pd.Series(starts).groupby(np.array(devices)).indices
            pairs = [
                (rows, by_device[name])
                for client, rows in pd.Series(everyone).groupby(owners, observed=True).indices.items()
                for name in _names_of(str(client)) & by_device.keys()
            ]
        for rows, own in pairs:
            rows = rows[np.argsort(time.moments[rows])]
            firsts, lasts = (
                np.searchsorted(time.moments[rows], starts[own]),
                np.searchsorted(time.moments[rows], ends[own], "right"),
            )
            under_way = np.cumsum(np.bincount(firsts, None, len(rows) + 1) - np.bincount(lasts, None, len(rows) + 1))
            y[rows[under_way[:-1] > 0]] = 1
            self.matched[own] |= lasts > firsts
        return y

    def check(self, reading: Reading) -> None:
        if not (self.matched.any() or reading.labels_optional):
            raise DataError(f"No reading lies within an incident of {self.table.name}. Check its devices and times.")

    def notes(self, reading: Reading) -> list[str]:
        if self.matched.all():
            return []
        rows = self.table.rows()[~self.matched]
        shown = ", ".join(map(str, rows[:_MOST_NAMED])) + ", …" * (len(rows) > _MOST_NAMED)
        which = "" if reading.test_data is None else " of --data"
        return [
            f"No reading{which} lies within {counted(len(rows), 'incident')} of {self.table.name}: row {shown}. "
            "Check the device and the times there."
        ]


def incidents_of(reading: Reading) -> Incidents | None:
    return None if reading.incidents is None else Incidents(reading.incidents, reading.client_column)


def _names_of(client: str) -> set[str]:
    """A client that is a file may be named without its folder or its ending."""
    path = PurePosixPath(client)
    if not is_table_name(client):
        return {client_key(client)}
    return {client_key(name) for name in (client, path.name, table_stem(client), str(path.parent / table_stem(client)))}
