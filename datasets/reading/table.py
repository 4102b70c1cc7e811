"""A table whose columns are matched by name across files, and read as numbers or words on demand."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..errors import DataError, suggestion
from ..threads import mapped
from .blocks import Block, FileRules, sample
from .cells import BOOLEANS, MISSING_NUMBERS, common_names, level, match_names, name_key, word
from .codes import LARGEST, Values, is_code
from .numbers import PLAIN_NUMBER, as_number, fault, parse
from .spelling import Part, Spelling, numbers_among

LEADING_ROWS = 100_000
_SAMPLE_CELLS = 1000
_FEW_NUMBERS, _FEW_UNITS = 12, 3
_ADDRESS = re.compile(
    r"((25[0-5]|2[0-4]\d|1?\d?\d)(\.|(:\d+)?$)){4}|[\da-f]*(:[\da-f]*){3,}|[\da-f:]*::[\da-f:]*|0x[\da-f]+"
)
_CODE_LIST = re.compile(r"[1-9]\d\d(,[1-9]\d\d)*")
_VALUE_NAMES = ("value", "state", "val", "reading", "measurement")
_QUANTITY_NAMES = ("field", "entityid", "metric", "variable", "quantity", "parameter", "tag", "key", "name", "sensor")


class Table:
    """Columns take their names from `expected` where they match one, and otherwise from the first file with them."""

    def __init__(
        self, blocks: Iterable[Block], name: str, spelling: Spelling, rules: FileRules, expected: Sequence[str] = ()
    ) -> None:
        self.name, self.spelling, self.expected = name, spelling, dict.fromkeys(expected)
        self.blocks: list[Block] = []
        self.notes: list[str] = []
        self.columns: dict[str, None] = {}
        self.coded_cells: dict[str, dict[float, int]] = {}
        """How often each code for no reading was met in each column."""
        self.cell_counts: dict[str, Counter[str]] = {}
        """Where these rows stand for a larger table: how often that one has each cell of a column."""
        self.leading_rows = LEADING_ROWS
        """How many rows from the top are judged as following one another."""
        self.size = 0
        self._own_names: list[dict[str, str]] = []
        self._samples: dict[tuple[str, int], list[str]] = {}
        self._last_coded: tuple[str | None, tuple[Any, Any]] = None, (None, None)
        headers: dict[tuple[str, ...], dict[str, str]] = {}
        for block in blocks:
            self.notes += block.notes
            if len(block.rows):
                if (names := tuple(block.cells.schema.names)) not in headers:
                    ours = {own: name for name, own in match_names(self.expected | self.columns, names).items()}
                    headers[names] = {ours.get(own, own): own for own in names}
                    self.columns |= dict.fromkeys(headers[names])
                self.blocks.append(block)
                self._own_names.append(headers[names])
                self.size += len(block.rows)
                rules.check_size(self.size, len(self.columns), name)
        if len(headers) > 1 and not expected:
            self._rename(common_names(headers))

    def _rename(self, names: dict[str, str]) -> None:
        names = {old: new for old, new in names.items() if old in self.columns and new not in self.columns}
        if names and len(set(names.values())) == len(names):
            self.columns = {names.get(name, name): None for name in self.columns}
            self._own_names = [{names.get(name, name): own for name, own in each.items()} for each in self._own_names]
            old, new = next(iter(names.items()))
            self.notes.append(f"Names that differ only by a serial number are one column: {old!r} is {new!r}.")

    def lookup(self, name: str) -> str | None:
        """Return the table's own spelling of a column's name, if it has the column."""
        if name in self.columns or name in self.expected:
            return name if name in self.columns else None
        return match_names([name], self.columns).get(name)

    def __contains__(self, name: str) -> bool:
        return self.lookup(name) is not None

    def find(self, name: str) -> str:
        if (found := self.lookup(name)) is None:
            raise DataError(
                f"{self.name} has no column {name!r}. {self.pivot_hint(name) or suggestion(name, self.columns)}"
            )
        return found

    def pivot_hint(self, wanted: str = "") -> str:
        """Suggest --pivot if a column's cells name the wanted one, or else if the header is a long table's."""
        values = next(filter(None, map(self.lookup, _VALUE_NAMES)), None)
        holders = (name for name in self.columns if name_key(wanted) in map(name_key, set(self.sample(name))))
        names = next(holders, None) if wanted and (values or len(self.columns) <= _FEW_NUMBERS) else None
        names = names or (values and next(filter(None, map(self.lookup, _QUANTITY_NAMES)), None))
        return f"If each row holds one quantity, add --pivot {names},{values or 'VALUE'}." if names else ""

    def files_without(self, name: str) -> list[str]:
        having = {block.source for block, own in self._parts(name) if own}
        return list(dict.fromkeys(block.source for block in self.blocks if block.source not in having))

    def place(self, index: int, name: str) -> str:
        """Say where a cell is, for a message."""
        for block in self.blocks:
            if index < len(block.rows):
                break
            index -= len(block.rows)
        return f"{block.source}, column {name!r}, row {block.cell_rows.get(name, block.rows)[index]}"

    def rows(self) -> NDArray[np.int64]:
        return np.concatenate([block.rows for block in self.blocks])

    def files(self) -> pd.Categorical:
        files = pd.Categorical(sources := [block.source for block in self.blocks], list(dict.fromkeys(sources)))
        return files.repeat([len(block.rows) for block in self.blocks])

    def cells(self, name: str) -> Any:
        """Return a column as it was read: as text, unless it is numbers of one type throughout."""
        parts = [
            block.cells[own] if own else pa.nulls(len(block.rows), pa.string()) for block, own in self._parts(name)
        ]
        alike = len({part.type for part in parts}) == 1
        return pa.chunked_array(parts if alike else [part.cast(pa.string()) for part in parts])

    def sample(self, name: str, size: int = _SAMPLE_CELLS) -> list[str]:
        if (name, size) not in self._samples:
            self._samples[name, size] = sample([block.cells[own] for block, own in self._parts(name) if own], size)
        return self._samples[name, size]

    def has_true_fractions(self, name: str) -> bool:
        """Tell whether a column holds numbers that were never text, and so have no spelling of their own."""
        return any(
            own and (own in block.pointed or pa.types.is_floating(block.cells[own].type))
            for block, own in self._parts(name)
        )

    def is_worded(self, name: str) -> bool:
        """Tell whether a column spells booleans as words."""
        return self._has_text(name) and any(cell.casefold() in BOOLEANS for cell in set(self.sample(name)))

    def is_numeric(self, name: str) -> bool:
        """Tell whether a column holds numbers. A few stray words do not make it text: `numbers` will name them."""
        if not self._has_text(name):
            return True
        if self.is_worded(name):  # beside on and off, standby is a third state and no slip
            return set(self.words(name)[0].categories) <= {*BOOLEANS, "0", "1", *MISSING_NUMBERS}
        cells = self.sample(name)
        marked = [cell.lower() for cell in cells if not cell.isdecimal()]
        if len(set(cells)) > _FEW_NUMBERS and all(map(PLAIN_NUMBER.fullmatch, marked)):
            return True
        if 2 * sum(_ADDRESS.fullmatch(cell) is not None for cell in marked) > len(marked):
            return False
        if _are_lists(cells):
            return False
        numbers = numbers_among(cells)
        distinct = len({level(number.digits) for number in numbers})
        units = Counter(number.unit.casefold() for number in numbers if number.unit)
        if distinct <= 1 and len(numbers) >= len(cells) / 2:  # one number among words is a placeholder
            words = set(self.words(name)[0].categories) - MISSING_NUMBERS
            return all(as_number(each) and not _ADDRESS.fullmatch(each) for each in words)
        # kW among W is a slip to be named, but 1a, 2b and 3c are words.
        is_quantity = distinct > _FEW_NUMBERS
        odd = 0 if is_quantity and len(units) <= _FEW_UNITS else units.total() - max(units.values(), default=0)
        readings = len(numbers) - odd
        return len(cells) - readings <= readings * (1 if is_quantity else 0.05)

    def numbers(self, name: str) -> Values:
        """Read a column as numbers, with NaN for an empty or infinite one. Booleans are 0 and 1."""
        files: dict[str, list[Part]] = defaultdict(list)
        for block, own in self._parts(name):
            if own:
                files[block.source].append((block, own))
        written, numbers = self.spelling.settle(name, files), np.empty(self.size)

        def fill(part: tuple[tuple[Block, str | None], int]) -> None:
            (block, own), top = part
            out = numbers[top : top + len(block.rows)]
            out[:], bad = parse(block.cells[own], written[block.source]) if own else (np.nan, np.arange(0))
            if len(bad):
                cell = block.cells[own][bad[0]].as_py()
                raise DataError(f"{self.place(top + bad[0], name)}: {cell[:60]!r} {fault(cell, written[block.source])}")
            if np.isinf(out).any():
                out[np.isinf(out)] = np.nan

        tops = accumulate((len(block.rows) for block in self.blocks), initial=0)
        list(mapped(fill, zip(self._parts(name), tops, strict=False)))
        return numbers

    def readings(self, name: str, numbers: Values, codes: Sequence[float]) -> Values:
        """Blank the codes among a column's `numbers`, in place, and refuse one that is too large to learn from."""
        for code in codes:
            if (coded := is_code(numbers, [code])).any():
                numbers[coded], self.coded_cells.setdefault(name, {})[code] = np.nan, int(coded.sum())
        if np.fmax.reduce(numbers) > LARGEST or np.fmin.reduce(numbers) < -LARGEST:
            index = int(np.argmax(np.abs(numbers) > LARGEST))
            raise DataError(
                f"{self.place(index, name)}: {float(numbers[index])!r} is too large: the limit is {LARGEST:g}. "
                "If it means no reading, name it with --missing."
            )
        return numbers

    def coded(self, name: str) -> tuple[NDArray[np.int32], Any]:
        """Return each row's position among the column's distinct cells, and those as text."""

        if self._last_coded[0] == name:
            return self._last_coded[1]

        def encode(part: tuple[Block, str | None]) -> Any:
            block, own = part
            coded = pc.dictionary_encode(block.cells[own] if own else pa.repeat("", len(block.rows)), "encode")
            spellings = coded.dictionary.cast(pa.large_string()).fill_null("")
            return pa.DictionaryArray.from_arrays(coded.indices, spellings, safe=False)

        coded = pa.chunked_array(list(mapped(encode, self._parts(name)))).unify_dictionaries().combine_chunks()
        self._last_coded = name, (coded.indices.to_numpy(), coded.dictionary)
        return self._last_coded[1]

    def words(self, name: str, spell: Callable[[str], str] = level) -> tuple[pd.Categorical, dict[str, str]]:
        """Read a column as sorted words, missing where `spell` gives "". Also return each one's commonest spelling."""
        codes, distinct = self.coded(name)
        spellings = distinct.to_pylist()
        normal = list(map(spell, spellings))
        rarest_first = np.arange(len(normal))
        if len(set(normal)) < len(normal):  # some word has several spellings
            rarest_first = np.argsort(-self._counts(name, codes, spellings), kind="stable")[::-1]
        commonest = {normal[index]: spellings[index].strip() for index in rarest_first.tolist()}
        levels = pd.Index(sorted(commonest.keys() - {""}), dtype=object)
        places = levels.get_indexer(normal).astype(np.min_scalar_type(-1 - len(levels)))
        return pd.Categorical.from_codes(places[codes], levels, validate=False), commonest

    def word_counts(self, name: str, spell: Callable[[str], str]) -> Counter[str]:
        codes, distinct = self.coded(name)
        spellings, counts = distinct.to_pylist(), Counter[str]()
        for spelling, count in zip(spellings, self._counts(name, codes, spellings).tolist(), strict=True):
            counts[spell(spelling)] += count
        return counts

    def _counts(self, name: str, codes: NDArray[np.int32], spellings: list[str]) -> NDArray[np.int64]:
        if name in self.cell_counts:
            return np.array([self.cell_counts[name][spelling] for spelling in spellings])
        parts = np.array_split(codes, 1 + len(codes) // LEADING_ROWS)  # NumPy widens what it counts
        return np.asarray(sum(np.bincount(part, minlength=len(spellings)) for part in parts))

    def _has_text(self, name: str) -> bool:
        return any(own and pa.types.is_string(block.cells[own].type) for block, own in self._parts(name))

    def _parts(self, name: str) -> list[tuple[Block, str | None]]:
        return [(block, names.get(name)) for block, names in zip(self.blocks, self._own_names, strict=True)]


def _are_lists(cells: list[str]) -> bool:
    """Tell codes such as `204,207,201` from thousands, whose first part is often short and whose last varies."""
    if not all(map(_CODE_LIST.fullmatch, cells)):
        return False
    lists = [cell.split(",") for cell in set(cells)]
    lengths, codes = set(map(len, lists)), {code for each in lists for code in each}
    return max(lengths, default=0) > 2 and (len(lengths) > 1 or len(codes) <= _FEW_NUMBERS)


def blanked(cells: Any, words: Sequence[str]) -> Any:
    """Return a column with these words as missing cells."""
    if not pa.types.is_string(cells.type):
        return cells
    spelt = pc.utf8_lower(pc.utf8_trim_whitespace(cells))
    return pc.if_else(pc.is_in(spelt, pa.array(map(word, words))), None, cells)
