"""Reads delimited text in blocks. Decoding and dialect are left to charset-normalizer and DuckDB."""

import csv
import io
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

import charset_normalizer
import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.csv

from ..errors import MOST_BYTES, MOST_ROWS, DataError, refuse_above
from ..threads import mapped
from .cells import decimal_evidence
from .header import HEAD_ROWS, Block, column_names, find_header, tidy

Opener = Callable[[], IO[bytes]]

_SAMPLE_BYTES = 1 << 18
_BLOCK_BYTES = 1 << 22
_LONGEST_CELL = 1 << 17
_WHOLE, _PLAIN = re.compile(r"0|-?[1-9][0-9]{0,14}"), re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")
# Offered every code page, charset-normalizer takes a lone degree sign in a table of digits for an exotic one.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def _telling_sample(opener: Opener, source: str, limited: bool) -> bytes:
    """Return the first stretch of the file that is not plain ASCII, having checked the file's size."""
    sample, lines, size = b"", 0, 0
    with opener() as file:
        while stretch := file.read(_SAMPLE_BYTES) + file.readline(_SAMPLE_BYTES):
            if not sample or (sample.isascii() and not stretch.isascii()):
                sample = stretch + file.read(-len(stretch) % 4 if b"\0" in stretch else 0)
            if limited:
                lines, size = lines + int(np.count_nonzero(np.frombuffer(stretch, np.uint8) == 10)), size + len(stretch)
                refuse_above(lines, MOST_ROWS + HEAD_ROWS, "lines", source)
                refuse_above(size, MOST_BYTES, "bytes", source)
    return sample


def _delimiter(lines: list[str]) -> str:
    with tempfile.TemporaryDirectory(prefix="flwr-iot-") as folder, duckdb.connect(config={"threads": 1}) as database:
        sample = Path(folder, "sample.csv")
        sample.write_text("".join(lines), encoding="utf-8")
        query = "SELECT Delimiter FROM sniff_csv(?, all_varchar = true, ignore_errors = true, quote = '\"')"
        return str(database.execute(query, [str(sample)]).fetchall()[0][0])


def read_delimited(opener: Opener, source: str, limited: bool) -> Iterator[Block]:
    match = charset_normalizer.from_bytes(_telling_sample(opener, source, limited), cp_isolation=_ENCODINGS).best()
    if match is None:
        raise DataError(f"{source} is not text in an encoding that can be recognised. Save it as UTF-8.")
    encoding = "utf-8" if match.encoding in ("ascii", "utf_8") else match.encoding
    with io.TextIOWrapper(opener(), encoding.replace("utf-8", "utf-8-sig")) as text:
        lines = list(islice(iter(lambda: text.readline(_BLOCK_BYTES), ""), 2 * HEAD_ROWS))
    if not any(line.strip() for line in lines):
        raise DataError(f"{source} is empty.")
    delimiter = _delimiter([line for line in lines if line.strip()])
    reader = csv.reader(lines, delimiter=delimiter)
    head, ends = zip(*((row, reader.line_num) for row in islice(reader, HEAD_ROWS)), strict=True)
    top = find_header(head, source)
    names = column_names(_fit_to_rows(head[top], head[top + 1 :]), source)
    parser = _Parser(source, names, delimiter, _plain_types(head[top + 1 :], names))
    with opener() as file:
        stream = (
            file if encoding == "utf-8" else pa.transcoding_input_stream(pa.PythonFile(file, "r"), encoding, "utf-8")
        )
        parsed = mapped(parser.parse, _pieces(stream, ends[top]))
        yield from mapped(lambda numbered: tidy(*numbered), parser.numbered(parsed))


def _fit_to_rows(header: list[str], rows: tuple[list[str], ...]) -> list[str]:
    """Allow for a trailing separator on the header alone, or on the rows alone."""
    width = int(np.median([len(row) for row in rows if len(row) > 1] or [len(header)]))
    named = max(index for index, name in enumerate(header, 1) if name.strip())
    if width < named or any(cell.strip() for row in rows for cell in row[len(header) :]):
        return header
    return (header + [""] * width)[:width]


