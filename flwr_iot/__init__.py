"""Fast, trustworthy federated learning simulations on IoT tables.

Names load on first use, so that importing `flwr_iot.strategies` costs no more than importing Flower.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .config import Config
    from .datasets import DataError
    from .errors import RunFailedError, SettingsError
    from .inspection import inspect
    from .onnx_export import export
    from .prediction import predict
    from .results import Results
    from .simulation import resume, simulate
    from .studies import study

__all__ = [
    "Config", "DataError", "Results", "RunFailedError", "SettingsError", "export", "inspect", "predict", "resume",
    "simulate", "study",
]  # fmt: skip

_MODULES = {
    "Config": "config", "DataError": "datasets", "Results": "results", "RunFailedError": "errors",
    "SettingsError": "errors", "export": "onnx_export", "inspect": "inspection", "predict": "prediction",
    "resume": "simulation", "simulate": "simulation", "study": "studies",
}  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
