"""The errors that end a command."""

import logging
from typing import Any

from .datasets.errors import DataError
from .datasets.errors import suggestion as suggest

__all__ = ["LOG", "DataError", "RunFailedError", "SettingsError", "require", "suggest"]

LOG = logging.getLogger("flwr_iot")


class SettingsError(ValueError):
    """The settings, or a folder that they name, cannot be used. It is raised before any training."""


class RunFailedError(RuntimeError):
    """A run started, but could not finish. The message names the cause."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise SettingsError(message)
