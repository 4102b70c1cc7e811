"""Opens a source as tables with one reading a row, in the layout that the user described."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa

from ..errors import DataError
from .blocks import Block, FileRules
from .codes import given_codes
from .columns import timestamps
from .moments import TimeColumns, find_time, named_columns, read_time
from .options import VALUE_COLUMN, Reading
from .owners import owners_by_path
from .pivot import widened
from .sources import FileLabels, Source, read_blocks, source_name
from .spelling import Spelling
from .table import Table, blanked
from .wide import narrowed


@dataclass(frozen=True)
class Opening:
    source: Source
    reading: Reading
    rules: FileRules
    spelling: Spelling
    labels: FileLabels | None
    expected: Sequence[str] = field(default=())
    """The columns of a model, if the table is read for one."""

    _is_device: dict[str, bool] = field(default_factory=dict)

    def whole(self) -> Table:
        table = self.table(self._blocks(self.rules))
        table = self._widened(table) if table.size and self._is_long(table) else self._narrowed(table)
        if not table.size:
            raise DataError(f"{table.name} has no rows of readings.")
        return table

    def in_blocks(self, cells: int = 0, first_cells: int = 0) -> Iterator[Table]:
        """Yield tables of a block each, or of at least so many `cells`. The first also has at least `first_cells`.

        A long table is held whole, since a row's cells may lie far apart.
        """
        unlimited, notes = replace(self, rules=replace(self.rules, limited=False)), []
        held: Table | None = None  # so that the last can take the closing notes
        for blocks in _batches(self._blocks(unlimited.rules), cells, first_cells):
            table = unlimited.table(blocks)
            if not cells:
                table.name = blocks[-1].source
            if table.size and not held and self._is_long(table):
                yield self.whole()
                return
            table = unlimited._narrowed(table)
            notes += table.notes
            if table.size:
                if held:
                    yield held
                held, table.notes, notes = table, notes, []
        if held is None:
            raise DataError(f"{source_name(self.source)} has no rows of readings.")
        held.notes += notes
        yield held

    def table(self, blocks: Iterable[Block]) -> Table:
        return Table(blocks, source_name(self.source), self.spelling, self.rules, self.expected)

    def _is_long(self, table: Table) -> bool:
        """A model's later table may be wide already."""
        return bool(self.reading.pivot) and (not self.expected or all(name in table for name in self.reading.pivot))

    def _narrowed(self, table: Table) -> Table:
        is_narrow = VALUE_COLUMN in table and bool(self.expected)
        if not (self.reading.client_per_column and table.size) or is_narrow:
            return table
        return self.table(narrowed(table, self.reading, self._is_device))

    def _blocks(self, rules: FileRules) -> Iterator[Block]:
        words = given_codes(self.reading.missing)[1]
        for block in read_blocks(self.source, rules, self.labels, whole_path=bool(self.expected)):
            if words and len(block.rows):
                columns = [blanked(column, words) for column in block.cells.columns]
                block.cells = pa.record_batch(columns, block.cells.schema.names)
            yield block

    def _widened(self, table: Table) -> Table:
        reading, pivot = self.reading, list(map(table.find, self.reading.pivot))
        if reading.time_column and not self.expected:
            time = read_time(table, TimeColumns(named_columns(table, reading.time_column)))
        else:
            time = find_time(table, timestamps(table, pivot))
        target = self.labels.column if self.labels else reading.target or ""
        kept = filter(None, map(table.lookup, filter(None, (target, reading.client_column, *self.expected))))
        owners = owners_by_path(table, self.source, reading, () if self.expected else None)
        return self.table(widened(table, reading.pivot, time, owners, table.lookup(target) or target, list(kept)))


def _batches(blocks: Iterable[Block], cells: int, first_cells: int) -> Iterator[list[Block]]:
    batch, size, wanted = [], 0, max(cells, first_cells)
    for block in blocks:
        batch.append(block)
        if (size := size + len(block.rows) * block.cells.num_columns) > wanted:
            yield batch
            batch, size, wanted = [], 0, cells
    if batch:
        yield batch
