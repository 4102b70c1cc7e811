"""Every setting of a run. The command line's flags and `config.toml` are both made from this one model."""

import tomllib
import types
import typing
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, ValidationError, field_validator

from .. import plugins
from ..errors import SettingsError, suggest

FORMAT = 3
"""The version of every file that a run or a study stores."""
DATA_FRAME = "<DataFrame>"
MOST_CLIENTS = 100_000
MOST_WINDOW = 100_000

READING, SPLITTING, FEDERATION, METHOD, SERVER, CLIENTS, PRIVACY, FAULTS, RUNNING = GROUPS = (
    "Reading", "Splitting", "Federation", "Method", "Server", "Clients", "Privacy", "Faults", "Running",
)  # fmt: skip
PATHS = ("data", "test_data", "incidents", "profiles")
NAMING_CLIENTS = ("client_column", "client_per_file", "client_per_folder", "client_per_column")
_KEYWORDS = (
    "task", "kind", "split", "partition", "strategy", "preset", "select_by", "server_optimizer", "dp_side", "rebalance",
    "optimizer", "loss", "trainer", "device", "engine", "window", "personal", "detector", "attack", "compress",
)  # fmt: skip


def _flag(group: str | None, default: Any, description: str, shown: str | None = None, **bounds: Any) -> Any:
    """`shown` describes a default that depends on the table or the preset. A setting with no group has no flag."""
    return Field(default, description=description, json_schema_extra={"group": group, "shown": shown}, **bounds)


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) else value


def _listed(value: Any) -> Any:
    value = _text(value)
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _arguments(value: Any) -> Any:
    """Take `NAME=VALUE`, or a list of those. A value is read as in TOML, and otherwise as text."""
    if not isinstance(value, str | list | tuple):
        return value
    arguments = {}
    for entry in [value] if isinstance(value, str) else value:
        name, equals, text = str(entry).partition("=")
        if not (name.strip() and equals):
            raise ValueError("should be NAME=VALUE")
        arguments[name := name.strip().replace("-", "_")] = text
        with suppress(tomllib.TOMLDecodeError):
            arguments[name] = tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")["value"]
    return arguments


Label = Annotated[str, BeforeValidator(_text)]
Names = Annotated[tuple[Label, ...], BeforeValidator(_listed)]
Widths = Annotated[tuple[Annotated[int, Field(ge=1, le=16_384)], ...], BeforeValidator(_listed)]
Arguments = Annotated[dict[str, JsonValue], BeforeValidator(_arguments)]
Window = Annotated[int, Field(ge=0, le=MOST_WINDOW)] | Literal["auto"]


