"""Turns a table into features and a target, and says what it did with every column and row."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import BaseModel

from .errors import DataError
from .known import known_table
from .reading.blocks import FileRules
from .reading.cells import name_key
from .reading.codes import find_codes
from .reading.columns import (
    Column,
    refuse_featureless,
    timestamps,
)
from .reading.gaps import Gaps
from .reading.incidents import incidents_of
from .reading.mending import mended, mended_in_blocks
from .reading.moments import Time, TimeColumns, find_time, may_be_epoch, read_time
from .reading.numbers import Notation
from .reading.opening import Opening
from .reading.options import Reading
from .reading.owners import client_key, owners_by_column, owners_by_path
from .reading.sources import FileLabels, Source
from .reading.spelling import Spelling
from .reading.survey import ColumnRoles, opened, survey, target_is_in_test_data
from .reading.table import Table
from .target import INCIDENT_TARGET, Target, read_target

__all__ = ["Column", "Dataset", "Reading", "Schema", "Source", "blocks_like", "joined", "load", "load_like"]

NO_CLIENT = ""
"""The owner of a row that names none, in a table that is read like another."""
_MOST_NOTES = 12
BY_ROW = ("y", "rows", "files", "owners", "moments", "has_new_label", "zoned_times", "written_moments")


class ForecastReading(Reading):
    """The target is also a feature, since its past is there to learn from. So the table needs no other."""


def as_feature(target: Target) -> Column:
    return Column(target.name, True, **{each.name: getattr(target, each.name) for each in fields(Notation)})


class Schema(BaseModel):
    """How a table was read. A model stores it, so that other tables are read the same way."""

    reading: Reading = Reading()
    columns: list[Column]
    target: Target | None = None
    clock: TimeColumns = TimeColumns()
    clients: tuple[str, ...] = ()
    numbered_columns: int = 0
    """How many columns were named 1, 2, 3… for want of a header."""


@dataclass
class Dataset:
    features: pd.DataFrame
    """Columns of floats or of categories."""
    y: NDArray[np.float64]
    """Class indices, or the regression's values. NaN where the target is missing, or a label is new to the schema."""
    schema: Schema
    rows: NDArray[np.int64]
    """Each row's number in its own file, as a spreadsheet numbers it."""
    files: pd.Categorical
    task: str | None = None
    synthetic: bool = False
    left_out: dict[str, str] = field(default_factory=dict)
    """Each column that is no feature, with the reason."""
    notes: list[str] = field(default_factory=list)
    owners: pd.Categorical | None = None
    """The client that each row belongs to, where the table says."""
    moments: NDArray[np.float64] | None = None
    """Finite, and in the order and with the steps in which each device's time passed."""
    dated: bool = False
    """Whether `moments` are seconds, and not just numbers in the order of time."""
    time_note: str = ""
    time_fault: str | None = None
    """Why the table's time columns give no `moments`."""
    sort_keys: dict[str, Any] = field(default_factory=dict)
    """Columns that are no features, but that a partition sorts by."""
    new_labels: dict[str, int] = field(default_factory=dict)
    """The labels that the schema does not know, with their numbers of rows."""
    has_new_label: NDArray[np.bool_] | None = None
    zoned_times: Any = None
    """The time's own text, as a pandas array, where it names a zone or an offset."""
    written_moments: NDArray[np.float64] | None = None
    """What the table says, where `moments` had to be mended. NaN for a blank."""
    wall_clock: bool = False
    """Whether the table's times are dates with no zone."""

    def __post_init__(self) -> None:
        if self.moments is None:
            self.written_moments = self.zoned_times = None

    @property
    def target(self) -> Target | None:
        return self.schema.target

    @cached_property
    def row_hashes(self) -> NDArray[np.uint64]:
        """Equal for rows whose features are equal."""
        names = sorted(self.features, key=lambda name: (name_key(name), name))
        return np.asarray(pd.util.hash_pandas_object(self.features[names], index=False))

    def times_as_written(self) -> NDArray[Any] | None:
        """Return each row's time to show to the user, or None if the table has none.

        These are `datetime64`s, or numbers if the table has no dates, or the cells' own text if they name a zone.
        A row whose time is blank has NaT, NaN or None.
        """
        if self.zoned_times is not None:
            return np.asarray(self.zoned_times.to_numpy(object, na_value=None))
        seconds = self.moments if self.written_moments is None else self.written_moments
        if seconds is None or not self.dated:
            return seconds
        if np.nanmax(seconds % 1, initial=0):
            return np.rint(seconds * 1e6).astype("datetime64[us]")
        return seconds.astype("datetime64[s]")

    def without_time(self, fault: str | None) -> "Dataset":
        note = Time(fault=fault).note
        return replace(self, moments=None, dated=False, time_note=note, time_fault=fault)

    def fingerprint(self) -> str:
        """Differs when anything that a run learns from differs. Runs of formats 1 and 2 stored it."""
        kind = self.target.kind if self.target else None
        is_quantity = self.target and not self.target.classes
        y = self.y if is_quantity else np.nan_to_num(self.y, nan=-1).astype(np.int64)
        digest = hashlib.sha256(repr((sorted(map(name_key, self.features)), kind)).encode())
        for part in (self.row_hashes, y, None if self.owners is None else self.owners.codes, self.moments):
            if part is not None:
                digest.update(np.ascontiguousarray(part).data)
        for column in self.sort_keys.values():
            digest.update(pd.util.hash_array(np.asarray(column)).data)
        return digest.hexdigest()

    def take(self, rows: Any) -> "Dataset":
        """Return the rows that indices, a mask or a slice pick. Categories and clients keep their codes."""
        return replace(
            self,
            features=self.features.iloc[rows].reset_index(drop=True),
            sort_keys={name: column[rows] for name, column in self.sort_keys.items()},
            **{name: part[rows] for name in BY_ROW if (part := getattr(self, name)) is not None},
        )


