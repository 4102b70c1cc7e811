"""Scores a new table with a run's model, a block of rows at a time."""

import csv
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from .datasets.dataset import NO_CLIENT, Dataset, blocks_like, load_like
from .datasets.encode import Categories
from .datasets.reading.sources import Source
from .datasets.streams import devices_of
from .datasets.threads import mapped
from .errors import DataError, SettingsError, require, suggest
from .models.causes import spelled
from .models.model import Model
from .models.monitor import Judged, Monitor, OutOfOrderError, calibrated
from .store.folder import as_text, refuse_unwritable, replacing
from .store.model_files import HoldsModel, model_in
from .tasks import Task
from .tasks.classify import MOST_RANKED_CELLS
from .tasks.metrics import Metrics

_COLUMNS = ("prediction", "score", "sensors", "row", "file", "time", "client")
_SCORES_AT_ONCE = 1 << 22
_MOST_NOTES, _NAMED = 20, 5


@dataclass
class Prediction:
    """What `predict` returns."""

    rows: int = 0
    frame: pd.DataFrame | None = None
    """The predictions, unless they went to a file."""
    scores: Metrics | None = None
    """Against the table's own target, if it has one."""
    notes: list[str] = field(default_factory=list)


def _refuse_to_lose(out: Path, table: Source) -> None:
    require(not out.is_dir(), f"{out} is a folder. --out names a file.")
    if out.exists():
        with out.open("rb") as file:
            header = next(csv.reader([file.readline(200).decode(errors="replace").replace("\0", "")]), [])
        ours = not out.stat().st_size or (header[:1] == ["prediction"] and set(header) <= set(_COLUMNS))
        if not ours or (isinstance(table, str | Path) and Path(table).exists() and out.samefile(table)):
            raise SettingsError(f"{out} exists and holds something other than predictions. Name another --out.")
    refuse_unwritable(out)


class _Scoreboard:
    """Holds each labelled row's target and prediction, and as many of their scores as the ranked metrics need."""

    def __init__(self, task: Task) -> None:
        self.task, self.step = task, 1
        self.rows: list[tuple[Any, Any]] = []
        self.ranked: list[tuple[Any, Any]] = []

    def add(self, block: Dataset, judged: Judged) -> None:
        # A label that the model lacks is one that it gets wrong.
        y = block.y if block.has_new_label is None else np.where(block.has_new_label, self.task.classes, block.y)
        if (known := ~np.isnan(y)).any():
            self.rows.append((y[known], judged.predicted[known]))
            self.ranked.append((y[known][:: self.step], judged.scores[known][:: self.step].copy()))
        if judged.scores.ndim > 1 and sum(scores.size for _, scores in self.ranked) > MOST_RANKED_CELLS:
            self.ranked, self.step = [(y[::2], scores[::2].copy()) for y, scores in self.ranked], 2 * self.step

    def scores(self) -> Metrics | None:
        if not self.rows:
            return None
        counted, ranked = (map(np.concatenate, zip(*each, strict=True)) for each in (self.rows, self.ranked))
        return self.task.measure(*counted) | self.task.ranked(*ranked)


class _Remarks:
    """What is worth saying about the rows, over all blocks."""

    def __init__(self, model: Model, known_devices: Iterable[str]) -> None:
        self.model, self.known_devices = model, set(known_devices)
        self.notes, self.new_devices = dict[str, None](), dict[str, None]()
        self.new_labels, self.new_words, self.words = Counter[str](), Counter[str](), Counter[str]()

    def add(self, block: Dataset) -> None:
        self.notes |= dict.fromkeys(block.notes[: _MOST_NOTES - len(self.notes)])
        self.new_labels.update(block.new_labels)
        if self.known_devices:
            device, names = devices_of(block, self.model.blueprint.by_file)
            self.new_devices |= {
                names[each]: None for each in pd.unique(device) if names[each] not in self.known_devices
            }
        for feature in self.model.blueprint.encoder.features:
            if isinstance(feature, Categories):
                words = pd.Categorical(block.features[feature.name]).dropna()
                self.words[feature.name] += len(words)
                self.new_words[feature.name] += int(np.sum(feature.codes(words) < 0))

    def __iter__(self) -> Iterator[str]:
        yield from self.notes
        if self.new_labels:
            shown = ", ".join(map(repr, list(self.new_labels)[:_NAMED]))
            yield f"The model knows no label {shown}: those {self.new_labels.total():,} rows count as wrong."
        for name, count in (+self.new_words).items():
            share = "Every word" if count == self.words[name] else f"In {count:,} rows, the word"
            yield f"{share} of {name!r} is new to the model, and sets no input."
        what = "scale" if self.model.scales else "weights"
        if NO_CLIENT in self.new_devices:
            yield f"Rows that name no device get the fleet's {what}. Say whose they are with --client."
        if names := [repr(name) for name in self.new_devices if name != NO_CLIENT]:
            who = ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else "")
            advice = " Pass a stretch of their normal rows as --calibrate." * bool(self.model.scales)
            yield f"The run never trained on {who}, so they get the fleet's {what}.{advice}"


