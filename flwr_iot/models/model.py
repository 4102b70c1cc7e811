"""A trained model, with what each device keeps for itself, and its files."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from ..algorithms.mixture import LOCAL, ROWS
from ..clients.training import Trainer
from ..datasets.reading.cells import level
from ..datasets.scaling import Scale
from ..errors import SettingsError
from ..settings.config import FORMAT
from ..settings.files import check_format
from ..strategies.updates import Weights
from ..tasks import task_name
from ..tasks.alarms import NO_DEBOUNCE, Debounce
from .blueprint import Blueprint, Inputs
from .network import scores_of

WEIGHTS_FILE, DESCRIPTION_FILE, PERSONAL_FILE = "model.safetensors", "model.json", "personal.safetensors"


@dataclass
class Model:
    blueprint: Blueprint
    weights: Weights
    """The global model."""
    threshold: float = 0.0
    """A detector's row is above it or not, and then `debounce` decides on the alarm."""
    debounce: Debounce = NO_DEBOUNCE
    personal: dict[str, Weights] = field(default_factory=dict)
    """The devices that predict with weights of their own."""
    scales: dict[str, Scale] = field(default_factory=dict)
    """Each known device's own scale, where the blueprint scales by device."""

    def of(self, device: str) -> "Model":
        """Return the model as one device has it: with its weights as the only ones, and its scale as the fleet's."""
        scale = {"fleet_scale": self.scales[device].tolist()} if device in self.scales else {}
        weights = self.personal.get(device, self.weights)
        return Model(self.blueprint.model_copy(update=scale), weights, self.threshold, self.debounce)

    @cached_property
    def trainer(self) -> Trainer:
        return self.blueprint.network.trainer()

    def scores(self, inputs: Inputs, rows: NDArray[Any], device: str = "") -> NDArray[Any]:
        weights = self.personal.get(device, self.weights)
        return scores_of(self.trainer, self.blueprint.task, weights, inputs.x, rows, inputs.values, inputs.units)

    def files(self) -> dict[str, bytes]:
        description = {
            "format": FORMAT, "threshold": self.threshold, "debounce": self.debounce, "weights": list(self.weights),
            "personal": list(self.personal), "scaled": list(self.scales), **self.blueprint.model_dump(mode="json"),
        }  # fmt: skip
        own = {f"{place}/{key}": a for place, each in enumerate(self.personal.values()) for key, a in each.items()}
        own |= {"scales": np.array(list(self.scales.values()))} if self.scales else {}
        return {
            WEIGHTS_FILE: tensor_bytes(self.weights, "format", str(FORMAT)),
            **({PERSONAL_FILE: tensor_bytes(own, "format", str(FORMAT))} if own else {}),
            DESCRIPTION_FILE: json.dumps(description).encode(),
        }

    @classmethod
    def load(cls, folder: str | Path) -> "Model":
        folder = Path(folder)
        if not (folder / DESCRIPTION_FILE).is_file():
            raise SettingsError(f"{folder} holds no finished run: it has no {DESCRIPTION_FILE}.")
        try:
            described = json.loads((folder / DESCRIPTION_FILE).read_bytes())
            if check_format(described["format"], folder / DESCRIPTION_FILE) == 1:
                described = _upgraded(described)
            keys, names = described["weights"], described["personal"]
            stored = safetensors.numpy.load((folder / WEIGHTS_FILE).read_bytes())
            own = safetensors.numpy.load((folder / PERSONAL_FILE).read_bytes()) if names or described["scaled"] else {}
            at_least, of_last = described["debounce"]
            return cls(
                Blueprint.model_validate(described),
                {key: stored[key] for key in keys},
                float(described["threshold"]),
                (at_least, of_last),
                {name: _personal(own, place, keys) for place, name in enumerate(names)},
                dict(zip(described["scaled"], own.get("scales", ()), strict=True)),
            )
        except SettingsError:
            raise
        except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
            raise SettingsError(f"The model in {folder} is damaged: {str(error).splitlines()[0]}") from None


def _personal(stored: Weights, place: int, keys: list[str]) -> Weights:
    own = [ROWS, *(LOCAL + key for key in keys)] if f"{place}/{ROWS}" in stored else keys
    return {key: stored[f"{place}/{key}"] for key in own}


def _upgraded(described: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had one stateless model for all, and knew of a column only whether it held numbers or words."""
    columns = [
        {"name": each["name"], "numeric": each["kind"] != "categories", "worded": each["name"] in described["worded"]}
        for each in described["encoder"]["features"]
    ]
    for feature in described["encoder"]["features"]:
        if levels := feature.get("levels"):  # 3.0 is now the word 3; had it both, the plainer keeps its input
            feature["levels"] = [old if level(old) in levels else level(old) for old in levels]
    return described | {
        "table": {"reading": {"missing": ["none"]}, "columns": columns, "target": described["target"]},
        "task_name": task_name(described["target"]["kind"], described["autoencoder"], unsupervised=False),
        "debounce": NO_DEBOUNCE,
        "personal": [],
        "scaled": [],
    }


def tensor_bytes(arrays: Weights, key: str, note: str) -> bytes:
    """Serialise arrays with one note. safetensors would write several in a different order each time."""
    return safetensors.numpy.save(
        {name: np.require(array, requirements="C") for name, array in arrays.items()}, {key: note}
    )
