"""The errors that end a command, besides `flwr_iot.datasets.DataError`."""

import logging
from collections.abc import Iterable

LOG = logging.getLogger("flwr_iot")


class SettingsError(ValueError):
    """The settings, or a folder that they name, cannot be used. Nothing has run."""


class RunFailedError(RuntimeError):
    """A run started and could not finish."""


def suggest(wanted: str, names: Iterable[str]) -> str:
    from .datasets.errors import suggestion  # loads pandas, which `--help` does without

    return suggestion(wanted, names)
