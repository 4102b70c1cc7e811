"""Reads the table that the settings name, with any separate test table after it."""

from dataclasses import dataclass, replace

import numpy as np

from ..datasets.dataset import NO_CLIENT, Dataset, Reading, joined, load, load_like
from ..datasets.streams import Indices
from ..errors import DataError
from ..settings.config import Config
from ..settings.resolve import reading_of
from ..store import format1


@dataclass(frozen=True)
class Loaded:
    data: Dataset
    own_rows: int
    """The rows from here on came from `--test-data`."""
    row_numbers: Indices | None = None
    """Each row's place in the table, where some were left out."""

    @property
    def has_anomalies(self) -> bool:
        return bool((self.data.y[: self.own_rows] == 1).any())


def read(config: Config) -> Loaded:
    reading = reading_of(config)
    if config.began_in_format == 1:
        return _as_in_format_1(config, reading)
    data = load(config.data, reading)
    if config.columns and not {*config.columns} & {*data.features, *data.left_out}:
        raise DataError("--columns names the columns of a file with no header, and this table has names of its own.")
    if config.test_data is None:
        return Loaded(data, len(data.y))
    test = load_like(data.schema, config.test_data)
    if data.owners is not None and test.owners is None:
        raise DataError("--test-data does not name its clients, as --data does.")
    if test.new_labels:
        raise DataError(f"--test-data holds the label {next(iter(test.new_labels))!r}, which --data does not.")
    if not reading.labels_optional and np.isnan(test.y).all():
        raise DataError("--test-data has no row with a target, so it can score nothing.")
    if data.owners is not None and test.owners is not None and NO_CLIENT in test.owners.categories:
        raise DataError("--test-data has a row that names no client.")
    return Loaded(joined(data, test), len(data.y))


def _as_in_format_1(config: Config, reading: Reading) -> Loaded:
    def labelled(reading: Reading) -> Loaded:
        data = load(config.data, reading)
        data = data.take(rows := np.flatnonzero(~np.isnan(data.y)))
        owners = None if data.owners is None else data.owners.remove_unused_categories()
        return Loaded(replace(data, owners=owners), len(rows), rows)

    loaded = labelled(reading)
    data = loaded.data
    if reading.features or data.task:
        return loaded
    wider = labelled(replace(reading, features=(*data.features, *format1.date_parts(data))))
    then = tuple(format1.features(wider.data))
    return loaded if then == tuple(data.features) else labelled(replace(reading, features=then))
