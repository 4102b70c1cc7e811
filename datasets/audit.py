"""Looks for the reasons why a score could be too good to be true."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .dataset import Dataset
from .encode import fit_encoder
from .errors import DataError
from .split import Indices, Split, split
from .statistics import describe

_MOSTLY_SEEN = 0.2
_MANY_CONFLICTS = 0.05
_ALMOST_PERFECT = 0.98
_MEMORISED_GAP = 0.1
_NEAR_CHANCE = 0.55
_COLUMN_BINS = 256
_MOST_SAMPLED_ROWS = 50_000
_MOST_FOREST_CELLS = 400_000


@dataclass
class Audit:
    seen_share: float
    """Of the scored rows, those whose features also stand in a training row."""
    conflicting_share: float | None
    """Of all rows, those whose features also stand in a row with another label."""
    giveaways: dict[str, float]
    """Columns that alone predict the target almost perfectly, with their balanced accuracy or R²."""
    findings: list[str] = field(default_factory=list)
    quick_scores: dict[str, float | None] | None = None
    """A random forest's ROC AUC or R², on a `random` and on a `grouped` split."""
    memorised: bool | None = None


def seen_in_training(data: Dataset, train: Indices, rows: Indices) -> NDArray[np.bool_]:
    known = np.sort(data.row_hashes[train])
    wanted = data.row_hashes[rows]
    return np.asarray(known[np.minimum(np.searchsorted(known, wanted), len(known) - 1)] == wanted)


def _conflicting_share(data: Dataset) -> float:
    groups, distinct = pd.factorize(data.row_hashes)
    label, mixed = np.empty(len(distinct), data.y.dtype), np.zeros(len(distinct), bool)
    label[groups] = data.y
    mixed[groups[label[groups] != data.y]] = True
    return float(mixed[groups].mean())


def _thinned(rows: Indices, most: int) -> Indices:
    return rows[:: 1 + len(rows) // most]


def _column_score(column: pd.Series, data: Dataset, train: Indices, test: Indices) -> float:
    """Predict the target from one column's categories or quantile bins, and score that on other rows."""
    if column.dtype == "category":
        fitted, tested = (column.cat.codes.to_numpy()[rows].astype(np.intp) + 1 for rows in (train, test))
    else:
        values = column.to_numpy()
        edges = np.unique(np.sort(values[train])[:: max(5, len(train) // _COLUMN_BINS)])
        fitted, tested = (np.searchsorted(edges, values[rows], "right") for rows in (train, test))
    bins, y, classes = max(fitted.max(), tested.max()) + 1, data.y[test], len(data.target.classes)
    if y.min() == y.max() or not y.var():
        return 0.0
    if not classes:
        means = (np.bincount(fitted, data.y[train], bins) + 1e-9 * data.y[train].mean()) / (
            np.bincount(fitted, None, bins) + 1e-9
        )
        return float(1 - np.mean((means[tested] - y) ** 2) / y.var())
    counts = np.zeros((bins, classes), np.float32)
    np.add.at(counts, (fitted, data.y[train]), 1)
    right = counts.argmax(axis=1)[tested] == y
    return float(np.mean([right[y == label].mean() for label in np.unique(y)]))


def audit(data: Dataset, rows: Split) -> Audit:
    """The cheap part, which every run does."""
    scored = np.concatenate([rows.global_test, rows.holdout])
    train, test = _thinned(rows.train, _MOST_SAMPLED_ROWS), _thinned(scored, _MOST_SAMPLED_ROWS)
    scores = {name: _column_score(column, data, train, test) for name, column in data.features.items()}
    result = Audit(
        float(seen_in_training(data, rows.train, scored).mean()),
        _conflicting_share(data) if data.target.classes else None,
        {name: score for name, score in scores.items() if score >= _ALMOST_PERFECT},
    )
    if result.seen_share >= _MOSTLY_SEEN:
        result.findings.append(
            f"{result.seen_share:.0%} of the test rows also stand in the training rows, so a high score may be recall "
            "of seen rows. Judge by the unseen rows, or by --split grouped."
        )
    if (result.conflicting_share or 0) >= _MANY_CONFLICTS:
        result.findings.append(
            f"{result.conflicting_share:.0%} of the rows have a twin with the same features and another label, "
            "which no model can tell apart."
        )
    for name, score in result.giveaways.items():
        result.findings.append(
            f"{name!r} alone predicts the target almost perfectly "
            f"({'balanced accuracy' if data.target.classes else 'R²'} "
            f"{score:.3f}). If a device would not know it, leave it out with --features."
        )
    return result


def _forest_score(data: Dataset, method: str, rng: np.random.Generator) -> float | None:
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
    from sklearn.metrics import roc_auc_score

    try:
        rows = split(data, method, 0.2, 0, rng=rng)
    except DataError:  # too few distinct rows to keep apart
        return None
    train, test = rows.train, rows.global_test
    if data.y[test].min() == data.y[test].max():
        return None
    x = np.clip(fit_encoder(describe(data.features, train)).compact(data.features), -1e30, 1e30)
    settings: dict[str, Any] = {"n_estimators": 24, "max_features": "sqrt", "n_jobs": -1, "random_state": 0}
    if not data.target.classes:
        return float(RandomForestRegressor(**settings).fit(x[train], data.y[train]).score(x[test], data.y[test]))
    forest = RandomForestClassifier(**settings).fit(x[train], data.y[train])
    columns = dict(zip(forest.classes_, forest.predict_proba(x[test]).T, strict=True))
    areas = [
        roc_auc_score(data.y[test] == label, columns[label]) for label in np.unique(data.y[test]) if label in columns
    ]
    return float(np.mean(areas)) if areas else None


def _sample(data: Dataset, rng: np.random.Generator) -> Dataset:
    """Thin a large table, keeping equal rows together so that their repetition still shows."""
    most = min(2 * _MOST_SAMPLED_ROWS, _MOST_FOREST_CELLS // int(np.sqrt(data.features.shape[1]) + 2))
    rows = np.arange(len(data.y))
    if (
        len(rows) > most
        and len(whole := np.flatnonzero(data.row_hashes % np.uint64(1 + len(rows) // most) == 0)) > most // 4
    ):
        rows = whole
    rows = np.sort(rng.permutation(rows)[:most])
    return Dataset(data.features.iloc[rows], data.y[rows], data.target)


def full_audit(data: Dataset, rows: Split, rng: np.random.Generator) -> Audit:
    """Also train a quick centralised model, on a random split and on one that keeps equal rows together."""
    result, sample = audit(data, rows), _sample(data, rng)
    result.quick_scores = {method: _forest_score(sample, method, rng) for method in ("random", "grouped")}
    random, grouped = result.quick_scores.values()
    name, chance = ("ROC AUC", _NEAR_CHANCE) if data.target.classes else ("R²", 0.05)
    learns = random is not None and random >= chance
    result.memorised = (
        learns
        and grouped is not None
        and result.seen_share >= _MOSTLY_SEEN
        and (random or 0) - grouped > _MEMORISED_GAP
    )
    if result.memorised:
        result.findings.insert(
            0,
            f"Memorised: a quick model has {name} {random:.3f} on a random split, but {grouped:.3f} once equal rows "
            "stay together.",
        )
    elif random is not None and not learns:
        result.findings.insert(
            0, f"Near chance: a quick model has {name} {random:.3f}, so these features hardly tell the target."
        )
    return result
