"""`--start-from`: a new run that begins with an earlier run's model and encoding, on new rows or new devices."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..datasets.dataset import Schema
from ..device.scoring import Models
from ..errors import DataError, require
from ..models.blueprint import Blueprint
from ..models.model import Model
from ..settings.config import CLIENTS, METHOD, NAMING_CLIENTS, PATHS, PRIVACY, READING, SERVER, Config, flag
from ..settings.derived import without_stale
from ..store.results import Results

_INHERITED = (READING, METHOD, SERVER, CLIENTS, PRIVACY)
_FIXED = (
    "target", "kind", "features", "window", "hidden", "model", "bin_size", "quantiles", "unsupervised", "autoencoder",
    "horizon",
)  # fmt: skip
"""What the model's inputs and outputs follow from."""


@dataclass(frozen=True)
class Earlier:
    folder: Path
    model: Model
    config: Config
    privacy: dict[str, Any] | None

    @classmethod
    def open(cls, folder: Path) -> "Earlier":
        results = Results(folder)
        earlier = cls(folder.absolute(), results.model, results.config, results.summary["privacy"])
        trained = earlier.model.family.name == earlier.model.blueprint.family.name
        require(trained, f"{folder} predicts with a {earlier.model.family.name} of models, which no run can train on.")
        return earlier

    def settings_for(self, config: Config, but: Collection[str]) -> Config:
        """Take what the user left open from the earlier run: how its table was read, and how it was trained."""
        given = {name: getattr(config, name) for name in config.model_fields_set if name != "derived"}
        for name in given.keys() & _FIXED:
            then = getattr(self.config, name)
            same = given[name] in (then, "auto", None) or (name == "features" and then is None)
            require(same, f"--start-from keeps the model of {self.folder}, so {flag(name)} cannot change from {then}.")
        require(config.split != "client", "--start-from cannot hold devices out, since its model may have seen them.")
        derived = self.config.derived or {}
        inherited = {
            name: getattr(self.config, name)
            for name, field in Config.model_fields.items()
            if field.json_schema_extra["group"] in _INHERITED  # type: ignore[index, operator]
            and name in self.config.model_fields_set
            and name not in but
            and not (name in (*PATHS, "task") and config.data is not None)
            and (name in (*_FIXED, "personal") or name not in derived)
            and not (name in NAMING_CLIENTS and given.keys() & NAMING_CLIENTS)
        }
        if "features" not in inherited and "task" not in inherited:  # a column may have stopped or started changing
            inherited = {name: value for name, value in inherited.items() if name != "exclude"}
            inherited["features"] = tuple(column.name for column in self.model.blueprint.table.columns)
        newest = {"split": "time"} if config.split == "auto" else {}
        chosen = {name: value for name, value in given.items() if not isinstance(value, str) or value != "auto"}
        return Config(**inherited | chosen | newest | {"start_from": self.folder})

    def blueprint_for(self, schema: Schema) -> Blueprint:
        then = self.model.blueprint.table
        if then.target and schema.target and then.target.classes != schema.target.classes:
            raise DataError(
                f"The model of {self.folder} knows the classes {', '.join(then.target.classes)}, and this table has "
                f"{', '.join(schema.target.classes)}."
            )
        now = {column.name: column for column in schema.columns}
        for column in then.columns:
            if (found := now.get(column.name)) is None or found.numeric != column.numeric:
                kind = "numbers" if column.numeric else "words"
                raise DataError(f"The model of {self.folder} needs a column {column.name!r} of {kind}.")
            if column.unit and found.unit and column.unit != found.unit:
                raise DataError(
                    f"{column.name!r} is in {found.unit}, and the model of {self.folder} knows {column.unit}."
                )
        return self.model.blueprint.model_copy(update={"table": schema})

    def models(self, names: Sequence[str]) -> Models:
        """Return what each of these clients would predict with, had nothing been trained since."""
        model = self.model
        return Models(
            model.shared, model.threshold, model.debounce,
            {client: model.personal[name] for client, name in enumerate(names) if name in model.personal},
            {client: model.thresholds[name] for client, name in enumerate(names) if name in model.thresholds},
        )  # fmt: skip

    def caveats(self, compared: bool) -> list[str]:
        name, said = self.folder.name, []
        if self.config.split != "time":
            said.append(
                f"{name} was not split by time, so its model may have trained on any of its rows that test here."
            )
        if compared:
            said.append(f"Only the federated model began with that of {name}. Its rivals had this table alone.")
        return said

    def added_to(self, spent: dict[str, Any]) -> dict[str, Any]:
        """Add the earlier run's privacy budget to this one's. A model from a run without privacy has no finite ε."""
        before = self.privacy or {"epsilon": None, "delta": 0.0}
        epsilon = None if None in (spent["epsilon"], before["epsilon"]) else spent["epsilon"] + before["epsilon"]
        return spent | {"epsilon": epsilon, "delta": spent["delta"] + before["delta"], "this_run": spent["epsilon"]}


def opened(config: Config, resuming: bool, but: Collection[str] = ()) -> tuple[Config, Earlier | None]:
    """`but` names the settings that are not taken from the earlier run."""
    if config.start_from is None:
        return config, None
    earlier = Earlier.open(config.start_from)
    return config if resuming else earlier.settings_for(without_stale(config), but), earlier