def _columns(model: Model, block: Dataset, judged: Judged, text: Callable[[Any], Any], in_folder: bool) -> Any:
    def words(codes: Any, levels: Iterable[str]) -> Any:
        return pa.array([text(level) for level in levels], pa.string()).take(codes)

    blueprint = model.blueprint
    columns = {"prediction": words(judged.predicted, blueprint.labels) if blueprint.labels else judged.predicted}
    if (confidence := blueprint.task.confidence(judged.scores)) is not None:
        columns["score"] = confidence
    if judged.causes is not None:
        width = len(blueprint.encoder.features) + 1
        codes, kinds = pd.factorize(np.ravel_multi_index(tuple(judged.causes.T + 1), (width,) * judged.causes.shape[1]))
        columns["sensors"] = words(codes, spelled(model, np.column_stack(np.unravel_index(kinds, (width,) * 3)) - 1))
    columns["row"] = block.rows
    if in_folder:
        columns["file"] = words(block.files.codes, block.files.categories)
    if (moments := block.moments) is not None:
        whole = not block.dated or not (moments % 1).any()
        stamps = (
            np.rint(moments * (1 if whole else 1e6)).astype("datetime64[s]" if whole else "datetime64[us]")
            if block.dated
            else moments
        )
        columns["time"] = stamps
    if block.owners is not None:
        columns["client"] = words(block.owners.codes, map(str, block.owners.categories))
    return pa.table(columns)


def _in_pieces(blocks: Iterable[Dataset], model: Model, client: str | None, whole: bool) -> Iterator[Dataset]:
    at_once = max(1, _SCORES_AT_ONCE // model.blueprint.widths[-1])
    for block in blocks:
        if client is not None:
            block = replace(block, owners=pd.Categorical.from_codes(np.zeros(len(block.y), np.int8), [client]))
        if whole or len(block.y) <= at_once:
            yield block
            continue
        for top in range(0, len(block.y), at_once):
            piece = block.take(np.arange(top, min(top + at_once, len(block.y))))
            yield replace(piece, new_labels={} if top else block.new_labels)


def predict(
    run: str | Path | HoldsModel,
    table: Source,
    out: str | Path | None = None,
    *,
    decimal: str | None = None,
    client: str | None = None,
    calibrate: "Source | None" = None,
) -> Prediction:
    """Predict each row of a file, a folder or a DataFrame, whose columns match the run's by name.

    Args:
        run: A finished run's folder, its `Results`, or a fitted model.
        table: The rows to score.
        out: A CSV file that gets the predictions as they are made. Without it, they come back as `frame`.
        decimal: The table's decimal mark, where it is not the run's.
        client: The device that all rows are from, where the table does not say.
        calibrate: A table with a stretch of each new device's normal rows, from which to take its own scale.
    """
    model = model_in(run)
    schema, scales = model.blueprint.table, dict(model.scales)
    if calibrate is not None:
        require(model.blueprint.fleet_scale, "This model scales all devices alike, so there is nothing to calibrate.")
        (stretch,) = _in_pieces([load_like(schema, calibrate, decimal=decimal)], model, client, whole=True)
        scales |= calibrated(model, stretch)
    known = [*model.blueprint.devices, *scales]
    if client is not None and known:
        require(client in known, f"The run has no client {client!r}. {suggest(client, known)}")
    if out is not None:
        _refuse_to_lose(Path(out), table)

    def attempt(blocks: Iterable[Dataset], whole: bool) -> Prediction:
        pieces = _in_pieces(blocks, model, client, whole)
        return _predict(
            Monitor(model, scales), pieces, _Remarks(model, known), table, None if out is None else Path(out)
        )

    try:
        return attempt(blocks_like(schema, table, decimal=decimal), whole=False)
    except OutOfOrderError:  # history needs the rows sorted, and so all at hand
        return attempt([load_like(schema, table, decimal=decimal)], whole=True)


def _predict(
    monitor: Monitor, blocks: Iterable[Dataset], remarks: _Remarks, table: Source, out: Path | None
) -> Prediction:
    model, result, kept = monitor.model, Prediction(), []
    board, in_folder = (
        _Scoreboard(model.blueprint.task),
        not isinstance(table, pd.DataFrame) and (Path(table).is_dir() or Path(table).suffix == ".zip"),
    )

    def score(block: Dataset) -> tuple[Dataset, Judged, Any]:
        judged = monitor.judge(block)
        columns = _columns(model, block, judged, str if out is None else as_text, in_folder)
        if out is None:
            return block, judged, columns
        pyarrow.csv.write_csv(columns, text := pa.BufferOutputStream(), pyarrow.csv.WriteOptions(include_header=False))
        return block, judged, (columns.column_names, text.getvalue())

    # History goes from block to block, and a torch module cannot serve two threads at once.
    spread: Any = map if model.blueprint.module or model.blueprint.history else mapped
    with ExitStack() as stack:
        file, header = stack.enter_context(replacing(out)) if out else None, None
        for block, judged, written in spread(score, (block for block in blocks if len(block.y))):
            result.rows += len(block.y)
            board.add(block, judged)
            remarks.add(block)
            if file is None:
                kept.append(written)
                continue
            if header is None:
                file.write(",".join(header := written[0]).encode() + b"\n")
            if written[0] != header:
                raise DataError(
                    f"{block.files[0]} lacks a time or a client column that the other files have, or the reverse."
                )
            file.write(written[1])
        if not result.rows:
            raise DataError(f"{'the DataFrame' if isinstance(table, pd.DataFrame) else table} has no rows of readings.")
    if out is None:
        frame = pa.concat_tables(kept, promote_options="permissive").to_pandas()
        result.frame = (
            frame.set_axis(table.index) if isinstance(table, pd.DataFrame) and len(table) == len(frame) else frame
        )
    result.scores, result.notes = board.scores(), list(remarks)
    return result