def load(source: "Source | None" = None, reading: Reading = Reading()) -> Dataset:  # noqa: B008
    """Read a file, a folder or a DataFrame; with no source, the task's synthetic stand-in.

    >>> frame = pd.DataFrame({"id": [1, 2, 3], "heat": [20.5, 80.1, 21.0], "state": ["ok", "Fault", "OK"]})
    >>> data = load(frame, Reading(target="state"))
    >>> list(data.features), data.left_out, data.y.tolist()
    (['heat'], {'id': 'an identifier'}, [0.0, 1.0, 0.0])
    """
    synthetic, given = source is None, reading
    if source is None:
        given = replace(reading, task=reading.task or "modbus")
        source = known_table(given.task or "").stand_in(np.random.default_rng(0))
    opening = opened(source, given)
    table = opening.whole()
    if synthetic:
        table.name = f"The synthetic {given.task} table"
    data = read_whole(table, opening, reading)
    data.synthetic = synthetic
    return data


def read_whole(table: Table, opening: Opening, reading: Reading) -> Dataset:
    found, gaps = survey(table, opening), Gaps(reading)
    data, incidents = described(table, found, reading), incidents_of(reading)
    if incidents:
        data.y = incidents.labels(found.time, data.owners, data.schema.clients)
        incidents.check(reading)
    gaps.count(table, data)
    data = gaps.without_ownerless(table, data)
    data.schema.columns = gaps.marked(data.schema.columns)
    data.notes += gaps.notes() + (incidents.notes(reading) if incidents else [])
    return mended(data)


def described(table: Table, found: ColumnRoles, said: Reading) -> Dataset:
    """Return the table's rows as they were written, under the schema that they show."""
    reading, name, owners, time, features = found.reading, found.target, found.owners, found.time, found.features
    forecasts = isinstance(said, ForecastReading)
    if not forecasts:
        refuse_featureless(table, features)
    target, y, notes = None, np.full(table.size, np.nan), list[str]()
    if name:
        target, y, notes = read_target(table, name, reading, features.codes)
    elif not reading.client_per_column and (hint := table.pivot_hint()):
        notes = [hint]
    if reading.incidents is not None:
        target = INCIDENT_TARGET
    elif target_is_in_test_data(table, reading):
        given = reading.test_data
        test = opened(pd.concat(given.values()) if isinstance(given, Mapping) else given, reading).whole()
        target = read_target(test, test.find(reading.target or ""), reading, features.codes)[0]
    own_past = [as_feature(target)] if target and forecasts else []
    schema = Schema(
        reading=replace(said, client_column=reading.client_column, incidents=None, test_data=None),
        columns=features.columns + own_past,
        target=target,
        clock=time.clock,
        clients=() if owners is None else tuple(owners.categories),
        numbered_columns=found.numbered_columns,
    )
    data = _dataset(table, schema, features.values | {column.name: y for column in own_past}, y, owners, time)
    data.task, data.left_out = reading.task, features.left_out
    data.notes += notes
    if reading.sort_by and (column := table.find(reading.sort_by)) in data.left_out:
        data.sort_keys[column] = sort_key(table, column, found)
    return data


