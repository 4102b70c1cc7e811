"""`--start-from`: a new run that begins with an earlier run's model and encoding, on new rows or new devices."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..datasets.dataset import Schema
from ..device.scoring import Models
from ..errors import DataError, require
from ..models.blueprint import Blueprint
from ..models.model import Model
from ..settings.applicable import unmet
from ..settings.config import CLIENTS, METHOD, NAMING_CLIENTS, PATHS, PRIVACY, READING, SERVER, Config, flag, group_of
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
        family = earlier.model.family.name
        require(
            family == earlier.model.blueprint.family.name,
            f"--start-from needs a single model to train further, but {folder} predicts with a {family} of models.",
        )
        return earlier

    def settings_for(self, config: Config, but: Collection[str]) -> Config:
        """Take what the user left open from the earlier run: how its table was read, and how it was trained."""
        given = {name: getattr(config, name) for name in config.model_fields_set if name != "derived"}
        for name in given.keys() & _FIXED:
            then = getattr(self.config, name)
            same = given[name] in (then, "auto", None) or (name == "features" and then is None)
            require(same, f"--start-from keeps the model of {self.folder}, so {flag(name)} cannot change from {then}.")
        require(config.split != "client", "--start-from cannot hold devices out, as its model may have seen them.")
        chosen = {name: value for name, value in given.items() if not isinstance(value, str) or value != "auto"}
        inherited = self._inherited({*but, *self._replaced_by(config)})
        # A new choice may leave an earlier one without effect, and no flag could take that one back.
        both = {name: value for name, value in (inherited | chosen).items() if value is not None}
        inherited = {name: value for name, value in inherited.items() if name in _FIXED or not unmet(name, both)}
        newest = {"split": "time"} if config.split == "auto" else {}
        return Config(**inherited | chosen | newest | {"start_from": self.folder})

    def _replaced_by(self, config: Config) -> Iterator[str]:
        """Yield the earlier settings that go with something which the new ones replace."""
        if config.data is not None:
            yield from (*PATHS, "task")
        if config.model_fields_set.intersection(NAMING_CLIENTS):
            yield from NAMING_CLIENTS
        if "strategy" in config.model_fields_set and config.strategy != self.config.strategy:
            yield "set"

    def _inherited(self, left_out: set[str]) -> dict[str, Any]:
        # What the earlier run worked out for itself is worked out anew, unless its model depends on it.
        derived = (self.config.derived or {}).keys() - {*_FIXED, "personal"}
        names = self.config.model_fields_set - left_out - derived
        inherited = {name: getattr(self.config, name) for name in names if group_of(name) in _INHERITED}
        if "features" not in inherited and "task" not in inherited:  # a column may have stopped or started changing
            inherited.pop("exclude", None)
            inherited["features"] = tuple(column.name for column in self.model.blueprint.table.columns)
        return inherited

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
                    f"{column.name!r} is in {found.unit}, but the model of {self.folder} was trained on {column.unit}. "
                    "Convert the column."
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
            said.append(f"{name} was not split by time, so its model may have trained on some of these test rows.")
        if compared:
            said.append(
                f"Only the federated model started from {name}. The others in the comparison saw only this table."
            )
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
