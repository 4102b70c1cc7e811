"""Compares methods over seeds."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd


def study(
    source: str | Path | dict[str, Any],
    out: str | Path,
    *,
    data: Any = None,
    target: str | None = None,
    quick: bool = False,
    workers: int | None = None,
    ray_address: str | None = None,
) -> "pd.DataFrame":
    """Run a study, write its report to the folder `out`, and return a row for each case, method and seed.

    `source` is a built-in study's name, a TOML file, or the content of one as a dict. The other arguments are the flags
    of `flwr-iot study`. If a run failed, its row has the cause in the column `error`.
    """
    from .runner import run_study

    return run_study(source, Path(out), data, target, quick, workers, ray_address).frame
