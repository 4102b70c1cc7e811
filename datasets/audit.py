"""Looks for the reasons why a score could be too good to be true."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .dataset import Dataset
from .encode import fit_encoder
from .errors import DataError, counted, listed
from .split import SPLITS, Split, SplitRequest
from .statistics import describe
from .streams import Indices, Streams

_MOSTLY_SEEN = 0.2
_COMMON_READING, _NEARBY_SEEN = 25, 0.5
_MANY_CONFLICTS = 0.05
_ALMOST_PERFECT = 0.98
_MEMORISED_GAP = 0.1
_NEAR_CHANCE = 0.55
_COLUMN_BINS = 256
_NEIGHBOURS_TELL = 0.5
_FEWEST_FLAGS, _FLAGS_NEAR_ANOMALIES = 5, 0.9
_HANDFUL, _FEW_INCIDENTS = 20, 3
_MOST_SAMPLED_ROWS = 50_000
_MOST_FOREST_CELLS, _ROWS_A_TREE = 400_000, 16_000
_MOST_FOREST_COUNTS = 40_000_000


@dataclass
class Audit:
    seen_share: float
    """Of the scored rows, those whose features also stand in a training row."""
    conflicting_share: float | None
    """Of all rows, those whose features also stand in a row with another label."""
    giveaways: dict[str, float]
    """Columns that alone predict the target almost perfectly, with their balanced accuracy or R²."""
    second_labels: list[str] = field(default_factory=list)
    """Columns of two values, whose rarer one stands only at or beside an anomaly."""
    neighbours: dict[str, float] | None = None
    """What copying the target of the nearest training row in time is worth, from 0 for chance to 1: with the `split`
    that was used, and with a `random` one. Under `devices`, the same for another device's row of the same moment."""
    findings: list[str] = field(default_factory=list)
    quick_scores: dict[str, float | None] | None = None
    """A random forest's ROC AUC or R², on a `random` and on a `grouped` split."""
    memorised: bool | None = None


def seen_in_training(data: Dataset, train: Indices, rows: Indices) -> NDArray[np.bool_]:
    return np.isin(data.row_hashes[rows], data.row_hashes[train])


def _are_copies(data: Dataset, train: Indices, seen: Indices) -> bool:
    """Tell copied rows from coarse readings, which repeat by themselves: then the values next door were seen too."""
    rows, rng = np.concatenate([train, seen]), np.random.default_rng(0)
    keys, finest = np.zeros(len(rows), np.int64), (0, 0)
    for _, column in data.features.items():
        (levels, distinct), factor = pd.factorize(column.iloc[rows], sort=True), int(rng.integers(1 << 62))
        keys += levels.astype(np.int64) * factor
        finest = max(finest, (len(distinct), factor))
    known, tested = pd.Series(keys[: len(train)]).value_counts(), keys[len(train) :]
    usual = np.isin(tested, known.index[known >= _COMMON_READING])
    nearby = np.isin(tested + finest[1], known.index) | np.isin(tested - finest[1], known.index)
    return bool(np.mean(usual | nearby) < _NEARBY_SEEN)


def _classes(data: Dataset) -> int:
    return len(data.target.classes) if data.target else 0


def _conflicting_share(data: Dataset, rows: Indices) -> float:
    (groups, distinct), y = pd.factorize(data.row_hashes[rows]), data.y[rows]
    label, mixed = np.empty(len(distinct)), np.zeros(len(distinct), bool)
    label[groups] = y
    mixed[groups[label[groups] != y]] = True
    return float(mixed[groups].mean())


