"""Turns a long table, with one quantity a row, into one with a column for each quantity."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from ..errors import DataError
from .blocks import Block, FileRules, column_names
from .cells import name_key, word
from .codes import Values
from .moments import Time
from .table import Table, blanked
from .timeline import DeviceLog, true_times

_NO_STATE = ("unavailable", "unknown")  # Home Assistant's
Indices = NDArray[np.int64]


def widened(
    table: Table, pivot: tuple[str, ...], time: Time, owners: Any, target: str, kept: Collection[str]
) -> Iterator[Block]:
    """Rows that agree in the other columns become one. The time's columns and those in `kept` always count."""
    name, value = map(table.find, pivot)
    words, spellings = table.words(name, word)
    quantity, names = words.codes.astype(np.int64), [spellings[each] for each in words.categories]
    if (quantity < 0).any():
        raise DataError(f"{table.place(int(quantity.argmin()), name)}: the row names no quantity.")
    others = {column: table.coded(column)[0] for column in table.columns if column not in (name, value)}
    needed, files = {*time.clock.columns, *kept}, table.files()
    keys = {column: codes for column, codes in others.items() if column in needed or not _follows(codes, quantity)}
    places = [] if _follows(files.codes, quantity) else [files.codes]
    places += [] if owners is None else [owners.codes]
    group, spelt = _groups([*keys.values(), *places], table.size), table.coded(value)[0]
    first, origin = _origins(table, group, quantity, len(keys))
    notes = list(table.notes)
    if len(twice := np.flatnonzero(spelt != spelt[origin[group, quantity]])):
        apart = [codes for column, codes in keys.items() if column not in time.clock.columns]
        turn = _turns(group, quantity, _groups([quantity, *apart, *places], table.size))
        if time.moments is None or turn is None:
            raise DataError(
                f"{table.place(int(twice[0]), value)}: {names[quantity[twice[0]]]!r} has another value in a later row "
                f"with the same {', '.join(keys) or 'file'}. "
                "--pivot needs a time, or another column that tells them apart."
            )
        first, origin = _origins(table, _groups([group, turn], table.size), quantity, len(keys))
        notes.append("A quantity has several values at one time, so the quantities are paired in the file's order.")
    notes += [
        f"{column!r} describes the quantity rather than the row, so --pivot left it out."
        for column in others
        if column not in keys
    ]
    if time.moments is not None and len(names) > 1 and np.mean((origin >= 0).sum(axis=1) > 1) < 0.5:
        apart = [codes for column, codes in keys.items() if column not in (*time.clock.columns, target)]
        device = _groups([*apart, *places], table.size)
        order = np.argsort(_passed(time, device)[first], kind="stable")
        first, origin = first[order], origin[order]
        held = [name_key(each) != name_key(target) for each in names]
        origin[:, held] = _carried(origin[:, held], device[first])
        notes.append(
            "The quantities are logged at different times, so each but the target keeps its value until its next row."
        )
    header = column_names([*keys, *names], table.name)
    pointed = frozenset(header[len(keys) :] if table.has_true_fractions(value) else ())
    columns = [table.cells(column).combine_chunks() for column in keys]
    values, rows = blanked(table.cells(value).combine_chunks(), _NO_STATE), table.rows()
    for code, inside in pd.Series(first).groupby(files.codes[first]).indices.items():
        cells = [column.take(first[inside]) for column in columns]
        cells += [values.take(pa.array(each, mask=each < 0)) for each in origin[inside].T]
        cell_rows = dict(zip(header[len(keys) :], rows[origin[inside].T], strict=True))
        yield Block(
            files.categories[code], pa.record_batch(cells, header), rows[first[inside]], notes, {}, pointed, cell_rows
        )
        notes = []


def _origins(table: Table, group: Indices, quantity: Indices, keys: int) -> tuple[Indices, Indices]:
    """Return each group's first row, and the row that holds each of its quantities, or -1."""
    first = np.unique(group, return_index=True)[1]
    FileRules().check_size(len(first), keys + quantity.max() + 1, table.name)
    origin = np.full((len(first), quantity.max() + 1), -1)
    origin[group, quantity] = np.arange(table.size)
    return first, origin


def _turns(group: Indices, quantity: Indices, series: Indices) -> Indices | None:
    """Count each quantity's values within a group. None if one stands far from its group and has no partner."""
    turn = pd.Series(group).groupby([group, quantity]).cumcount().to_numpy()
    follows_on = pd.Series(group).groupby(series).shift().to_numpy() == group
    pairs = _groups([group, turn], len(group))
    is_alone = np.bincount(pairs)[pairs] == 1
    has_others = pd.Series(quantity).groupby(group).transform("nunique").to_numpy() > 1
    return None if ((turn > 0) & ~follows_on & is_alone & has_others).any() else turn


def _passed(time: Time, device: Indices) -> Values:
    """Return times by which each device's rows can be sorted, without shuffling a repeated hour into the first."""
    assert time.moments is not None
    moments = time.moments.copy()
    for rows in pd.Series(device).groupby(device).indices.values():
        log = DeviceLog(
            moments[rows], device[rows], rows.astype(np.uint64).view, time.dated, time.wall_clock, named=True
        )
        moments[rows] = true_times(log)[0]
    return moments


def _follows(codes: NDArray[Any], quantity: Indices) -> bool:
    """Tell whether a column only goes with the quantity, as a unit or a series' number does."""
    pairs, distinct = len(pd.unique(codes * (quantity.max() + 1) + quantity)), len(pd.unique(codes))
    return distinct > 1 and bool(quantity.any()) and pairs in (distinct, quantity.max() + 1)


def _groups(keys: list[NDArray[Any]], size: int) -> Indices:
    """Number the distinct combinations of keys, in the order in which they first stand."""
    group = np.zeros(size, np.int64)
    for codes in keys:
        group = pd.factorize(group * (int(codes.max()) + 1) + codes)[0]
    return group


def _carried(origin: Indices, device: Indices) -> Indices:
    return np.asarray(pd.DataFrame(origin).where(origin >= 0).groupby(device).ffill().fillna(-1), np.int64)
