"""Opens files, folders and DataFrames as blocks of rows."""

import csv
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeAlias

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from ..errors import MOST_ROWS, DataError, refuse_above, suggestion
from .delimited import Opener, read_delimited
from .header import HEAD_ROWS, Block, column_names, find_header, text_batch, tidy

Source: TypeAlias = "str | Path | pd.DataFrame"

_BLOCK_ROWS = 1 << 17
_UNREADABLE = (
    OSError, EOFError, UnicodeError, csv.Error, lzma.LZMAError, zlib.error, zipfile.BadZipFile, duckdb.Error,
    pa.ArrowException,
)  # fmt: skip


def _typed_block(batch: Any, source: str, first_row: int) -> Block:
    """Keep numbers as they are, and spell every other type as text."""
    columns = []
    for column in batch.columns:
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if pa.types.is_nested(column.type) or "binary" in str(column.type):
            column = pa.array(map(str, column.to_pylist()), pa.string())
        elif pa.types.is_boolean(column.type):
            column = pa.array(["False", "True"]).take(column.cast(pa.int8()))
        numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
        columns.append(column if numeric else column.cast(pa.string()))
    cells = pa.RecordBatch.from_arrays(columns, column_names(batch.schema.names, source))
    return Block(source, cells, np.arange(first_row, first_row + batch.num_rows))


def _read_frame(frame: pd.DataFrame) -> Iterator[Block]:
    source = "the DataFrame"
    names = column_names(list(frame.columns), source)
    for top in range(0, len(frame), _BLOCK_ROWS):
        columns = [column for _, column in frame.iloc[top : top + _BLOCK_ROWS].items()]
        arrays = [pa.array(column.astype("string") if column.dtype == object else column) for column in columns]
        yield _typed_block(pa.table(arrays, names).combine_chunks().to_batches()[0], source, top + 1)


def _read_parquet(opener: Opener, source: str, limited: bool) -> Iterator[Block]:
    from pyarrow.parquet import ParquetFile

    with opener() as file:
        parquet, done = ParquetFile(file, pre_buffer=False), 0
        if limited:
            refuse_above(parquet.metadata.num_rows, MOST_ROWS, "rows", source)
        for batch in parquet.iter_batches(_BLOCK_ROWS):
            yield _typed_block(batch, source, done + 1)
            done += batch.num_rows


def _read_workbook(opener: Opener, source: str, _limited: bool) -> Iterator[Block]:
    from python_calamine import CalamineError, load_workbook

    try:
        with opener() as file:
            workbook = load_workbook(io.BytesIO(file.read()))
        sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in workbook.sheet_names]
    except CalamineError as error:
        raise DataError(f"{source} cannot be read as a workbook: {error}") from None
    sheet = max(sheets, key=lambda sheet: sheet.height * sheet.width)
    rows = [
        [repr(cell).removesuffix(".0") if isinstance(cell, float) else str(cell) for cell in row]
        for row in sheet.to_python(skip_empty_area=False)
    ]
    top = find_header(rows[:HEAD_ROWS], source)
    cells = text_batch(rows[top + 1 :], column_names(rows[top], source))
    notes = [f"{source}: read {sheet.name!r}, the largest of its {len(sheets)} sheets."] if len(sheets) > 1 else []
    yield tidy(Block(source, cells, np.arange(top + 2, len(rows) + 1), notes), first=True, last=True)


READERS: dict[str, Callable[[Opener, str, bool], Iterator[Block]]] = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), read_delimited),
    **dict.fromkeys((".parquet", ".pq"), _read_parquet),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), _read_workbook),
}


def _suffix(name: str) -> str:
    name = name.lower()
    return Path(Path(name).stem if infer_compression(name) else name).suffix


def _is_table(name: str) -> bool:
    hidden = any(part.startswith((".", "~$", "__MACOSX")) for part in Path(name).parts)
    return not hidden and _suffix(name) in READERS


def _read_file(path: Path, source: str, limited: bool) -> Iterator[Block]:
    def open_file() -> IO[bytes]:
        compression = infer_compression(path.name.lower())
        file: IO[bytes] = (
            LocalFileSystem().open(str(path.absolute()), compression=compression) if compression else path.open("rb")
        )
        return file

    try:
        if path.suffix.lower() != ".zip":
            yield from READERS.get(_suffix(path.name), read_delimited)(open_file, source, limited)
            return
        with zipfile.ZipFile(path) as archive:
            for name in sorted(filter(_is_table, archive.namelist())):
                yield from READERS[_suffix(name)](partial(archive.open, name), f"{source}/{name}", limited)
    except _UNREADABLE as error:
        raise DataError(f"{source} cannot be read: {str(error).splitlines()[0]}") from None


def read_blocks(source: Source, limited: bool = True) -> Iterator[Block]:
    """Yield the rows of a table, or of every table in a folder. `limited` refuses too large a file at once."""
    if isinstance(source, pd.DataFrame):
        yield from _read_frame(source)
        return
    if not str(source):
        raise DataError("The path of the table is empty.")
    path = Path(source).expanduser()
    if not path.exists():
        near = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = suggestion(path.name, near)
        raise DataError(f"{path} does not exist. {hint if hint.startswith('Did') else ''}".strip())
    if not path.is_dir():
        yield from _read_file(path, path.name, limited)
        return
    names = sorted(file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file())
    if not any(map(_is_table, names)):
        raise DataError(f"{path} holds no table: no file in it ends in {', '.join(READERS)}.")
    for name in names:
        if _is_table(name) or name.lower().endswith(".zip"):
            yield from _read_file(path / name, name, limited)
        elif not name.startswith(".") and "/." not in name:
            yield Block(name, pa.record_batch([]), np.arange(0), [f"{name} is not a table, and was passed over."])
