"""Reads the column to be predicted, and tells which kind of problem it makes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

import numpy as np
import pandas as pd

from .errors import MOST_CLASSES, DataError, refuse_above, suggestion
from .reading.cells import BOOLEANS, MISSING_NUMBERS, word
from .reading.codes import Codes, Values, find_codes, is_code
from .reading.numbers import Notation
from .reading.options import LABEL_COLUMN, Kind, Reading
from .reading.table import Table

__all__ = ["INCIDENT_TARGET", "MOST_NUMBERED_CLASSES", "Kind", "Target", "is_quantity", "label_key", "read_target"]

MOST_NUMBERED_CLASSES = 20
_NORMAL = {"0", "normal", "benign", "ok", "good", "healthy", "none", "negative", "nominal", "pass", "n", "f"}
_ANOMALOUS = {"anomaly", "anomalous", "abnormal", "attack", "fault", "faulty", "malicious", "event", "fail", "failure"}
_OPPOSITES = {"0": "1", "1": "0"}
_NO_LABEL = MISSING_NUMBERS - {"none"}


@dataclass(frozen=True)
class Target(Notation):
    name: str
    kind: Kind
    classes: tuple[str, ...] = ()
    """The labels as the table spells them. Of two, the second is the anomaly."""
    others_anomalous: bool = False
    """Whether every label but the first class is the anomaly."""
    anomalies: tuple[str, ...] = ()
    """The labels that were met and made one anomaly, if there were several."""

    @property
    def marks_anomalies(self) -> bool:
        return self.kind == "binary"

    def knows(self, label: str) -> bool:
        plainly = _ANOMALOUS if self.others_anomalous else ()
        return label_key(label) in {*map(label_key, (*self.classes, *self.anomalies)), *plainly}

    def read(self, table: Table) -> tuple[Values, dict[str, int]]:
        """Read this target from another table: NaN where it is missing, infinity where it is new. Count the new."""
        if self.kind == "regression":
            return table.readings(self.name, table.numbers(self.name), self.missing), {}
        labels, spellings = _labels(table, self.name)
        labels = _without_codes(table, self.name, labels, self.missing)
        known = {label_key(label): index for index, label in enumerate(self.classes)}
        if table.has_true_fractions(self.name):  # 0.50 has become 0.5
            known = {repr(_value(key)): index for key, index in known.items() if "." in key} | known
        other = 1 if self.others_anomalous else np.inf
        indices = np.array([*(known.get(key, other) for key in labels.categories), np.nan])
        new = labels.value_counts()[np.isinf(indices[:-1])] if np.isinf(indices).any() else {}
        return indices[labels.codes], {spellings[key]: int(rows) for key, rows in new.items()}


INCIDENT_TARGET = Target(LABEL_COLUMN, "binary", ("0", "1"))


def label_key(label: str) -> str:
    """Return the spelling under which `1`, `1.0` and `TRUE` are one label, and `1.1` and `1.10` two. "" is none."""
    text = BOOLEANS.get(word(label), word(label))
    if math.isfinite(value := _value(text)):
        number = Decimal(text.replace(",", "."))
        return str(int(number) if value.is_integer() else number).lower()
    return "" if text in _NO_LABEL else text


def _value(key: str) -> float:
    try:
        return float(key.replace(",", "."))
    except ValueError:
        return math.nan


def _labels(table: Table, name: str) -> tuple[pd.Categorical, dict[str, str]]:
    labels, spellings = table.words(name, label_key)
    order = np.argsort([_value(key) for key in labels.categories], kind="stable")  # numbers first
    return labels.reorder_categories(labels.categories[order]), spellings


def _without_codes(table: Table, name: str, labels: pd.Categorical, codes: Sequence[float]) -> pd.Categorical:
    coded = [key for key in labels.categories if codes and is_code(np.array(_value(key)), codes)]
    for key in coded:
        table.coded_cells.setdefault(name, {})[_value(key)] = int((labels == key).sum())
    return labels.remove_categories(coded) if coded else labels


def is_quantity(values: Values) -> bool:
    distinct = pd.unique(values)
    distinct = distinct[~np.isnan(distinct)]
    return len(distinct) > (2 if (distinct % 1).any() else MOST_NUMBERED_CLASSES)


def read_target(table: Table, name: str, reading: Reading, codes: Codes) -> tuple[Target | None, Values, list[str]]:
    """Return the target, its class indices or values with NaN where it is missing, and notes."""
    kind = reading.kind or ("binary" if reading.normal is not None or reading.labels_optional else None)
    if kind == "regression" or (kind is None and table.is_numeric(name)):
        values = table.numbers(name)
        missing = codes.of(values, find_codes(values))
        if is_quantity(values := table.readings(name, values, missing)) or kind:
            _refuse_class_flags(reading, name, "a quantity")
            if not np.fmax.reduce(values) > np.fmin.reduce(values):
                fault = "is empty" if np.isnan(values).all() else "never varies"
                raise DataError(f"{table.name}: the target {name!r} {fault}, so there is nothing to learn.")
            return Target(name, "regression", **vars(replace(table.spelling.known[name], missing=missing))), values, []
        table.coded_cells.pop(name, None)
    labels, spellings = _labels(table, name)
    counts = table.word_counts(name, label_key)
    values = np.array([_value(key) for key in labels.categories for _ in range(min(counts[key], 2))])
    missing = codes.of(values, find_codes(values)) if np.isfinite(values).any() else ()
    if len(labels.categories) - len(set(missing) & set(values)) < min(2, len(labels.categories)):
        missing = ()  # --missing 0 is not meant for a label of 0 and 1
    labels = _without_codes(table, name, labels, missing)
    keys = list(labels.categories)
    advice = "If it is a quantity, add --kind regression."
    refuse_above(len(keys), MOST_CLASSES, "classes", f"The target {name!r}", advice)
    if len(keys) < 2 and not reading.labels_optional:
        held = f"only the label {spellings[keys[0]]!r}" if keys else "no label"
        hint = " To learn from normal rows alone, pass --unsupervised." if keys else ""
        raise DataError(f"{table.name}: the target {name!r} holds {held}, so there is nothing to learn.{hint}")
    if not keys:
        return None, np.full(table.size, np.nan), []
    once = {key: table.place(int(np.argmax(labels == key)), name) for key in keys if counts[key] == 1}
    notes = [f"The label {spellings[key]!r} occurs only once, at {place}. Is it a typo?" for key, place in once.items()]
    if len(notes) > 3:
        notes[3:] = [f"{len(notes) - 3:,} more labels occur only once."]
    if kind == "multiclass" or (kind is None and len(keys) > 2 and reading.anomaly is None):
        _refuse_class_flags(reading, name, "several classes")
        y = np.append(np.arange(len(keys)), np.nan)[labels.codes]
        return Target(name, "multiclass", tuple(spellings[key] for key in keys), missing=missing), y, notes
    normal = _normal_label(table, name, labels, spellings, reading)
    others = tuple(spellings[key] for key in keys if key != normal)
    if len(others) == 1:
        anomaly = others[0]
    else:
        anomaly = reading.anomaly or ("anomaly" if others else _OPPOSITES.get(normal, "anomaly"))
    target = Target(
        name,
        "binary",
        (spellings.get(normal, normal), anomaly),
        others_anomalous=reading.normal is not None or not others,
        anomalies=others if len(others) > 1 else (),
        missing=missing,
    )
    return target, np.array([*(key != normal for key in keys), np.nan])[labels.codes], notes


def _refuse_class_flags(reading: Reading, name: str, what: str) -> None:
    if reading.normal is not None or (reading.anomaly is not None and what == "a quantity"):
        flag = "--anomaly" if reading.normal is None else "--normal"
        raise DataError(f"{flag} is for a target with two classes, but {name!r} is read as {what}. Use --kind binary.")


def _normal_label(table: Table, name: str, labels: pd.Categorical, spellings: dict[str, str], reading: Reading) -> str:
    keys: list[str] = list(labels.categories)
    normal, anomaly = (None if label is None else label_key(label) for label in (reading.normal, reading.anomaly))
    for flag, label in (("normal", reading.normal), ("anomaly", reading.anomaly if len(keys) > 1 else None)):
        if label is not None and label_key(label) not in keys:
            raise DataError(f"--{flag} {label!r} is not one of the labels. {suggestion(label, keys)}")
    if normal is not None:
        if anomaly is not None and (anomaly == normal or len(keys) > 2):
            raise DataError("--normal makes every other label the anomaly, so leave --anomaly out.")
        return normal
    if len(keys) == 1:
        is_anomaly = keys[0] == anomaly or (anomaly is None and keys[0] in {*_ANOMALOUS, "1"})
        return _OPPOSITES.get(keys[0], "normal") if is_anomaly else keys[0]
    counts = pd.Series(table.word_counts(name, label_key))[keys].to_numpy()
    if len(keys) > 2:
        raise DataError(
            f"{table.name}: anomaly detection needs two labels, but {name!r} holds {len(keys)}: "
            f"{', '.join(repr(spellings[key]) for key in keys[:8])}. The rarest first occurs at "
            f"{table.place(int(np.argmax(labels.codes == counts.argmin())), name)}. "
            "Pass --normal LABEL to make every other label an anomaly."
        )
    if anomaly is not None:
        return keys[1 - keys.index(anomaly)]
    leaning = [(key in _NORMAL) - (key in _ANOMALOUS) for key in keys]
    second_is_normal = (leaning[1], counts[1]) > (leaning[0], counts[0])  # by its word, or else as the commoner
    return keys[1] if second_is_normal else keys[0]
