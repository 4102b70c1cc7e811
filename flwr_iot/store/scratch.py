"""A folder for a run whose files are read back and thrown away, as in a study or `fit`."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

_open_folders: set[Path] = set()


@contextmanager
def scratch_folder(parent: str | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=parent) as name:
        _open_folders.add(folder := Path(name))
        try:
            yield folder
        finally:
            _open_folders.remove(folder)


def make_durable(file: IO[Any]) -> None:
    """Wait until a file is on the disk, unless it is scratch. On a busy disk, that can be half of a small run."""
    if _open_folders.isdisjoint(Path(file.name).parents):
        os.fsync(file.fileno())