def _plain_types(rows: tuple[list[str], ...], names: list[str]) -> dict[str, Any]:
    """Return the columns whose first rows are numbers that can be read in only one way."""
    types = {}
    for index, name in enumerate(names):
        cells = [row[index] for row in rows if len(row) == len(names) and row[index]]
        if cells and all(_WHOLE.fullmatch(cell) for cell in cells):
            types[name] = pa.int64()
        elif len(set(cells)) > HEAD_ROWS / 4 and all(map(_PLAIN.fullmatch, cells)) and decimal_evidence(cells) == ".":
            types[name] = pa.float64()
    return types


@dataclass(frozen=True)
class _Piece:
    text: bytes
    skip: int
    """The lines up to the header, in the first piece."""
    last: bool


def _pieces(stream: Any, skip: int) -> Iterator[_Piece]:
    """Cut the text after whole rows, so that pieces can be parsed side by side."""
    text = stream.read(_BLOCK_BYTES)
    while more := stream.read(_BLOCK_BYTES):
        if cut := _end_of_rows(text):
            yield _Piece(text[:cut], skip, last=False)
            skip = 0
        text = text[cut:] + more
    yield _Piece(text, skip, last=True)


def _end_of_rows(text: bytes) -> int:
    newline = b"\n" if b"\n" in text else b"\r"
    cut = last = text.rfind(newline, 0, -1) + 1
    quotes = text.count(b'"', 0, cut) if b'"' in text else 0
    while quotes % 2 and cut > max(0, last - _LONGEST_CELL):  # the line ends inside a quoted cell
        earlier = text.rfind(newline, 0, cut - 1) + 1
        quotes, cut = quotes - text.count(b'"', earlier, cut), earlier
    return last if quotes % 2 else cut  # an odd quote so far back is an inch mark


@dataclass(frozen=True)
class _Parser:
    source: str
    names: list[str]
    delimiter: str
    plain_types: dict[str, Any]

    def parse(self, piece: _Piece) -> tuple[_Piece, Any, list[Any]]:
        """Return the piece's cells, and its rows that have too few or too many."""
        # The first piece stays text, because it shows how the file spells things.
        if not piece.skip:
            with suppress(pa.ArrowInvalid):
                return piece, *self._parse(piece, self.plain_types)
        return piece, *self._parse(piece, {})

    def _parse(self, piece: _Piece, types: dict[str, Any]) -> tuple[Any, list[Any]]:
        ragged: list[Any] = []

        def set_aside(row: Any) -> str:
            ragged.append(row)
            return "skip"

        # Arrow refuses a piece with no rows, so each gets an empty one.
        text = piece.text + b"\n\n" if piece.last else piece.text
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(text) + 1, skip_rows=piece.skip, column_names=self.names
            ),
            pyarrow.csv.ParseOptions(delimiter=self.delimiter, ignore_empty_lines=False, invalid_row_handler=set_aside),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(self.names, pa.string()) | types, null_values=[""]),
        )
        columns = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
        return pa.RecordBatch.from_arrays(columns, self.names), ragged

    def numbered(self, parsed: Iterator[tuple[_Piece, Any, list[Any]]]) -> Iterator[tuple[Block, bool, bool]]:
        """Yield each block, and whether it is the first and the last."""
        done = 0
        for piece, cells, ragged in parsed:
            count, notes = piece.skip + cells.num_rows + len(ragged), []
            for row in ragged:
                text, place = row.text.strip(f"{self.delimiter} \t"), f"row {done + row.number}"
                if text and row.actual_columns > 1 and not text.startswith("#"):
                    raise DataError(
                        f"{self.source}, {place}: {row.actual_columns} cells, where the header has "
                        f"{row.expected_columns}: {row.text[:80]!r}"
                    )
                if text:
                    notes.append(f"{self.source}: left out {place}, which holds only {text[:40]!r}.")
            rows = np.arange(done + piece.skip + 1, done + count + 1)
            rows = np.delete(rows, [row.number - piece.skip - 1 for row in ragged]) if ragged else rows
            yield Block(self.source, cells, rows, notes), piece.skip > 0, piece.last
            done += count
