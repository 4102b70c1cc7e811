"""Every setting of a run. The command line's flags and `config.toml` are both made from this one model."""

import tomllib
import types
import typing
from collections.abc import Mapping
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
        name, toml = name.strip().replace("-", "_"), text.lower() if text in ("True", "False") else text
        try:
            arguments[name] = tomllib.loads(f"value = {toml}")["value"]
        except tomllib.TOMLDecodeError:
            arguments[name] = text
    return arguments


Label = Annotated[str, BeforeValidator(_text)]
Names = Annotated[tuple[Label, ...], BeforeValidator(_listed)]
Widths = Annotated[tuple[Annotated[int, Field(ge=1, le=16_384)], ...], BeforeValidator(_listed)]
Arguments = Annotated[dict[str, JsonValue], BeforeValidator(_arguments)]
Window = Annotated[int, Field(ge=0, le=MOST_WINDOW)] | Literal["auto"]


class Config(BaseModel):
    """The settings of a run. Those that you leave out get defaults that suit the table and the preset."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    # fmt: off
    data: Any = _flag(READING, None, "The file, or the folder of files, to learn from.", "the task's synthetic data")
    task: str | None = _flag(
        READING, None, "A built-in task, which sets the target and the features: fleet, meters, modbus, fridge, "
        "garage-door, gps-tracker, motion-light, thermostat, weather or power.",
        "recognised from the columns; modbus without --data")
    target: Label | None = _flag(READING, None, "The column to predict.", "the task's")
    features: Names | None = _flag(READING, None, "The columns to learn from, as A,B.", "every reading")
    exclude: Names | None = _flag(READING, None, "Columns to leave out of the features, as A,B.")
    client_column: Label | None = _flag(READING, None, "The column that names each row's device. Each is a client.")
    client_per_file: bool = _flag(READING, False, "Make one client for each file in the folder.")
    client_per_folder: bool = _flag(READING, False, "Make one client for each subfolder.")
    client_per_column: bool = _flag(
        READING, False, "Make one client for each column of numbers. Its readings are then called value.")
    incidents: Any = _flag(
        READING, None, "A table of faults, each with a device, a start and an end. Rows within a fault are labelled "
        "as anomalies, in a new column called label.")
    label_from_file: bool = _flag(READING, False, "Label each row with the name of its file, and predict that.")
    kind: Literal["binary", "multiclass", "regression"] | None = _flag(
        READING, None, "The kind of problem.", "judged from the target")
    anomaly: Label | None = _flag(
        READING, None, "The label that means an anomaly.", "1, true, a word such as fault, or the rarer label")
    normal: Label | None = _flag(READING, None, "The label that means normal. Every other label is an anomaly.")
    missing: Names | None = _flag(
        READING, None, "The codes that stand for a missing reading, as V,W, or none.",
        "a repeated, far-off value such as -999")
    columns: Names | None = _flag(READING, None, "Column names for a file that has no header, as A,B,C.", "1,2,3…")
    pivot: Names | None = _flag(
        READING, None, "For a table with one reading in each row: the column that names the sensor and the column "
        "that holds its value, as NAME,VALUE.")
    decimal: Literal[".", ","] | None = _flag(READING, None, "The decimal mark.", "judged from the cells")
    time_column: Label | None = _flag(
        READING, None, "The column or columns that hold each row's time.", "the table's timestamp")

    split: str = _flag(
        SPLITTING, "auto", "How to choose the test rows: time, client, blocks, random or grouped. auto takes the "
        "strictest split that the table allows.")
    test_data: Any = _flag(SPLITTING, None, "Take the test rows from this other file or folder.")
    train_rows: int | None = _flag(
        SPLITTING, None, "Learn from each device's first N rows, and test on the rest.", ge=3)
    global_test: float | None = _flag(
        SPLITTING, None, "The share of rows in the validation set, which the run uses to make its choices.",
        "0.1; 0.2 with --holdout 0 or --unsupervised", gt=0, lt=0.5)
    holdout: float = _flag(SPLITTING, 0.1, "The share of rows to hold out for the final scores.", ge=0, lt=0.5)
    gap: int | None = _flag(
        SPLITTING, None, "Leave at least N rows unused between a device's training, validation and test rows.",
        "--window, if you give it a number", ge=0)

    clients: int | None = _flag(
        FEDERATION, None, "The number of clients. With 1, training is centralised.",
        "the table's devices; otherwise 35, or 4 for a regression", ge=1, le=MOST_CLIENTS)
    rounds: int | None = _flag(FEDERATION, None, "The number of rounds.", "the preset's", ge=1, le=1_000_000)
    fraction: float = _flag(FEDERATION, 1.0, "The share of clients that take part in each round.", gt=0, le=1)
    partition: str | None = _flag(
        FEDERATION, None, "How to divide the rows among clients, if the table names no devices: iid, hetero, skewed, "
        "dirichlet, quantity, shards, sorted or clusters. If it names them, the partition is column.", "iid")
    alpha: float = _flag(
        FEDERATION, 0.5, "The concentration of the dirichlet and quantity partitions. Lower is more uneven.",
        ge=0.001, le=1e6)
    shards: int = _flag(FEDERATION, 2, "How many shards each client gets, under --partition shards.", ge=1)
    sort_by: Label | None = _flag(FEDERATION, None, "The column to sort by, under --partition sorted.", "the target")
    exchange: int = _flag(
        FEDERATION, 0, "Each client shares N raw rows from the edges of its ranges with the others. This gives up "
        "privacy.", ge=0, le=1000)
    compare: bool | None = _flag(
        FEDERATION, None, "For comparison, also train each client alone, and one model on all rows.",
        "on if the table names its devices")

    strategy: str = _flag(
        METHOD, "recipe", "The federated method: recipe, fedavg, best-local, fedprox, scaffold, fednova, median, "
        "trimmed-mean, krum, bounds-fusion, fedbuff, hierfavg, ifca, oort, moon, fedlc, fedproto, or your own as "
        "pkg.module:name.")
    preset: Literal["recipe", "papers"] | None = _flag(
        METHOD, None, "Which defaults to use for the encoding, the local training and the server's step.",
        "recipe; papers if --strategy is not recipe")
    set: Arguments | None = _flag(METHOD, None, "An argument for the strategy, as NAME=VALUE. You can repeat it.")
    window: Window | None = _flag(
        METHOD, None, "How many rows of a device's history the model sees: a number, 0 for none, or auto.",
        "auto in the recipe")
    personal: Literal["auto", "none", "scale", "finetune", "head", "ditto", "alone"] | None = _flag(
        METHOD, None, "How each client adapts the model to itself.",
        "auto in the recipe, if the table names its devices")
    horizon: int | None = _flag(METHOD, None, "Forecast the target for the next N time steps.", ge=1, le=1000)
    unsupervised: bool = _flag(
        METHOD, False, "Detect anomalies without labels, by learning what is normal. Any labels only score the result.")
    detector: Literal["covariance", "forecast"] | None = _flag(
        METHOD, None, "The detector that --unsupervised fits.", "covariance")
    autoencoder: bool = _flag(
        METHOD, False, "Train an autoencoder on the normal rows, and alarm on rows that it reconstructs badly.")
    false_alarm_rate: float | None = _flag(
        METHOD, None, "Set the threshold so that this share of the normal rows is above it.",
        "0.01 with --unsupervised", gt=0, lt=0.5)
    bin_size: int | None = _flag(
        METHOD, None, "One-hot encode numbers in bins of this width. With 0, they are standardised instead.",
        "1000 for modbus; otherwise 0", ge=0, le=65_536)
    quantiles: bool | None = _flag(METHOD, None, "Give each number extra inputs at its quantiles.", "the preset's")
    top_k: int = _flag(METHOD, 1, "How many of the best local models best-local averages.", ge=1)
    proximal_mu: float = _flag(METHOD, 0.1, "How strongly fedprox pulls clients towards the global model.", gt=0)
    distrust: float = _flag(
        METHOD, 0.2, "The share of clients that krum and trimmed-mean expect to be attackers.", ge=0, lt=0.5)

    bound: bool | None = _flag(
        SERVER, None, "Limit each update's size and weight, as a defence against bad clients.", "on in the recipe")
    server_optimizer: Literal["plain", "momentum", "adam", "yogi"] | None = _flag(
        SERVER, None, "How the server applies the mean update to the model.", "the preset's")
    server_lr: float | None = _flag(
        SERVER, None, "The server optimiser's learning rate.", "depends on the optimiser", gt=0, le=1000)
    server_momentum: float | None = _flag(
        SERVER, None, "The server optimiser's momentum.", "depends on the optimiser", ge=0, lt=1)
    smoothing: float | None = _flag(
        SERVER, None, "Predict with a running mean of the rounds' models, in which the old mean has this weight.",
        "the preset's", ge=0, lt=1)
    min_updates: int = _flag(SERVER, 1, "A round with fewer than N valid updates leaves the model unchanged.", ge=1)
    select_by: str | None = _flag(
        SERVER, None, "The metric by which the best model is chosen: accuracy, precision, recall, f1, roc_auc, "
        "average_precision, mae, rmse, r2 or loss.", "f1 or mae; accuracy in place of f1 for best-local")
    tune_threshold: bool | None = _flag(
        SERVER, None, "Use the alarm threshold that has the best F1 on the validation set.", "on in the recipe")
    keep_best: bool | None = _flag(
        SERVER, None, "Keep the model of the best round, and not of the last.", "on in the recipe, and with --patience")
    patience: int | None = _flag(SERVER, None, "Stop after N rounds in a row that bring no better model.", ge=1)
    score_clients: bool = _flag(
        SERVER, False, "Score every local model on the validation set, and record that in clients.csv.")

    rebalance: str | None = _flag(
        CLIENTS, None, "How each client evens out its classes: none, random, smote, adasyn, undersample, density or "
        "gan.", "the preset's")
    local_epochs: int | None = _flag(
        CLIENTS, None, "How many epochs each client trains in a round.", "the preset's", ge=1, le=100_000)
    batch_size: int | None = _flag(CLIENTS, None, "The rows in each training step.", "the preset's", ge=1, le=65_536)
    optimizer: Literal["rmsprop", "adam", "sgd"] | None = _flag(CLIENTS, None, "The local optimiser.", "the preset's")
    lr: float | None = _flag(CLIENTS, None, "The local learning rate.", "the preset's", gt=0, le=1e6)
    momentum: float = _flag(CLIENTS, 0.0, "The momentum of local SGD.", ge=0, lt=1)
    weight_decay: float | None = _flag(
        CLIENTS, None, "The local optimiser's weight decay.", "0; 0.002 for a forecast in the recipe", ge=0)
    clip_norm: float | None = _flag(
        CLIENTS, None, "Clip each gradient to this norm. With 0, there is no clipping.", "the preset's", ge=0)
    loss: Literal["mse", "mae"] | None = _flag(
        CLIENTS, None, "The loss of a regression or an autoencoder.", "the preset's")
    hidden: Widths | None = _flag(
        CLIENTS, None, "The widths of the network's hidden layers, as 64,64.", "the preset's", max_length=16)
    model: str | None = _flag(
        CLIENTS, None, "Your own network, as pkg.module:factory, where factory(inputs, outputs) returns an nn.Module.")
    mods: Names | None = _flag(CLIENTS, None, "Flower mods to run on every client, as pkg.module:mod.")
    trainer: Literal["auto", "fused", "torch", "cohort"] | None = _flag(
        CLIENTS, None, "Which implementation of local training to use.", "fused; auto for a --model; cohort on a GPU")
    device: str = _flag(CLIENTS, "cpu", "The processor to train on: cpu or cuda.", pattern=r"^(cpu|cuda)$")
    compress: Literal["none", "fp16", "int8", "topk"] | None = _flag(
        CLIENTS, None, "How clients compress their updates.", "none")

    epsilon: float | None = _flag(
        PRIVACY, None, "Train with differential privacy, within this budget ε for each client's whole data.",
        ge=0.01, le=1000)
    delta: float | None = _flag(
        PRIVACY, None, "The δ of the privacy budget.", "1e-05, or 0.1 / clients if that is less", ge=1e-12, lt=0.5)
    dp_noise: float | None = _flag(
        PRIVACY, None, "Set the noise multiplier yourself. The run reports the ε that it spent.",
        "the least that --epsilon allows", ge=0)
    dp_clip: float | None = _flag(
        PRIVACY, None, "Under privacy, clip each update to this norm. With --epsilon, the norm adapts from there.",
        "1; 0.1 with --epsilon", gt=0)
    dp_side: Literal["server", "client"] = _flag(PRIVACY, "server", "Who clips the updates, under --dp-noise.")

    profiles: Any = _flag(
        FAULTS, None, "A CSV file of kinds of device, with each one's share, speed, link, power and hours online. "
        "Give assumed for a built-in example.")
    dropout: float = _flag(FAULTS, 0.0, "The probability that a client drops out of a round.", ge=0, lt=1)
    slow_devices: float = _flag(FAULTS, 0.0, "The share of clients that train slowly.", ge=0, le=1)
    slow_links: float = _flag(FAULTS, 0.0, "The share of clients that have a slow link.", ge=0, le=1)
    slowdown: float = _flag(FAULTS, 10.0, "How many times slower the slow devices and links are.", ge=1)
    step_seconds: float = _flag(FAULTS, 0.01, "The simulated seconds that a device takes for one training step.", ge=0)
    bandwidth: float = _flag(FAULTS, 1e6, "The simulated bytes per second of a device's link.", gt=0)
    round_timeout: float | None = _flag(
        FAULTS, None, "Leave out updates that take more than this many simulated seconds.", gt=0)
    flip_labels: float = _flag(FAULTS, 0.0, "The share of clients that train on flipped labels.", ge=0, le=1)
    poison: float = _flag(FAULTS, 0.0, "The share of clients that attack the model.", ge=0, le=1)
    attack: Literal["reverse", "noise", "scale", "alie", "ipm"] = _flag(
        FAULTS, "reverse", "What the attackers of --poison send.")

    engine: Literal["ray", "flower", "local"] = _flag(
        RUNNING, "ray", "Where the clients run. Every engine gives the same model.")
    workers: int | None = _flag(RUNNING, None, "The number of worker processes.", "one for each core", ge=1, le=4096)
    ray_address: str | None = _flag(RUNNING, None, "Run on the Ray cluster at this address.")
    client_timeout: float = _flag(
        RUNNING, 3600.0, "Fail the run if a worker does not answer within this many real seconds.", gt=0, le=1e7)
    start_from: Path | None = _flag(RUNNING, None, "An earlier run's folder, whose model this run trains further.")
    seed: int = _flag(RUNNING, 0, "The seed of every random draw.", ge=0, lt=1 << 63)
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
            as_typed = name if _where else flag(name)
            raise SettingsError(f"{_where}{as_typed} {settings[name]!r}: {reason}.") from None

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
        """Return the names of the user's own strategy, model and mods."""
        strategy = self.strategy if ":" in self.strategy else None
        return list(filter(None, (strategy, self.model, *(self.mods or ()))))

    def stored(self) -> dict[str, Any]:
        """Return the settings as `config.toml` holds them. A repeated run needs a folder of its own."""
        paths = {name: getattr(self, name) for name in PATHS if getattr(self, name) is not None}
        written = {name: path if isinstance(path, str) else DATA_FRAME for name, path in paths.items()}
        return written | self.model_dump(mode="json", exclude_none=True, exclude={"out", *PATHS})


def overridden(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A setting that is given anew is no longer one that a run worked out."""
    changes = {name.replace("-", "_"): value for name, value in changes.items()}
    derived = {name: value for name, value in (settings.get("derived") or {}).items() if name not in changes}
    return {**settings, **({"derived": derived} if derived else {}), **changes}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _extra(name: str) -> Any:
    return Config.model_fields[name].json_schema_extra


def group_of(name: str) -> str | None:
    """Return which of `GROUPS` a setting is in, or None if it has no flag."""
    group: str | None = _extra(name)["group"]
    return group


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
    meaning = f"{field.description} One of {', '.join(choices)}." if choices else field.description
    return meaning, _extra(name)["shown"] or default
