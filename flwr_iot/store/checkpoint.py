"""A file from which a run carries on: named arrays, and a JSON note with a checksum over both."""

import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from ..errors import SettingsError
from ..settings.config import FORMAT
from ..settings.files import check_format
from ..strategies.updates import Weights
from .folder import write_files
from .model_files import tensor_bytes

_WORK_A_CHECKPOINT = 50  # times its cost, so that checkpoints take 2% of a run at most
_LEAST_COST = 0.06  # seconds, so that one is written every three at most
_NOTE = "flwr-iot"


@dataclass
class Checkpoint:
    groups: dict[str, Weights]
    values: dict[str, Any]
    format: int = FORMAT

    def _checksum(self) -> str:
        digest = hashlib.sha256(json.dumps(self.values).encode())
        for group, arrays in self.groups.items():
            for key, array in arrays.items():
                digest.update(repr((group, key, array.dtype.str, array.shape)).encode())
                digest.update(np.ascontiguousarray(array).data if array.size else b"")
        return digest.hexdigest()

    def save(self, path: Path) -> None:
        keys = {group: list(arrays) for group, arrays in self.groups.items()}
        note = json.dumps({"format": FORMAT, "keys": keys, "values": self.values, "sha256": self._checksum()})
        flat = {f"{group}/{key}": array for group, arrays in self.groups.items() for key, array in arrays.items()}
        write_files(path.parent, {path.name: tensor_bytes(flat, _NOTE, note)})

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        try:
            with safetensors.safe_open(path, "np") as file:
                note = json.loads(file.metadata()[_NOTE])
                version = check_format(note["format"], path)
                groups = {
                    group: {key: np.array(file.get_tensor(f"{group}/{key}")) for key in keys}
                    for group, keys in note["keys"].items()
                }
            checkpoint = cls(groups, note["values"], version)
            if checkpoint._checksum() != note["sha256"]:
                raise ValueError("its checksum does not match")
        except SettingsError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError, safetensors.SafetensorError) as error:
            raise SettingsError(f"The checkpoint {path} is damaged: {error}.") from None
        return checkpoint


class CheckpointTimer:
    """Spaces checkpoints out by what they cost."""

    def __init__(self) -> None:
        self._next = 0.0

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next

    @contextmanager
    def saving(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._next = began + _WORK_A_CHECKPOINT * max(time.monotonic() - began, _LEAST_COST)