class Config(BaseModel):
    """The settings of a run. One that is left as None takes the default of the table and the preset, or is off."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    # fmt: off
    data: Any = _flag(READING, None, "A table, or a folder of tables.", "the task's synthetic stand-in")
    task: str | None = _flag(
        READING, None, "A known table: fleet, meters, modbus, fridge, garage-door, gps-tracker, motion-light, "
        "thermostat, weather or power.", "from the columns; modbus with no --data")
    target: Label | None = _flag(READING, None, "The column to predict.", "the task's")
    features: Names | None = _flag(READING, None, "The columns to learn from, as A,B.", "every reading")
    exclude: Names | None = _flag(READING, None, "Columns that are no features, as A,B.")
    client_column: Label | None = _flag(READING, None, "Make one client for each value of this column.")
    client_per_file: bool = _flag(READING, False, "Make one client for each file of the folder.")
    client_per_folder: bool = _flag(READING, False, "Make one client for each subfolder.")
    client_per_column: bool = _flag(
        READING, False, "Make one client for each column of numbers. Its one reading is called value.")
    incidents: Any = _flag(
        READING, None, "A table of a device, a start and an end. Rows within one are anomalies, in the target label.")
    label_from_file: bool = _flag(READING, False, "Each file's name is its rows' label, and the target.")
    kind: Literal["binary", "multiclass", "regression"] | None = _flag(
        READING, None, "The kind of problem.", "from the target")
    anomaly: Label | None = _flag(
        READING, None, "The label that means an anomaly.", "1, true, an alarming word, or the rarer")
    normal: Label | None = _flag(READING, None, "Detect every label but this one.")
    missing: Names | None = _flag(
        READING, None, "Codes that mean no reading, as V,W, or none.", "a repeated, far-off code such as -999")
    columns: Names | None = _flag(READING, None, "Names for a file with no header, as A,B,C.", "1,2,3…")
    pivot: Names | None = _flag(
        READING, None, "A long table's columns NAME,VALUE: the one that names the quantity, and the one that holds it.")
    decimal: Literal[".", ","] | None = _flag(READING, None, "The decimal mark.", "from the cells")
    time_column: Label | None = _flag(READING, None, "The column or columns of time.", "the table's timestamp")

    split: str = _flag(
        SPLITTING, "auto", "Which rows test: time, client, blocks, random or grouped. auto takes the strictest that "
        "the table can bear.")
    test_data: Any = _flag(SPLITTING, None, "A table or folder to take the hold-out from.")
    train_rows: int | None = _flag(
        SPLITTING, None, "Learn from each device's first N rows, and hold the rest out.", ge=3)
    global_test: float | None = _flag(
        SPLITTING, None, "The share of rows in the validation set, on which everything is chosen.",
        "0.1; 0.2 with no hold-out or no labels",
        gt=0, lt=0.5)
    holdout: float = _flag(SPLITTING, 0.1, "The share of rows kept for the final scores.", ge=0, lt=0.5)
    gap: int | None = _flag(
        SPLITTING, None, "The fewest rows between the parts of a device's rows.", "a --window that is given", ge=0)

    clients: int | None = _flag(
        FEDERATION, None, "The number of clients; 1 is centralised training.", "the table's; 35, or 4 for regression",
        ge=1, le=MOST_CLIENTS)
    rounds: int | None = _flag(FEDERATION, None, "The number of rounds.", "the preset's", ge=1, le=1_000_000)
    fraction: float = _flag(FEDERATION, 1.0, "The share of clients that take part in a round.", gt=0, le=1)
    partition: str | None = _flag(
        FEDERATION, None, "How a table that names no clients is shared: iid, hetero, skewed, dirichlet, quantity, "
        "shards, sorted or clusters. A table that names its clients is shared by column.", "iid")
    alpha: float = _flag(
        FEDERATION, 0.5, "The concentration of dirichlet and quantity; less is more uneven.", ge=0.001, le=1e6)
    shards: int = _flag(FEDERATION, 2, "How many shards each client draws.", ge=1)
    sort_by: Label | None = _flag(FEDERATION, None, "The column that --partition sorted cuts up.", "the target")
    exchange: int = _flag(
        FEDERATION, 0, "Rows at its edges that each client shares. This gives up privacy.", ge=0, le=1000)
    compare: bool | None = _flag(
        FEDERATION, None, "Also train each client alone, and all rows pooled.", "on when the table names its clients")

    strategy: str = _flag(
        METHOD, "recipe", "recipe, fedavg, best-local, fedprox, scaffold, fednova, median, trimmed-mean, krum, "
        "bounds-fusion, fedbuff, hierfavg, ifca, oort, moon, fedlc, fedproto, or pkg.module:name.")
    preset: Literal["recipe", "papers"] | None = _flag(
        METHOD, None, "The defaults of the encoding, the local training and the server's step.",
        "recipe; papers when --strategy names another")
    set: Arguments | None = _flag(METHOD, None, "An argument for the strategy, as NAME=VALUE. Repeatable.")
    window: Window | None = _flag(
        METHOD, None, "Rows of its device's history behind each row, or auto; 0 for none.", "auto in the recipe")
    personal: Literal["auto", "none", "scale", "finetune", "head", "ditto", "alone"] | None = _flag(
        METHOD, None, "What each client keeps for itself.", "auto in the recipe, when the table names its clients")
    horizon: int | None = _flag(METHOD, None, "Forecast the target for each of a device's next N steps.", ge=1, le=1000)
    unsupervised: bool = _flag(METHOD, False, "Learn what is normal. Labels, if any, only score the result.")
    detector: Literal["covariance", "forecast"] | None = _flag(METHOD, None, "What --unsupervised fits.", "covariance")
    autoencoder: bool = _flag(METHOD, False, "Train on normal rows alone, and alarm on those badly reconstructed.")
    false_alarm_rate: float | None = _flag(
        METHOD, None, "The share of normal rows that may alarm.", "0.01 without labels", gt=0, lt=0.5)
    bin_size: int | None = _flag(
        METHOD, None, "One-hot numbers in bins of this size; 0 standardises them.", "1000 for modbus, else 0",
        ge=0, le=65_536)
    quantiles: bool | None = _flag(METHOD, None, "Add inputs at the quantiles of numbers.", "the preset's")
    top_k: int = _flag(METHOD, 1, "How many of the best local models best-local averages.", ge=1)
    proximal_mu: float = _flag(METHOD, 0.1, "How hard fedprox pulls clients towards the global model.", gt=0)
    distrust: float = _flag(METHOD, 0.2, "The share of clients that krum and trimmed-mean distrust.", ge=0, lt=0.5)

    bound: bool | None = _flag(SERVER, None, "Bound each client's update and its claim of rows.", "on in the recipe")
    server_optimizer: Literal["plain", "momentum", "adam", "yogi"] | None = _flag(
        SERVER, None, "The server's step.", "the preset's")
    server_lr: float | None = _flag(SERVER, None, "The rate of the server's step.", "the optimiser's", gt=0, le=1000)
    server_momentum: float | None = _flag(SERVER, None, "Its momentum.", "the optimiser's", ge=0, lt=1)
    smoothing: float | None = _flag(
        SERVER, None, "Predict with a running mean of the rounds' models, which keeps this share a round.",
        "the preset's", ge=0, lt=1)
    min_updates: int = _flag(SERVER, 1, "With fewer valid updates, a round leaves the model as it was.", ge=1)
    select_by: str | None = _flag(
        SERVER, None, "The metric that chooses models: accuracy, precision, recall, f1, roc_auc, average_precision, "
        "mae, rmse, r2 or loss.", "f1 or mae; accuracy for best-local")
    tune_threshold: bool | None = _flag(
        SERVER, None, "Choose the alarm threshold for the best F1 on the validation set.", "on in the recipe")
    keep_best: bool | None = _flag(
        SERVER, None, "End with the best round's model, not the last.", "on in the recipe, and with --patience")
    patience: int | None = _flag(SERVER, None, "Stop after this many rounds with no better model.", ge=1)
    score_clients: bool = _flag(SERVER, False, "Record every local model's score, as best-local does.")

    rebalance: str | None = _flag(
        CLIENTS, None, "none, random, smote, adasyn, undersample, density or gan.", "the preset's")
    local_epochs: int | None = _flag(CLIENTS, None, "Epochs a round.", "the preset's", ge=1, le=100_000)
    batch_size: int | None = _flag(CLIENTS, None, "Rows a step.", "the preset's", ge=1, le=65_536)
    optimizer: Literal["rmsprop", "adam", "sgd"] | None = _flag(CLIENTS, None, "The local optimiser.", "the preset's")
    lr: float | None = _flag(CLIENTS, None, "The local learning rate.", "the preset's", gt=0, le=1e6)
    momentum: float = _flag(CLIENTS, 0.0, "The momentum of local SGD.", ge=0, lt=1)
    weight_decay: float | None = _flag(
        CLIENTS, None, "The local optimiser's weight decay.", "0; 0.002 for a forecast in the recipe", ge=0)
    clip_norm: float | None = _flag(CLIENTS, None, "The longest gradient; 0 for no limit.", "the preset's", ge=0)
    loss: Literal["mse", "mae"] | None = _flag(CLIENTS, None, "The regression's loss.", "the preset's")
    hidden: Widths | None = _flag(CLIENTS, None, "Hidden widths, as 64,64.", "the preset's", max_length=16)
    model: str | None = _flag(CLIENTS, None, "pkg.module:factory, where factory(inputs, outputs) returns an nn.Module.")
    mods: Names | None = _flag(CLIENTS, None, "Flower mods for every client, as pkg.module:mod.")
    trainer: Literal["auto", "fused", "torch", "cohort"] | None = _flag(
        CLIENTS, None, "The code that trains each client.", "fused; auto for a --model; cohort on a GPU")
    device: str = _flag(CLIENTS, "cpu", "cpu or cuda.", pattern=r"^(cpu|cuda)$")
    compress: Literal["none", "fp16", "int8", "topk"] | None = _flag(CLIENTS, None, "How updates travel.", "none")

    epsilon: float | None = _flag(PRIVACY, None, "The privacy budget ε, for one client's whole data.", ge=0.01, le=1000)
    delta: float | None = _flag(
        PRIVACY, None, "The budget's δ.", "1e-05, or a tenth of one over the clients if that is less", ge=1e-12, lt=0.5)
    dp_noise: float | None = _flag(PRIVACY, None, "The noise multiplier.", "the least that --epsilon allows", ge=0)
    dp_clip: float | None = _flag(
        PRIVACY, None, "The longest update. With --epsilon it adapts from there.", "1; 0.1 with --epsilon", gt=0)
    dp_side: Literal["server", "client"] = _flag(PRIVACY, "server", "Who clips the updates, under --dp-noise.")

    profiles: Any = _flag(
        FAULTS, None, "A table of kinds of device, with their share, speed, link, power and hours online; or assumed, "
        "for an example.")
    dropout: float = _flag(FAULTS, 0.0, "The chance that a client misses a round.", ge=0, lt=1)
    slow_devices: float = _flag(FAULTS, 0.0, "The share of clients that train slowly.", ge=0, le=1)
    slow_links: float = _flag(FAULTS, 0.0, "The share of clients on a slow link.", ge=0, le=1)
    slowdown: float = _flag(FAULTS, 10.0, "How many times slower they are.", ge=1)
    step_seconds: float = _flag(FAULTS, 0.01, "Simulated seconds that a step takes on a device.", ge=0)
    bandwidth: float = _flag(FAULTS, 1e6, "Simulated bytes a second on a link.", gt=0)
    round_timeout: float | None = _flag(FAULTS, None, "Simulated seconds after which an update is late.", gt=0)
    flip_labels: float = _flag(FAULTS, 0.0, "The share of clients whose labels are flipped.", ge=0, le=1)
    poison: float = _flag(FAULTS, 0.0, "The share of clients that attack.", ge=0, le=1)
    attack: Literal["reverse", "noise", "scale", "alie", "ipm"] = _flag(FAULTS, "reverse", "What they send.")

    engine: Literal["ray", "flower", "local"] = _flag(RUNNING, "ray", "Where clients run. All give the same model.")
    workers: int | None = _flag(RUNNING, None, "Worker processes.", "one a core", ge=1, le=4096)
    ray_address: str | None = _flag(RUNNING, None, "Run on the Ray cluster at this address.")
    client_timeout: float = _flag(
        RUNNING, 3600.0, "Real seconds to wait for a worker before the run fails.", gt=0, le=1e7)
    start_from: Path | None = _flag(RUNNING, None, "Begin with this run's model and encoding, on this table.")
    seed: int = _flag(RUNNING, 0, "Decides every random draw.", ge=0, lt=1 << 63)
    out: Path | None = _flag(RUNNING, None, "A new or empty folder for the results.", "a new folder in runs/")
    derived: dict[str, Any] | None = _flag(None, None, "The values that a run worked out for itself, and from what.")
    # fmt: on

    def __init__(self, _where: str = "", /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            fault = error.errors()[0]
            name = str(fault["loc"][0])
            if fault["type"] == "extra_forbidden":
                hint = suggest(name, Config.model_fields)
                raise SettingsError(f"{_where}There is no setting {name!r}. {hint}") from None
            reason = fault["msg"].removeprefix("Input ").removeprefix("Value error, ")
            raise SettingsError(f"{_where}{name if _where else flag(name)} {settings[name]!r}: {reason}.") from None

    @field_validator("strategy", "model", mode="before")
    @classmethod
    def _name_or_object(cls, value: Any) -> Any:
        plain = value is None or isinstance(value, str | int | float | list | tuple | dict)
        return value if plain else plugins.name_of(value)

    @field_validator(*_KEYWORDS, mode="before")
    @classmethod
    def _in_any_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) and ":" not in value else value

    @field_validator(*PATHS)
    @classmethod
    def _path_or_frame(cls, data: Any) -> Any:
        if isinstance(data, str | Path):
            return str(data)
        frames = data.values() if isinstance(data, dict) and data else [data]
        if data is not None and not all(hasattr(frame, "iloc") for frame in frames):
            raise ValueError("should be a path, a pandas DataFrame, or a dict of those by device")
        return data

    @classmethod
    def checked(cls, settings: Mapping[str, Any], where: str = "") -> Self:
        """Like `Config(**settings)`, for names with hyphens too. A message begins with `where`."""
        return cls(where, **{name.replace("-", "_"): value for name, value in settings.items()})

    def but(self, **changes: Any) -> Self:
        """Return these settings with some changed. The changes are checked like any others."""
        return self.checked(overridden({name: getattr(self, name) for name in self.model_fields_set}, changes))

    def user_code(self) -> list[str]:
        """Return every `pkg.module:name` among the settings."""
        return [
            reference for reference in (self.strategy, self.model, *(self.mods or ())) if reference and ":" in reference
        ]

    def stored(self) -> dict[str, Any]:
        """Return the settings as `config.toml` holds them. A repeated run needs a folder of its own."""
        paths = {name: getattr(self, name) for name in PATHS if getattr(self, name) is not None}
        return {name: path if isinstance(path, str) else DATA_FRAME for name, path in paths.items()} | self.model_dump(
            mode="json", exclude_none=True, exclude={"out", *PATHS}
        )


def overridden(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A setting that is given anew is no longer one that a run worked out."""
    changes = {name.replace("-", "_"): value for name, value in changes.items()}
    derived = {name: value for name, value in (settings.get("derived") or {}).items() if name not in changes}
    return {**settings, **({"derived": derived} if derived else {}), **changes}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def kind_of(name: str) -> Any:
    """Return a setting's type, without its None."""
    annotation = Config.model_fields[name].annotation
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation)[0] if is_union else annotation


def described(name: str) -> tuple[str, str]:
    """Return a setting's meaning and its default, as the help and the manual give them."""
    field: Any = Config.model_fields[name]
    kind = kind_of(name)
    choices = typing.get_args(kind) if typing.get_origin(kind) is Literal and name != "decimal" else ()
    default = "" if field.default is None or kind is bool else str(field.default)
    meaning = field.description + f" One of {', '.join(choices)}." * bool(choices)
    return meaning, field.json_schema_extra["shown"] or default
