"""Fast, trustworthy federated learning simulations on IoT tables.

Names load on first use, so that importing `flwr_iot.strategies` costs no more than importing Flower.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .errors import DataError, RunFailedError, SettingsError
    from .exports import export
    from .fitting import fit
    from .inspection import inspect
    from .prediction import Stream, predict
    from .settings.config import Config
    from .simulation import resume, simulate
    from .store.results import Results
    from .studies import study

__all__ = [
    "Config", "DataError", "Results", "RunFailedError", "SettingsError", "Stream", "export", "fit", "inspect",
    "predict", "resume", "simulate", "study",
]  # fmt: skip

_MODULES = {
    "Config": "settings.config", "DataError": "errors", "Results": "store.results", "RunFailedError": "errors",
    "SettingsError": "errors", "Stream": "prediction", "export": "exports", "inspect": "inspection",
    "predict": "prediction", "resume": "simulation", "simulate": "simulation", "study": "studies", "fit": "fitting",
}  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
