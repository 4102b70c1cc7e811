"""A folder of results that one process owns, and whose files are never left half written."""

import csv
import io
import itertools
import os
import re
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .errors import SettingsError

LOCK = ".lock"
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")


def as_text(cell: Any) -> Any:
    """Keep a spreadsheet from running a user's text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def csv_bytes(rows: Iterable[Sequence[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(as_text, row) for row in rows)
    return text.getvalue().encode()


@contextmanager
def replacing(path: Path) -> Iterator[io.BufferedWriter]:
    """Write a file that takes the place of `path` only once it is whole and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def refuse_unwritable(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise SettingsError(f"Cannot write {path}: {error.strerror} ({error.filename}).") from None


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        with replacing(folder / name) as file:
            file.write(content)


def refuse_used(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise SettingsError(f"{folder} is a file. --out names a new or empty folder.")
    if folder.is_dir() and any(entry.name != LOCK and entry.suffix != ".partial" for entry in folder.iterdir()):
        advice = f"Carry its run on with --resume {folder}, or name" if (folder / "config.toml").exists() else "Name"
        raise SettingsError(f"{folder} is not empty, and a run never overwrites. {advice} another --out.")


def new_folder(label: str) -> Path:
    stem = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{re.sub(r'[^A-Za-z0-9]+', '-', label)}"
    for attempt in itertools.count(1):
        folder = Path(stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            if not folder.is_dir():
                raise SettingsError("runs is a file, so name a folder with --out.") from None
        except OSError as error:
            raise SettingsError(f"Cannot make the folder {folder}: {error.strerror}. Name one with --out.") from None
        else:
            break
    return folder


@contextmanager
def owned(folder: Path) -> Iterator[None]:
    """Hold the folder against other processes. The system frees it however this one ends."""
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise SettingsError(f"{folder} is in use by another run.") from None
    except OSError as error:
        raise SettingsError(f"Cannot write to {folder}: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


class Log:
    """A CSV file that grows by a round at a time, and can be cut back to a checkpoint's `mark`."""

    def __init__(self, path: Path) -> None:
        self.path, self.size, self.checksum = path, 0, 0

    def append(self, rows: list[dict[str, Any]]) -> None:
        if not rows:
            return
        content = csv_bytes([list(rows[0])] * (not self.size) + [list(row.values()) for row in rows])
        with self.path.open("ab") as file:
            file.write(content)
        self.size, self.checksum = self.size + len(content), zlib.crc32(content, self.checksum)

    def mark(self) -> list[int]:
        with self.path.open("ab") as file:
            os.fsync(file.fileno())
        return [self.size, self.checksum]

    def check(self, mark: list[int]) -> None:
        content = self.path.read_bytes()[: mark[0]] if self.path.exists() else b""
        if [len(content), zlib.crc32(content)] != mark:
            raise SettingsError(f"{self.path} was changed or damaged after the checkpoint was written.")

    def cut_back(self, mark: list[int]) -> None:
        self.size, self.checksum = mark
        with self.path.open("ab") as file:
            file.truncate(self.size)
