"""Scores new rows with a run's model: a whole table, a table in pieces, or a stream."""

import csv
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from .datasets.arrivals import sift
from .datasets.dataset import Dataset, blocks_like, load_like
from .datasets.errors import counted, listed
from .datasets.lines import LineParser, Row, RowReader, as_written, batches
from .datasets.reading.sources import Source, has_several_files, source_name
from .datasets.reading.typed import with_index_as_time
from .datasets.streams import Indices, Mask, Streams, devices_of
from .datasets.threads import mapped
from .errors import LOG, DataError, SettingsError, require, suggest
from .models.answers import COLUMNS, Scoreboard, answers
from .models.calibration import InService, in_service, owned_by
from .models.forecasts import last_rows, latest_of_each
from .models.model import Model
from .models.monitor import Judged, Monitor, OutOfOrderError
from .models.remarks import Remarks
from .store.folder import as_text, refuse_unwritable, replacing
from .store.model_files import HoldsModel, model_in
from .store.state_file import held, load_state, save_state
from .tasks.metrics import Metrics

_CELLS_AT_ONCE = 1 << 22
_WORK_A_SAVE = 10  # times its cost, so that saving the state takes a tenth of a busy stream's time at most
_IDLE_SECONDS = 0.2


@dataclass
class Prediction:
    """What `predict` returns."""

    rows: int = 0
    frame: pd.DataFrame | None = None
    """The predictions, unless they went to a file."""
    scores: Metrics | None = None
    """Against the table's own target, if it has one."""
    notes: list[str] = field(default_factory=list)


class _Session:
    """Takes blocks of rows one after another. A `live` one also knows the rows that are sent twice, or come late."""

    def __init__(self, service: InService, client: str | None, live: bool, state: Path | None) -> None:
        self.model, self.client, self.live, self.state = service.model, client, live, state
        tells_apart = self.model.personal or self.model.scales or service.stand_in
        self.remarks = Remarks(self.model, service.known if tells_apart else (), service.stand_in, live)
        self.monitor = Monitor(self.model)
        self.arrived = load_state(state, self.monitor) if state else {}

    def judge(self, block: Dataset, as_they_came: bool = False) -> tuple[Dataset, Judged] | None:
        """Return the rows that are answered, if any are, and the answers.

        A device's rows go by time, and it has one forecast, from its last row. If they go `as_they_came`, each has one.
        """
        block, blueprint = owned_by(self.client, block), self.model.blueprint
        if block.time_fault and blueprint.needs_order:
            raise DataError(f"{block.time_fault.rstrip('.')}. This model needs each device's rows in time order.")
        if blueprint.lacks_its_time(block):
            named = listed(blueprint.table.clock.columns, 6)
            raise DataError(f"This model needs each row's time. Give it as the training table did, in {named}.")
        block, order, late = self._without_repeats(block, as_they_came) if self.live else (block, None, None)
        if not len(block.y):
            return None
        origins = last_rows(block, blueprint.by_file) if blueprint.lags and not as_they_came else None
        judged = self.monitor.judge(block, order, late, origins)
        self.remarks.add(block)
        return block if origins is None else block.take(origins), judged

    def _without_repeats(self, block: Dataset, as_they_came: bool) -> tuple[Dataset, Indices | None, Mask | None]:
        """Return the rows that are new, the order in which to take them, and which of them are late."""
        if block.moments is None:
            self.remarks.note(
                "The rows have no time, so repeated and late rows cannot be recognised. Each counts as new."
            )
            return block, None, None
        blueprint = self.model.blueprint
        device, names = devices_of(block, blueprint.by_file)
        order = np.arange(len(device)) if as_they_came else Streams.of(device, block.moments).order
        owners, values = [names[each] for each in device.tolist()], blueprint.encoder.compact(block.features)
        repeats, late = sift(self.arrived, owners, block.moments, values, order)
        self.remarks.repeats += int(repeats.sum())
        self.remarks.late += int(late.sum())
        if repeats.any():
            block, late = block.take(~repeats), late[~repeats]
        by_time = blueprint.needs_order and not as_they_came
        return block, Streams.of(device[~repeats], block.moments if by_time else None).order, late

    def save(self) -> None:
        if self.state:
            save_state(self.state, self.monitor, self.arrived)


