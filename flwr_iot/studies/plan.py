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

Settings = dict[str, Any]
Baseline = Literal["centralised", "alone", "boosting"]
FINDERS = {"find": "data", "find_test": "test_data"}
_SET_BY_THE_STUDY = ("seed", "out", "engine", "workers", "ray_address")


def _dotted(axes: Any) -> Any:
    """TOML reads `set.q = [1, 2]` as a table within a table."""
    if not isinstance(axes, dict) or not isinstance(axes.get("set"), dict):
        return axes
    return {name: each for name, each in axes.items() if name != "set"} | {
        f"set.{k}": v for k, v in axes["set"].items()
    }


Axes = Annotated[dict[str, Annotated[list[Any], Field(min_length=1)]], BeforeValidator(_dotted)]


class Experiment(BaseModel):
    """Every method is run in every case. Methods are compared within a case."""

    model_config = ConfigDict(extra="forbid")

    title: str = "Comparison"
    note: str = ""
    settings: Settings = {}
    grid: Axes = {}
    panels: list[str] = []
    """The settings of `grid` that make cases. The others make methods."""
    cases: dict[str, Settings] = {}
    methods: dict[str, Settings] = {}
    sweep: Axes = {}
    """Values to try for every method. For each seed, the one that does best on the validation set stands."""
    baselines: list[Baseline] = []
    target_score: float | None = None
    show_data: bool = False

    def _crossed(self, named: dict[str, Settings], keys: list[str]) -> dict[str, Settings]:
        crossed = {}
        for (name, settings), *values in itertools.product(
            (named or {"": {}}).items(), *(self.grid[key] for key in keys)
        ):
            chosen = dict(zip(keys, values, strict=True))
            labels = [
                value if isinstance(value, str) else f"{key.removeprefix('set.')} {value}"
                for key, value in chosen.items()
            ]
            crossed[", ".join(filter(None, [name, *labels]))] = settings | chosen
        return crossed

    def all_cases(self) -> dict[str, Settings]:
        return self._crossed(self.cases, self.panels)

    def all_methods(self) -> dict[str, Settings]:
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
    settings: Settings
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
        hint = "It belongs under [settings]." if name in Config.model_fields else suggest(name, Study.model_fields)
        raise SettingsError(
            f"{path}: {place}: {fault['msg']}. {hint * (fault['type'] == 'extra_forbidden')}".strip()
        ) from None
    if study.experiment and (stray := study.model_fields_set - {"title", "note", "seeds", "settings", "experiment"}):
        raise SettingsError(f"{path}: {min(stray)} belongs inside an [[experiment]].")
    for experiment in study.experiments:
        if stray := set(experiment.panels) - set(experiment.grid):
            raise SettingsError(f"{path}: panels names {min(stray)!r}, which is not in the grid.")
        runs = len(study.seed_list) * max(1, len(experiment.cases)) * max(1, len(experiment.methods))
        if runs * math.prod(map(len, (*experiment.grid.values(), *experiment.sweep.values()))) > MOST_RUNS:
            raise SettingsError(f"{path} asks for more than {MOST_RUNS:,} runs, which is the limit.")
    return study, path.parent


def _checked_names(settings: Settings) -> Settings:
    settings = {name.replace("-", "_"): value for name, value in settings.items()}
    for name in settings:
        if name in _SET_BY_THE_STUDY:
            raise SettingsError(f"A study sets {name} itself. Use seeds, --out, --workers or --ray-address.")
        if name not in Config.model_fields and name not in FINDERS and not name.startswith("set."):
            raise SettingsError(f"There is no setting {name!r}. {suggest(name, Config.model_fields)}")
    return settings


def _layered(layers: list[Settings], folder: Path) -> Settings:
    """Later layers win. An argument of the strategy may be given on its own, as `set.NAME`."""
    settings: Settings = {}
    for layer in layers:
        for name, value in anchored(_checked_names(layer), folder).items():
            if name == "set" or name.startswith("set."):
                given = Config.checked({"set": value if name == "set" else {name.removeprefix("set."): value}}).set
                settings["set"] = settings.get("set", {}) | (given or {})
            else:
                settings[name] = value
    return settings


def _candidates(experiment: Experiment, own: Settings) -> Iterator[Settings]:
    sweep = own.get("sweep", {})
    if not isinstance(sweep, dict) or not all(
        isinstance(values, list) and values for values in _dotted(sweep).values()
    ):
        raise SettingsError("A method's sweep lists values for each setting, as sweep = { lr = [0.01, 0.1] }.")
    sweep = experiment.sweep | _dotted(sweep)
    return (dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values()))


def entries(study: Study, folder: Path, quick: bool) -> list[Entry]:
    found, seeds = [], study.seed_list[: QUICK_SEEDS if quick else None]
    for number, experiment in enumerate(study.experiments):
        methods = experiment.all_methods()
        rows: list[tuple[str, Settings, Baseline | None]] = [(name, own, None) for name, own in methods.items()]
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
