"""Turns a table into features and a target, and says what it did with every column and row."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .errors import DataError, suggestion
from .known import GIVEAWAYS, STAMPS, TASKS
from .reading.cells import BOOLEANS, name_key
from .reading.columns import TIMESTAMP, read_column, read_feature, read_moments
from .reading.sources import Source
from .reading.table import Table, read_table
from .target import Kind, Target, read_target

_MOST_NOTES = 12


@dataclass
class Dataset:
    features: pd.DataFrame
    """Columns of floats or of categories."""
    y: NDArray[Any]
    """Class indices, or the regression's values."""
    target: Target
    task: str | None = None
    synthetic: bool = False
    left_out: dict[str, str] = field(default_factory=dict)
    """Each column that is no feature, with the reason."""
    notes: list[str] = field(default_factory=list)
    owners: pd.Categorical | None = None
    """The client that each row belongs to, where the table says."""
    moments: NDArray[Any] | None = None
    sort_keys: dict[str, Any] = field(default_factory=dict)
    """Columns that are no features, but that a partition sorts by."""
    worded: tuple[str, ...] = ()
    """The boolean features that the table spells as words."""
    kept: NDArray[np.intp] | None = None
    """Where each row stands among the table's rows, if some were left out."""

    @cached_property
    def row_hashes(self) -> NDArray[np.uint64]:
        """Equal for rows whose features are equal."""
        return np.asarray(pd.util.hash_pandas_object(self.features[sorted(self.features, key=name_key)], index=False))

    def fingerprint(self) -> str:
        """Differs when anything that a run learns from differs."""
        digest = hashlib.sha256(repr((sorted(map(name_key, self.features)), self.target.kind)).encode())
        for part in (self.row_hashes, self.y, None if self.owners is None else self.owners.codes, self.moments):
            if part is not None:
                digest.update(np.ascontiguousarray(part).data)
        for column in self.sort_keys.values():
            digest.update(pd.util.hash_array(np.asarray(column)).data)
        return digest.hexdigest()


def load(
    source: "Source | None" = None,
    *,
    task: str | None = None,
    target: str | None = None,
    features: Sequence[str] | None = None,
    kind: Kind | None = None,
    anomaly: str | None = None,
    client_column: str | None = None,
    client_per_file: bool = False,
    timed: bool = False,
    time_column: str | None = None,
    sort_by: str | None = None,
    decimal: str | None = None,
) -> Dataset:
    """Read a file, a folder or a DataFrame; with no source, the task's synthetic stand-in.

    >>> frame = pd.DataFrame({"id": [1, 2, 3], "heat": [20.5, 80.1, 21.0], "state": ["ok", "Fault", "OK"]})
    >>> data = load(frame, target="state")
    >>> list(data.features), data.left_out, data.y.tolist()
    (['heat'], {'id': 'an identifier'}, [0, 1, 0])
    """
    if task is not None and task not in TASKS:
        raise DataError(f"Unknown task {task!r}. {suggestion(task, TASKS)}")
    if synthetic := source is None:
        task = task or "modbus"
        source = TASKS[task].stand_in(np.random.default_rng(0))
    table = read_table(source, decimal)
    if synthetic:
        table.name = f"The synthetic {task} table"
    task = _recognise(table, task, target)
    known = TASKS[task] if task else None
    name = table.find(target or (known.target if known else ""))
    if known and name_key(name) == known.target:
        kind = kind or ("regression" if known.regression else "binary")
    if lacking := table.files_without(name):
        raise DataError(f"{lacking[0]} has no column {name!r}, which is the target.")
    goal, y = read_target(table, name, kind, anomaly)
    notes = table.notes[:_MOST_NOTES]
    if len(table.notes) > _MOST_NOTES:
        notes.append(f"There are {len(table.notes) - _MOST_NOTES:,} more notes like these.")
    if (unlabelled := np.isnan(y)).any():
        notes.append(
            f"Left out {unlabelled.sum():,} rows with no target, the first at "
            f"{table.place(int(unlabelled.argmax()), name)}."
        )
        table, y = table.keep(~unlabelled), y[~unlabelled]
    roles = {name: "the target"}
    if client_column:
        roles[table.find(client_column)] = "names the client"
    if time_column:
        roles[table.find(time_column)] = TIMESTAMP
    columns, left_out = _read_features(table, task, features, roles)
    if strangers := set.intersection(*(set(table.files_without(column)) for column in columns)):
        raise DataError(
            f"{min(strangers)} has none of the features ({', '.join(list(columns)[:5])}). "
            "The files of a folder must be tables of one kind."
        )
    for column, values in columns.items():
        if missing := int(np.count_nonzero(pd.isna(values))):
            notes.append(f"{column!r} is missing in {missing:,} rows, which are kept and marked as such.")
    left_out.pop(name)
    dataset = Dataset(
        pd.DataFrame(columns, copy=False),
        y if goal.kind == "regression" else y.astype(np.int64),
        goal,
        task,
        synthetic,
        left_out,
        notes,
    )
    flags = [name for name, values in columns.items() if values.dtype == float and np.fmax.reduce(values) <= 1]
    dataset.worded = tuple(name for name in flags if BOOLEANS.keys() & table.sample(name))
    if unlabelled.any():
        dataset.kept = np.flatnonzero(~unlabelled)
    if client_column or client_per_file:
        dataset.owners = _read_owners(table, table.find(client_column)) if client_column else table.files()
    if sort_by and (column := table.find(sort_by)) in left_out:
        is_time = left_out[column] == TIMESTAMP or name_key(column) in ("date", "time")
        dataset.sort_keys[column] = (
            read_moments(table, [column]) if is_time else read_column(table, column, table.is_numeric(column))
        )
    if timed:
        dataset.moments = _read_time(table, time_column, left_out, notes)
    return dataset


