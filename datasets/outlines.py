"""Lets devices agree on how their files are read, though no one sees another's rows."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
from pydantic import BaseModel, Field, PositiveInt

from .dataset import Column, Reading, Schema, Source
from .errors import MOST_CLASSES, MOST_COLUMNS, DataError, refuse_above
from .reading.blocks import Block, FileRules
from .reading.cells import common_names, match_names
from .reading.codes import Codes, find_codes, given_codes
from .reading.columns import SWITCH_STATES
from .reading.incidents import incidents_of
from .reading.moments import TimeColumns
from .reading.numbers import Notation
from .reading.spelling import Spelling
from .reading.survey import ColumnRoles, opened, survey
from .reading.table import Table
from .target import INCIDENT_TARGET, Kind, Target, is_quantity, label_key, read_target

Vote = TypeVar("Vote", bound=Hashable)
Written = TypeVar("Written", bound=Notation)


class ColumnOutline(BaseModel):
    name: str
    feature: Column | None = None
    """None if the column holds no readings, as a timestamp or a row counter does not."""
    checksum: str | None = None
    """Of a column that never changes, to tell whether it differs between devices. Empty for an empty column."""


class Outline(BaseModel):
    """What one device's file looks like. It holds names, notations and counts of labels, and no reading."""

    clients: tuple[str, ...] = ()
    client_column: str | None = None
    task: str | None = None
    """The known table that the file is."""
    columns: list[ColumnOutline] = Field(max_length=MOST_COLUMNS)
    clock: TimeColumns = TimeColumns()
    numbered_columns: int = Field(0, ge=0, le=MOST_COLUMNS)
    target: str | None = None
    kind: Kind | None = None
    """Where the user or a known table settles it."""
    quantity: Target | None = None
    """The target, if it holds numbers that are no labels."""
    labels: dict[str, PositiveInt] = Field({}, max_length=MOST_CLASSES)
    """Otherwise its labels, with their numbers of rows."""
    label_codes: tuple[float, ...] = ()
    """The codes for no reading that would hold among those labels."""
    has_anomalies: bool = False
    """Whether the file has several labels, or one that plainly is the anomaly."""


def outline(source: Source, reading: Reading) -> Outline:
    """Describe one device's own table, which may hold one label alone, or columns that never change."""
    opening = opened(source, reading)
    found = survey(table := opening.whole(), opening)
    columns = {name: ColumnOutline(name=name) for name in table.columns if name != found.target}
    for feature in found.features.columns:
        columns[table.find(feature.name)] = ColumnOutline(name=feature.name, feature=feature)
    for name, (feature, values) in found.features.unvarying.items():
        columns[name] = ColumnOutline(name=name, feature=feature, checksum=_checksum(values[0]))
    clients = () if found.owners is None else tuple(found.owners.categories)
    of_target = _target_outline(table, found.target, found) if found.target else {}
    if incidents := incidents_of(reading):
        of_target = {"has_anomalies": bool((incidents.labels(found.time, found.owners, clients) == 1).any())}
    return Outline(
        clients=clients,
        client_column=found.reading.client_column,
        task=found.reading.task,
        columns=list(columns.values()),
        clock=found.time.clock,
        numbered_columns=found.numbered_columns,
        target=found.target,
        kind=found.reading.kind,
        **of_target,
    )


def _checksum(value: Any) -> str:
    return "" if pd.isna(value) else hashlib.sha256(str(value).encode()).hexdigest()[:4]


def _target_outline(table: Table, name: str, found: ColumnRoles) -> dict[str, Any]:
    reading, missing = found.reading, tuple[float, ...]()
    is_open = reading.kind is None and reading.normal is None and not reading.labels_optional
    if reading.kind == "regression" or table.is_numeric(name):
        values = table.numbers(name)
        missing = found.features.codes.of(values, find_codes(values))
        values = table.readings(name, values, missing)
        # Even one or two fractions are readings, and stay here.
        if reading.kind == "regression" or (is_open and (is_quantity(values) or (values % 1 > 0).any())):
            notation = replace(table.spelling.known[name], missing=missing)
            return {"quantity": Target(name, "regression", **vars(notation))}
    counts, spellings = table.word_counts(name, label_key), table.words(name, label_key)[1]
    labels = {spellings[key]: rows for key, rows in counts.items() if key}
    refuse_above(
        len(labels), MOST_CLASSES, "classes", f"The target {name!r}", "If it is a quantity, add --kind regression."
    )
    has_anomalies = len(labels) > 1
    if len(labels) == 1:
        alone = replace(reading, kind="binary", normal=None, labels_optional=True)
        is_anomaly = bool((read_target(table, name, alone, found.features.codes)[1] == 1).any())
        has_anomalies = is_anomaly if reading.normal is None else label_key(reading.normal) not in counts
    return {"labels": labels, "label_codes": missing, "has_anomalies": has_anomalies}


