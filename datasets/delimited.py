"""Reads delimited text in blocks, every cell as a string."""

import csv
import io
import tempfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

import charset_normalizer
import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.csv

from .errors import MOST_BYTES, MOST_ROWS, DataError, refuse_above
from .header import HEAD_ROWS, Block, column_names, find_header, tidy

Opener = Callable[[], IO[bytes]]

_SAMPLE_BYTES = 1 << 18
_BLOCK_BYTES = 1 << 22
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
    blocks = _blocks(opener, source, names, ends[top], encoding, delimiter)
    block, first = next(blocks, None), True
    while block is not None:
        following = next(blocks, None)
        yield tidy(block, first, following is None)
        block, first = following, False


def _fit_to_rows(header: list[str], rows: tuple[list[str], ...]) -> list[str]:
    """Allow for a trailing separator on the header alone, or on the rows alone."""
    width = int(np.median([len(row) for row in rows if len(row) > 1] or [len(header)]))
    named = max(index for index, name in enumerate(header, 1) if name.strip())
    if width < named or any(cell.strip() for row in rows for cell in row[len(header) :]):
        return header
    return (header + [""] * width)[:width]


def _blocks(opener: Opener, source: str, names: list[str], skip: int, encoding: str, delimiter: str) -> Iterator[Block]:
    skipped: list[int] = []
    notes: list[str] = []
    ragged: list[Any] = []

    def on_ragged(row: Any) -> str:
        text = row.text.strip(f"{delimiter} \t")
        if row.actual_columns == 1 or not text or text.startswith("#"):
            skipped.append(row.number)
            if text:
                notes.append(f"{source}: left out row {row.number}, which holds only {text[:40]!r}.")
            return "skip"
        ragged.append(row)
        return "error"

    with opener() as file:
        try:
            batches = pyarrow.csv.open_csv(
                file,
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=_BLOCK_BYTES, skip_rows=skip, column_names=names, encoding=encoding
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=delimiter,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=on_ragged,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
            done = skip
            for batch in batches:
                # The reader runs ahead, so `skipped` may hold rows that lie beyond this batch.
                rows = np.arange(done + 1, done + 1 + batch.num_rows + len(skipped))
                rows = (np.setdiff1d(rows, skipped) if skipped else rows)[: batch.num_rows]
                done = int(rows[-1]) if len(rows) else done
                skipped[:] = [row for row in skipped if row > done]
                yield Block(source, batch, rows, [notes.pop(0) for _ in list(notes)])
        except pa.ArrowInvalid as error:
            if ragged:
                row = ragged[0]
                raise DataError(
                    f"{source}, row {row.number}: {row.actual_columns} cells, where the header has "
                    f"{row.expected_columns}: {row.text[:80]!r}"
                ) from None
            if "Empty CSV" not in str(error) and "Could not skip" not in str(error):
                raise