def _recognise(table: Table, task: str | None, target: str | None) -> str | None:
    if task is not None:
        for column in TASKS[task].features:
            table.find(column)
        return task
    for name, known in TASKS.items():
        if all(column in table for column in (*known.features, known.target)):
            # A user's own table may share a task's columns and have more. With a target named, those count too.
            usual = {name_key(column) for column in (*known.features, known.target, *GIVEAWAYS)}
            if target is None or table.columns.keys() <= usual:
                return name
    if target is None:
        nearest = max(
            TASKS, key=lambda name: sum(column in table for column in TASKS[name].features) / len(TASKS[name].features)
        )
        lacks = [column for column in (*TASKS[nearest].features, TASKS[nearest].target) if column not in table]
        hint = f" To be the {nearest} table, it would need {lacks[0]!r}." if len(lacks) == 1 else ""
        raise DataError(
            f"{table.name} is not one of the known tables, so name the column to predict with --target. "
            f"{suggestion('', table.columns.values())}{hint}"
        )
    return None


def _read_features(
    table: Table, task: str | None, wanted: Sequence[str] | None, roles: dict[str, str]
) -> tuple[dict[str, Any], dict[str, str]]:
    known, left_out = TASKS[task] if task else None, dict(roles)
    like_ton_iot = "label" in table and "type" in table and any(name in table for name in STAMPS)
    if like_ton_iot or (known and not known.regression):
        left_out = {table.find(name): "gives the label away" for name in GIVEAWAYS if name in table} | roles
    columns: dict[str, Any] = {}
    if wanted:
        for name in map(table.find, wanted):
            if name in left_out and left_out[name] != "names the client":
                raise DataError(
                    f"{name!r} cannot be a feature: it {'' if 'gives' in left_out[name] else 'is '}{left_out[name]}."
                )
            columns[name] = read_column(table, name, table.is_numeric(name))
    elif known:
        for name in known.features:
            if table.find(name) not in left_out:
                columns[name] = read_column(table, name, name not in known.text_features)
    used = set(map(name_key, columns))
    for key, name in table.columns.items():
        if key in used:
            left_out.pop(name, None)
        elif name in left_out:
            continue
        elif wanted or known:
            left_out[name] = "not among --features" if wanted else f"not a feature of the {task} task"
        elif (found := read_feature(table, name))[1] is None:
            columns[name] = found[0]
        else:
            left_out[name] = found[1]
    if not columns:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in list(left_out.items())[:12])
        raise DataError(f"{table.name} has no column to learn from ({reasons}). Name some with --features.")
    return columns, left_out


def _read_owners(table: Table, name: str) -> pd.Categorical:
    words, spellings = table.words(name)
    if (words.codes < 0).any():
        raise DataError(f"{table.place(int(np.argmax(words.codes < 0)), name)}: the row names no client.")
    numbers = pd.to_numeric(words.categories, errors="coerce")
    words = words.rename_categories([spellings[level] for level in words.categories])
    return words.reorder_categories(words.categories[np.argsort(numbers, kind="stable")])


def _read_time(table: Table, named: str | None, left_out: dict[str, str], notes: list[str]) -> NDArray[Any]:
    stamps = [name for name, reason in left_out.items() if reason == TIMESTAMP or name_key(name) in STAMPS]
    if named:
        stamps = [table.find(named)]
    elif "ts" in table:
        stamps = [table.find("ts")]
    elif "date" in table and "time" in table:
        stamps = [table.find("date"), table.find("time")]
    elif len(stamps) > 1:
        raise DataError(f"{table.name} has several timestamps ({', '.join(stamps)}): name one with --time-column.")
    notes.append(f"Time is taken from {' and '.join(map(repr, stamps)) or 'the order of the rows'}.")
    return read_moments(table, stamps) if stamps else np.arange(table.size)
