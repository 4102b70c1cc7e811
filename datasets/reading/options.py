"""What the user said about a table."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from ..errors import DataError

Kind: TypeAlias = Literal["binary", "multiclass", "regression"]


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
    label_from_file: bool = False
    time_column: str | None = None
    sort_by: str | None = None
    labels_optional: bool = False
    """Whether the table may have no target, or one label alone."""

    def __post_init__(self) -> None:
        if self.pivot and len(set(self.pivot)) != 2:
            raise DataError("--pivot takes two columns: the one that names the quantity, and the one that holds it.")
        if self.decimal not in (None, ".", ","):
            raise DataError(f"--decimal takes a point or a comma, not {self.decimal!r}.")
        if sum(map(bool, (self.client_column, self.client_per_file, self.client_per_folder))) > 1:
            raise DataError("Choose one of --client-column, --client-per-file and --client-per-folder.")
