"""Opens a file, a folder, a zip or a DataFrame as blocks of rows, with the columns that their paths hold."""

import bz2
import csv
import gzip
import lzma
import re
import sqlite3
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import IO, Any, TypeAlias
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa

from ..errors import DataError, suggestion
from .blocks import Block, FileRules, Opener
from .cells import match_names
from .text import read_text
from .typed import DATA_FRAME, read_frame, read_parquet, read_sqlite, read_workbook

Source: TypeAlias = "str | Path | pd.DataFrame"

READERS: dict[str, Callable[[Opener, str, FileRules], Iterator[Block]]] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".arff"), read_text),
    **dict.fromkeys((".parquet", ".pq"), read_parquet),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), read_workbook),
}
_MAYBE_TABLES = ((".txt", ".log", ".dat", ".data"), (".sqlite", ".sqlite3", ".db"), (".json",))
"""Each kind counts only in a folder that holds none of the kinds before it."""
_DECOMPRESSORS: dict[str, Any] = {
    ".gz": gzip.open, ".gzip": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".lzma": lzma.open,
}  # fmt: skip
_HIDDEN = re.compile(r"(^|/)(\.|~\$|__MACOSX|_SUCCESS$|Thumbs\.db$)")
_WORKING_FOLDER = re.compile(r"(^|/)_[^/=]*/")  # Spark's _temporary, and the like
_PROSE = re.compile(r"readme|licen[sc]e|changelog|notes?$", re.IGNORECASE)
_UNREADABLE = (
    OSError, EOFError, UnicodeError, NotImplementedError, csv.Error, lzma.LZMAError, zlib.error, zipfile.BadZipFile,
    pa.ArrowException, sqlite3.Error,
)  # fmt: skip


@dataclass(frozen=True)
class FileLabels:
    """Makes a column of the files' names, if `is_label` holds for any of them."""

    column: str
    is_label: Callable[[str], bool] = bool


def source_name(source: Source) -> str:
    return DATA_FRAME if isinstance(source, pd.DataFrame) else str(source)


def has_several_files(source: Source) -> bool:
    """Tell whether a source is a folder or a zip."""
    if isinstance(source, pd.DataFrame):
        return False
    path = Path(source).expanduser()
    return path.is_dir() or path.suffix.lower() == ".zip"


def folder_of(source: "str | Path") -> Path:
    """Return the folder that the names of a source's files start from."""
    path = Path(source).expanduser().absolute()
    return path if path.is_dir() else path.parent