def agreed_schema(outlines: Sequence[Outline], reading: Reading) -> Schema:
    """Return the schema that the devices' files would have as one folder.

    Where they contradict each other, the majority decides. So a column that just one of three or more devices has is
    left out, and so are one device's labels if they have nothing in common with what the others share.
    """
    if not outlines:
        raise DataError("No device has described its table.")
    outlines = sorted(outlines, key=lambda each: each.clients)
    task = _majority((each.task for each in outlines), "which known table they hold")
    alike = [each for each in outlines if each.task == task]
    by_name: dict[str, list[ColumnOutline]] = {}
    renamed = common_names([*(column.name for column in each.columns), each.target or ""] for each in alike)
    for each in alike:
        ours = {own: name for name, own in match_names(by_name, [column.name for column in each.columns]).items()}
        for own, column in {column.name: column for column in each.columns}.items():
            by_name.setdefault(ours.get(own) or renamed.get(own, own), []).append(column)
    shared = {name: held for name, held in by_name.items() if len(held) > 1 or len(alike) < 3}
    columns = list(filter(None, (_agreed_column(name, held, len(alike), reading) for name, held in shared.items())))
    if not columns:
        raise DataError("The devices' tables have no column to learn from in common. Name some with --features.")
    return Schema(
        reading=replace(reading, client_column=_commonest(each.client_column for each in alike), incidents=None),
        columns=columns,
        target=_agreed_target(alike, reading, renamed) if reading.incidents is None else INCIDENT_TARGET,
        clock=_agreed_clock([each.clock for each in alike], by_name),
        clients=tuple(dict.fromkeys(client for each in outlines for client in each.clients)),
        numbered_columns=Counter(each.numbered_columns for each in alike).most_common(1)[0][0],
    )


def _majority(votes: Iterable[Vote], question: str) -> Vote:
    (winner, most), *others = Counter(votes).most_common(2)
    if others and others[0][1] == most:
        raise DataError(
            f"The devices do not agree on {question}: as many say {winner} as {others[0][0]}. Make their files alike."
        )
    return winner


def _commonest(votes: Iterable[Vote | None]) -> Vote | None:
    return next((vote for vote, _ in Counter(votes).most_common() if vote is not None), None)


def _agreed_notation(written: Sequence[Written], name: str) -> Written:
    units, decimal = [each.unit for each in written if each.unit], _commonest(each.decimal for each in written)
    return replace(
        written[0],
        unit=_majority(units, f"the unit of {name!r}") if units else None,
        decimal=decimal,
        grouped=any(each.grouped for each in written if each.decimal == decimal),
        missing=tuple(sorted({code for each in written for code in each.missing})),
    )


def _agreed_column(name: str, held: list[ColumnOutline], devices: int, reading: Reading) -> Column | None:
    filled = [each for each in held if each.checksum != ""]
    varying = [each for each in filled if each.checksum is None]
    constants = {each.checksum for each in filled}
    is_switch = constants <= set(map(_checksum, SWITCH_STATES))
    if not varying and not (reading.labels_optional and is_switch):
        is_constant = len(constants) < 2 and len(filled) == devices
        if is_constant or (reading.labels_optional and len(constants) > 1):
            return None
    features = [each.feature for each in filled if each.feature]
    voters = [each.feature for each in varying or filled if each.feature]
    if 2 * len(features) <= len(filled) or not voters:
        return None
    kind = _majority(("numbers" if each.numeric else "words" for each in voters), f"what {name!r} holds")
    features = [each for each in features if each.numeric == (kind == "numbers")]
    worded = any(each.worded for each in features)
    total = 2 * sum(each.total for each in voters) > len(voters)
    return replace(
        _agreed_notation(features, name), name=name, worded=worded, optional=len(filled) < devices, total=total
    )


def _agreed_clock(clocks: list[TimeColumns], names: Iterable[str]) -> TimeColumns:
    def respelt(clock: TimeColumns) -> TimeColumns:
        ours = match_names(clock.columns, names)
        return replace(clock, columns=tuple(ours.get(name, name) for name in clock.columns), order=None)

    agreed = _commonest(respelt(clock) for clock in clocks if clock.columns) or TimeColumns()
    if 2 * sum(bool(clock.columns) for clock in clocks) < len(clocks):
        return TimeColumns()
    return replace(agreed, order=_commonest(clock.order for clock in clocks))


def _without_odd_target(outlines: list[Outline]) -> list[Outline]:
    """Leave out the one device, if there is one, whose target has nothing to do with what the others share."""
    held = [{label_key(label) for label in each.labels} for each in outlines]
    holders = Counter(key for keys in held for key in keys)
    shared = {key for key, devices in holders.items() if devices > 1}
    odd = [each for each, keys in zip(outlines, held, strict=True) if each.quantity or keys - shared]
    if len(odd) == 1 and len(shared) > 1:
        keys = set(map(label_key, odd[0].labels))
        if odd[0].quantity or (len(keys) > 1 and not keys & shared):
            return [each for each in outlines if each is not odd[0]]
    return outlines


def _agreed_target(outlines: list[Outline], reading: Reading, renamed: dict[str, str]) -> Target | None:
    if (name := _commonest(each.target for each in outlines)) is None:
        return None
    name, outlines = renamed.get(name, name), _without_odd_target([each for each in outlines if each.target])
    if quantities := [each.quantity for each in outlines if each.quantity]:
        worded = [each for each in outlines if each.labels and not _labels_table(name, each.labels).is_numeric(name)]
        if len(worded) >= len(outlines) - len(worded):
            raise DataError(f"The devices do not agree on whether the target {name!r} holds numbers or words.")
        return replace(_agreed_notation(quantities, name), name=name, kind="regression")
    labels = sum((Counter(each.labels) for each in outlines), Counter[str]())
    codes = Codes(given_codes(reading.missing)[0], frozenset(code for each in outlines for code in each.label_codes))
    settled = replace(reading, kind=_commonest(each.kind for each in outlines))
    return read_target(_labels_table(name, labels), name, settled, codes)[0]


def _labels_table(name: str, labels: dict[str, int]) -> Table:
    """Return a table with up to two rows for each label, which stands for the devices' rows."""
    cells = [label for label, rows in labels.items() for _ in range(min(rows, 2))] or [""]
    block = Block("the devices' labels", pa.record_batch([cells], [name]), np.arange(1, len(cells) + 1))
    table = Table([block], "The devices' tables", Spelling(), FileRules())
    table.cell_counts[name] = Counter(labels)
    return table
