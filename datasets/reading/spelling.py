"""Settles the decimal mark and the unit of each column in each file, or refuses to guess."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..errors import DataError
from .blocks import Block, sample
from .numbers import OTHER_MARK, Notation, Number, as_number, same_unit

Part = tuple[Block, str]
"""A block, and its own name for a column."""

_SAMPLE_CELLS = 100
_CODES_AMONG_READINGS = 2


def numbers_among(cells: Iterable[str]) -> list[Number]:
    return [number for cell in cells if (number := as_number(cell))]


def proven_mark(numbers: Sequence[Number]) -> str | None:
    votes = Counter(number.marks for number in numbers if len(number.marks) == 1)
    return max(votes, key=votes.__getitem__, default=None)


def _telling_numbers(parts: Sequence[Part]) -> list[Number]:
    """Return a sample of a column's numbers, in which there is a point or a comma if the column has any."""
    columns = [block.cells[own] for block, own in parts if pa.types.is_string(block.cells[own].type)]
    numbers = numbers_among(sample(columns, _SAMPLE_CELLS))
    if any(number.is_marked for number in numbers):
        return numbers
    return numbers + numbers_among(sample([_marked(column) for column in columns], _SAMPLE_CELLS))


def _marked(cells: Any) -> Any:
    return cells.filter(pc.or_(pc.match_substring(cells, "."), pc.match_substring(cells, ",")))


def _file_mark(block: Block) -> str | None:
    """Return the decimal mark that a block's columns of numbers prove, if they agree."""
    proven = set()
    for name, column in zip(block.cells.schema.names, block.cells.columns, strict=True):
        if pa.types.is_string(column.type) and name not in block.pointed:
            numbers = numbers_among(cells := sample([column], _SAMPLE_CELLS))
            # An address may look like thousands, so only a mark that is written counts.
            if len(numbers) == len(cells):
                proven.add(proven_mark([number for number in numbers if number.marks in number.digits]))
    proven.discard(None)
    return proven.pop() if len(proven) == 1 else None


def _may_be_thousands(numbers: Sequence[Number]) -> bool:
    """Few programs write both `512` and `1.230` for decimals: they pad the one or trim the other."""
    whole = {number.digits for number in numbers if not number.is_marked}
    padded = any(number.is_marked and number.digits.endswith("0") for number in numbers)
    return padded and len(whole) > _CODES_AMONG_READINGS and max(map(len, whole)) <= 3


@dataclass
class Spelling:
    """What is known of each column's notation, from a model or from the files read so far."""

    decimal: str | None = None
    """The user's word, which overrides what the cells suggest."""
    known: dict[str, Notation] = field(default_factory=dict)
    _unit_origins: dict[str, str] = field(default_factory=dict)
    _marks: dict[tuple[str, str], str | None] = field(default_factory=dict)
    _file_marks: dict[str, str | None] = field(default_factory=dict)

    def settle(self, name: str, files: dict[str, list[Part]]) -> dict[str, Notation]:
        """Return how each file writes the column."""
        samples, settled = {source: _telling_numbers(parts) for source, parts in files.items()}, {}
        for source in sorted(files, key=lambda source: not proven_mark(samples[source])):  # they guide the others
            (block, own), numbers, known = files[source][0], samples[source], self.known.get(name, Notation())
            mark = "." if any(own in block.pointed for block, own in files[source]) else self.decimal
            mark = mark or self._marks.get((source, name)) or proven_mark(numbers)
            self._marks[source, name] = mark = mark or self._doubtful_mark(block, own, numbers, known)
            unit = self._unit(block, own, name, numbers) or known.unit
            grouped = bool(mark) and any(OTHER_MARK[mark or "."] in number.digits for number in numbers)
            if known.decimal in (None, mark):
                known = replace(known, decimal=mark, grouped=known.grouped or grouped)
            self.known[name], settled[source] = replace(known, unit=unit), Notation(decimal=mark, unit=unit)
        return settled

    def _unit(self, block: Block, own: str, name: str, numbers: Sequence[Number]) -> str | None:
        units = Counter(each.unit for each in numbers if each.unit or each.digits.strip("0.,"))  # 0 needs no unit
        known = self.known.get(name, Notation()).unit
        if not (unit := max(units, key=units.__getitem__, default="") or block.units.get(own)):
            return None
        if known is None:
            self._unit_origins[name] = f"{block.source} has"
        elif not same_unit(known, unit):
            origin = self._unit_origins.get(name, "the model was trained on")
            raise DataError(
                f"{block.source}, column {own!r}, is in {unit}, but {origin} {known}. Convert it to {known}."
            )
        return unit

    def _doubtful_mark(self, block: Block, own: str, numbers: Sequence[Number], known: Notation) -> str | None:
        """Settle a column in which every mark, as in `1,234`, could stand before decimals or thousands."""
        if not (doubtful := [number.digits for number in numbers if number.is_marked]):
            return None
        cell = next((digits for digits in doubtful if "," in digits), doubtful[0])
        mark = cell[-4]
        if block.source not in self._file_marks:
            self._file_marks[block.source] = _file_mark(block)
        usual = self._file_marks[block.source]
        expected = known.decimal or next(("," for each in self.known.values() if each.decimal == ","), None)
        if usual == mark:  # the file's other columns make it a decimal mark
            if mark == "." or not _may_be_thousands(numbers):
                return usual
        elif usual:  # they make it a mark of thousands, unless this column is known to write its decimals so
            if known.decimal != mark:
                return usual
        elif expected == mark or known.grouped:
            return expected
        elif not expected and mark == "." and not _may_be_thousands(numbers):
            return mark
        raise DataError(
            f"{block.source}, column {own!r}: the {'comma' if mark == ',' else 'point'} in {cell!r} could mark "
            "decimals or thousands. Say which with --decimal , or --decimal ."
        )
