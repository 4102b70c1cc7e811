"""Every setting of a run. The command line's flags and `config.toml` are both made from this one model."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from .errors import SettingsError, suggest

FORMAT = 1
"""The version of every file that a run or a study stores."""
DATA_FRAME = "<DataFrame>"
MOST_CLIENTS = 100_000

DATA, FEDERATION, SERVER, CLIENTS, FAULTS, RUNNING = "Data", "Federation", "Server", "Clients", "Faults", "Running"
_KEYWORDS = (
    "task", "kind", "split", "partition", "strategy", "select_by", "server_optimizer", "dp_side", "rebalance",
    "optimizer", "loss", "trainer", "device", "engine",
)  # fmt: skip


def _flag(group: str, default: Any, description: str, shown: str | None = None, **bounds: Any) -> Any:
    """`shown` describes a default that depends on the task or the strategy."""
    return Field(default, description=description, json_schema_extra={"group": group, "shown": shown}, **bounds)


def _listed(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) else value


Names = Annotated[tuple[str, ...], BeforeValidator(_listed)]
Widths = Annotated[tuple[Annotated[int, Field(ge=1, le=16_384)], ...], BeforeValidator(_listed)]
Label = Annotated[str, BeforeValidator(_text)]


class Config(BaseModel):
    """A setting left as None takes the default of the task and the strategy, or is off."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    data: Any = _flag(DATA, None, "A table, or a folder of tables.", "the task's synthetic stand-in")
    task: str | None = _flag(
        DATA, None, "modbus, fridge, garage-door, gps-tracker, motion-light, thermostat, weather or power.",
        "from the columns; modbus with no --data",
    )  # fmt: skip
    target: Label | None = _flag(DATA, None, "The column to predict.", "the task's")
    features: Names | None = _flag(DATA, None, "The columns to learn from, as A,B.", "every reading")
    kind: Literal["binary", "multiclass", "regression"] | None = _flag(
        DATA, None, "The kind of problem.", "from the target"
    )
    anomaly: Label | None = _flag(
        DATA, None, "The label that means an anomaly.", "1, true, an alarming word, or the rarer"
    )
    decimal: Literal[".", ","] | None = _flag(DATA, None, "The decimal mark.", "from the cells")
    bin_size: int | None = _flag(
        DATA,
        None,
        "One-hot numbers in bins of this size; 0 standardises them.",
        "1000 for modbus, else 0",
        ge=0,
        le=65_536,
    )
    quantiles: bool | None = _flag(
        DATA, None, "Add inputs at the quantiles of standardised numbers.", "on in the recipe"
    )
    split: str = _flag(DATA, "random", "random, time, client, or grouped, which keeps equal rows together.")
    time_column: str | None = _flag(DATA, None, "The column that --split time sorts by.", "the table's timestamp")
    global_test: float | None = _flag(
        DATA, None, "The share of rows that the server chooses on.", "0.1; 0.2 with no hold-out", gt=0, lt=0.5
    )
    holdout: float = _flag(DATA, 0.1, "The share of rows kept for the final scores.", ge=0, lt=0.5)

    clients: int | None = _flag(
        FEDERATION,
        None,
        "The number of clients; 1 is centralised training.",
        "35; 4 for regression",
        ge=1,
        le=MOST_CLIENTS,
    )
    rounds: int | None = _flag(FEDERATION, None, "The number of rounds.", "100; 50 for regression", ge=1, le=1_000_000)
    fraction: float = _flag(FEDERATION, 1.0, "The share of clients that take part in a round.", gt=0, le=1)
    partition: str | None = _flag(
        FEDERATION, None, "iid, hetero, skewed, dirichlet, quantity, shards, sorted, clusters or column.", "iid"
    )
    alpha: float = _flag(
        FEDERATION, 0.5, "The concentration of dirichlet and quantity; less is more uneven.", ge=0.001, le=1e6
    )
    shards: int = _flag(FEDERATION, 2, "How many shards each client draws.", ge=1)
    sort_by: str | None = _flag(FEDERATION, None, "The column that --partition sorted cuts into ranges.", "the target")
    client_column: str | None = _flag(FEDERATION, None, "Make one client for each value of this column.")
    client_per_file: bool = _flag(FEDERATION, False, "Make one client for each file of the folder.")
    exchange: int = _flag(
        FEDERATION, 0, "Rows at its edges that each client shares. This gives up privacy.", ge=0, le=1000
    )

    strategy: str = _flag(
        SERVER,
        "recipe",
        "recipe, fedavg, best-local, fedprox, median, trimmed-mean, krum, bounds-fusion, or pkg.module:name.",
    )
    select_by: str | None = _flag(
        SERVER, None, "The metric that chooses models: accuracy, precision, recall, f1, roc_auc, average_precision, "
        "mae, rmse, r2 or loss.", "f1 or mae; accuracy for best-local",
    )  # fmt: skip
    top_k: int = _flag(SERVER, 1, "How many of the best local models best-local averages.", ge=1)
    server_optimizer: Literal["plain", "momentum", "adam", "yogi"] | None = _flag(
        SERVER, None, "The server's step.", "plain; adam in the recipe"
    )
    server_lr: float | None = _flag(SERVER, None, "The rate of the server's step.", "the optimiser's", gt=0, le=1000)
    server_momentum: float | None = _flag(
        SERVER, None, "The momentum of the server's step.", "the optimiser's", ge=0, lt=1
    )
    smoothing: float | None = _flag(
        SERVER,
        None,
        "Predict with a running mean of the rounds' models, which keeps this share a round.",
        "0; the recipe's",
        ge=0,
        lt=1,
    )
    proximal_mu: float = _flag(SERVER, 0.1, "How hard fedprox pulls clients towards the global model.", gt=0)
    distrust: float = _flag(
        SERVER, 0.2, "The share of clients that krum and trimmed-mean take to be bad.", ge=0, lt=0.5
    )
    dp_noise: float | None = _flag(SERVER, None, "Differential privacy: the noise multiplier.", ge=0)
    dp_clip: float = _flag(SERVER, 1.0, "Differential privacy: the longest update.", gt=0)
    dp_side: Literal["server", "client"] = _flag(SERVER, "server", "Differential privacy: who clips the updates.")
    min_updates: int = _flag(SERVER, 1, "With fewer sound updates, a round leaves the model as it was.", ge=1)
    tune_threshold: bool | None = _flag(
        SERVER, None, "Choose the alarm threshold on the global test set.", "on in the recipe"
    )
    keep_best: bool | None = _flag(
        SERVER, None, "End with the best round's model, not the last.", "on in the recipe; always with --patience"
    )
    patience: int | None = _flag(SERVER, None, "Stop after this many rounds with no better model.", ge=1)
    score_clients: bool = _flag(SERVER, False, "Record every local model's score, as best-local does.")

    rebalance: str | None = _flag(
        CLIENTS, None, "none, random, smote, adasyn, undersample, density or gan.", "random for anomalies"
    )
    local_epochs: int | None = _flag(
        CLIENTS, None, "Epochs a round.", "10; 1 for regression; the recipe's", ge=1, le=100_000
    )
    batch_size: int | None = _flag(
        CLIENTS, None, "Rows a step.", "100; 32 for regression; the recipe's", ge=1, le=65_536
    )
    optimizer: Literal["rmsprop", "adam", "sgd"] | None = _flag(
        CLIENTS, None, "The local optimiser.", "rmsprop; the recipe's"
    )
    lr: float | None = _flag(CLIENTS, None, "The local learning rate.", "0.001; the recipe's", gt=0, le=1e6)
    clip_norm: float | None = _flag(CLIENTS, None, "The longest gradient; 0 for no limit.", "0; the recipe's", ge=0)
    loss: Literal["mse", "mae"] | None = _flag(CLIENTS, None, "The regression's loss.", "mse; mae in the recipe")
    hidden: Widths | None = _flag(
        CLIENTS, None, "Hidden widths, as 64,64.", "two of half the inputs, 64 at least", max_length=16
    )
    autoencoder: bool = _flag(CLIENTS, False, "Train on normal rows alone, and alarm on those badly reconstructed.")
    model: str | None = _flag(CLIENTS, None, "pkg.module:factory, where factory(inputs, outputs) returns an nn.Module.")
    mods: Names | None = _flag(CLIENTS, None, "Flower mods for every client, as pkg.module:mod.")
    trainer: Literal["fused", "torch"] | None = _flag(CLIENTS, None, "Who trains.", "fused where it applies")
    device: str = _flag(CLIENTS, "cpu", "cpu, or cuda through the torch trainer.", pattern=r"^(cpu|cuda)$")

    dropout: float = _flag(FAULTS, 0.0, "The chance that a client misses a round.", ge=0, lt=1)
    slow_devices: float = _flag(FAULTS, 0.0, "The share of clients that train slowly.", ge=0, le=1)
    slow_links: float = _flag(FAULTS, 0.0, "The share of clients on a slow link.", ge=0, le=1)
    slowdown: float = _flag(FAULTS, 10.0, "How many times slower they are.", ge=1)
    step_seconds: float = _flag(FAULTS, 0.01, "Simulated seconds that a step takes on a device.", ge=0)
    bandwidth: float = _flag(FAULTS, 1e6, "Simulated bytes a second on a link.", gt=0)
    round_timeout: float | None = _flag(FAULTS, None, "Simulated seconds after which an update is late.", gt=0)
    flip_labels: float = _flag(FAULTS, 0.0, "The share of clients whose labels are flipped.", ge=0, le=1)
    poison: float = _flag(FAULTS, 0.0, "The share of clients that send their update reversed and enlarged.", ge=0, le=1)

    engine: Literal["ray", "flower", "local"] = _flag(RUNNING, "ray", "Where clients run. All give the same model.")
    workers: int | None = _flag(RUNNING, None, "Worker processes.", "one a core", ge=1, le=4096)
    ray_address: str | None = _flag(RUNNING, None, "Run on the Ray cluster at this address.")
    client_timeout: float = _flag(
        RUNNING, 3600.0, "Real seconds to wait for a worker before the run fails.", gt=0, le=1e7
    )
    seed: int = _flag(RUNNING, 0, "Decides every random draw.", ge=0, lt=1 << 63)
    out: Path | None = _flag(RUNNING, None, "A new or empty folder for the results.", "a new folder in runs/")

    @field_validator(*_KEYWORDS, mode="before")
    @classmethod
    def _in_any_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) and ":" not in value else value

    @field_validator("data")
    @classmethod
    def _path_or_frame(cls, data: Any) -> Any:
        if isinstance(data, str | Path):
            return str(data)
        if data is not None and not hasattr(data, "iloc"):
            raise ValueError("should be a path or a pandas DataFrame")
        return data

    @classmethod
    def checked(cls, settings: Mapping[str, Any], where: str = "") -> Self:
        """Like `Config(**settings)`, but with a message for the person who typed them."""
        settings = {name.replace("-", "_"): value for name, value in settings.items()}
        try:
            return cls(**settings)
        except ValidationError as error:
            fault = error.errors()[0]
            name = str(fault["loc"][0])
            if fault["type"] == "extra_forbidden":
                raise SettingsError(f"{where}There is no setting {name!r}. {suggest(name, cls.model_fields)}") from None
            reason = fault["msg"].removeprefix("Input ").removeprefix("Value error, ")
            raise SettingsError(f"{where}{name if where else flag(name)} {settings[name]!r}: {reason}.") from None

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def user_code(self) -> list[str]:
        """Return every `pkg.module:name` among the settings."""
        return [
            reference for reference in (self.strategy, self.model, *(self.mods or ())) if reference and ":" in reference
        ]

    def stored(self) -> dict[str, Any]:
        """Return the settings as `config.toml` holds them. A repeated run needs a folder of its own."""
        settings = self.model_dump(mode="json", exclude_none=True, exclude={"out", "data"})
        if self.data is None:
            return settings
        return {"data": self.data if isinstance(self.data, str) else DATA_FRAME, **settings}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise SettingsError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    check_format(content.pop("format", FORMAT), path)
    return content


def check_format(version: Any, path: Path) -> None:
    if str(version) != str(FORMAT):
        raise SettingsError(f"{path} has format {version}, and this release reads format {FORMAT}. Upgrade flwr-iot.")


def read_settings(path: Path) -> dict[str, Any]:
    """Read a file of settings. A relative `data` path starts at the file."""
    settings = Config.checked(read_toml(path), f"{path}: ").model_dump(exclude_unset=True)
    return anchored(settings, path.parent)


def anchored(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    if isinstance(settings.get("data"), str) and settings["data"] != DATA_FRAME:
        return settings | {"data": str(folder / Path(settings["data"]).expanduser())}
    return settings
