"""Reads the column to be predicted, and tells which kind of problem it makes."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .errors import MOST_CLASSES, DataError, refuse_above, suggestion
from .reading.cells import BOOLEANS, MISSING_NUMBERS, Notation, word
from .reading.table import Table

Kind: TypeAlias = Literal["binary", "multiclass", "regression"]

MOST_NUMBERED_CLASSES = 20
_NORMAL = {"0", "normal", "benign", "ok", "good", "healthy", "none", "negative", "nominal", "pass", "n", "f"}
_ANOMALOUS = {"anomaly", "anomalous", "abnormal", "attack", "fault", "faulty", "malicious", "event", "fail", "failure"}


@dataclass(frozen=True)
class Target(Notation):
    name: str
    kind: Kind
    classes: tuple[str, ...] = ()
    """The labels as the table spells them. Of two, the second is the anomaly."""
    others_anomalous: bool = False
    """Whether every label but the first class is the anomaly."""

    def read(self, table: Table) -> tuple[NDArray[np.float64], list[str]]:
        """Read this target from another table, with NaN where it is missing or new. Also return the new labels."""
        if self.kind == "regression":
            return table.numbers(self.name), []
        labels, spellings = _labels(table, self.name)
        known = {label_key(label): index for index, label in enumerate(self.classes)}
        indices = np.array([*(known.get(label, np.nan) for label in labels.categories), np.nan])
        return indices[labels.codes], [spellings[label] for label in labels.categories if label not in known]


def label_key(label: str) -> str:
    """Return the spelling under which `1`, `1.0` and `TRUE` are one label."""
    text = BOOLEANS.get(word(label), word(label))
    try:
        return repr(float(text.replace(",", ".")) + 0.0).removesuffix(".0")
    except ValueError:
        return text


def _is_number(key: str) -> bool:
    return key.lstrip("-").replace(".", "", 1).isdigit()


def _labels(table: Table, name: str) -> tuple[pd.Categorical, dict[str, str]]:
    words, spellings = table.words(name)
    keys = [label_key(level) for level in words.categories]
    distinct = set(keys) - (MISSING_NUMBERS - {"none"})
    levels = pd.Index(sorted(distinct, key=lambda key: (0, float(key)) if _is_number(key) else (1, key)), dtype=object)
    rarest_first = (
        range(len(keys)) if len(distinct) == len(keys) else np.argsort(words.value_counts().to_numpy(), kind="stable")
    )
    commonest = {keys[index]: spellings[words.categories[index]] for index in rarest_first}
    places = np.append(levels.get_indexer(keys), -1).astype(words.codes.dtype)
    return pd.Categorical.from_codes(places[words.codes], levels, validate=False), commonest


def _infer_kind(values: NDArray[np.float64]) -> Kind | None:
    """Return "regression" for numbers that cannot be labels."""
    distinct = pd.unique(values)
    distinct = distinct[~np.isnan(distinct)]
    return "regression" if len(distinct) > (2 if (distinct % 1).any() else MOST_NUMBERED_CLASSES) else None


def read_target(table: Table, name: str, kind: Kind | None, anomaly: str | None) -> tuple[Target, NDArray[Any]]:
    """Return the target and its class indices or values, with NaN where it is missing."""
    if kind == "regression" or (kind is None and table.is_numeric(name)):
        values = table.numbers(name)
        if kind or _infer_kind(values):
            if anomaly is not None:
                raise DataError(f"--anomaly names a class, but {name!r} is read as a quantity. Add --kind binary.")
            if not np.fmax.reduce(values) > np.fmin.reduce(values):
                fault = "is empty" if np.isnan(values).all() else "never varies"
                raise DataError(f"{table.name}: the target {name!r} {fault}, so there is nothing to learn.")
            return Target(name, "regression"), values
    labels, spellings = _labels(table, name)
    keys = list(labels.categories)
    refuse_above(
        len(keys), MOST_CLASSES, "classes", f"The target {name!r}", "If it is a quantity, add --kind regression."
    )
    if len(keys) < 2:
        held = f"only the label {spellings[keys[0]]!r}" if keys else "no label"
        raise DataError(f"{table.name}: the target {name!r} holds {held}, so there is nothing to learn.")
    codes = np.where(labels.codes < 0, np.nan, labels.codes)
    if kind == "multiclass" or (kind is None and len(keys) > 2 and anomaly is None):
        return Target(name, "multiclass", tuple(spellings[key] for key in keys)), codes
    if len(keys) > 2:
        shown = ", ".join(repr(spellings[key]) for key in keys[:8])
        odd = int(np.argmax(labels.codes == np.argmin(np.bincount(labels.codes + 1)[1:])))
        raise DataError(
            f"{table.name}: anomaly detection needs two labels, but {name!r} holds {len(keys)}: {shown}. "
            f"The rarest first stands at {table.place(odd, name)}."
        )
    if _anomaly_index(keys, labels, anomaly) == 0:
        keys, codes = keys[::-1], 1 - codes
    return Target(name, "binary", tuple(spellings[key] for key in keys)), codes


def _anomaly_index(keys: list[str], labels: pd.Categorical, anomaly: str | None) -> int:
    if anomaly is not None:
        if label_key(anomaly) not in keys:
            raise DataError(f"--anomaly {anomaly!r} is not one of the labels. {suggestion(anomaly, keys)}")
        return keys.index(label_key(anomaly))
    leaning = [(key in _ANOMALOUS) - (key in _NORMAL) for key in keys]
    if leaning[0] != leaning[1]:
        return int(leaning[1] > leaning[0])
    return int(np.count_nonzero(labels.codes == 1) <= np.count_nonzero(labels.codes == 0))
