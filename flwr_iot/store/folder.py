"""A folder of results that one process owns, and whose files are never left half written."""

import csv
import io
import itertools
import re
import secrets
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..errors import SettingsError
from .scratch import make_durable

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
    partial = path.with_name(f"{_partial_stem(path)}.{secrets.token_hex(6)}.partial")  # one of its own for each writer
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            make_durable(file)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _partial_stem(path: Path) -> str:
    return f".{path.name[:100]}"


def partial_files_of(path: Path) -> list[Path]:
    """Return the files that `replacing` has begun for `path`, and not finished."""
    return [each for each in path.parent.glob(".*.partial") if each.name.rsplit(".", 2)[0] == _partial_stem(path)]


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


def read_files(folder: Path) -> dict[str, bytes]:
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != LOCK)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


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
                raise SettingsError(
                    "Cannot make the folder runs, since a file has that name. Name a folder with --out."
                ) from None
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
        raise SettingsError(f"{folder} is in use by another run. Wait for it to end, or name another --out.") from None
    except OSError as error:
        raise SettingsError(f"Cannot write to {folder}: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()
