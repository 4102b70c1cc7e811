"""Reads text files in blocks. chardet names the encoding, and Arrow parses the cells."""

import codecs
import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ..errors import MOST_BYTES, MOST_COLUMNS, DataError, refuse_above
from ..threads import mapped
from .blocks import UNNAMED, Block, FileRules, Opener
from .cells import name_key
from .dialect import Dialect, find_dialect
from .header import HEAD_ROWS, Row, tidy
from .numbers import PLAIN_NUMBER
from .records import read_json
from .spelling import numbers_among, proven_mark

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252")
_PLAIN_TEXT = bytes(range(32, 127)) + b"\t\n\r"
_SAMPLE_BYTES = 1 << 18
_BLOCK_BYTES = 1 << 22
_LONGEST_CELL = 1 << 17
_FIRST_ROWS = 5
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,14}")


def read_text(opener: Opener, source: str, rules: FileRules) -> Iterator[Block]:
    sample, length = _scan(opener, source, rules)
    encoding = _encoding_of(sample, source)
    with opener() as file, io.TextIOWrapper(file, encoding.replace("utf-8", "utf-8-sig")) as text:
        lines = iter(lambda: text.readline(_BLOCK_BYTES), "")
        head = _head(lines)
        if not (opening := "".join(head).lstrip()):
            raise DataError(f"{source} is empty.")
        if re.match(r'\[\s*\{|\{\s*"', opening) or source.lower().endswith((".json", ".jsonl", ".ndjson")):
            yield from read_json(head, lines, source)
            return
    dialect = find_dialect(head, source, rules)
    rules.check_size(length - dialect.skip - HEAD_ROWS, len(dialect.names), source)
    parser = _Parser(source, dialect, _plain_types(dialect.rows(head), dialect.names, rules), sample.isascii())
    with opener() as file:
        stream = (
            file if encoding == "utf-8" else pa.transcoding_input_stream(pa.PythonFile(file, "r"), encoding, "utf-8")
        )
        head_bytes = 4 * sum(map(len, head[: dialect.skip + _FIRST_ROWS]))  # a character takes four at most
        parsed = mapped(parser.parse, _pieces(stream, dialect.skip, head_bytes))
        yield from mapped(lambda numbered: tidy(*numbered), parser.numbered(parsed))


def _encoding_of(sample: bytes, source: str) -> str:
    if not sample.translate(None, delete=_PLAIN_TEXT):  # most files, which then need not load chardet
        return "utf-8"
    import chardet

    found = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=_ENCODINGS)["encoding"]
    if found is None:
        raise DataError(f"{source} is not text in an encoding that can be recognised. Save it as UTF-8.")
    return codecs.lookup(found).name.replace("utf-8-sig", "utf-8")


def _scan(opener: Opener, source: str, rules: FileRules) -> tuple[bytes, int]:
    """Refuse too large a file. Return its first stretch that is not plain ASCII, and its number of lines."""
    sample, lines, size = b"", 0, 0
    with opener() as file:
        while stretch := file.read(_SAMPLE_BYTES):
            if not sample or (not stretch.isascii() and sample.isascii()):
                sample = stretch = stretch + file.read(_SAMPLE_BYTES)  # so that its first character is whole
            if rules.limited:
                lines, size = lines + int(np.count_nonzero(np.frombuffer(stretch, np.uint8) == 10)), size + len(stretch)
                rules.check_size(lines - HEAD_ROWS, 1, source)
                refuse_above(size, MOST_BYTES, "bytes", source)
    return sample, lines


def _head(lines: Iterator[str]) -> list[str]:
    """Return the first lines, reaching well past any comments and declarations."""
    head = []
    for line in islice(lines, 4 * MOST_COLUMNS):
        head.append(line)
        if line.strip()[:1] not in "#%@":
            break
    return [*head, *islice(lines, 2 * HEAD_ROWS)]


def _plain_types(rows: Sequence[Row], names: list[str], rules: FileRules) -> dict[str, Any]:
    """Return the columns whose first rows are numbers that can be read in only one way."""
    types = {}
    for name, column in zip(names, zip(*(row for row in rows if len(row) == len(names)), strict=True), strict=False):
        if not (cells := set(column) - {""}):
            continue
        if all(map(_WHOLE.fullmatch, cells)):
            types[name] = pa.int64()
        elif (
            len(cells) > HEAD_ROWS / 4 and all(map(PLAIN_NUMBER.fullmatch, cells)) and name_key(name) not in rules.spelt
        ):
            types[name] = pa.float64() if any(proven_mark(numbers_among([cell])) for cell in cells) else pa.string()
    return types


@dataclass(frozen=True)
class _Piece:
    text: bytes | memoryview
    skip: int
    first: bool
    last: bool


