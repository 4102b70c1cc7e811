"""A trained model with all that it needs to score raw readings, and its two files."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import BaseModel

from . import plugins
from .clients.network import initial_weights, mlp, weight_names
from .clients.training import Rows, Trainer, dense
from .config import FORMAT, check_format
from .datasets import Encoder, Target
from .datasets.reading.columns import read_columns
from .datasets.reading.table import Table
from .errors import SettingsError
from .strategies.fusion import fusion_shares, local_models
from .strategies.updates import Weights

WEIGHTS_FILE, DESCRIPTION_FILE = "model.safetensors", "model.json"
_INPUTS_AT_ONCE = 1 << 24


class Blueprint(BaseModel):
    """What the server and every client agree on before training."""

    encoder: Encoder
    target: Target
    hidden: tuple[int, ...]
    module: str | None = None
    """The user's factory, which replaces the built-in network."""
    autoencoder: bool = False
    worded: tuple[str, ...] = ()
    """Boolean features that came as words, and that an exported model takes as words."""
    centre: float = 0.0
    spread: float = 1.0
    """A regression learns `(y - centre) / spread`."""

    @property
    def widths(self) -> tuple[int, ...]:
        classes = len(self.target.classes) if self.target.kind == "multiclass" else 1
        return (self.encoder.width, *self.hidden, self.encoder.width if self.autoencoder else classes)

    def build_module(self) -> Any:
        return plugins.load(self.module)(self.widths[0], self.widths[-1]) if self.module else mlp(self.widths)

    def trainer(self, name: str = "fused", device: str = "cpu") -> Trainer:
        if name == "fused" and not self.module:
            from .clients.trainers.fused import FusedTrainer

            return FusedTrainer(self.widths)
        from .clients.trainers.torch_trainer import TorchTrainer, reproducible

        with reproducible(0):
            return TorchTrainer(self.build_module(), device)

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        if not self.module:
            return dict(zip(weight_names(self.widths), initial_weights(self.widths, rng), strict=True))
        from .clients.trainers.torch_trainer import reproducible

        with reproducible(int(rng.integers(1 << 63))):
            return {key: tensor.cpu().numpy().copy() for key, tensor in self.build_module().state_dict().items()}

    def read(self, table: Table) -> NDArray[np.float64]:
        """Take the features from any table by name, as `Encoder.compact` gives them."""
        return self.encoder.compact(
            read_columns(table, {each.name: each.kind != "categories" for each in self.encoder.features})
        )

    def training_targets(self, x: Rows, y: NDArray[Any]) -> NDArray[Any]:
        if self.autoencoder:
            return dense(x)
        return ((y - self.centre) / self.spread).astype(np.float32) if self.target.kind == "regression" else y


class Scorer:
    """Runs a blueprint's network on the CPU. The built-in one always runs fused, whichever trainer trained it."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint, self.trainer = blueprint, blueprint.trainer()

    def outputs(self, weights: Weights, values: NDArray[np.float64], x: Rows) -> NDArray[np.float32]:
        if not (models := local_models(weights)):
            return self.trainer.predict(list(weights.values()), x)
        shares = fusion_shares(weights, values).astype(np.float32)
        return np.asarray(
            sum(shares[:, [index]] * self.trainer.predict(model, x) for index, model in enumerate(models))
        )

    def scores(self, outputs: NDArray[np.float32], x: Rows) -> NDArray[Any]:
        blueprint = self.blueprint
        if blueprint.autoencoder:
            return np.asarray(np.square(outputs - dense(x)).mean(axis=1))
        if blueprint.target.kind == "regression":
            return outputs[:, 0].astype(np.float64) * blueprint.spread + blueprint.centre
        return outputs[:, 0] if blueprint.target.kind == "binary" else outputs


@dataclass
class Model:
    blueprint: Blueprint
    weights: Weights
    threshold: float = 0.0
    """A detector alarms above it."""

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.blueprint)

    def scores(self, values: NDArray[np.float64]) -> NDArray[Any]:
        """Score rows as `Encoder.compact` gives them, a bounded number at a time."""
        at_once, blocks = max(1, _INPUTS_AT_ONCE // max(self.blueprint.widths[0], self.blueprint.widths[-1])), []
        for top in range(0, len(values), at_once):
            block = values[top : top + at_once]
            x = self.blueprint.encoder.expand(block)
            blocks.append(self._scorer.scores(self._scorer.outputs(self.weights, block, x), x))
        return np.concatenate(blocks) if blocks else np.zeros(0)

    def files(self) -> dict[str, bytes]:
        description = {
            "format": FORMAT, "threshold": self.threshold, "weights": list(self.weights),
            **self.blueprint.model_dump(mode="json"),
        }  # fmt: skip
        return {
            WEIGHTS_FILE: tensor_bytes(self.weights, "format", str(FORMAT)),
            DESCRIPTION_FILE: json.dumps(description).encode(),
        }

    @classmethod
    def load(cls, folder: str | Path) -> "Model":
        folder = Path(folder)
        if not (folder / DESCRIPTION_FILE).is_file():
            raise SettingsError(f"{folder} holds no finished run: it has no {DESCRIPTION_FILE}.")
        try:
            description = json.loads((folder / DESCRIPTION_FILE).read_bytes())
            check_format(description["format"], folder / DESCRIPTION_FILE)
            stored = safetensors.numpy.load((folder / WEIGHTS_FILE).read_bytes())
            weights = {key: stored[key] for key in description["weights"]}
            return cls(Blueprint.model_validate(description), weights, float(description["threshold"]))
        except SettingsError:
            raise
        except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
            raise SettingsError(f"The model in {folder} is damaged: {str(error).splitlines()[0]}") from None


def tensor_bytes(arrays: Weights, key: str, note: str) -> bytes:
    """Serialise arrays with one note. safetensors would write several in a different order each time."""
    return safetensors.numpy.save(
        {name: np.require(array, requirements="C") for name, array in arrays.items()}, {key: note}
    )
