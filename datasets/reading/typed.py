"""Reads the formats whose cells have types: DataFrames, Parquet, SQLite and workbooks."""

import io
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..errors import DataError
from .blocks import Block, FileRules, Opener, column_names
from .header import HEAD_ROWS, find_header, tidy

DATA_FRAME = "the DataFrame"
_BLOCK_ROWS, _BLOCK_CELLS = 1 << 17, 1 << 22
_EXACT_FLOATS = 2**53
"""Whole numbers from here on, such as a SIM card's, lose digits as floats."""


def _rows_at_once(columns: int) -> int:
    return min(_BLOCK_ROWS, _BLOCK_CELLS // max(columns, 1))


def _spelt(cells: Any) -> Any:
    return pa.array([None if cell is None else str(cell) for cell in cells], pa.string())


def _numbers_or_text(column: Any) -> Any:
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind = column.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return column
    if pa.types.is_boolean(kind):
        return pa.array(["False", "True"]).take(column.cast(pa.int8()))
    if pa.types.is_decimal(kind):
        numbers = column.cast(pa.string()).cast(pa.float64())
        is_long = (pc.max(pc.abs(numbers)).as_py() or 0) >= _EXACT_FLOATS
        return column.cast(pa.string()) if is_long else numbers
    if pa.types.is_duration(kind):
        return pc.divide(column, pa.scalar(1, pa.duration("s")))
    if isinstance(kind, pa.BaseExtensionType) or "binary" in str(kind):
        pandas_own = getattr(kind, "extension_name", "").startswith("pandas.")
        return _spelt(
            column.to_pandas().astype(object).where(column.is_valid(), None) if pandas_own else column.tolist()
        )
    with suppress(pa.ArrowException):
        return column.cast(pa.string())
    return _spelt(column.to_pylist())


def _from_pandas(column: pd.Series) -> Any:
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    if column.dtype != object:
        with suppress(pa.ArrowException):
            return _numbers_or_text(pa.array(column))
    return _spelt(column.astype(object).where(column.notna(), None))


def frame_of(rows: Sequence[Any], names: list[str]) -> pd.DataFrame:
    """Make a frame of tuples or dicts. A long whole number keeps its digits, even in a column with gaps."""
    frame = pd.DataFrame(rows, columns=names)
    long = [name for name, column in frame.items() if column.dtype == float and column.abs().max() >= _EXACT_FLOATS]
    if long:
        frame[long] = pd.DataFrame(rows, columns=names, dtype=object)[long]
    return frame


def frame_block(frame: pd.DataFrame, source: str, rows: NDArray[np.int64]) -> Block:
    names, columns = column_names(frame.columns, source), [column for _, column in frame.items()]
    pointed = frozenset(
        name
        for name, column in zip(names, columns, strict=True)
        if column.dtype == object and any(isinstance(cell, float | Decimal) and float(cell) % 1 > 0 for cell in column)
    )
    return Block(source, pa.RecordBatch.from_arrays(list(map(_from_pandas, columns)), names), rows, pointed=pointed)


def with_index_as_time(frame: pd.DataFrame) -> pd.DataFrame:
    """Make a column of a `DatetimeIndex`, unless the frame has one of that name."""
    name = str(frame.index.name or "timestamp")
    if not isinstance(frame.index, pd.DatetimeIndex) or name.lower() in (str(each).lower() for each in frame):
        return frame
    return frame.assign(**{name: frame.index})


def read_frame(frame: pd.DataFrame, rules: FileRules) -> Iterator[Block]:
    rules.check_size(len(frame), width := len(frame.columns), DATA_FRAME)
    if rules.columns and list(frame.columns) == list(range(width)):  # read with no header
        frame = frame.set_axis(rules.names(width, width, DATA_FRAME), axis=1)
    frame = with_index_as_time(frame)
    for top in range(0, len(frame), at_once := _rows_at_once(frame.shape[1])):
        part = frame.iloc[top : top + at_once]
        yield frame_block(part, DATA_FRAME, np.arange(top + 1, top + len(part) + 1))


def read_parquet(opener: Opener, source: str, rules: FileRules) -> Iterator[Block]:
    from pyarrow.parquet import ParquetFile

    with opener() as file:
        parquet, done = ParquetFile(file, pre_buffer=False), 0
        rules.check_size(parquet.metadata.num_rows, len(parquet.schema_arrow), source)
        for batch in parquet.iter_batches(_rows_at_once(len(parquet.schema_arrow))):
            table = pa.table(batch)
            while any(map(pa.types.is_struct, table.schema.types)):
                table = table.flatten()
            columns, names = list(map(_numbers_or_text, table.columns)), column_names(table.schema.names, source)
            yield Block(source, pa.RecordBatch.from_arrays(columns, names), np.arange(done + 1, done + len(batch) + 1))
            done += len(batch)


def read_sqlite(opener: Opener, source: str, rules: FileRules, table: str | None = None) -> Iterator[Block]:
    with opener() as file:
        if not isinstance(file, io.BufferedReader):
            raise DataError(f"{source} is a database, which cannot be read while it is packed. Unpack it first.")
        path = Path(file.name)
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True, check_same_thread=False)) as database:
        listed = database.execute("SELECT name, type FROM sqlite_master WHERE name NOT LIKE 'sqlite!_%' ESCAPE '!'")
        kinds = {name: kind for name, kind in listed if kind in ("table", "view")}
        tables = [name for name, kind in kinds.items() if kind == "table"]
        if not kinds:
            raise DataError(f"{source} is empty.")
        if (table := table or (tables[0] if len(tables) == 1 else "")) not in kinds:
            raise DataError(f"{source} has the tables {', '.join(kinds)}. Name one, as in {path / next(iter(kinds))}.")
        cursor, done = database.execute('SELECT * FROM "{}"'.format(table.replace('"', '""'))), 0
        names = column_names([column[0] for column in cursor.description], source)
        while rows := cursor.fetchmany(_rows_at_once(len(names))):
            yield frame_block(frame_of(rows, names), source, np.arange(done + 1, done + len(rows) + 1))
            done += len(rows)


