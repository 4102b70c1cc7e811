"""A study's file, and the runs that it comes to."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ..errors import SettingsError, suggest
from ..settings.config import Config
from ..settings.files import anchored, read_toml

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
MOST_RUNS = 100_000
QUICK_SEEDS, QUICK_ROUNDS = 2, 4

GivenSettings = dict[str, Any]
Baseline = Literal["centralised", "alone", "boosting"]
FINDERS = {"find": "data", "find_test": "test_data"}
_SET_BY_THE_STUDY = ("seed", "out", "engine", "workers", "ray_address")


def _dotted(axes: Any) -> Any:
    """TOML reads `set.q = [1, 2]` as a table within a table."""
    if not isinstance(axes, dict) or not isinstance(axes.get("set"), dict):
        return axes
    others = {name: values for name, values in axes.items() if name != "set"}
    return others | {f"set.{name}": values for name, values in axes["set"].items()}


Axes = Annotated[dict[str, Annotated[list[Any], Field(min_length=1)]], BeforeValidator(_dotted)]


class Experiment(BaseModel):
    """Every method is run in every case. Methods are compared within a case."""

    model_config = ConfigDict(extra="forbid")

    title: str = "Comparison"
    note: str = ""
    settings: GivenSettings = {}
    grid: Axes = {}
    panels: list[str] = []
    """The settings of `grid` that make cases. The others make methods."""
    cases: dict[str, GivenSettings] = {}
    methods: dict[str, GivenSettings] = {}
    sweep: Axes = {}
    """Values to try for every method. For each seed, the one that does best on the validation set stands."""
    baselines: list[Baseline] = []
    target_score: float | None = None
    show_data: bool = False

    def _label(self, key: str, value: Any) -> str:
        """A word stands for itself, unless a baseline has that name too, as under `personal = ["auto", "alone"]`."""
        if isinstance(value, str) and value not in self.baselines:
            return value
        return f"{key.removeprefix('set.')} {value}"

    def _crossed(self, named: dict[str, GivenSettings], keys: list[str]) -> dict[str, GivenSettings]:
        crossed = {}
        for name, settings in (named or {"": {}}).items():
            for values in itertools.product(*(self.grid[key] for key in keys)):
                chosen = dict(zip(keys, values, strict=True))
                labels = [self._label(key, value) for key, value in chosen.items()]
                crossed[", ".join(filter(None, [name, *labels]))] = settings | chosen
        return crossed

    def all_cases(self) -> dict[str, GivenSettings]:
        return self._crossed(self.cases, self.panels)

    def all_methods(self) -> dict[str, GivenSettings]:
        return self._crossed(self.methods, [key for key in self.grid if key not in self.panels])


class Study(Experiment):
    """Its own settings apply to every experiment. With no `experiment`, it is its own single one."""

    title: str = "Study"
    seeds: Annotated[int, Field(ge=1, le=MOST_RUNS)] | Annotated[list[int], Field(min_length=1)] = 3
    experiment: list[Experiment] = []

    @property
    def experiments(self) -> list[Experiment]:
        return self.experiment or [self]

    @property
    def seed_list(self) -> list[int]:
        return list(range(self.seeds)) if isinstance(self.seeds, int) else list(dict.fromkeys(self.seeds))


@dataclass(frozen=True)
class Entry:
    """One method, in one case, with one seed."""

    experiment: int
    case: str
    method: str
    seed: int
    settings: GivenSettings
    baseline: Baseline | None = None
    swept: tuple[tuple[str, Any], ...] = ()
    """What this entry tries. Those that differ in this alone are candidates for one row of the results."""


def read_study(source: str | Path | dict[str, Any]) -> tuple[Study, Path]:
    """Return the study, and the folder that its relative paths start at."""
    if isinstance(source, dict):
        content, path = source, Path("the study")
    else:
        path = BUILT_IN.get(str(source), Path(source))
        if not path.exists():
            raise SettingsError(f"{source} is neither a file nor a built-in study. {suggest(str(source), BUILT_IN)}")
        content = read_toml(path)[0]
    try:
        study = Study.model_validate(content)
    except ValidationError as error:
        fault = error.errors()[0]
        place, name = ".".join(map(str, fault["loc"])), str(fault["loc"][-1])
        message = f"{path}: {place}: {fault['msg']}."
        if fault["type"] == "extra_forbidden":
            hint = "It belongs under [settings]." if name in Config.model_fields else suggest(name, Study.model_fields)
            message = f"{path}: {place} is not a key of a study. {hint}"
        raise SettingsError(message) from None
    if study.experiment and (stray := study.model_fields_set - {"title", "note", "seeds", "settings", "experiment"}):
        raise SettingsError(f"{path}: {min(stray)} belongs inside an [[experiment]].")
    for experiment in study.experiments:
        if stray := set(experiment.panels) - set(experiment.grid):
            raise SettingsError(f"{path}: panels names {min(stray)!r}, which is not in the grid.")
        if clashing := experiment.methods.keys() & experiment.baselines:
            raise SettingsError(f"{path}: {min(clashing)!r} names both a method and a baseline. Rename the method.")
        runs = len(study.seed_list) * max(1, len(experiment.cases)) * max(1, len(experiment.methods))
        if runs * math.prod(map(len, (*experiment.grid.values(), *experiment.sweep.values()))) > MOST_RUNS:
            raise SettingsError(f"{path} asks for more than {MOST_RUNS:,} runs, which is the limit.")
    return study, path.parent


def _checked_names(settings: GivenSettings) -> GivenSettings:
    settings = {name.replace("-", "_"): value for name, value in settings.items()}
    for name in settings:
        if name in _SET_BY_THE_STUDY:
            raise SettingsError(f"A study sets {name} itself. Use the key seeds, --out, --workers or --ray-address.")
        if name not in Config.model_fields and name not in FINDERS and not name.startswith("set."):
            raise SettingsError(f"There is no setting {name!r}. {suggest(name, Config.model_fields)}")
    return settings


def _layered(layers: list[GivenSettings], folder: Path) -> GivenSettings:
    """Later layers win. An argument of the strategy may be given on its own, as `set.NAME`."""
    settings: GivenSettings = {}
    for layer in layers:
        for name, value in anchored(_checked_names(layer), folder).items():
            if name == "set" or name.startswith("set."):
                given = Config.checked({"set": value if name == "set" else {name.removeprefix("set."): value}}).set
                settings["set"] = settings.get("set", {}) | (given or {})
            else:
                settings[name] = value
    return settings


def _candidates(experiment: Experiment, own: GivenSettings) -> Iterator[GivenSettings]:
    sweep = _dotted(own.get("sweep", {}))
    if not isinstance(sweep, dict) or not all(isinstance(values, list) and values for values in sweep.values()):
        raise SettingsError("A method's sweep must list values for each setting, as in sweep = { lr = [0.01, 0.1] }.")
    sweep = experiment.sweep | sweep
    return (dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values()))


def entries(study: Study, folder: Path, quick: bool) -> list[Entry]:
    found, seeds = [], study.seed_list[: QUICK_SEEDS if quick else None]
    for number, experiment in enumerate(study.experiments):
        methods = experiment.all_methods()
        rows: list[tuple[str, GivenSettings, Baseline | None]] = [(name, own, None) for name, own in methods.items()]
        rows += [(name, next(iter(methods.values())), name) for name in experiment.baselines]
        for (case, shared), (method, own, baseline) in itertools.product(experiment.all_cases().items(), rows):
            plain = {name: value for name, value in own.items() if name != "sweep"}
            for tried in _candidates(experiment, own):
                settings = _layered([study.settings, experiment.settings, shared, plain, tried], folder)
                name = method or settings.get("strategy", "recipe")
                found += [Entry(number, case, name, seed, settings, baseline, tuple(tried.items())) for seed in seeds]
                if len(found) > MOST_RUNS * len(study.experiments):
                    raise SettingsError(f"The study asks for more than {MOST_RUNS:,} runs, which is the limit.")
    return found
