"""Reads JSON: an object a line, or an array of objects."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np

from ..errors import MOST_COLUMNS, DataError, refuse_above
from .blocks import Block
from .typed import frame_block, frame_of

Record = Mapping[str, Any]

_RECORDS_AT_ONCE, _KEYS_AT_ONCE = 1 << 15, 1 << 19


def read_json(head: list[str], rest: Iterator[str], source: str) -> Iterator[Block]:
    """Arrow's reader would refuse a key that is a number in one line and a word in the next."""
    filled = [line for line in head if line.strip()]
    opening = _parsed(filled[0])
    is_lines = isinstance(opening, dict) and (len(filled) > 1 or not _arrays_in(opening))
    if is_lines or (source.lower().endswith((".jsonl", ".ndjson")) and not filled[0].lstrip().startswith("[")):
        records = _lines(chain(head, rest), source)
    else:
        records = enumerate(_array("".join(chain(head, rest)), source), 1)
    names: dict[str, None] = {}
    holders, done = Counter[str](), 0
    for batch in _batches(records):
        holders.update(chain.from_iterable(batch.values()))
        done += len(batch)
        usual = {key for key, count in holders.items() if 2 * count > done}
        asides = [number for number, record in batch.items() if usual and _is_note(record, usual)]
        notes = [f"{source}: left out row {number}, which holds only a note." for number in asides]
        for number in asides:
            del batch[number]
        names |= dict.fromkeys(chain.from_iterable(batch.values()))
        refuse_above(len(names), MOST_COLUMNS, "columns", source)
        block = frame_block(frame_of(list(batch.values()), list(names)), source, np.array(list(batch), np.int64))
        block.notes += notes
        yield block


def _is_note(record: Record, usual: set[str]) -> bool:
    return usual.isdisjoint(record) and all(isinstance(value, str) for value in record.values())


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _lines(lines: Iterable[str], source: str) -> Iterator[tuple[int, Record]]:
    for number, line in enumerate(lines, 1):
        if isinstance(record := _parsed(line), dict):
            yield number, record
        elif line.strip():
            raise DataError(f"{source}, row {number}: JSON Lines need one whole object a line: {line[:60]!r}")


def _arrays_in(document: Any) -> list[list[Record]]:
    """Return the arrays of objects that a document is, or has at its top."""
    values = document.values() if isinstance(document, dict) else [document]
    return [each for each in values if each and isinstance(each, list) and all(isinstance(row, dict) for row in each)]


def _array(text: str, source: str) -> list[Record]:
    try:
        arrays = _arrays_in(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise DataError(f"{source} cannot be read as JSON: {error}") from None
    if len(arrays) != 1:
        raise DataError(f"{source} holds {len(arrays)} arrays of objects, but a table must be exactly one such array.")
    return arrays[0]


def _batches(records: Iterable[tuple[int, Record]]) -> Iterator[dict[int, Record]]:
    batch, keys = {}, 0
    for number, record in records:
        batch[number] = flattened(record)
        if (keys := keys + len(record)) >= _KEYS_AT_ONCE or len(batch) >= _RECORDS_AT_ONCE:
            yield batch
            batch, keys = {}, 0
    if batch:
        yield batch


def flattened(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Give each key of a nested object a column, such as `air.heat`, after the others."""
    nested = {key: value for key, value in record.items() if isinstance(value, dict)}
    if not nested:
        return record
    flat = {key: value for key, value in record.items() if key not in nested}
    return flat | {f"{key}.{name}": cell for key, inner in nested.items() for name, cell in flattened(inner).items()}
