"""Opens a table for training, and tells its target, clients, time and features apart."""

from dataclasses import dataclass, replace

import pandas as pd

from ..errors import DataError
from ..known import known_table, recognise
from .blocks import FileRules, twin_name
from .cells import name_key, word
from .columns import (
    CLIENT,
    TARGET,
    TIMESTAMP,
    Features,
    RowOrigins,
    read_features,
    time_columns,
    timestamps,
)
from .moments import CLOCK_PARTS, DATE_PARTS, Time, TimeColumns, find_time, named_columns, read_time
from .opening import Opening
from .options import LABEL_COLUMN, Reading
from .owners import owners_by_column, owners_by_path
from .sources import FileLabels, Source
from .spelling import Spelling
from .table import Table


def opened(source: Source, reading: Reading) -> Opening:
    if reading.task:
        known_table(reading.task)
    if reading.label_from_file:
        if isinstance(source, pd.DataFrame):
            raise DataError("--label-from-file takes the labels from the files' names, so it cannot read a DataFrame.")
        reading = replace(reading, target=reading.target or LABEL_COLUMN)
    labels = FileLabels(reading.target or "") if reading.label_from_file else None
    spelt = filter(None, (reading.target, reading.client_column, *reading.pivot))
    rules = FileRules(reading.columns, spelt=frozenset(map(name_key, spelt)))
    return Opening(source, reading, rules, Spelling(reading.decimal), labels)


def _with_known_table(table: Table, reading: Reading) -> Reading:
    """Fill in what a known table settles."""
    if (task := recognise(table, reading)) is None:
        return reading
    known = known_table(task)
    unlabelled = reading.incidents is not None or (reading.labels_optional and known.target not in table)
    reading = replace(reading, task=task, target=reading.target or (None if unlabelled else known.target))
    if name_key(reading.target or "") == known.target:
        reading = replace(reading, kind=reading.kind or ("regression" if known.regression else "binary"))
    if known.client_column and known.client_column in table and not reading.names_clients:
        reading = replace(reading, client_column=known.client_column)
    return reading


@dataclass
class ColumnRoles:
    """What each column of a table is."""

    reading: Reading
    """With what a known table settles."""
    target: str | None
    owners: pd.Categorical | None
    time: Time
    time_columns: tuple[str, ...]
    features: Features
    numbered_columns: int


def survey(table: Table, opening: Opening) -> ColumnRoles:
    reading = _with_known_table(table, opening.reading)
    is_elsewhere = target_is_in_test_data(table, reading) or reading.incidents is not None
    target = None if is_elsewhere else reading.target
    name, client = (table.find(each) if each else None for each in (target, reading.owner_column))
    for each in filter(None, (name, client)):
        if word(twin_name(each)) in map(word, table.columns):
            raise DataError(f"{table.name}: two columns are both named {each!r}. Rename one.")
    if name and (lacking := table.files_without(name)) and not reading.labels_optional:
        raise DataError(f"{lacking[0]} has no column {name!r}, which is the target.")
    owners = owners_by_column(table, client, {}) if client else owners_by_path(table, opening.source, reading, None)
    stamps, files = timestamps(table, (name, client)), table.files()
    named = named_columns(table, reading.time_column) if reading.time_column else ()
    time = read_time(table, TimeColumns(named)) if named else find_time(table, stamps)
    roles = {
        each: TIMESTAMP for each in named if len(named) == 1 or name_key(each) not in (*DATE_PARTS[1:], *CLOCK_PARTS)
    }
    roles |= {each: role for each, role in ((client, CLIENT), (name, TARGET)) if each}
    if reading.incidents is not None and (own := table.lookup(LABEL_COLUMN)):
        roles[own] = "replaced by --incidents"
    known = known_table(reading.task) if reading.task else None
    origins = RowOrigins(
        (files if owners is None else owners).codes, owners is not None, time.moments, table.leading_rows
    )
    features = read_features(table, reading, known, roles, time_columns(table, stamps, time), origins)
    numbered = sum(name == str(number) for number, name in enumerate(table.columns, 1))
    return ColumnRoles(reading, name, owners, time, (*stamps, *named), features, numbered)


def target_is_in_test_data(table: Table, reading: Reading) -> bool:
    if not reading.labels_optional or reading.test_data is None or not reading.target:
        return False
    return reading.target not in table
