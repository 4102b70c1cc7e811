"""Turns a table into features and a target, and says what it did with every column and row."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import union_categoricals
from pydantic import BaseModel

from .errors import DataError, suggestion
from .known import GIVEAWAYS, KNOWN_TABLES, STAMPS
from .reading.cells import BOOLEANS, Notation, name_key
from .reading.columns import TIMESTAMP, read_column, read_feature, read_moments
from .reading.options import Reading
from .reading.sources import Source
from .reading.table import Table, read_table
from .target import Target, read_target

__all__ = ["Column", "Dataset", "Reading", "Schema", "blocks_like", "joined", "load", "load_like"]


@dataclass(frozen=True)
class Column(Notation):
    name: str
    numeric: bool
    worded: bool = False


class Schema(BaseModel):
    reading: Reading = Reading()
    columns: list[Column]
    target: Target | None = None


@dataclass
class Dataset:
    features: pd.DataFrame
    y: NDArray[np.float64]
    schema: Schema
    rows: NDArray[np.int64]
    files: pd.Categorical
    task: str | None = None
    synthetic: bool = False
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    owners: pd.Categorical | None = None
    moments: NDArray[np.float64] | None = None
    dated: bool = False
    time_note: str = ""
    time_fault: str | None = None
    sort_keys: dict[str, Any] = field(default_factory=dict)
    new_labels: dict[str, int] = field(default_factory=dict)

    @property
    def target(self) -> Target | None:
        return self.schema.target

    @cached_property
    def row_hashes(self) -> NDArray[np.uint64]:
        return np.asarray(pd.util.hash_pandas_object(self.features[sorted(self.features, key=name_key)], index=False))

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((sorted(map(name_key, self.features)), self.target and self.target.kind)).encode())
        for part in (self.row_hashes, self.y, None if self.owners is None else self.owners.codes, self.moments):
            if part is not None:
                digest.update(np.ascontiguousarray(part).data)
        return digest.hexdigest()

    def take(self, rows: Any) -> "Dataset":
        parts = {name: getattr(self, name) for name in ("y", "rows", "files", "owners", "moments")}
        return replace(
            self,
            features=self.features.iloc[rows].reset_index(drop=True),
            sort_keys={name: column[rows] for name, column in self.sort_keys.items()},
            **{name: part[rows] for name, part in parts.items() if part is not None},
        )


def load(source: "Source | None" = None, reading: Reading = Reading()) -> Dataset:  # noqa: B008
    task = reading.task
    if task is not None and task not in KNOWN_TABLES:
        raise DataError(f"Unknown task {task!r}. {suggestion(task, KNOWN_TABLES)}")
    if synthetic := source is None:
        task = task or "modbus"
        source = KNOWN_TABLES[task].stand_in(np.random.default_rng(0))
    table = read_table(source, reading.decimal)
    if task or reading.target or not reading.labels_optional:
        task = _recognise(table, task, reading.target)
    known = KNOWN_TABLES[task] if task else None
    if known and known.client_column:
        reading = replace(reading, client_column=known.client_column)
    target, y, roles = None, np.full(table.size, np.nan), {table.find(name): "excluded" for name in reading.exclude}
    if name := reading.target or (known and known.target):
        target, y = read_target(table, table.find(name), reading.kind, reading.anomaly)
        roles[target.name] = "the target"
    if reading.client_column:
        roles[table.find(reading.client_column)] = "names the client"
    values, left_out = _read_features(table, task, reading.features, roles)
    left_out.pop(target.name if target else "", None)
    columns = [
        Column(name, column.dtype == float, column.dtype == float and bool(BOOLEANS.keys() & table.sample(name)))
        for name, column in values.items()
    ]
    data = _dataset(table, values, y, Schema(reading=reading, columns=columns, target=target), left_out)
    return replace(data, task=task, synthetic=synthetic)


def _dataset(table: Table, values: Any, y: Any, schema: Schema, left_out: dict[str, str]) -> Dataset:
    rows, reading = np.concatenate([block.rows for block in table.blocks]), schema.reading
    data = Dataset(pd.DataFrame(values), y, schema, rows, table.files(), left_out=left_out, notes=table.notes)
    if reading.client_column and reading.client_column in table:
        data.owners = _read_owners(table, table.find(reading.client_column))
    elif reading.client_per_file:
        data.owners = data.files
    said: list[str] = []
    moments = _read_time(table, reading.time_column, left_out, said)
    data.time_note, data.dated = said[0], moments.dtype == float
    data.moments = moments if data.dated else None
    return data


def load_like(schema: Schema, source: Source, *, decimal: str | None = None) -> Dataset:
    table, target = read_table(source, decimal), schema.target
    values = {each.name: read_column(table, table.find(each.name), each.numeric) for each in schema.columns}
    y = target.read(table)[0] if target and target.name in table else np.full(table.size, np.nan)
    stamps = {table.find(name): TIMESTAMP for name in (*STAMPS, "datetime", "timestamp") if name in table}
    return _dataset(table, values, y, schema, stamps)


def blocks_like(schema: Schema, source: Source, *, decimal: str | None = None) -> Iterator[Dataset]:
    yield load_like(schema, source, decimal=decimal)


def joined(first: Dataset, second: Dataset) -> Dataset:
    def join(one: Any, other: Any) -> Any:
        if one is None or other is None:
            return None
        return union_categoricals([one, other]) if one.dtype == "category" else np.concatenate([one, other])

    parts = {
        name: join(getattr(first, name), getattr(second, name)) for name in ("y", "rows", "files", "owners", "moments")
    }
    features = pd.DataFrame({name: join(first.features[name], second.features[name]) for name in first.features})
    return replace(first, features=features, **parts)


def _recognise(table: Table, task: str | None, target: str | None) -> str | None:
    if task is not None:
        for column in KNOWN_TABLES[task].features:
            table.find(column)
        return task
    for name, known in KNOWN_TABLES.items():
        if all(column in table for column in (*known.features, known.target)):
            # A user's own table may share a task's columns and have more. With a target named, those count too.
            usual = {name_key(column) for column in (*known.features, known.target, *GIVEAWAYS)}
            if target is None or table.columns.keys() <= usual:
                return name
    if target is None:
        nearest = max(
            KNOWN_TABLES,
            key=lambda name: (
                sum(column in table for column in KNOWN_TABLES[name].features) / len(KNOWN_TABLES[name].features)
            ),
        )
        lacks = [
            column for column in (*KNOWN_TABLES[nearest].features, KNOWN_TABLES[nearest].target) if column not in table
        ]
        hint = f" To be the {nearest} table, it would need {lacks[0]!r}." if len(lacks) == 1 else ""
        raise DataError(
            f"{table.name} is not one of the known tables, so name the column to predict with --target. "
            f"{suggestion('', table.columns.values())}{hint}"
        )
    return None


def _read_features(
    table: Table, task: str | None, wanted: Sequence[str] | None, roles: dict[str, str]
) -> tuple[dict[str, Any], dict[str, str]]:
    known, left_out = KNOWN_TABLES[task] if task else None, dict(roles)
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