def sort_key(table: Table, column: str, found: ColumnRoles) -> Any:
    if column in found.time_columns:
        return read_time(table, TimeColumns((column,))).moments
    return table.numbers(column) if table.is_numeric(column) else table.words(column)[0]


def _dataset(table: Table, schema: Schema, values: dict[str, Any], y: Any, owners: Any, time: Time) -> Dataset:
    notes = list(dict.fromkeys(table.notes))
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"There are {len(notes) - _MOST_NOTES:,} more notes like these."]
    return Dataset(
        pd.DataFrame(values, copy=False), y, schema, table.rows(), table.files(), notes=notes, owners=owners,
        moments=time.moments, dated=time.dated, time_note=time.note, time_fault=time.fault, zoned_times=time.zoned,
        wall_clock=time.wall_clock,
    )  # fmt: skip


def load_like(
    schema: Schema, source: Source, *, decimal: str | None = None, incidents: "Source | None" = None
) -> Dataset:
    """Read another table as the schema's was. It may lack the target, the clients and the time.

    A schema does not keep its table's incidents, so pass them again to have these rows labelled too.
    """
    reader, gaps = SchemaReader(schema, source, decimal, incidents), Gaps(schema.reading)
    data = reader.read(table := reader.opening.whole())
    gaps.count(table, data)
    data.notes += gaps.notes()
    return mended(data)


def blocks_like(schema: Schema, source: Source, *, decimal: str | None = None) -> Iterator[Dataset]:
    """Do as `load_like` does, in blocks of bounded size and with no limit on rows."""
    reader = SchemaReader(schema, source, decimal)
    blocks = map(reader.read, reader.opening.in_blocks())
    first = list(islice(blocks, 2))
    if len(first) == 1 or not schema.clock.columns:
        yield from map(mended, chain(first, blocks))
        return
    replay, notes = mended_in_blocks(chain(first, blocks))
    for block in replay():
        yield replace(block, notes=notes + block.notes) if notes else block
        notes = []