def _uncompressed(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    return PurePosixPath(path.stem) if path.suffix.lower() in _DECOMPRESSORS else path


def _suffix(name: str) -> str:
    return _uncompressed(name).suffix.lower()


def is_table_name(name: str) -> bool:
    return _suffix(name) in chain(READERS, *_MAYBE_TABLES)


def table_stem(name: str) -> str:
    return _uncompressed(name).stem


def _reader(name: str, opener: Opener) -> Callable[[Opener, str, FileRules], Iterator[Block]]:
    if _suffix(name) in READERS:
        return READERS[_suffix(name)]
    with opener() as file:
        return read_sqlite if file.read(16) == b"SQLite format 3\0" else read_text


@contextmanager
def _refusing_damage(name: str) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        raise DataError(f"{name} cannot be read: {(str(error) or 'it is damaged').splitlines()[0]}") from None


@contextmanager
def _decompressed(opener: Opener, name: str) -> Iterator[IO[bytes]]:
    with opener() as file:
        decompress = _DECOMPRESSORS.get(PurePosixPath(name).suffix.lower())
        # In pandas' `.parquet.gzip` the pages are compressed, not the file.
        if decompress is None or file.peek(4)[:4] == b"PAR1":  # type: ignore[attr-defined]
            yield file
        else:
            with decompress(file) as inner:
                yield inner


def _open_bytes(file: Path) -> IO[bytes]:
    return file.open("rb")


def _all_files(path: Path) -> dict[str, Opener]:
    """Return the files in a folder and in its zips, by name."""
    archive = lru_cache(1)(zipfile.ZipFile)

    def open_member(file: Path, member: zipfile.ZipInfo) -> IO[bytes]:
        if member.flag_bits & 1:
            raise DataError(f"{file.name} is encrypted. Unpack it with its password, and pass the folder.")
        return archive(file).open(member)

    files: dict[str, Opener] = {}
    paths = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
    root = path if path.is_dir() else path.parent
    for name, file in sorted((file.relative_to(root).as_posix(), file) for file in paths):
        if file.suffix.lower() == ".zip" and (file == path or not _HIDDEN.search(name)):
            with _refusing_damage(name):
                members = sorted(archive(file).infolist(), key=lambda member: member.filename)
            files |= {
                f"{name}/{each.filename}": partial(open_member, file, each) for each in members if not each.is_dir()
            }
        else:
            files[name] = partial(_open_bytes, file)
    return files


def _tables(path: Path) -> tuple[dict[str, Opener], list[str]]:
    """Return the files that hold tables, and notes on the others."""
    if not path.exists():
        hint = suggestion(path.name, [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else [])
        raise DataError(f"{path} does not exist. {hint if hint.startswith('Did') else ''}".strip())
    files = _all_files(path)
    if list(files) == [path.name] and not path.is_dir():
        return files, []
    shown = [name for name in files if not _HIDDEN.search(name)]
    data = [name for name in shown if not _WORKING_FOLDER.search(name)]
    tables = {name: files[name] for name in data if _suffix(name) in READERS}
    data = [name for name in data if not _PROSE.match(table_stem(name))]
    for suffixes in _MAYBE_TABLES:
        tables = tables or {name: files[name] for name in data if _suffix(name) in suffixes}
    if not tables:
        raise DataError(f"{path} holds no table: no file in it ends in {', '.join(chain(READERS, *_MAYBE_TABLES))}.")
    reasons = {name: "is in a working folder" if _WORKING_FOLDER.search(name) else "is not a table" for name in shown}
    return tables, [f"{name} {reason}, so it was skipped." for name, reason in reasons.items() if name not in tables]


def _with_column(block: Block, name: str, cell: str | None, replacing: bool) -> Block:
    own = match_names([name], block.cells.schema.names).get(name)
    if own and not replacing:
        return block
    cells = block.cells.drop_columns([own]) if own else block.cells
    notes = [f"--label-from-file replaces the column {own!r} with the files' names."] if own else []
    column = pa.repeat(pa.scalar(cell, pa.string()), len(block.rows))
    return replace(block, cells=cells.append_column(name, column), notes=block.notes + notes)


def read_blocks(source: Source, rules: FileRules, labels: FileLabels | None, whole_path: bool) -> Iterator[Block]:
    """Yield the rows of every table. Folders named `key=value` give a column, with `whole_path` those above too."""
    if isinstance(source, pd.DataFrame):
        with _refusing_damage(DATA_FRAME):
            yield from read_frame(source, rules)
        return
    if not str(source):
        raise DataError("The path of the table is empty.")
    path = Path(source).expanduser()
    with _refusing_damage(str(source)):
        if path.parent.is_file():  # log.db/readings is a table of a database
            yield from read_sqlite(partial(_open_bytes, path.parent), path.parent.name, rules, path.name)
            return
        tables, notes = _tables(path)
    stems = {name: table_stem(name) for name in tables}
    labels = labels if labels and any(map(labels.is_label, stems.values())) else None
    for name, opener in tables.items():
        folders = (folder_of(source) / name if whole_path else PurePosixPath(name)).parent.parts
        partitions = [unquote(folder).split("=", 1) for folder in folders if "=" in folder[1:]]
        units: dict[str, str] = {}
        with _refusing_damage(name):
            unpacked = partial(_decompressed, opener, name)
            for block in _reader(name, unpacked)(unpacked, name, rules):
                block.units = units = units or block.units
                for key, value in partitions:
                    block = _with_column(block, key, None if value == "__HIVE_DEFAULT_PARTITION__" else value, False)
                yield _with_column(block, labels.column, stems[name], replacing=True) if labels else block
    yield Block(str(source), pa.record_batch([]), np.arange(0), notes)