def read_workbook(opener: Opener, source: str, rules: FileRules) -> Iterator[Block]:
    from python_calamine import CalamineError, SheetVisibleEnum, load_workbook

    try:
        with opener() as file:
            workbook = load_workbook(io.BytesIO(file.read()))
        shown = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in shown or workbook.sheet_names]
    except CalamineError as error:
        raise DataError(f"{source} cannot be read as a workbook: {error}") from None
    sheet = max(sheets, key=lambda sheet: sheet.height * sheet.width)
    rules.check_size(sheet.height, sheet.width, source)
    cells = [
        [cell.total_seconds() if isinstance(cell, timedelta) else cell for cell in row]
        for row in sheet.to_python(skip_empty_area=False)
    ]
    rows = [[repr(cell).removesuffix(".0") if isinstance(cell, float) else str(cell) for cell in row] for row in cells]
    start, header, notes = find_header(rows[:HEAD_ROWS], source, rules)
    if len(sheets) > 1:
        notes.append(f"{source}: read {sheet.name!r}, the largest of its {len(sheets)} visible sheets.")
    names = column_names(header, source)
    text = pa.record_batch([_spelt(row[column] for row in rows[start:]) for column in range(len(names))], names)
    block = tidy(Block(source, text, np.arange(start + 1, len(rows) + 1), notes), first=True, last=True)
    readings = zip(*(cells[row - 1] for row in block.rows), strict=True)
    fractions = [any(isinstance(cell, float) and cell % 1 for cell in column) for column in readings]
    yield replace(block, pointed=frozenset(name for name, some in zip(names, fractions, strict=False) if some))
