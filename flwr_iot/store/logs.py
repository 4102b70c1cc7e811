"""A CSV file that grows by a round at a time, gains columns when it must, and can be cut back to a checkpoint."""

import csv
import io
import re
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ..errors import SettingsError
from .folder import csv_bytes, write_files
from .scratch import make_durable

Mark = list[int]
"""The size and the checksum of the rows. Empty cells at their ends do not count, so a new column changes neither."""

_PADDING = re.compile(rb",+$", re.MULTILINE)


def _unpadded(rows: bytes) -> bytes:
    return _PADDING.sub(b"", rows) if b",\n" in rows else rows


def mark_of(content: bytes) -> Mark:
    rows = _unpadded(content.partition(b"\n")[2])
    return [len(rows), zlib.crc32(rows)]


def log_was_changed(path: Path) -> SettingsError:
    return SettingsError(f"{path} was changed or damaged after the checkpoint was written, so the run cannot go on.")


class CsvLog:
    def __init__(self, path: Path) -> None:
        self.path, self.columns, self._mark = path, list[str](), [0, 0]

    def append(self, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Add rows whose cells are safe for a spreadsheet already."""
        if new := [name for name in columns if name not in self.columns]:
            self._rewrite([*self.columns, *new], self._rows())
        if list(columns) != self.columns:
            rows = (list(map(dict(zip(columns, row, strict=True)).get, self.columns)) for row in rows)
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(rows)
        with self.path.open("ab") as file:
            file.write(content := text.getvalue().encode())
        content = _unpadded(content)
        self._mark = [self._mark[0] + len(content), zlib.crc32(content, self._mark[1])]

    def mark(self) -> Mark:
        with self.path.open("ab") as file:
            make_durable(file)
        return self._mark

    def content(self) -> bytes:
        return self.path.read_bytes() if self.path.exists() else b""

    def _rows(self) -> bytes:
        return _unpadded(self.content().partition(b"\n")[2])[: self._mark[0]]

    def check(self, mark: Mark) -> None:
        self._mark = mark
        if [len(rows := self._rows()), zlib.crc32(rows)] != mark:
            raise log_was_changed(self.path)

    def cut_back(self, mark: Mark) -> None:
        self._mark = mark
        header = self.content().partition(b"\n")[0].decode() if mark[0] else ""
        self._rewrite([name.removeprefix("'") for name in next(csv.reader([header]))], self._rows())

    def _rewrite(self, columns: list[str], rows: bytes) -> None:
        lines = rows.decode().split("\n")[:-1]
        padded = "".join(
            f"{line}{',' * (len(columns) - len(cells))}\n" for line, cells in zip(lines, csv.reader(lines), strict=True)
        )
        write_files(self.path.parent, {self.path.name: csv_bytes([columns] if columns else []) + padded.encode()})
        self.columns = columns
