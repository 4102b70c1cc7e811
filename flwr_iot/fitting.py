"""`fit`, for notebooks: tables in, a model out, and no folder."""

from itertools import accumulate
from pathlib import Path
from typing import Any

import pandas as pd

from .datasets.reading.sources import Source
from .errors import require
from .prediction import Prediction, predict
from .settings.config import Config
from .simulation import simulate
from .store.folder import owned, read_files, refuse_used
from .store.results import Results
from .store.scratch import scratch_folder
from .store.writing import write_run

_ROWS_WORTH_WORKERS = 50_000
_BYTES_WORTH_WORKERS = 2_000_000  # about as many rows of CSV


class Fitted:
    """What `fit` returns: a finished run, in memory. `predict` and `export` take it in place of a run's folder.

    Like `Results`, it has `summary`, `holdout`, `rounds`, `clients`, `config` and `model`.
    """

    def __init__(self, results: Results) -> None:
        self.summary, self.holdout, self.config = results.summary, results.holdout, results.config
        self.rounds, self.clients, self.model = results.rounds, results.clients, results.model
        self._files = read_files(results.folder)

    def __repr__(self) -> str:
        name, clients = self.summary["headline"], len(self.summary["client_names"])
        score = "no test score" if self.holdout[name] is None else f"{name} {self.holdout[name]:.4g} on its test rows"
        return f"<Fitted on {clients} clients, {score}. {self.summary['verdict_text'] or ''}".strip() + ">"

    def predict(self, table: Source, out: str | Path | None = None, **options: Any) -> Prediction:
        """Predict the rows of `table` with this model. It takes the options of `flwr_iot.predict`."""
        return predict(self, table, out, **options)

    def save(self, folder: str | Path) -> Results:
        """Write the run's folder, with its report. The folder must be new or empty."""
        folder = Path(folder)
        refuse_used(folder)
        with owned(folder):
            write_run(folder, self._files)
        return Results(folder)


def _is_small(data: Any) -> bool:
    """Tell whether the run would be over before Ray had started."""
    if isinstance(data, str | Path):
        path = Path(data).expanduser()
        files = path.rglob("*") if path.is_dir() else [path]
        sizes = accumulate(file.stat().st_size for file in files if file.is_file())
        return all(size < _BYTES_WORTH_WORKERS for size in sizes)
    frames = data.values() if isinstance(data, dict) else [data]
    return data is not None and sum(map(len, frames)) < _ROWS_WORTH_WORKERS


def fit(data: "Source | dict[str, pd.DataFrame]", **settings: Any) -> Fitted:
    """Run a simulation, and return its model and scores. Nothing stays on disk until you `save` them.

    Args:
        data: A path, a DataFrame, or a dict with a DataFrame for each device.
        settings: Any settings of `Config`. `strategy` and `model` may be a class, a function or an instance. A table of
            under 50,000 rows, or 2 MB on disk, gets the `local` engine, which gives the same model sooner.
    """
    require("out" not in settings, "fit writes no folder. Call save on what it returns.")
    config = Config(data=data, **settings)
    if not {"engine", "workers", "ray_address"} & settings.keys() and _is_small(data):
        config = config.but(engine="local")
    with scratch_folder() as folder:
        return Fitted(simulate(config.but(out=folder)))
