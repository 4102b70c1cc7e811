"""What the user said about a table."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field

from ..errors import DataError

Kind: TypeAlias = Literal["binary", "multiclass", "regression"]

DEVICE_COLUMN, VALUE_COLUMN, LABEL_COLUMN = "client", "value", "label"
"""What the columns that a flag makes are called."""


@dataclass(frozen=True)
class Reading:
    """Each field but the last is the flag of the same name."""

    task: str | None = None
    target: str | None = None
    features: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    kind: Kind | None = None
    anomaly: str | None = None
    normal: str | None = None
    missing: tuple[str, ...] | None = None
    """The codes for no reading. None looks for them, and `("none",)` says that there are none."""
    columns: tuple[str, ...] = ()
    pivot: tuple[str, ...] = ()
    decimal: str | None = None
    client_column: str | None = None
    client_per_file: bool = False
    client_per_folder: bool = False
    client_per_column: bool = False
    label_from_file: bool = False
    incidents: Annotated[Any, Field(exclude=True)] = field(default=None, compare=False)
    """A path or a DataFrame. It is not stored, since it tells nothing of later rows."""
    test_data: Annotated[Any, Field(exclude=True)] = field(default=None, compare=False)
    """Where the target is looked for, if the table needs none and has none."""
    time_column: str | None = None
    sort_by: str | None = None
    labels_optional: bool = False
    """Whether the table may have no target, or one label alone."""

    def __post_init__(self) -> None:
        if self.pivot and len(set(self.pivot)) != 2:
            raise DataError("--pivot takes two columns: the one that names the quantity, and the one that holds it.")
        if self.decimal not in (None, ".", ","):
            raise DataError(f"--decimal takes a point or a comma, not {self.decimal!r}.")
        ways_to_name_clients = self.client_column, self.client_per_file, self.client_per_folder, self.client_per_column
        if sum(map(bool, ways_to_name_clients)) > 1:
            raise DataError(
                "Choose one of --client-column, --client-per-file, --client-per-folder and --client-per-column."
            )
        if self.pivot and self.client_per_column:
            raise DataError(
                "--client-per-column cannot go with --pivot. If each row is one device's reading, use "
                f"--client-column {self.pivot[0]} in place of both."
            )
        has_other_target = self.label_from_file or (self.target or LABEL_COLUMN).lower() != LABEL_COLUMN
        if self.incidents is not None and has_other_target:
            raise DataError("--incidents gives the target, so leave --target and --label-from-file out.")
        if self.incidents is not None and (self.kind not in (None, "binary") or self.normal or self.anomaly):
            raise DataError("--incidents tells which rows are anomalies, so leave --kind, --normal and --anomaly out.")

    @property
    def owner_column(self) -> str | None:
        """The column that names each row's client, once the table is open."""
        return DEVICE_COLUMN if self.client_per_column else self.client_column

    @property
    def names_clients(self) -> bool:
        return bool(self.owner_column or self.client_per_file or self.client_per_folder)
