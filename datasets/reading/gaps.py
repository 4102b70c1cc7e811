"""Counts what a table lacks, over all its blocks: readings, targets, clients, and a device's sensors."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ..errors import DataError, counted
from .codes import codes_note
from .columns import Column
from .options import Reading
from .table import Table

if TYPE_CHECKING:
    from ..dataset import Dataset


class Gaps:
    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self.coded: dict[str, Counter[float]] = defaultdict(Counter)
        self.missing = Counter[str]()
        self.unlabelled, self.first_unlabelled, self.ownerless = 0, "", 0
        self.devices = set[str]()
        self.lacking: dict[str, set[str]] = defaultdict(set)
        """For each feature, the devices that have had no reading of it so far."""

    def count(self, table: Table, data: "Dataset") -> None:
        for name, codes in table.coded_cells.items():
            self.coded[name].update(codes)
        unlabelled = np.isnan(data.y)
        if data.target and data.target.name in table and unlabelled.any() and not data.new_labels:
            self.unlabelled += int(unlabelled.sum())
            self.first_unlabelled = self.first_unlabelled or table.place(int(unlabelled.argmax()), data.target.name)
        devices = data.files if data.owners is None else data.owners
        present = _names(devices)
        for name, values in data.features.items():
            self.missing[name] += (missing := int(np.count_nonzero(gaps := values.isna().to_numpy())))
            having = _names(devices[~gaps]) if missing else present
            self.lacking[name] = (self.lacking[name] | (present - self.devices)) - having
        self.devices |= present

    def marked(self, columns: list[Column]) -> list[Column]:
        return [replace(column, optional=bool(self.lacking[column.name])) for column in columns]

    def without_ownerless(self, table: Table, data: "Dataset") -> "Dataset":
        """Refuse a row that names no client, unless it has no target either."""
        if data.owners is None or not (ownerless := data.owners.codes < 0).any():
            return data
        needed = ownerless & ~np.isnan(data.y) if data.target else ownerless
        if needed.any():
            place = table.place(int(needed.argmax()), data.schema.reading.client_column or "")
            raise DataError(f"{place}: the row names no client. Fill the cell in, or remove the row.")
        self.ownerless += int(ownerless.sum())
        return data.take(~ownerless)

    def notes(self) -> list[str]:
        notes = codes_note(self.coded, given=self.reading.missing is not None)
        if self.unlabelled:
            notes.append(
                f"The target is missing in {counted(self.unlabelled, 'row')}, the first at {self.first_unlabelled}. "
                "Such rows are neither learnt from nor scored."
            )
        for name, missing in (+self.missing).items():
            notes.append(f"{name!r} is missing in {counted(missing, 'row')}. Rows with a missing reading are kept.")
        if self.ownerless:
            notes.append(f"Left out {counted(self.ownerless, 'row')} with neither a client nor a target.")
        return notes


def _names(devices: pd.Categorical) -> set[str]:
    return set(devices.unique().dropna())
