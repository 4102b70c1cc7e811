"""A finished run, as read from its folder."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from ..errors import SettingsError
from ..models.model import Model
from ..settings.config import Config
from ..settings.files import check_format
from .layout import CLIENTS_FILE, CONFIG_FILE, ROUNDS_FILE, SUMMARY_FILE
from .model_files import load_model
from .settings_file import read_settings

_NEW_KEYS = {2: ("comparison", "verdict", "per_client", "alarms", "privacy"), 3: ("server_rows", "rivals")}


def read_log(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, low_memory=False)


@dataclass
class Results:
    """Reads a finished run's folder, whichever release wrote it."""

    folder: Path

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The content of `summary.json`."""
        path = Path(self.folder, SUMMARY_FILE)
        try:
            summary: dict[str, Any] = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise SettingsError(
                f"{self.folder} holds no finished run: its {SUMMARY_FILE} cannot be read ({error})."
            ) from None
        version = check_format(summary.get("format"), path)
        return {key: None for since, keys in _NEW_KEYS.items() if version < since for key in keys} | summary

    @property
    def holdout(self) -> dict[str, float | None]:
        """The final scores on the test rows, by metric."""
        return dict(self.summary["holdout"])

    @cached_property
    def rounds(self) -> pd.DataFrame:
        """`rounds.csv` as a DataFrame, with a row for each round."""
        return read_log(Path(self.folder, ROUNDS_FILE))

    @cached_property
    def clients(self) -> pd.DataFrame:
        """`clients.csv` as a DataFrame, with a row for each client that was asked in each round."""
        return read_log(Path(self.folder, CLIENTS_FILE))

    @cached_property
    def config(self) -> Config:
        """The run's settings, with every default filled in."""
        return Config(**read_settings(Path(self.folder, CONFIG_FILE)))

    @cached_property
    def model(self) -> Model:
        """The final model."""
        return load_model(self.folder)