def _pieces(stream: Any, skip: int, head_bytes: int) -> Iterator[_Piece]:
    """Cut the text after whole rows, so that pieces can be parsed side by side."""
    text, first = stream.read(max(head_bytes, _BLOCK_BYTES // 16)), True
    while more := stream.read(_BLOCK_BYTES):
        if cut := _end_of_rows(text):
            yield _Piece(memoryview(text)[:cut], skip, first, last=False)
            skip, first = 0, False
        text = text[cut:] + more
    yield _Piece(text + b"\n\n", skip, first, last=True)  # Arrow refuses a piece with no rows


def _end_of_rows(text: bytes) -> int:
    newline = b"\n" if b"\n" in text else b"\r"
    cut = last = text.rfind(newline, 0, -1) + 1
    quotes = text.count(b'"', 0, cut) if b'"' in text else 0
    while quotes % 2 and cut > max(0, last - _LONGEST_CELL):  # the line ends inside a quoted cell
        earlier = text.rfind(newline, 0, cut - 1) + 1
        quotes, cut = quotes - text.count(b'"', earlier, cut), earlier
    return last if quotes % 2 else cut  # an odd quote so far back is an inch mark


def _single_spaced(text: bytes) -> bytes:
    cells = pc.replace_substring_regex(pa.array([b"\n" + text]), "  +", " ")
    for end in ("\n", "\r"):
        cells = pc.replace_substring(pc.replace_substring(cells, f" {end}", end), f"{end} ", end)
    return bytes(cells[0].as_py()[1:])


@dataclass(frozen=True)
class _Parser:
    source: str
    dialect: Dialect
    plain_types: dict[str, Any]
    is_ascii: bool

    def parse(self, piece: _Piece) -> tuple[_Piece, Any, list[Any]]:
        """Return the piece's cells, and its rows that have too few or too many."""
        # The first piece stays text, because it shows how the file spells things.
        if not piece.first:
            with suppress(pa.ArrowInvalid):
                return piece, *self._parse(piece, self.plain_types)
        return piece, *self._parse(piece, {})

    def _parse(self, piece: _Piece, types: dict[str, Any]) -> tuple[Any, list[Any]]:
        dialect, ragged = self.dialect, []

        def set_aside(row: Any) -> str:
            ragged.append(row)
            return "skip"

        text = _single_spaced(bytes(piece.text)) if dialect.separator == " " else piece.text
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(text) + 1, skip_rows=piece.skip, column_names=dialect.names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.separator,
                quote_char=dialect.quote or False,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(dialect.names, pa.string()) | types,
                null_values=["", *dialect.unset],
                check_utf8=not self.is_ascii,
                strings_can_be_null=bool(dialect.unset),
            ),
        )
        columns = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
        cells = pa.RecordBatch.from_arrays(columns, dialect.names)
        if not (fitted := self._fitted(ragged, cells)):
            return cells, ragged
        lines = io.StringIO()
        csv.writer(lines, delimiter=dialect.separator, lineterminator="\n").writerows(fitted.values())
        numbers = np.arange(1, len(cells) + len(ragged) + 1) + piece.skip
        numbers = np.append(np.delete(numbers, [row.number - piece.skip - 1 for row in ragged]), list(fitted))
        more = self._parse(replace(piece, text=lines.getvalue().encode(), skip=0), types)[0]
        both = pa.Table.from_batches([cells, more]).take(np.argsort(numbers)).combine_chunks().to_batches()[0]
        return both, [row for row in ragged if row.number not in fitted]

    def _fitted(self, ragged: list[Any], cells: Any) -> dict[int, list[str]]:
        """Return, by number, the rows that differ from the table only by separators at their end."""
        names, fitted = self.dialect.names, {}
        if not ragged or self.dialect.quote != '"':
            return {}
        named = max((index for index, name in enumerate(names, 1) if not name.startswith(UNNAMED)), default=len(names))
        filled = pc.sum(pc.not_equal(cells[-1].cast(pa.string()), "")).as_py() or 0
        for row in ragged:
            own = next(csv.reader([row.text], delimiter=self.dialect.separator), [])
            fits = len(own) >= named and not "".join(own[len(names) :]).strip() and not row.text.count('"') % 2
            # A decimal comma also adds a cell, and pushes the last one into a column that is mostly empty.
            if fits and (2 * filled > len(cells) or not "".join(own[len(names) - 1 :]).strip()):
                fitted[row.number] = [*own, *[""] * len(names)][: len(names)]
        return fitted

    def numbered(self, parsed: Iterator[tuple[_Piece, Any, list[Any]]]) -> Iterator[tuple[Block, bool, bool]]:
        """Yield each block, and whether it is the first and the last."""
        done = 0
        for piece, cells, ragged in parsed:
            count, notes = piece.skip + cells.num_rows + len(ragged), list(self.dialect.notes if piece.first else [])
            for row in ragged:
                text, place = row.text.strip(f"{self.dialect.separator},; \t"), f"row {done + row.number}"
                if text.startswith('"') and text.count('"') % 2:
                    raise DataError(f"{self.source}, {place}: a quote is opened and never closed: {text[:40]!r}")
                if text and row.actual_columns > 1 and not text.startswith(self.dialect.comment):
                    raise DataError(
                        f"{self.source}, {place}: {row.actual_columns} cells, where the table has "
                        f"{row.expected_columns} columns: {row.text[:80]!r}"
                    )
                if text:
                    notes.append(f"{self.source}: left out {place}, which holds only {text[:40]!r}.")
            rows = np.arange(done + piece.skip + 1, done + count + 1)
            rows = np.delete(rows, [row.number - piece.skip - 1 for row in ragged]) if ragged else rows
            yield Block(self.source, cells, rows, notes), piece.first, piece.last
            done += count
