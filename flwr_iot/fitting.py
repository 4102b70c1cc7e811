"""`fit`, for notebooks: tables in, a model out, and no folder."""

import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

from .datasets.reading.sources import Source
from .errors import require
from .prediction import Prediction, predict
from .settings.config import Config
from .simulation import simulate
from .store.folder import LOCK, owned, refuse_used, write_files
from .store.layout import SUMMARY_FILE
from .store.results import Results

_ROWS_WORTH_WORKERS = 50_000


class Fitted:
    """What `fit` returns. `predict` and `export` take it in place of a folder."""

    def __init__(self, results: Results) -> None:
        self.summary, self.holdout, self.config = results.summary, results.holdout, results.config
        self.rounds, self.clients, self.model = results.rounds, results.clients, results.model
        paths = (path for path in results.folder.rglob("*") if path.is_file() and path.name != LOCK)
        self._files = {str(path.relative_to(results.folder)): path.read_bytes() for path in paths}

    def __repr__(self) -> str:
        name = self.summary["headline"]
        scored = (
            f"{name} {score:.4g} on its test rows" if (score := self.holdout[name]) is not None else "no test score"
        )
        return (
            f"<Fitted on {len(self.summary['client_names'])} clients, {scored}. {self.summary['verdict_text'] or ''}>"
        )

    def predict(self, table: Source, out: str | Path | None = None, **options: Any) -> Prediction:
        """The same as `flwr_iot.predict` on this model."""
        return predict(self, table, out, **options)

    def save(self, folder: str | Path) -> Results:
        """Write the run's folder, with its report. The folder must be new or empty."""
        folder, files = Path(folder), dict(self._files)
        refuse_used(folder)
        with owned(folder):
            summary = files.pop(SUMMARY_FILE)
            write_files(folder, files | {SUMMARY_FILE: summary})  # last, because it marks a run as finished
        return Results(folder)


def fit(data: "Source | dict[str, pd.DataFrame]", **settings: Any) -> Fitted:
    """Run a simulation, and return its model without leaving a folder.

    Args:
        data: A path, a DataFrame, or a DataFrame for each device by its name.
        settings: Any of `Config`. `strategy` and `model` may be a class, a function or an instance. Small DataFrames
            run on the `local` engine, which gives the same model without the wait for workers.
    """
    require("out" not in settings, "fit writes no folder. Call save on what it returns.")
    config = Config(data=data, **settings)
    frames: list[Any] = list(data.values()) if isinstance(data, dict) else [data]
    small = isinstance(frames[0], pd.DataFrame) and sum(map(len, frames)) < _ROWS_WORTH_WORKERS
    if small and not {"engine", "workers", "ray_address"} & settings.keys():
        config = config.but(engine="local")
    with tempfile.TemporaryDirectory() as scratch:
        return Fitted(simulate(config.but(out=Path(scratch))))
