"""A model's answers to a block of rows: as the columns that `predict` gives, and against the rows' own target."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ..datasets.dataset import Dataset
from ..tasks import Task
from ..tasks.classify import MOST_RANKED_CELLS
from ..tasks.metrics import Metrics
from .causes import MOST_NAMED, spelled
from .forecasts import by_step
from .model import Model
from .monitor import Judged

COLUMNS = ("prediction", "low", "high", "step", "score", "sensors", "row", "file", "time", "client", "status")


def answers(model: Model, block: Dataset, judged: Judged, text: Callable[[Any], Any], in_folder: bool) -> Any:
    """Return an Arrow table, in which `text` has spelt all that users wrote."""

    def words(codes: Any, levels: Iterable[str]) -> Any:
        return pa.array([text(level) for level in levels], pa.string()).take(codes)

    blueprint = model.blueprint
    columns = {"prediction": words(judged.predicted, blueprint.labels) if blueprint.labels else judged.predicted}
    if judged.interval:
        columns["low"], columns["high"] = judged.interval
    if (confidence := blueprint.task.confidence(judged.scores)) is not None:
        columns["score"] = confidence
    if judged.causes is not None:
        shape = (len(blueprint.encoder.features) + 1,) * MOST_NAMED
        codes, kinds = pd.factorize(np.ravel_multi_index(tuple(judged.causes.T + 1), shape))
        columns["sensors"] = words(codes, spelled(model, np.column_stack(np.unravel_index(kinds, shape)) - 1))
    columns["row"] = block.rows
    if in_folder:
        columns["file"] = words(block.files.codes, block.files.categories)
    if (times := block.times_as_written()) is not None:
        columns["time"] = pa.array(times, from_pandas=True)
    if block.owners is not None:
        columns["client"] = words(block.owners.codes, map(str, block.owners.categories))
    columns["status"] = words(judged.status.codes, judged.status.categories)
    return pa.table(by_step(columns, block, blueprint.lags) if blueprint.lags else columns)


class Scoreboard:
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
