"""Fills in the settings that were left open, step by step as more is known of the table."""

import copy
import inspect
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from .. import plugins
from ..algorithms.catalogue import SERVER_OPTIMIZERS, STRATEGIES, Method, Privacy
from ..clients import default_hidden
from ..clients.training import Training
from ..datasets.dataset import ForecastReading, Reading
from ..datasets.known import KNOWN_TABLES
from ..datasets.reading.cells import name_key
from ..datasets.reading.options import VALUE_COLUMN
from ..datasets.split import SHUFFLED
from ..datasets.target import Target
from ..errors import SettingsError, require
from ..strategies import epsilon_spent, noise_for
from ..tasks import TASKS, Task, task_name
from . import presets
from .applicable import check_alone, fits_from_sums, is_private, unmet
from .config import DATA_FRAME, MOST_CLIENTS, PATHS, Config, flag
from .derived import with_derived, without_stale
from .profiles import ASSUMED, read_profiles
from .resolved import FaultRates, LocalWork, Running, Schedule, Settings

Group = TypeVar("Group")

PAPER_BIN_SIZE = 1000
_NO_CLIENT_COLUMN = "--partition column needs a table that names its clients, as with --client-column."
_OFF = (False, 0, "none", "plain", "auto")
_OPEN_UNTIL_READ = {*presets.PRESET_SETTINGS, "kind", "clients", "partition", "bin_size", "trainer"}


def reading_of(config: Config) -> Reading:
    given = {each.name: getattr(config, each.name, None) for each in fields(Reading)}
    given["labels_optional"] = config.unsupervised or config.autoencoder
    if config.horizon:
        given["kind"] = "regression"
        given["target"] = config.target or (VALUE_COLUMN if config.client_per_column else None)
        # The target is a feature anyway, and an earlier run lists it among its own.
        others = tuple(name for name in config.features or () if name_key(name) != name_key(given["target"] or ""))
        require(
            others or not config.features or config.start_from,
            "A forecast always uses its target's past. To use nothing else, name the other columns in --exclude.",
        )
        given["features"] = others
    reading = ForecastReading if config.horizon else Reading
    return reading(**{name: value for name, value in given.items() if value is not None})


class TableFacts(NamedTuple):
    """What the settings depend on, and a server can know without any row."""

    target: Target | None
    task: str | None
    devices: int | None
    """How many the table names, if it names any."""
    has_anomalies: bool


def class_count(kind: str | None, target: Target | None) -> int:
    return 2 if kind == "binary" else len(target.classes) if target else 0


