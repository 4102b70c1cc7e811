"""Reads a study's runs back, and lets each sweep choose."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..reports.scores import alarms_of
from ..store.results import Results
from ..tasks import metrics
from .comparison import ExperimentResult, Finished
from .plan import Entry, Study
from .trials import Trial

_SIMULATED_COSTS = ("simulated_seconds", "joules")

Planned = tuple[Entry, Trial | str]
"""An entry with its trial, or with the cause of its failure."""


@dataclass
class StudyResult:
    study: Study
    folder: Path
    frame: pd.DataFrame
    comparisons: list[ExperimentResult]
    failures: dict[str, str]
    notices: list[str]


def _measures(run: Finished, goal: float | None) -> dict[str, Any]:
    summary = run.results.summary
    metric, alarms = summary["headline"], alarms_of(summary)
    optional = {
        "unseen_roc_auc": summary.get("unseen", {}).get("roc_auc"),
        "false_alarm_rate": alarms.get("false_alarm_rate"),
        "incidents_caught": alarms["caught"] / alarms["incidents"] if alarms.get("incidents") else None,
        "alarm_episodes": alarms.get("episodes"),
        "epsilon_spent": (summary.get("privacy") or {}).get("epsilon"),
    }
    row = {
        "metric": metric,
        **{name: np.nan if value is None else value for name, value in (summary["holdout"] | optional).items()},
        **{name: summary[name] for name in ("synthetic", "inputs", "seconds", "bytes", "bytes_up", "split")},
        **dict.fromkeys(("seconds_per_round", "rounds_to_target", "seconds_to_target"), np.nan),
        "run": run.trial.key,
    }
    if not run.trial.baseline:
        rounds = run.results.rounds
        row["seconds_per_round"] = rounds["seconds"].median()
        row |= {name: rounds[name].sum() for name in _SIMULATED_COSTS if name in rounds}
        if goal is not None:
            row |= _spent_to_reach(run.results, goal)
    return row


def _validation_score(results: Results, metric: str) -> float | None:
    """Return the final score of the models that clients would really use."""
    score: float | None = (results.summary.get("personal_validation") or results.summary["global_test"])[metric]
    return score


def _spent_to_reach(results: Results, goal: float) -> dict[str, float]:
    rounds, metric = results.rounds, results.summary["headline"]
    # Fine-tuning comes after the last round, and may be what reaches the target.
    scores = np.array([*rounds[metric], _validation_score(results, metric)], float)
    met = np.flatnonzero(scores <= goal if metric in metrics.LOWER_IS_BETTER else scores >= goal)
    if not len(met):
        return {}
    taken = rounds[: met[0] + 1]
    spent = {f"{name}_to_target": taken[name].sum() for name in ("seconds", *_SIMULATED_COSTS) if name in taken}
    return {"rounds_to_target": len(taken), **spent}


def _setting(entry: Entry, name: str) -> Any:
    name = name.replace("-", "_")
    if name.startswith("set."):
        return entry.settings.get("set", {}).get(name.removeprefix("set."))
    return entry.settings.get(name)


def _chosen(planned: list[Planned], folder: Path) -> list[tuple[Planned, list[Entry]]]:
    """Return the candidate of each sweep that did best on the validation set, with all that were tried.

    Each seed chooses for itself, because one seed's validation set holds another's hold-out rows.
    """

    def merit(candidate: Planned) -> float:
        if isinstance(trial := candidate[1], str):
            return -np.inf
        results = Results(folder / "runs" / trial.key)
        name = "loss" if results.config.unsupervised else results.summary["headline"]
        score = _validation_score(results, name)
        return -np.finfo(float).max.item() if score is None else float(metrics.signed(name, score))

    sweeps: dict[tuple[Any, ...], list[Planned]] = {}
    for entry, trial in planned:
        sweeps.setdefault((entry.experiment, entry.case, entry.method, entry.seed), []).append((entry, trial))
    chosen, first_methods_choice = [], dict[tuple[int, str, int], Any]()
    for (experiment, case, _, seed), candidates in sweeps.items():
        tried = [entry for entry, _ in candidates]
        if tried[0].baseline:
            best = next(each for each in candidates if each[0].swept == first_methods_choice[experiment, case, seed])
        else:
            best = max(candidates, key=merit) if len(candidates) > 1 else candidates[0]
            first_methods_choice.setdefault((experiment, case, seed), best[0].swept)
        chosen.append((best, tried))
    return chosen


def analyse(study: Study, planned: list[Planned], folder: Path) -> StudyResult:
    rows, finished, failures = [], [], {}
    for (entry, trial), tried in _chosen(planned, folder):
        experiment = study.experiments[entry.experiment]
        row = {"experiment": experiment.title, "case": entry.case, "method": entry.method, "seed": entry.seed}
        varied = {name: _setting(entry, name) for name in experiment.grid} | dict(entry.swept)
        if isinstance(trial, str):
            name = ", ".join(filter(None, (experiment.title, entry.case, entry.method, f"seed {entry.seed}")))
            failures[name] = trial
            rows.append(row | varied | {"error": trial})
        else:
            finished.append((len(rows), run := Finished(entry, trial, Results(folder / "runs" / trial.key), tried)))
            rows.append(row | varied | _measures(run, experiment.target_score) | {"error": None})
    frame, comparisons = pd.DataFrame(rows), []
    for index, experiment in enumerate(study.experiments):
        if own := {place: run for place, run in finished if run.entry.experiment == index}:
            comparisons.append(ExperimentResult(index + 1, experiment, list(own.values()), frame.loc[list(own)]))
    notices = [run.results.summary["synthetic_notice"] for each in comparisons if each.synthetic for run in each.runs]
    if any(run.results.summary["rows"]["holdout"] == 0 for _, run in finished):
        notices.append("Some runs have no hold-out, so their scores are from the validation set, and too good.")
    return StudyResult(study, folder, frame, comparisons, failures, list(filter(None, dict.fromkeys(notices))))
