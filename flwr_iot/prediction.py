"""Scores a new table with a run's model, a block of rows at a time."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from . import metrics
from .datasets import DataError
from .datasets.reading.sources import Source, read_blocks
from .datasets.reading.table import Spelling, Table, source_name
from .datasets.threads import mapped
from .errors import SettingsError
from .folder import as_text, refuse_unwritable, replacing
from .model import Model

_HEADERS = (b"prediction\n", b"prediction,score\n")


@dataclass
class Prediction:
    rows: int = 0
    frame: pd.DataFrame | None = None
    """The predictions, unless they went to a file."""
    scores: metrics.Metrics | None = None
    """Against the table's own target, if it has one."""
    notes: list[str] = field(default_factory=list)


def _refuse_to_lose(out: Path, table: Source) -> None:
    if out.is_dir():
        raise SettingsError(f"{out} is a folder. --out names a file.")
    if out.exists():
        with out.open("rb") as file:
            ours = file.readline(100) in (b"", *_HEADERS)
        if not ours or (isinstance(table, str | Path) and Path(table).exists() and out.samefile(table)):
            raise SettingsError(f"{out} exists and holds something other than predictions. Name another --out.")


def _blocks(model: Model, source: Source, decimal: str | None, notes: list[str]) -> Iterator[tuple[Any, Any]]:
    """Yield each block's features, and its target or None."""
    spelling, target = Spelling(decimal), model.blueprint.target
    for block in read_blocks(source, limited=False):
        table = Table([block], block.source, spelling)
        y, new = target.read(table) if target.name in table else (None, [])
        found = [
            *table.notes,
            *(f"The model knows no label {label!r}, so such rows are not scored." for label in new[:5]),
        ]
        notes += [note for note in found if note not in notes and len(notes) < 20]
        if table.size:
            yield model.blueprint.read(table), y


def _columns(model: Model, scores: NDArray[Any], for_spreadsheet: bool) -> Any:
    target = model.blueprint.target
    if target.kind == "regression":
        return pa.table({"prediction": scores})
    labels = pa.array([as_text(label) if for_spreadsheet else label for label in target.classes])
    prediction = labels.take(metrics.decide(target.kind, scores, model.threshold))
    return pa.table(
        {
            "prediction": prediction,
            "score": scores if target.kind == "binary" else metrics.probabilities(scores).max(axis=1),
        }
    )


def predict(run: str | Path, table: Source, out: str | Path | None = None, *, decimal: str | None = None) -> Prediction:
    """Predict each row of a file, a folder or a DataFrame, whose columns match the run's by name.

    With `out`, predictions go to that CSV file as they are made. Otherwise they come back as `frame`.
    """
    model, result = Model.load(run), Prediction()
    kept, labelled = [], []

    def score(block: tuple[Any, Any]) -> tuple[Any, NDArray[Any], Any]:
        scores, text = model.scores(block[0]), pa.BufferOutputStream()
        columns = _columns(model, scores, for_spreadsheet=out is not None)
        if out is None:
            return block[1], scores, columns
        pyarrow.csv.write_csv(columns, text, pyarrow.csv.WriteOptions(include_header=False))
        return block[1], scores, text.getvalue()

    with ExitStack() as stack:
        if out is not None:
            _refuse_to_lose(Path(out), table)
            refuse_unwritable(Path(out))
            file = stack.enter_context(replacing(Path(out)))
            file.write(_HEADERS[model.blueprint.target.kind != "regression"])
        # A torch module cannot serve two threads at once.
        spread: Any = map if model.blueprint.module else mapped
        for y, scores, written in spread(score, _blocks(model, table, decimal, result.notes)):
            result.rows += len(scores)
            if out is None:
                kept.append(written)
            else:
                file.write(written)
            if y is not None and (known := ~np.isnan(y)).any():
                labelled.append((y[known].astype(np.int16 if model.blueprint.target.classes else float), scores[known]))
        if not result.rows:
            raise DataError(f"{source_name(table)} has no rows of readings.")
    if out is None:
        result.frame = (
            pa.concat_tables(kept)
            .to_pandas()
            .set_axis(table.index if isinstance(table, pd.DataFrame) else range(result.rows))
        )
    if labelled:
        y, scores = map(np.concatenate, zip(*labelled, strict=True))
        result.scores = metrics.measure(model.blueprint.target.kind, y, scores, model.threshold)
    return result