class Draft:
    """The settings of a run that is being prepared."""

    def __init__(self, config: Config, resuming: bool = False) -> None:
        config = config if resuming else without_stale(config)
        check_alone(config)
        for name in PATHS:
            lost = isinstance(getattr(config, name), str) and getattr(config, name) == DATA_FRAME
            require(not lost, f"This run was given a DataFrame, which is not stored with it. Pass the {name} again.")
        self.config, self._defaults = config, {name: each.default for name, each in Config.model_fields.items()}
        self._defaults["select_by"] = config.select_by  # its default waits for the table
        self.profiles = read_profiles(config.profiles)
        self.values = {name: value for name, value in config if value is not None or name not in _OPEN_UNTIL_READ}
        self.values |= {name: self.values[name] is not None for name in PATHS}
        if config.split == "auto":
            del self.values["split"]
        self.fill(preset="recipe" if config.strategy == "recipe" else "papers")
        self._refuse_idle()

    def copy(self) -> "Draft":
        other = copy.copy(self)
        other.values = dict(self.values)
        return other

    def fill(self, **defaults: Any) -> None:
        self.values |= {name: value for name, value in defaults.items() if self.values.get(name) is None}

    def settle(self, **choices: Any) -> None:
        """Replace an `auto` with what it came to."""
        self.values |= choices

    def __getitem__(self, name: str) -> Any:
        """Return a setting, or None where it has no effect."""
        return None if unmet(name, self.values) else self.values.get(name)

    def group(self, kind: type[Group], **more: Any) -> Group:
        names = [each.name for each in fields(kind)]  # type: ignore[arg-type]
        return kind(**{name: self[name] for name in names if self[name] is not None} | more)

    @property
    def private(self) -> bool:
        return is_private(self.values)

    @property
    def needs_servers_rows(self) -> bool:
        """Privacy, a method that scores local models, and the papers' protocol choose on rows that the server holds."""
        papers = self["preset"] == "papers" and not self.values["named"] and not fits_from_sums(self.values)
        name = self.values["strategy"]
        builder = plugins.load(name) if ":" in name else STRATEGIES[name]
        scores = callable(builder) and "score_fn" in inspect.signature(builder).parameters
        return bool(self.private or self["score_clients"] or scores or papers)

    def _refuse_idle(self) -> None:
        """Refuse a setting that the user gave, but that would have no effect."""
        for name, value in self.config:
            if name in (*PATHS, "derived") or value in (None, self._defaults[name]):
                continue
            is_off = value in _OFF and name != "holdout"
            if not is_off and (complaint := unmet(name, self.values)):
                raise SettingsError(f"{flag(name)} {complaint}.")

    def read(self, data: TableFacts) -> Task:
        """Settle all that follows from the table's columns. Return the task, as far as it is known."""
        values, target, named = self.values, data.target, data.devices is not None
        kind = target.kind if target else "binary"
        values["unsupervised"] |= values["autoencoder"] and not data.has_anomalies
        values["named"], values["labelled"] = named, target is not None
        self.fill(task=data.task, kind=kind)
        if target and not values["label_from_file"]:
            self.fill(target=target.name)
        require(named or self.config.partition != "column", _NO_CLIENT_COLUMN)
        if (count := data.devices) and self.config.clients != 1:
            require(count <= MOST_CLIENTS, f"The table names {count:,} clients, and the limit is {MOST_CLIENTS:,}.")
            asked = self.config.clients
            require(asked in (None, count), f"The table names {count} clients, so --clients {asked} cannot apply.")
            self.fill(clients=count, partition="column", compare=True)
        self.fill(clients=4 if kind == "regression" else 35, partition="iid", compare=False)
        self._fill_for_the_task(data)
        labels = {"all": True, kind: True, "fleet": values["partition"] == "column", "forecast": values["horizon"]}
        preset = presets.preset_values(values["preset"], {label for label, applies in labels.items() if applies})
        if values["autoencoder"]:
            preset.pop("hidden", None)
        if values.get("optimizer", preset["optimizer"]) != preset["optimizer"] and "lr" not in values:
            preset["lr"] = presets.OTHER_OPTIMIZERS_LR
        self.fill(**preset)
        self.classes = class_count(kind, target)
        task = self.task()
        best_local = values["strategy"] == "best-local" and "accuracy" in task.all_metrics
        self._defaults["select_by"] = "accuracy" if best_local else task.headline
        self.fill(select_by=self._defaults["select_by"])
        choices = (*task.all_metrics, "loss")
        require(
            values["select_by"] in choices,
            f"--select-by {values['select_by']!r} is not a metric of this target. Choose from: {', '.join(choices)}.",
        )
        # The papers' own protocol, on their own tables.
        if data.task and KNOWN_TABLES[data.task].recognised and values["preset"] == "papers":
            ordered = values["window"] or values["test_data"] or values["train_rows"] or values["gap"]
            if not ordered:
                self.fill(split="random")
        self.fill(gap=0 if values["window"] == "auto" else values["window"])
        self._refuse_idle()
        return task

    def note_rows(self, rows_a_device: float) -> None:
        """Settle what follows from the devices' sizes. Under privacy they may decide nothing."""
        more = presets.ROUNDS_ON_SHORT_LOGS.get(self["preset"])
        is_open = self.config.rounds is None and not self.private and not fits_from_sums(self.values)
        if more and is_open and self["partition"] == "column" and rows_a_device < presets.SHORT_LOG_ROWS:
            self.settle(rounds=more)

    def _fill_for_the_task(self, data: TableFacts) -> None:
        values = self.values
        normal_only = values["autoencoder"] or values["unsupervised"]
        registers = data.task is not None and KNOWN_TABLES[data.task].registers and not normal_only
        self.fill(
            bin_size=PAPER_BIN_SIZE if registers else 0,
            global_test=0.1 if values["holdout"] and not values["unsupervised"] else 0.2,
            trainer="cohort" if values["device"] != "cpu" else "auto" if values["model"] else "fused",
            compress="none",
        )
        if values["patience"]:
            self.fill(keep_best=True)
        if values["false_alarm_rate"]:
            self.fill(tune_threshold=False)
        if values["horizon"]:
            self.fill(split="time", gap=values["horizon"], window=0, quantiles=False, bin_size=0)
        if values["model"]:  # it may take single rows alone
            self.fill(window=0)
        if normal_only:
            self.fill(false_alarm_rate=0.01 if values["unsupervised"] else 0.05)
            self.fill(tune_threshold=True, quantiles=False, loss="mse")
        if fits_from_sums(values):
            self.fill(detector="covariance", rounds=1, bound=False)

    def task(self) -> Task:
        values, horizon = self.values, self.values["horizon"] or 0
        return TASKS[task_name(values["kind"], values["autoencoder"], values["unsupervised"], horizon)](
            classes=self.classes,
            error=self["loss"] or "mse",
            supervised=not values["unsupervised"],
            tune_threshold=bool(self["tune_threshold"]),
            false_alarm_rate=self["false_alarm_rate"] or 0.0,
            with_history=self["window"] not in (None, 0, "auto"),
            horizon=horizon,
        )

    def hidden(self, inputs: int) -> tuple[int, ...]:
        """Settle the network's shape, which depends on the encoding."""
        wide = default_hidden(min(inputs, 2 * presets.WIDEST_HIDDEN.get(self["preset"], inputs)))
        # An autoencoder narrows to fewer units than it has inputs, so that it cannot just copy them.
        narrow = max(1, min(inputs - 1, 16, (inputs + 1) // 2))
        self.fill(hidden=(wide[0], narrow, wide[1]) if self.values["autoencoder"] else wide)
        return tuple(self["hidden"] or ())

    def slow_down(self, history_inputs: int) -> None:
        """Lower the preset's learning rate for a model with many history inputs."""
        full = presets.HISTORY_INPUTS_AT_FULL_RATE.get(self["preset"], history_inputs)
        is_open = self.config.lr is None and not self["horizon"]
        if is_open and self["optimizer"] == "sgd" and history_inputs > full:
            self.settle(lr=float(f"{self['lr'] * full / history_inputs:.2g}"))

    def _privacy(self) -> Privacy:
        values = self.values
        if not self.private:
            return Privacy()
        self.fill(delta=min(1e-5, 0.1 / values["clients"]), dp_clip=0.1 if values["epsilon"] else 1.0)
        terms = values["rounds"], values["delta"], values["fraction"]
        if epsilon := values["epsilon"]:
            self.fill(dp_noise=noise_for(epsilon, *terms) if values["dp_noise"] is None else None)
            spent = epsilon_spent(values["dp_noise"], *terms)
            require(
                spent <= epsilon,
                f"{values['rounds']} rounds with a noise multiplier of {values['dp_noise']:.3g} would spend "
                f"ε = {spent:.3g}, but the budget is {epsilon:g}. A private run cannot go past the rounds that its "
                "noise was sized for. Use fewer --rounds, or start a new run without --dp-noise.",
            )
        return self.group(Privacy)

    def _method(self) -> Method:
        name = self["server_optimizer"] or "plain"
        own: dict[str, Any] = presets.SERVER_ADAM.get(self["preset"], {}) if name == "adam" else {}
        optimizer = replace(SERVER_OPTIMIZERS[name], **own)
        self.fill(server_lr=optimizer.lr, server_momentum=optimizer.momentum)
        optimizer = replace(optimizer, lr=self["server_lr"] or 1.0, momentum=self["server_momentum"] or 0.0)
        source = plugins.load(self.values["strategy"]) if ":" in self.values["strategy"] else None
        return self.group(Method, source=source, optimizer=optimizer, privacy=self._privacy())

    def finish(self) -> Settings:
        self._refuse_idle()
        task, method = self.task(), self._method()
        training = self.group(Training, loss=task.loss, epochs=self["local_epochs"] or 1, proximal_mu=0.0)
        resolved = {name: self[name] for name in Config.model_fields if name not in PATHS}
        for name in PATHS:
            path = getattr(self.config, name)
            is_file = isinstance(path, str) and (name, path) != ("profiles", ASSUMED)
            resolved[name] = str(Path(path).expanduser().absolute()) if is_file else path
        return Settings(
            with_derived(self.config, Config(**{name: value for name, value in resolved.items() if value is not None})),
            self.config.seed,
            task,
            self.group(LocalWork, training=training),
            method,
            self.group(Schedule, debounces=self["split"] not in SHUFFLED),
            self.group(FaultRates, profiles=self.profiles),
            self.group(Running),
            bool(self["compare"]),
        )
