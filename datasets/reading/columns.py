"""Chooses the features: tells readings from the timestamps, identifiers and constants that stand beside them."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..errors import DataError
from ..known import GIVEAWAYS, STAMPS, KnownTable
from .blocks import UNNAMED
from .cells import name_key, word
from .codes import Codes, Values, find_codes, given_codes
from .dates import DAY
from .moments import CLOCK_PARTS, DATE_PARTS, FEWEST_ROWS_TO_JUDGE, Time, is_timestamp, part_columns
from .numbers import Notation
from .options import Reading
from .table import Table

TARGET, CLIENT, TIMESTAMP = "the target", "names the client", "a timestamp"
CONSTANT, EMPTY = "constant", "empty"
SWITCH_STATES = (0.0, 1.0)

_GIVEAWAY = "gives the label away"
_IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid)$|(device|sensor|node|mote|client|user)id$"
    r"|^(index|serial|unnamed: \d+|__index_level_\d+__)$)|[a-z](Id|ID)$"
)
_FEWEST_RISES = 50
_ROWS_THAT_CLEAR_MOST = 1000
_LABEL_NAMES = {"label", "labels", "class", "anomaly", "isanomaly", "attack", "changepoint"}
_CYCLE_NAMES = {*CLOCK_PARTS, "hr", "hourofday", "day", "dayofyear", "week", "month"}
_CYCLE_LENGTHS = {12, 24, 31, 48, 52, 53, 60, 96, 144, 288, 365, 366, 1440}


@dataclass(frozen=True)
class Column(Notation):
    """One feature, and how its table wrote it."""

    name: str
    numeric: bool
    worded: bool = False
    """Whether it is a boolean that is spelt as words."""
    optional: bool = False
    """Whether some device has no such sensor, so that a later table may lack the column."""
    total: bool = False
    """Whether it is a running total, whose steps tell more than its values. Marked only in a run without labels."""


@dataclass(frozen=True)
class RowOrigins:
    """Whose each row of a table is, and when it was logged."""

    devices: NDArray[Any]
    named: bool
    """Whether `devices` numbers clients, and not just files."""
    moments: Values | None
    leading_rows: int

    @cached_property
    def leading_order(self) -> NDArray[np.intp]:
        """The leading rows by device, and then by time, unless the table has them nearly so."""
        devices = self.devices[: self.leading_rows]
        order = np.argsort(devices, kind="stable")
        if self.moments is None or np.sum(np.diff(self.moments[order]) < 0) < 0.1 * len(order):
            return order
        return np.lexsort((self.moments[: self.leading_rows], devices))


@dataclass
class Features:
    values: dict[str, Any]
    columns: list[Column]
    left_out: dict[str, str]
    codes: Codes
    unvarying: dict[str, tuple[Column, Any]] = field(default_factory=dict)
    """The columns that never change here, with their values."""


def timestamps(table: Table, others: Collection[str | None]) -> list[str]:
    return [
        name
        for name in table.columns
        if name not in others and not _IDENTIFIER_NAME.search(name) and is_timestamp(table, name)
    ]


def _never_features(
    table: Table, known: KnownTable | None, excluded: list[str], roles: dict[str, str]
) -> dict[str, str]:
    """Return the columns that give the label away, that --exclude names or that have a role, each with its reason."""
    like_ton_iot = "label" in table and "type" in table and any(name in table for name in STAMPS)
    giveaways = (*(known.giveaways if known else ()), *(GIVEAWAYS if like_ton_iot else ()))
    own_giveaways = filter(None, map(table.lookup, giveaways))
    return dict.fromkeys(own_giveaways, _GIVEAWAY) | dict.fromkeys(excluded, "named in --exclude") | roles


def read_features(
    table: Table,
    reading: Reading,
    known: KnownTable | None,
    roles: dict[str, str],
    unfit: dict[str, str],
    origins: RowOrigins,
) -> Features:
    """Read the columns that --features or a known table names, or else all that hold readings.

    Columns with `roles` are never features, and `unfit` ones only when named.
    """
    excluded = list(map(table.find, reading.exclude))
    left_out = _never_features(table, known, excluded, roles)
    spelt, reasons = {}, {}
    if reading.features:
        names = [name for name in map(table.find, reading.features) if name not in excluded]
        for name in names:
            if (reason := left_out.pop(name, CLIENT)) != CLIENT:  # the client's column may be a feature too
                raise DataError(f"{name!r} cannot be a feature: it {'' if reason == _GIVEAWAY else 'is '}{reason}.")
        numeric = {name: table.is_numeric(name) for name in names}
        reasons = {name: "not among --features" for name in table.columns if name not in numeric}
    elif known:
        spelt = {table.find(name): name for name in known.features}
        numeric = {name: spelt[name] not in known.text_features for name in spelt if name not in left_out}
        reasons = {name: f"not a feature of the {reading.task} task" for name in table.columns if name not in spelt}
        reasons |= {name: unfit[name] for name in reasons.keys() & unfit.keys()}
    else:
        reasons = unfit | {name: why for name in table.columns if (why := _unfit_name(name, reading))}
        candidates = [name for name in table.columns if name not in left_out and name not in reasons]
        numeric = {name: table.is_numeric(name) for name in candidates}
        free_text = [name for name in candidates if not numeric[name] and _never_repeats(table, name)]
        reasons |= dict.fromkeys(free_text, "an identifier or free text")

    values = {
        name: table.numbers(name) if is_number else table.words(name)[0]
        for name, is_number in numeric.items()
        if name not in reasons
    }
    given = given_codes(reading.missing)[0]
    own = {name: find_codes(values[name]) for name in values if numeric[name] and given is None}
    features = Features({}, [], {}, Codes(given, frozenset().union(*own.values())))
    for name, column in values.items():
        feature = Column(spelt.get(name, name), numeric[name], numeric[name] and table.is_worded(name))
        if numeric[name]:
            missing = () if feature.worded else features.codes.of(column, own.get(name, ()))
            table.readings(name, column, missing)
            feature = replace(feature, **vars(replace(table.spelling.known[name], missing=missing)))
        why = None if reading.features or known else _not_a_reading(name, column, origins.devices[: table.leading_rows])
        if why in (CONSTANT, EMPTY):
            features.unvarying[name] = feature, column
        if reading.labels_optional and not known:
            if _is_switch(column):  # that it has never changed is why a change matters
                why = None
            elif not (why or reading.features) and _describes_devices(column, origins):
                why = "describes the device"
            feature = replace(feature, total=numeric[name] and is_total(name, column, origins))
        if why:
            reasons[name] = why
        else:
            features.values[feature.name] = column
            features.columns.append(feature)
    reasons |= left_out
    features.left_out = {name: reasons[name] for name in table.columns if reasons.get(name, TARGET) != TARGET}
    return features


def refuse_featureless(table: Table, features: Features) -> None:
    names, left_out = list(map(table.find, features.values)), features.left_out
    if not names:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in list(left_out.items())[:12])
        raise DataError(f"{table.name} has no column to learn from ({reasons}). Name some with --features.")
    if strangers := set.intersection(*(set(table.files_without(name)) for name in names)):
        raise DataError(
            f"{min(strangers)} has none of the features ({', '.join(names[:5])}). "
            "The files of a folder must be tables of one kind."
        )


def time_columns(table: Table, stamps: Iterable[str], time: Time) -> dict[str, str]:
    """Return the columns that only tell when a row was logged. Parts that cycle, as the hour does, tell more."""
    parts = part_columns(table, DATE_PARTS)
    if len(parts) < len(DATE_PARTS):
        parts = tuple(name for name in parts if name in time.clock.columns)
    if time.moments is not None and time.dated and np.nanmax(time.moments) - np.nanmin(time.moments) >= 2 * 365 * DAY:
        parts = tuple(name for name in parts if name_key(name) != "month")
    return dict.fromkeys(parts, "part of the date") | dict.fromkeys(stamps, TIMESTAMP)


def _unfit_name(name: str, reading: Reading) -> str | None:
    if name.startswith(UNNAMED):
        return "has no name"
    if reading.labels_optional and name_key(name) in _LABEL_NAMES:
        return "named like a label"
    return "an identifier" if _IDENTIFIER_NAME.search(name) else None


def _never_repeats(table: Table, name: str) -> bool:
    cells = table.sample(name)
    return len(cells) >= FEWEST_ROWS_TO_JUDGE and len(set(map(word, cells))) > 0.9 * len(cells)


def holds_readings(table: Table, name: str) -> bool:
    """Tell whether a column holds numbers that are no index, no label and no identifier."""
    if _unfit_name(name, Reading(labels_optional=True)) or not table.is_numeric(name):
        return False
    values = table.numbers(name)[: table.leading_rows]
    return not _counts_rows(name, values, np.zeros(len(values)))


def _not_a_reading(name: str, values: Any, devices: NDArray[Any]) -> str | None:
    """`devices` numbers the device of each of the leading rows."""
    if isinstance(values, pd.Categorical):
        return CONSTANT if values.codes.min() == values.codes.max() else None
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    if np.isnan(low):
        return EMPTY
    if low == high and not np.isnan(values).any():
        return CONSTANT
    return "a row counter" if _counts_rows(name, values[: len(devices)], devices) else None


def _is_switch(values: Any) -> bool:
    if isinstance(values, pd.Categorical) or np.fmax.reduce(values) not in SWITCH_STATES:
        return False
    return bool((np.isin(values, SWITCH_STATES) | np.isnan(values)).all())


def _describes_devices(values: Any, origins: RowOrigins) -> bool:
    """Tell whether a column differs between devices and never changes within one, as a latitude does."""
    if not origins.named or len(values) < 2 * (origins.devices.max() + 1.0):
        return False
    numbers = np.where(values.codes < 0, np.nan, values.codes) if isinstance(values, pd.Categorical) else values
    for rows in (slice(_ROWS_THAT_CLEAR_MOST), slice(None)):
        ends = pd.Series(numbers[rows]).groupby(origins.devices[rows]).agg(["min", "max"]).dropna()
        if (ends["min"] < ends["max"]).any():
            return False
    return bool(ends["min"].nunique() > 1)


def is_total(name: str, values: Values, origins: RowOrigins) -> bool:
    """Tell whether a column keeps rising within each device, but for one reset at most."""
    if name_key(name) in _CYCLE_NAMES:
        return False
    rows = origins.leading_order
    rows = rows[~np.isnan(values[rows])]
    steps = np.diff(values[rows])[np.diff(origins.devices[rows]) == 0]
    rises, falls = np.sum(steps > 0), np.sum(steps < 0)
    devices = len(rows) - len(steps)
    return bool(rises >= _FEWEST_RISES * max(falls, 1) and falls <= devices)


def _counts_rows(name: str, values: Values, devices: NDArray[Any]) -> bool:
    """Tell whether a column goes up or down by one with each row of the table, or of its device, without cycling."""
    if len(values) <= FEWEST_ROWS_TO_JUDGE or np.nanmax(values[:100] % 1, initial=0):
        return False
    for order in (np.arange(len(values)), np.argsort(devices, kind="stable")):
        steps, same_device = np.diff(values[order]), np.diff(devices[order]) == 0
        for step in (1, -1):
            if np.mean(steps == step) > 0.9:
                restarts, length = steps * step < 0, np.nanmax(values) - np.nanmin(values) + 1
                if name_key(name) in _CYCLE_NAMES:
                    return not restarts.any()
                return not (length in _CYCLE_LENGTHS and (restarts & same_device).any())
    return False
