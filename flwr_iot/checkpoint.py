"""The one file from which a run carries on: named arrays, and a JSON note with a checksum over both."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from .config import FORMAT, check_format
from .errors import SettingsError
from .folder import write_files
from .model import tensor_bytes
from .strategies.updates import Weights

FILE = "checkpoint.safetensors"
_NOTE = "flwr-iot"


@dataclass
class Checkpoint:
    groups: dict[str, Weights]
    values: dict[str, Any]

    def _checksum(self) -> str:
        digest = hashlib.sha256(json.dumps(self.values).encode())
        for group, arrays in self.groups.items():
            for key, array in arrays.items():
                digest.update(repr((group, key, array.dtype.str, array.shape)).encode() + array.tobytes())
        return digest.hexdigest()

    def save(self, folder: Path) -> None:
        keys = {group: list(arrays) for group, arrays in self.groups.items()}
        note = json.dumps({"format": FORMAT, "keys": keys, "values": self.values, "sha256": self._checksum()})
        flat = {f"{group}/{key}": array for group, arrays in self.groups.items() for key, array in arrays.items()}
        write_files(folder, {FILE: tensor_bytes(flat, _NOTE, note)})

    @classmethod
    def load(cls, folder: Path) -> "Checkpoint":
        path = folder / FILE
        try:
            with safetensors.safe_open(path, "np") as file:
                note = json.loads(file.metadata()[_NOTE])
                check_format(note["format"], path)
                groups = {
                    group: {key: np.array(file.get_tensor(f"{group}/{key}")) for key in keys}
                    for group, keys in note["keys"].items()
                }
            checkpoint = cls(groups, note["values"])
            if checkpoint._checksum() != note["sha256"]:
                raise ValueError("its checksum does not match")
        except SettingsError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError, safetensors.SafetensorError) as error:
            raise SettingsError(f"The checkpoint {path} is damaged: {error}.") from None
        return checkpoint