def _refuse_to_lose(out: Path, *inputs: Any) -> None:
    require(not out.is_dir(), f"{out} is a folder. --out names a file.")
    is_input = any(isinstance(each, str | Path) and Path(each).resolve() == out.resolve() for each in inputs)
    header = _header_of(out)
    holds_other_data = header is not None and (header[:1] != ["prediction"] or not set(header) <= set(COLUMNS))
    if is_input or holds_other_data:
        raise SettingsError(f"{out} exists and holds something other than predictions. Name another --out.")
    refuse_unwritable(out)


def _header_of(path: Path) -> list[str] | None:
    if not path.exists() or not path.stat().st_size:
        return None
    with path.open("rb") as file:
        return next(csv.reader([file.readline(200).decode(errors="replace").replace("\0", "")]), [])


def _as_csv(table: Any) -> Any:
    pyarrow.csv.write_csv(table, text := pa.BufferOutputStream(), pyarrow.csv.WriteOptions(include_header=False))
    return text.getvalue()


def _in_pieces(blocks: Iterable[Dataset], model: Model) -> Iterator[Dataset]:
    """Cut blocks, so that many classes or long raw windows take bounded memory."""
    at_once = max(1, _CELLS_AT_ONCE // max(model.blueprint.widths[-1], model.blueprint.fresh_memory().size))
    for block in blocks:
        if len(block.y) <= at_once:
            yield block
            continue
        for top in range(0, len(block.y), at_once):
            yield replace(block.take(slice(top, top + at_once)), new_labels={} if top else block.new_labels)


def predict(
    run: str | Path | HoldsModel,
    table: Source,
    out: str | Path | None = None,
    *,
    decimal: str | None = None,
    client: str | None = None,
    calibrate: "Source | None" = None,
    state: str | Path | None = None,
    false_alarm_rate: float | None = None,
) -> Prediction:
    """Predict each row of a file, a folder or a DataFrame, whose columns match the run's by name.

    A forecaster gives a line for each step from each device's last row.

    Args:
        run: A finished run's folder, its `Results`, or a fitted model.
        table: The rows to score.
        out: A CSV file that gets the predictions as they are made. Without it, they come back as `frame`.
        decimal: The table's decimal mark, where it is not the run's.
        client: The device that all rows are from, where the table does not say.
        calibrate: A table with a stretch of each new device's normal rows, from which to take its own scale.
        state: A file that carries each device's history and alarms on from the last call, and to the next.
        false_alarm_rate: The share of normal rows that may be above a detector's threshold, in place of the run's.
    """
    service = in_service(model_in(run), client, calibrate, false_alarm_rate, decimal)
    model, known, path = service.model, service.known, None if out is None else Path(out)
    if client is not None and known and state is None:  # a state needs a name for a new device, too
        require(client in known, f"The run has no client {client!r}. {suggest(client, known)}")
    if path:
        _refuse_to_lose(path, table, calibrate, state)
    if state is None:
        try:
            blocks = _in_pieces(blocks_like(model.blueprint.table, table, decimal=decimal), model)
            return _predict(_Session(service, client, live=False, state=None), blocks, table, path)
        except OutOfOrderError:  # history needs the rows sorted, and so all at hand
            pass
    with ExitStack() as stack:
        if state:
            stack.enter_context(held(Path(state)))
        schema = model.blueprint.table
        whole = as_written(schema, table, decimal) if state else load_like(schema, table, decimal=decimal)
        session = _Session(service, client, live=state is not None, state=Path(state) if state else None)
        result = _predict(session, [whole], table, path)
        session.save()  # last, so that a call which is killed can simply be made again
        return result


def _predict(session: _Session, blocks: Iterable[Dataset], table: Source, out: Path | None) -> Prediction:
    model, result, board = session.model, Prediction(), Scoreboard(session.model.blueprint.task)
    in_folder = has_several_files(table)
    row_by_row = model.blueprint.lags is None

    def answered_blocks() -> Iterator[tuple[Dataset, Judged]]:
        answered: Iterable[tuple[Dataset, Judged]] = filter(None, map(session.judge, blocks))
        for block, judged in answered if row_by_row else latest_of_each(answered, model.blueprint.by_file):
            result.rows += judged.predicted.size
            session.remarks.count_statuses(judged.status)
            if row_by_row:
                board.add(block, judged)
            yield block, judged

    def as_csv(judged: tuple[Dataset, Judged]) -> tuple[str, list[str], Any]:
        columns = answers(model, *judged, as_text, in_folder)
        return judged[0].files[0], columns.column_names, _as_csv(columns)

    if out is None:
        parts = [answers(model, *each, str, in_folder) for each in answered_blocks()]
        frame = pa.concat_tables(parts, promote_options="permissive").to_pandas() if parts else _no_answers()
        if row_by_row and isinstance(table, pd.DataFrame) and len(frame) == len(table) - session.remarks.repeats:
            frame = frame.set_axis(table.index[frame["row"] - 1] if session.remarks.repeats else table.index)
        result.frame = frame
    else:
        _write(mapped(as_csv, answered_blocks()), out)
    if not result.rows and not session.remarks.repeats:
        raise DataError(f"{source_name(table)} has no rows of readings.")
    result.scores, result.notes = board.scores(), list(session.remarks)
    return result


def _no_answers() -> pd.DataFrame:
    return pd.DataFrame(columns=COLUMNS).astype({"row": int})


def _write(parts: Iterator[tuple[str, list[str], Any]], out: Path) -> None:
    """With no rows, a file that is there stays: it may hold the answers from when they were first sent."""
    if (first := next(parts, None)) is None:
        if not out.exists():
            out.write_text(",".join(COLUMNS) + "\n")
        return
    with replacing(out) as file:
        file.write(",".join(first[1]).encode() + b"\n")
        for source, header, text in chain([first], parts):
            if header != first[1]:
                raise DataError(
                    f"{source} and the files before it do not all have the time and the client's column. "
                    "Score them separately."
                )
            file.write(text)


class Stream:
    """Scores rows as they come, and gives what `predict` gives for the whole log.

    It takes the arguments of `predict`. With a `state`, use it in a `with` block, or `close` it: it holds the file
    until then, and saves as it goes.
    """

    def __init__(
        self,
        run: str | Path | HoldsModel,
        *,
        decimal: str | None = None,
        client: str | None = None,
        calibrate: "Source | None" = None,
        state: str | Path | None = None,
        false_alarm_rate: float | None = None,
    ) -> None:
        service = in_service(model_in(run), client, calibrate, false_alarm_rate, decimal)
        self._reader, self._rows = RowReader(service.model.blueprint.table, decimal), 0
        self._unsaved, self._save_due = False, 0.0
        with ExitStack() as stack:
            if state:
                stack.enter_context(held(Path(state)))
            self._session = _Session(service, client, live=True, state=Path(state) if state else None)
            self._holding = stack.pop_all()

    def predict(self, row: Row) -> dict[str, Any] | None:
        """Return the answer to a row of cells by their columns' names, or None if it was sent before."""
        is_wide = self._session.model.blueprint.table.reading.client_per_column
        require(not is_wide, "Each row of this model's table holds several devices' readings, so use predict_many.")
        require(not self._session.model.blueprint.lags, "A forecast has a line for each step, so use predict_many.")
        self._rows += 1
        found = list(self._reader.read([row], [self._rows]))
        if isinstance(found[0], tuple):
            raise DataError(f"Row {self._rows}: {found[0][1]}")
        tables = list(self._answers(found, str))
        self._save_if_due()
        return dict(tables[0].to_pylist()[0]) if tables else None

    def predict_many(self, rows: Sequence[Row] | pd.DataFrame) -> pd.DataFrame:
        """Do the same for many rows, which is far quicker. One that cannot be read is left out, with a warning."""
        records = self._records_of(rows) if isinstance(rows, pd.DataFrame) else rows
        numbers, self._rows = range(self._rows + 1, self._rows + 1 + len(records)), self._rows + len(records)
        tables = list(self._answers(self._reader.read(records, numbers), str))
        self._save_if_due()
        return pa.concat_tables(tables, promote_options="permissive").to_pandas() if tables else _no_answers()

    @property
    def notes(self) -> list[str]:
        """What is worth saying about the rows so far."""
        return list(self._session.remarks)

    def close(self) -> None:
        """Save the state, and let go of its file."""
        with self._holding:
            self._save_due = 0.0
            self._save_if_due()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _records_of(self, frame: pd.DataFrame) -> Sequence[Row]:
        """As in `predict`, a `DatetimeIndex` gives the time."""
        time_columns = self._session.model.blueprint.table.clock.columns
        if len(time_columns) == 1 and isinstance(frame.index, pd.DatetimeIndex):
            frame = with_index_as_time(frame.rename_axis(time_columns[0]))
        return list(frame.to_dict("records"))

    def _answers(self, found: Iterable[Dataset | tuple[int, str]], text: Callable[[Any], Any]) -> Iterator[Any]:
        """If this is interrupted, the state stays as it was last saved, since it may be half changed."""
        session, remarks, unsaved, self._unsaved = self._session, self._session.remarks, self._unsaved, False
        for block in found:
            if isinstance(block, tuple):
                LOG.warning("Left out row %s: %s", *block)
                continue
            late, devices, notes = remarks.late, len(remarks.new_devices), len(remarks.notes)
            judged, unsaved = session.judge(block, as_they_came=True), True
            if remarks.late > late:
                LOG.warning("Up to row %s, %s came late.", block.rows[-1], counted(remarks.late, "row"))
            for remark in (*list(remarks.notes)[notes:], *remarks.about_devices(list(remarks.new_devices)[devices:])):
                LOG.warning("%s", remark)
            if judged:
                remarks.count_statuses(judged[1].status)
                yield answers(session.model, *judged, text, in_folder=False)
        self._unsaved = unsaved

    def _save_if_due(self) -> None:
        if self._unsaved and (began := time.monotonic()) >= self._save_due:
            self._session.save()
            self._unsaved, self._save_due = False, began + _WORK_A_SAVE * (time.monotonic() - began)

    def follow(self, source: IO[Any], out: str | Path | None = None) -> None:
        """Answer each line of CSV or JSON Lines as it comes, in CSV, until `source` ends.

        The answers go to standard output, or to the file `out`. With a state they are added to it.
        """
        parser, state, header = LineParser(self._session.model.blueprint.table), self._session.state, None
        with ExitStack() as stack:
            file: IO[bytes] = sys.stdout.buffer
            if out is not None:
                _refuse_to_lose(path := Path(out), state)
                header = _header_of(path) if state else None
                file = stack.enter_context(path.open("ab" if state else "wb"))
            for lines in batches(source.fileno(), _IDLE_SECONDS):
                for table in self._answers(self._reader.read(*self._parsed(parser, lines)), as_text):
                    if header is None:
                        file.write(",".join(header := table.column_names).encode() + b"\n")
                    cells = [table[name] if name in table.column_names else pa.nulls(len(table)) for name in header]
                    file.write(_as_csv(pa.table(cells, header)))
                    file.flush()
                self._save_if_due()  # after the answers, so that a kill loses none
        for remark in self._session.remarks.about_rows():
            LOG.warning("%s", remark)

    def _parsed(self, parser: LineParser, lines: list[bytes]) -> tuple[list[Row], list[int]]:
        rows, numbers = [], []
        for line in lines:
            self._rows += 1
            try:
                row = parser.parse(line)
            except DataError:
                raise
            except ValueError as error:
                LOG.warning("Left out row %s: %s.", self._rows, error)
                continue
            if row is not None:
                rows.append(row)
                numbers.append(self._rows)
        return rows, numbers
