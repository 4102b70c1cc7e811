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
    """Run a built-in study, a TOML file or the same as a dict. Return one row for each method, case and seed.

    A run that failed has its cause in the column `error`.
    """
    from .runner import run_study

    return run_study(source, Path(out), data, target, quick, workers, ray_address).frame
