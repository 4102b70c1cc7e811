"""Opens a source as tables with one reading a row, in the layout that the user described."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa

from ..errors import DataError
from .blocks import Block, Layout
from .codes import given_codes
from .columns import timestamps
from .moments import Clock, find_time, named_columns, read_time
from .options import Reading
from .owners import owners_by_path
from .pivot import widened
from .sources import FileLabels, Source, read_blocks, source_name
from .spelling import Spelling
from .table import Table, blanked


@dataclass(frozen=True)
class Opening:
    source: Source
    reading: Reading
    layout: Layout
    spelling: Spelling
    labels: FileLabels | None
    expected: Sequence[str] = field(default=())
    """The columns of a model, if the table is read for one."""

    def whole(self) -> Table:
        table = self._table(self._blocks(self.layout))
        if not table.size:
            raise DataError(f"{table.name} has no rows of readings.")
        if self.reading.pivot and not (self.expected and self._is_wide(table)):
            return self._widened(table)
        return table

    def in_blocks(self) -> Iterator[Table]:
        """Yield tables of bounded size. A long table is held whole, since a row's cells may lie far apart."""
        notes, rows, layout = [], 0, replace(self.layout, limited=False)
        held: Table | None = None  # so that the last can take the closing notes
        for block in self._blocks(layout):
            notes += block.notes
            if len(block.rows):
                table = Table([replace(block, notes=notes)], block.source, self.spelling, layout, self.expected)
                if not rows and self.reading.pivot and not self._is_wide(table):
                    yield self.whole()
                    return
                if held:
                    yield held
                held, notes, rows = table, [], rows + table.size
        if held is None:
            raise DataError(f"{source_name(self.source)} has no rows of readings.")
        held.notes += notes
        yield held

    def _is_wide(self, table: Table) -> bool:
        return not all(name in table for name in self.reading.pivot)

    def _table(self, blocks: Iterator[Block]) -> Table:
        return Table(blocks, source_name(self.source), self.spelling, self.layout, self.expected)

    def _blocks(self, layout: Layout) -> Iterator[Block]:
        words = given_codes(self.reading.missing)[1]
        for block in read_blocks(self.source, layout, self.labels, whole_path=bool(self.expected)):
            if words and len(block.rows):
                columns = [blanked(column, words) for column in block.cells.columns]
                block.cells = pa.record_batch(columns, block.cells.schema.names)
            yield block

    def _widened(self, table: Table) -> Table:
        reading, pivot = self.reading, list(map(table.find, self.reading.pivot))
        if reading.time_column and not self.expected:
            time = read_time(table, Clock(named_columns(table, reading.time_column)))
        else:
            time = find_time(table, timestamps(table, pivot))
        target = self.labels.column if self.labels else reading.target or ""
        kept = filter(None, map(table.lookup, filter(None, (target, reading.client_column, *self.expected))))
        owners = owners_by_path(table, self.source, reading, () if self.expected else None)
        return self._table(widened(table, reading.pivot, time, owners, table.lookup(target) or target, list(kept)))