class SchemaReader:
    """Reads the tables of one source by a schema, and carries what they show from each to the next."""

    def __init__(
        self, schema: Schema, source: Source, decimal: str | None, incidents: Any = None, own_table: bool = False
    ) -> None:
        """`own_table` says that the source is the one that the schema was made from."""
        reading, target = replace(schema.reading, decimal=decimal), schema.target
        self.schema, self.clock = schema, schema.clock
        self.clients = {client_key(name): name for name in schema.clients}
        self.incidents = incidents_of(replace(reading, incidents=incidents))
        self.own_table, self.path_clients = own_table, None if own_table else frozenset(schema.clients)
        written: list[Column | Target] = [*schema.columns, *([target] if target else [])]
        known = {each.name: Notation(unit=each.unit, decimal=each.decimal, grouped=each.grouped) for each in written}
        others = [target.name if target else "", reading.client_column or ""]
        spelt = [*(column.name for column in schema.columns if not column.numeric), *others, *reading.pivot]
        rules = FileRules(
            reading.columns or tuple(str(index + 1) for index in range(schema.numbered_columns)),
            target.name if target else None,
            frozenset(map(name_key, spelt)),
        )
        labels = FileLabels(target.name, target.knows) if target and reading.label_from_file else None
        expected = [*known, *self.clock.columns]
        self.opening = Opening(source, reading, rules, Spelling(decimal, known), labels, expected)

    def read(self, table: Table) -> Dataset:
        schema, target, reading = self.schema, self.schema.target, self.opening.reading
        values = {column.name: self._feature(table, column) for column in schema.columns}
        y, new, time = np.full(table.size, np.nan), dict[str, int](), self._time(table)
        if client := reading.owner_column and table.lookup(reading.owner_column):
            owners = owners_by_column(table, client, self.clients)
            if owners.isna().any():
                owners = owners.add_categories(NO_CLIENT).fillna(NO_CLIENT)
        else:
            owners = owners_by_path(table, self.opening.source, reading, self.path_clients)
        if self.incidents:
            y = self.incidents.labels(time, owners, schema.clients)
        elif target and target.name in table:
            y, new = target.read(table)
        data = _dataset(table, schema, values, np.where(np.isinf(y), np.nan, y) if new else y, owners, time)
        data.task, data.new_labels, data.has_new_label = reading.task, new, np.isinf(y) if new else None
        return data

    def _feature(self, table: Table, column: Column) -> Any:
        is_optional = column.optional or self.own_table
        if is_optional and column.name not in table:
            return np.full(table.size, np.nan) if column.numeric else table.words(column.name)[0]
        if (lacking := table.files_without(table.find(column.name))) and not is_optional:
            raise DataError(f"{lacking[0]} has no column {column.name!r}, which is a feature.")
        if not column.numeric:
            return table.words(column.name)[0]
        values = table.readings(column.name, table.numbers(column.name), column.missing)
        if column.unit is None and (unit := table.spelling.known[column.name].unit):
            table.notes.append(
                f"{column.name!r} is in {unit}, but the training table named no unit. Check that they agree."
            )
        for code in find_codes(values) if self.schema.reading.missing is None else ():
            table.notes.append(
                f"{code:.10g} in {column.name!r} looks like a code for no reading, but is read as a number, since the "
                "model has not met it. Empty those cells, or train with --missing."
            )
        return values

    def _time(self, table: Table) -> Time:
        if not self.clock.columns:
            return Time()
        if not all(name in table for name in self.clock.columns):
            return self._other_time(table)
        try:
            time = read_time(table, self.clock, settled=True)
        except DataError as error:
            table.notes.append((time := Time(fault=str(error))).note)
            return time
        self.clock = replace(self.clock, order=time.clock.order or self.clock.order)
        return time

    def _other_time(self, table: Table) -> Time:
        """Look for the time under another name."""
        others = [name for name in table.columns if name not in table.expected]
        stamps = timestamps(table, [column.name for column in self.schema.columns])
        stamps = stamps or [name for name in others if may_be_epoch(table, name)]
        time = find_time(table, stamps, self.clock.order)
        time = time if time.dated or time.fault else Time()
        table.notes.append(f"{table.name} has no column {', '.join(map(repr, self.clock.columns))}. {time.note}")
        if time.moments is not None:
            self.clock = time.clock
        return time


def joined(first: Dataset, second: Dataset) -> Dataset:
    """Return the rows of both, under the first's schema. Categories, files and clients are united by name."""

    def join(one: Any, other: Any) -> Any:
        if one is None:
            return None
        if not isinstance(one.dtype, pd.CategoricalDtype):
            return None if other is None else pd.concat([pd.Series(one), pd.Series(other)]).values.copy()
        parts = [pd.Categorical(part) for part in (one, [NO_CLIENT] * len(second.y) if other is None else other)]
        return pd.api.types.union_categoricals(
            [part.rename_categories(part.categories.astype(object)) for part in parts]
        )

    both = replace(
        first,
        features=pd.DataFrame({name: join(column, second.features[name]) for name, column in first.features.items()}),
        sort_keys={
            name: pd.Series(column).reindex(range(len(first.y) + len(second.y))).values
            for name, column in first.sort_keys.items()
        },
        notes=list(dict.fromkeys(first.notes + second.notes)),
        new_labels=dict(Counter(first.new_labels) + Counter(second.new_labels)),
        **{name: join(getattr(first, name), getattr(second, name)) for name in BY_ROW},
    )
    if first.moments is not None and (second.moments is None or first.dated != second.dated):
        return both.without_time(second.time_fault or "The two tables do not give their time in the same form.")
    if first.written_moments is not None or second.written_moments is not None:
        both.written_moments = join(
            *(each.moments if each.written_moments is None else each.written_moments for each in (first, second))
        )
    return both
