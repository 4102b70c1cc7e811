"""A table whose columns are matched by name across files, and read as numbers or words on demand."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..errors import MOST_CELLS, MOST_ROWS, DataError, refuse_above, suggestion
from ..threads import mapped
from .cells import BOOLEANS, MISSING_NUMBERS, MISSING_WORDS, NumberFormat, decimal_evidence, name_key, word
from .header import Block
from .sources import Source, read_blocks

_SAMPLE_CELLS = 1000
_FEW_NUMBERS = 12


@dataclass
class Spelling:
    """How each file writes its numbers, learnt from its first block. `decimal` overrides what the cells suggest."""

    decimal: str | None = None
    formats: dict[tuple[str, str], NumberFormat] = field(default_factory=dict)
    marks: dict[str, str | None] = field(default_factory=dict)

    def of(self, block: Block, name: str) -> NumberFormat:
        if (block.source, name) not in self.formats:
            cells = _sample(block.cells[name])
            mark = self.decimal or decimal_evidence(cells)
            if mark not in (".", ","):
                if (usual := self._usual_mark(block)) is None and mark == "?":
                    cell = next(cell for cell in cells if "," in cell)
                    raise DataError(
                        f"{block.source}, column {name!r}: the comma in {cell!r} could mark decimals or thousands. "
                        "Say which with --decimal , or --decimal ."
                    )
                mark = usual or "."
            self.formats[block.source, name] = NumberFormat.with_unit_of(cells, mark)
        return self.formats[block.source, name]

    def _usual_mark(self, block: Block) -> str | None:
        if block.source not in self.marks:
            # Dates and addresses are full of points, so only columns that then parse have a say.
            samples = [_sample(column)[::5] for column in block.cells.columns]
            proven = {
                mark
                for cells in samples
                if (mark := decimal_evidence(cells)) in (".", ",")
                and not len(NumberFormat.with_unit_of(cells, mark).parse(pa.array(cells))[1])
                and any(mark in cell for cell in cells)
            }
            self.marks[block.source] = proven.pop() if len(proven) == 1 else None
        return self.marks[block.source]


def _sample(column: Any, size: int = _SAMPLE_CELLS) -> list[str]:
    """Return words from all through a column of text, without the missing ones."""
    if not pa.types.is_string(column.type):
        return []
    if len(column) > size:
        column = column.filter(pc.greater(pc.binary_length(column), 0))
        column = column.take(np.linspace(0, len(column) - 1, min(size, len(column))).astype(int))
    return [cell for cell in map(word, column.drop_null().to_pylist()) if cell not in MISSING_NUMBERS]


class Table:
    def __init__(self, blocks: Iterable[Block], name: str, spelling: Spelling) -> None:
        self.name, self.spelling = name, spelling
        self.blocks: list[Block] = []
        self.notes: list[str] = []
        self.columns: dict[str, str] = {}
        self._own_names: dict[str, dict[str, str]] = {}
        self.size = 0
        for block in blocks:
            self.notes += block.notes
            if not len(block.rows):
                continue
            self.blocks.append(block)
            if block.source not in self._own_names:
                self._own_names[block.source] = {name_key(name): name for name in block.cells.schema.names}
                self.columns |= {
                    key: name for key, name in self._own_names[block.source].items() if key not in self.columns
                }
            self.size += len(block.rows)
            refuse_above(self.size, MOST_ROWS, "rows", name)
            refuse_above(self.size * len(self.columns), MOST_CELLS, "cells", name)

    def __contains__(self, name: str) -> bool:
        return name_key(name) in self.columns

    def find(self, name: str) -> str:
        """Return the table's own spelling of a column's name."""
        if name not in self:
            raise DataError(f"{self.name} has no column {name!r}. {suggestion(name, self.columns.values())}")
        return self.columns[name_key(name)]

    def files_without(self, name: str) -> list[str]:
        return [source for source, names in self._own_names.items() if name_key(name) not in names]

    def keep(self, mask: NDArray[np.bool_]) -> "Table":
        masks = np.split(mask, np.cumsum([len(block.rows) for block in self.blocks])[:-1])
        return Table(map(Block.keep, self.blocks, masks), self.name, self.spelling)

    def place(self, index: int, name: str) -> str:
        """Say where a cell is, for a message."""
        for block in self.blocks:
            if index < len(block.rows):
                break
            index -= len(block.rows)
        return f"{block.source}, column {name!r}, row {block.rows[index]}"

    def files(self) -> pd.Categorical:
        codes, sources = pd.factorize(np.array([block.source for block in self.blocks], object))
        return pd.Categorical.from_codes(np.repeat(codes, [len(block.rows) for block in self.blocks]), sources)

    def sample(self, name: str) -> list[str]:
        size = max(20, _SAMPLE_CELLS // len(self.blocks))
        return [cell for block, own in self._parts(name) if own for cell in _sample(block.cells[own], size)]

    def is_numeric(self, name: str) -> bool:
        """Tell whether a column holds numbers. A few stray words do not make it text: `numbers` will name them."""
        if BOOLEANS.keys() & self.sample(name):  # beside on and off, standby is a third state and no slip
            return set(self.words(name)[0].categories) <= {*BOOLEANS, "0", "1", "0.0", "1.0", *MISSING_NUMBERS}
        size, parsed, strays = max(20, _SAMPLE_CELLS // len(self.blocks)), [np.zeros(0)], 0
        for block, own in self._parts(name):
            if own and (cells := _sample(block.cells[own], size)):
                numbers, bad = self.spelling.of(block, own).parse(pa.array(cells))
                parsed.append(numbers[~np.isnan(numbers)])
                strays += len(bad)
        numbers = np.concatenate(parsed)
        return strays <= len(numbers) * (1 if len(np.unique(numbers)) > _FEW_NUMBERS else 0.05)

    def numbers(self, name: str) -> NDArray[np.float64]:
        """Read a column as numbers, with NaN where one is missing. Booleans are 0 and 1."""
        numbers = np.empty(self.size)

        def parse(part: tuple[Block, str | None, NumberFormat | None, int]) -> None:
            block, own, written, end = part
            if written is None:
                numbers[end - len(block.rows) : end] = np.nan
                return
            parsed, bad = written.parse(block.cells[own])
            if len(bad):
                cell = str(block.cells[own][bad[0]].as_py())[:60]
                mark = f" with the decimal mark {written.decimal!r}" if "," in cell or "." in cell else ""
                raise DataError(
                    f"{block.source}, column {own!r}, row {block.rows[bad[0]]}: {cell!r} is not a usable number{mark}. "
                    "Mend it, or empty the cell to mark it as missing."
                )
            numbers[end - len(block.rows) : end] = parsed

        ends = accumulate(len(block.rows) for block in self.blocks)
        parts = [
            (block, own, self.spelling.of(block, own) if own else None, next(ends)) for block, own in self._parts(name)
        ]
        list(mapped(parse, parts))
        return numbers

    def words(self, name: str) -> tuple[pd.Categorical, dict[str, str]]:
        """Read a column as sorted, normalised words. Also return the commonest spelling of each."""

        def encode(part: tuple[Block, str | None]) -> Any:
            block, own = part
            coded = pc.dictionary_encode(block.cells[own] if own else pa.repeat("", len(block.rows)), "encode")
            return pa.DictionaryArray.from_arrays(
                coded.indices, coded.dictionary.cast(pa.string()).fill_null(""), safe=False
            )

        coded = pa.chunked_array(list(mapped(encode, self._parts(name)))).unify_dictionaries().combine_chunks()
        codes, spellings = coded.indices.to_numpy(), coded.dictionary.to_pylist()
        normal = [word(spelling) for spelling in spellings]
        commonest = {
            normal[index]: spellings[index].strip() for index in np.argsort(-np.bincount(codes), kind="stable")[::-1]
        }
        levels = pd.Index(sorted(commonest.keys() - MISSING_WORDS), dtype=object)
        places = levels.get_indexer(normal).astype(np.min_scalar_type(-1 - len(levels)))
        return pd.Categorical.from_codes(places[codes], levels, validate=False), commonest

    def _parts(self, name: str) -> list[tuple[Block, str | None]]:
        key = name_key(name)
        return [(block, self._own_names[block.source].get(key)) for block in self.blocks]


def source_name(source: Source) -> str:
    return "the DataFrame" if isinstance(source, pd.DataFrame) else str(source)


def read_table(source: Source, decimal: str | None = None) -> Table:
    table = Table(read_blocks(source), source_name(source), Spelling(decimal))
    if not table.size:
        raise DataError(f"{table.name} has no rows of readings.")
    return table
