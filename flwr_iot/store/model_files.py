"""Writes a model's files, and reads those of every released format."""

import json
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import safetensors.numpy

from ..algorithms.fusion import LOCAL, REACH, ROWS
from ..datasets.reading.cells import level
from ..datasets.scaling import stacked
from ..errors import SettingsError
from ..models.blueprint import Blueprint
from ..models.fusion import Fusion
from ..models.health import Habits
from ..models.mixture import Mixture
from ..models.model import FLEET, Model
from ..models.predictor import Predictor, family_named
from ..settings.config import FORMAT
from ..settings.files import check_format
from ..strategies.updates import Weights
from ..tasks import task_name
from ..tasks.alarms import NO_DEBOUNCE

WEIGHTS_FILE, DESCRIPTION_FILE, PERSONAL_FILE = "model.safetensors", "model.json", "personal.safetensors"

Description: TypeAlias = dict[str, Any]


class HoldsModel(Protocol):
    @property
    def model(self) -> Model: ...


def model_in(run: str | Path | HoldsModel) -> Model:
    """Return the model of a run's folder, of its `Results`, or of what `fit` returned."""
    if isinstance(run, str | Path):
        return load_model(run)
    if not isinstance(model := getattr(run, "model", None), Model):
        raise SettingsError(f"A {type(run).__name__} is neither a run's folder, its Results, nor a fitted model.")
    return model


def tensor_bytes(arrays: Weights, key: str, note: str) -> bytes:
    """Serialise arrays with one note. safetensors would write several in a different order each time."""
    return safetensors.numpy.save(
        {name: np.require(array, requirements="C") for name, array in arrays.items()}, {key: note}
    )


def model_files(model: Model) -> dict[str, bytes]:
    personal, habits = model.personal.values(), {name: each.flat() for name, each in model.habits.items()}
    fleet_habits = habits.pop(FLEET).tolist() if FLEET in habits else None
    description = {
        "format": FORMAT, "threshold": model.threshold, "debounce": model.debounce, "family": model.family.name,
        "weights": list(model.weights), "personal": {name: own.family.name for name, own in model.personal.items()},
        "personal_weights": {own.family.name: list(own.weights) for own in personal}, "scaled": list(model.scales),
        "thresholds": model.thresholds, "normal_quantiles": model.normal_quantiles,
        "fleet_habits": fleet_habits, "with_habits": list(habits), "only_personal": model.only_personal,
        **model.blueprint.model_dump(mode="json"),
    }  # fmt: skip
    own = {f"{place}/{key}": array for place, each in enumerate(personal) for key, array in each.weights.items()}
    own |= {"scales": stacked(list(model.scales.values()))} if model.scales else {}
    own |= {"habits": np.array(list(habits.values()))} if habits else {}
    return {
        WEIGHTS_FILE: tensor_bytes(model.weights, "format", str(FORMAT)),
        **({PERSONAL_FILE: tensor_bytes(own, "format", str(FORMAT))} if own else {}),
        DESCRIPTION_FILE: json.dumps(description).encode(),
    }


def load_model(folder: str | Path) -> Model:
    folder = Path(folder)
    if not (folder / DESCRIPTION_FILE).is_file():
        raise SettingsError(f"{folder} holds no finished run: it has no {DESCRIPTION_FILE}.")
    try:
        described = json.loads((folder / DESCRIPTION_FILE).read_bytes())
        version = check_format(described["format"], folder / DESCRIPTION_FILE)
        if version == 1:
            described = _from_format_1(described, folder)
        has_own = described["personal"] or described["scaled"] or described.get("with_habits")
        own = safetensors.numpy.load((folder / PERSONAL_FILE).read_bytes()) if has_own else {}
        if version <= 2:
            described = _from_format_2(described, own)
        return _model(described, safetensors.numpy.load((folder / WEIGHTS_FILE).read_bytes()), own)
    except SettingsError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, safetensors.SafetensorError) as error:
        raise SettingsError(f"The model in {folder} is damaged: {str(error).splitlines()[0]}") from None


def _model(described: Description, shared: Weights, own: Weights) -> Model:
    blueprint = Blueprint.model_validate(described)
    trained, (at_least, of_last), personal = blueprint.family, described["debounce"], {}
    for place, (name, family) in enumerate(described["personal"].items()):
        weights = {key: own[f"{place}/{key}"] for key in described["personal_weights"][family]}
        personal[name] = Predictor(family_named(family, trained), weights)
    habits = dict(zip(described["with_habits"], own.get("habits", ()), strict=True))
    habits |= {FLEET: described["fleet_habits"]} if described["fleet_habits"] else {}
    return Model(
        blueprint,
        Predictor(family_named(described["family"], trained), {key: shared[key] for key in described["weights"]}),
        float(described["threshold"]),
        (at_least, of_last),
        personal,
        dict(zip(described["scaled"], own.get("scales", ()), strict=True)),
        described["thresholds"],
        described["normal_quantiles"],
        {name: Habits.from_flat(flat) for name, flat in habits.items()},
        described["only_personal"],
    )


def _from_format_2(described: Description, own: Weights) -> Description:
    """Format 2 named no families, so here alone they are told by the names of their arrays."""
    trained, keys = Blueprint.model_validate(described).family.name, described["weights"]
    mixed = [key for key in keys if key.startswith(LOCAL)] if ROWS in keys else [LOCAL + key for key in keys]
    family = Fusion.name if REACH in keys else Mixture.name if ROWS in keys else trained
    places = enumerate(described["personal"])
    return described | {
        "family": family,
        "weights": mixed if family == Mixture.name else keys,
        "personal": {name: Mixture.name if f"{place}/{ROWS}" in own else trained for place, name in places},
        "personal_weights": {trained: keys, Mixture.name: mixed},
        "thresholds": {},
        "normal_quantiles": [],
        "fleet_habits": None,
        "with_habits": [],
        "only_personal": False,
    }


def _from_format_1(described: Description, folder: Path) -> Description:
    """Format 1 had one stateless model for all, and knew of a column only whether it held numbers or words."""
    features = described["encoder"]["features"]
    columns = [
        {"name": each["name"], "numeric": each["kind"] != "categories", "worded": each["name"] in described["worded"]}
        for each in features
    ]
    if (summary := folder / "summary.json").is_file():  # only it kept the table's order
        places = {name: place for place, name in enumerate(json.loads(summary.read_bytes())["features"])}
        columns.sort(key=lambda column: places.get(column["name"], len(places)))
    for feature in features:
        if levels := feature.get("levels"):  # 3.0 is now the word 3; had it both, the plainer keeps its input
            feature["levels"] = [old if level(old) in levels else level(old) for old in levels]
    return described | {
        "table": {"reading": {"missing": ["none"]}, "columns": columns, "target": described["target"]},
        "task_name": task_name(described["target"]["kind"], described["autoencoder"], unsupervised=False),
        "debounce": NO_DEBOUNCE,
        "personal": [],
        "scaled": [],
    }