def _thinned(rows: Indices, most: int) -> Indices:
    return rows[:: 1 + len(rows) // most]


def _skill(guesses: NDArray[Any], y: NDArray[Any], classes: int) -> float:
    """Return the balanced accuracy, or R²."""
    if not len(y) or not np.ptp(y) or y.var() < 1e-200:
        return 0.0
    if not classes:
        return float(1 - np.mean((guesses - y) ** 2) / y.var())
    rows = np.bincount(labels := y.astype(np.intp))
    return float(np.mean(np.bincount(labels, guesses == y)[rows > 0] / rows[rows > 0]))


def _column_score(column: pd.Series, data: Dataset, train: Indices, test: Indices) -> float:
    """Predict the target from one column's categories or quantile bins, and score that on other rows."""
    if column.dtype == "category":
        fitted, tested = (column.cat.codes.to_numpy()[rows].astype(np.intp) + 1 for rows in (train, test))
    else:
        values = column.to_numpy()
        edges = np.unique(np.sort(values[train])[:: max(5, len(train) // _COLUMN_BINS)])
        fitted, tested = (np.searchsorted(edges, values[rows], "right") for rows in (train, test))
    levels, places = np.unique(np.concatenate([fitted, tested]), return_inverse=True)
    fitted, tested, y, classes = places[: len(train)], places[len(train) :], data.y[train], _classes(data)
    if not classes:
        sums, rows = np.bincount(fitted, y, len(levels)), np.bincount(fitted, None, len(levels))
        guesses = (sums + 1e-9 * y.mean()) / (rows + 1e-9)  # a level with no training row gets the mean
    else:
        pairs, counts = np.unique(fitted * classes + y.astype(np.intp), return_counts=True)
        guesses, pairs = np.zeros(len(levels)), pairs[np.argsort(counts, kind="stable")]
        guesses[pairs // classes] = pairs % classes  # the commonest comes last, and stays
    return _skill(guesses[tested], data.y[test], classes)


def _neighbours_skill(data: Dataset, streams: Streams, train: Indices, test: Indices) -> float:
    """Guess each test row's target from the training row nearest to it in its device's stream."""
    known, wanted = np.sort(streams.position[train]), streams.position[test]
    after = np.minimum(np.searchsorted(known, wanted), len(known) - 1)
    sides = known[np.stack([np.maximum(after - 1, 0), after])]
    distance = np.where(streams.device[streams.order[sides]] == streams.device[test], np.abs(sides - wanted), np.inf)
    nearest = streams.order[sides[distance.argmin(axis=0), np.arange(len(test))]]
    return _copying_skill(data, train, test, nearest, np.isfinite(distance.min(axis=0)))


def _other_devices_skill(data: Dataset, streams: Streams, train: Indices, test: Indices) -> float | None:
    """Guess each test row's target from another device's training row of the same moment, where there is one."""
    if (moments := data.moments) is None or not np.ptp(streams.device):
        return None
    known = train[np.argsort(moments[train], kind="stable")]
    around = known[
        np.clip(np.searchsorted(moments[known], moments[test]) + np.arange(-2, 3)[:, None], 0, len(known) - 1)
    ]
    distance = np.where(streams.device[around] != streams.device[test], np.abs(moments[around] - moments[test]), np.inf)
    nearest = around[distance.argmin(axis=0), np.arange(len(test))]
    return _copying_skill(data, train, test, nearest, distance.min(axis=0) <= streams.usual_step(moments, train))


def _copying_skill(data: Dataset, train: Indices, test: Indices, copied: Indices, found: NDArray[np.bool_]) -> float:
    y, classes = data.y[test], _classes(data)
    blind = np.bincount(data.y[train].astype(np.intp)).argmax() if classes else data.y[train].mean()
    skill = _skill(np.where(found, data.y[copied], blind), y, classes)
    chance = 1 / max(2, len(np.unique(y))) if classes else 0
    return max(0.0, (skill - chance) / (1 - chance))


def _second_labels(data: Dataset, streams: Streams) -> list[str]:
    anomalous = data.y[streams.order] == 1
    near = np.convolve(anomalous, np.ones(3), "same") > 0
    come_in_runs = near.mean() < 1.2 * anomalous.mean()  # only then does being beside one say anything
    marked, found = near if come_in_runs else anomalous, []
    for name, column in data.features.items():
        values = (column.cat.codes if column.dtype == "category" else column).to_numpy()
        if len(pd.unique(values[:1000])) > 3 or len(counts := pd.Series(values).value_counts()) != 2:
            continue
        flagged = marked[values[streams.order] == counts.index[1]]
        unlikely = flagged.sum() * np.log(max(marked.mean(), 1e-9)) < np.log(1e-4)
        least_share = max(_FLAGS_NEAR_ANOMALIES, (1 + marked.mean()) / 2)
        if len(flagged) >= _FEWEST_FLAGS and flagged.mean() >= least_share and unlikely:
            found.append(name)
    return found


def _thin_evidence(data: Dataset, streams: Streams, parts: dict[str, Indices], in_order: bool) -> list[str]:
    assert data.target is not None
    labels, findings = data.target.classes, []
    counts = {
        name: np.bincount(data.y[rows].astype(np.intp), None, len(labels)) for name, rows in parts.items() if len(rows)
    }
    for name, held in counts.items():
        if lacking := [label for label, rows in zip(labels, held, strict=False) if not rows]:
            findings.append(f"The {name} has no row of the class {listed(lacking)}, so do not trust the scores for it.")
    name, rows = list(parts.items())[-1]
    if data.target.marks_anomalies and (anomalies := int(np.sum(data.y[rows] == 1))):
        rows = streams.in_order(rows)
        anomalous = data.y[rows] == 1
        incidents = int(np.sum(anomalous & (streams.breaks(rows) | ~np.roll(anomalous, 1))))
        if anomalies < _HANDFUL or (in_order and incidents <= _FEW_INCIDENTS):
            runs = f" in {counted(incidents, 'incident')}" if in_order else ""
            findings.append(f"The scores rest on a handful of anomalies: the {name} has {anomalies:,} such rows{runs}.")
    return findings


class AuditContext(NamedTuple):
    """What the audit needs to know of a run, so that it warns of what matters there and advises what will work."""

    in_order: bool
    ordered: str = "time"
    """A split that keeps rows together, and that the table bears."""
    shared: bool = False
    """Whether the devices share what happens."""
    supervised: bool = True


def audit(data: Dataset, streams: Streams, splits: list[Split], context: AuditContext, whole: bool = True) -> Audit:
    """The cheap part, which every run does. With several `splits`, devices were held out in turn.

    Unless `data` is the `whole` table, its counts of rows say nothing.
    """
    first, labelled = splits[0], ~np.isnan(data.y)
    scored = np.concatenate([first.validation, first.holdout])
    seen = seen_in_training(data, first.train, scored)
    result = Audit(float(seen.mean()), None, {})
    if result.seen_share >= _MOSTLY_SEEN and _are_copies(data, first.train, scored[seen]):
        other_split = "" if context.in_order else ", or use --split grouped"
        result.findings.append(
            f"{result.seen_share:.0%} of the test rows repeat a training row, so a high score may only mean that the "
            f"model remembers them. Judge by the score on unseen rows{other_split}."
        )
    holdout = np.concatenate([split.holdout for split in splits])
    train, validation, holdout, scored = (
        rows[labelled[rows]] for rows in (first.train, first.validation, holdout, scored)
    )
    if not len(train) or not len(scored) or data.target is None:
        return result
    if _classes(data):
        result.conflicting_share = _conflicting_share(data, np.flatnonzero(labelled))
        if result.conflicting_share >= _MANY_CONFLICTS:
            result.findings.append(
                f"{result.conflicting_share:.0%} of the rows have a twin with the same features and another label. "
                "No model can tell such rows apart, so a perfect score is out of reach."
            )
    tested = _thinned(scored, _MOST_SAMPLED_ROWS)
    _check_columns(result, data, streams, _thinned(train, _MOST_SAMPLED_ROWS), tested)
    _check_neighbours(result, data, streams, train, tested, context)
    if _classes(data) and whole:
        parts = {"training set": train, "validation set": validation} | ({"hold-out": holdout} if len(holdout) else {})
        if not context.supervised:  # only the last part needs labels then
            parts = dict([parts.popitem()])
        result.findings += _thin_evidence(data, streams, parts, context.in_order)
    return result


def _check_columns(result: Audit, data: Dataset, streams: Streams, train: Indices, test: Indices) -> None:
    """Add the features that give the target away."""
    scores = {name: _column_score(column, data, train, test) for name, column in data.features.items()}
    result.giveaways = {name: score for name, score in scores.items() if score >= _ALMOST_PERFECT}
    metric = "balanced accuracy" if _classes(data) else "R²"
    for name, score in result.giveaways.items():
        result.findings.append(
            f"{name!r} alone predicts the target almost perfectly ({metric} {score:.3f}). "
            "If a device would not know it, leave it out with --exclude."
        )
    if data.target and data.target.marks_anomalies:
        result.second_labels = [name for name in _second_labels(data, streams) if name not in result.giveaways]
    if names := result.second_labels:
        result.findings.append(
            f"{' and '.join(map(repr, names))} {'looks' if len(names) == 1 else 'look'} like part of the label: the "
            "rarer value occurs only at or beside anomalies. If a device would not know that, add "
            f"--exclude {','.join(names)}."
        )


def _check_neighbours(
    result: Audit, data: Dataset, streams: Streams, train: Indices, test: Indices, context: AuditContext
) -> None:
    """Add how far copying a training row gets: the nearest of the same device, or another device's of that moment."""
    known = np.flatnonzero(~np.isnan(data.y))
    drawn = np.random.default_rng(0).random(len(known)) < min(0.2, _MOST_SAMPLED_ROWS / len(known))
    by_split = _neighbours_skill(data, streams, train, test)
    at_random = _neighbours_skill(data, streams, known[~drawn], known[drawn]) if 0 < drawn.sum() < len(known) else 0.0
    result.neighbours = {"split": by_split, "random": at_random}
    if context.supervised and by_split >= _NEIGHBOURS_TELL and len(test) >= 2 * _HANDFUL:
        advice = f"Keep rows together with --split {context.ordered}"
        if context.in_order:
            advice = "The gaps between training and test rows are short for this table, so try a longer --gap"
        result.findings.append(
            f"Neighbouring rows give the target away: copying the nearest training row goes {by_split:.0%} of the way "
            f"from chance to a perfect score. {advice}."
        )
    if (by_others := _other_devices_skill(data, streams, train, test)) is None:
        return
    result.neighbours["devices"] = by_others
    if context.shared and context.supervised and by_others >= _NEIGHBOURS_TELL:
        advice = f"Test on other times with --split {context.ordered}"
        if context.in_order:
            advice = "Take the test rows from a later time"
        result.findings.append(
            "Other devices give the target away: copying another device's training row of the same moment goes "
            f"{by_others:.0%} of the way from chance to a perfect score. {advice}."
        )


def _area(members: NDArray[np.bool_], scores: NDArray[Any]) -> float:
    """Return the ROC AUC, as the chance that a member outscores another row."""
    others = np.sort(scores[~members])
    return float(np.mean([np.searchsorted(others, scores[members], side) for side in ("left", "right")]) / len(others))


def _forest_score(data: Dataset, method: str, rng: np.random.Generator) -> float | None:
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

    everything, classes = np.arange(len(data.y)), _classes(data)
    streams = Streams.of(0 * everything, None)
    try:
        rows = SPLITS[method](SplitRequest(data, streams, everything, data.y, classes, 0.2, 0, 0, rng))
    except DataError:  # too few distinct rows to keep apart
        return None
    train, test = rows.train, rows.validation
    if not len(test) or not np.ptp(data.y[test]):
        return None
    x = np.clip(fit_encoder(describe(data.features, train)).compact(data.features), -1e30, 1e30)
    settings: dict[str, Any] = {"n_estimators": 24, "max_features": "sqrt", "n_jobs": -1, "random_state": 0}
    train = _thinned(train, _MOST_FOREST_COUNTS // 10 // max(1, classes))  # each split that is tried counts every class
    settings["max_samples"] = min(len(train), _ROWS_A_TREE)
    if not classes:
        return float(RandomForestRegressor(**settings).fit(x[train], data.y[train]).score(x[test], data.y[test]))
    # Each node of each tree holds a count for every class.
    leaves = _MOST_FOREST_COUNTS // (2 * settings["n_estimators"] * classes)
    forest = RandomForestClassifier(**settings, max_leaf_nodes=leaves if leaves < len(train) else None)
    columns = dict(zip(forest.fit(x[train], data.y[train]).classes_, forest.predict_proba(x[test]).T, strict=True))
    areas = [_area(data.y[test] == label, columns[label]) for label in np.unique(data.y[test]) if label in columns]
    return float(np.mean(areas)) if areas else None


def _sample(data: Dataset, rng: np.random.Generator) -> Dataset:
    """Thin a large table, keeping equal rows together so that their repetition still shows."""
    most = min(2 * _MOST_SAMPLED_ROWS, _MOST_FOREST_CELLS // int(np.sqrt(data.features.shape[1]) + 2))
    most = min(most, _MOST_FOREST_COUNTS // 2 // max(1, _classes(data)))
    rows = np.flatnonzero(~np.isnan(data.y))
    if len(rows) > most:
        whole = rows[data.row_hashes[rows] % np.uint64(1 + len(rows) // most) == 0]
        rows = whole if len(whole) > most // 4 else rows
    return data.take(np.sort(rng.permutation(rows)[:most]))


def add_quick_model(result: Audit, data: Dataset, rng: np.random.Generator) -> None:
    """Also train a quick centralised model, on a random split and on one that keeps equal rows together."""
    if np.isnan(data.y).all():
        return
    sample = _sample(data, rng)
    result.quick_scores = {method: _forest_score(sample, method, rng) for method in ("random", "grouped")}
    random, grouped = result.quick_scores.values()
    name, chance = ("ROC AUC", _NEAR_CHANCE) if _classes(data) else ("R²", 0.05)
    learns = random is not None and random >= chance
    drop = 0.0 if random is None or grouped is None else random - grouped
    result.memorised = learns and result.seen_share >= _MOSTLY_SEEN and drop > _MEMORISED_GAP
    if result.memorised:
        result.findings.insert(
            0,
            f"Memorised: a quick model has {name} {random:.3f} on a random split, but {grouped:.3f} once equal rows "
            "stay together. Use --split grouped for a score that holds for new rows.",
        )
    elif random is not None and not learns:
        result.findings.insert(
            0, f"Near chance: a quick model has {name} {random:.3f}, so these features say little about the target."
        )
