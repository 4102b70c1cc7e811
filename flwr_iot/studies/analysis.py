"""Reads a study's runs back, and compares their methods."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..reports.scores import alarms_of
from ..reports.tables import NO_FIGURE, TextTable, counted, number
from ..store.results import Results
from ..tasks import metrics
from .plan import Entry, Experiment, Study
from .statistics import Difference, compare, mean_and_interval
from .trials import Trial

_MOST_METHODS_IN_PAIRS = 16
LABELS = metrics.LABELS | {
    "unseen_roc_auc": "Unseen ROC AUC", "false_alarm_rate": "False alarms", "incidents_caught": "Incidents caught",
    "alarm_episodes": "Alarm episodes", "epsilon_spent": "ε spent",
}  # fmt: skip
_BESIDE_THE_HEADLINE = ("rmse", "false_alarm_rate")

Planned = tuple[Entry, Trial | str]
"""An entry with its trial, or with the cause of its failure."""


@dataclass(frozen=True)
class Finished:
    entry: Entry
    trial: Trial
    results: Results
    tried: list[Entry]
    """The candidates of its sweep, itself among them."""


@dataclass
class Comparison:
    """One experiment's finished runs."""

    number: int
    experiment: Experiment
    runs: list[Finished]
    frame: pd.DataFrame

    @property
    def synthetic(self) -> bool:
        """Whether to mark all of it as synthetic. Beside real cases, one may say so in its own name instead."""
        cases = [run.entry.case for run in self.runs if run.results.summary["synthetic"]]
        return len(cases) == len(self.runs) or any("synthetic" not in case.lower() for case in cases)

    def _known(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.frame and self.frame[name].notna().any()]

    def cases(self) -> list[tuple[str, str, pd.DataFrame]]:
        """Return each case with the metric that it is judged by."""
        return [(case, rows["metric"].iloc[0], rows) for case, rows in self.frame.groupby("case", sort=False)]

    def _table(
        self, name: str, title: str, header: list[str], rows: list[list[str]], words: int = 2, note: str = ""
    ) -> TextTable:
        skip = int(not self.frame["case"].any())
        return TextTable(
            f"{self.number}-{name}", title, ["Case", *header][skip:], [row[skip:] for row in rows], words - skip, note
        )

    def _by_method(self) -> list[tuple[str, str, pd.DataFrame]]:
        return [
            (case, method, own) for case, _, rows in self.cases() for method, own in rows.groupby("method", sort=False)
        ]

    def headline_table(self) -> TextTable:
        rows, cases = [], self.cases()
        if not self._known(metric for _, metric, _ in cases):
            return self._means("headline", "Alarms", ["alarm_episodes"], "With no labels, no accuracy is claimed.")
        beside = self._known(_BESIDE_THE_HEADLINE)
        for case, metric, runs in cases:
            first, *others = dict.fromkeys(runs["method"])
            differences = _against(runs, metric, first, others)
            for method, own in runs.groupby("method", sort=False):
                found = differences.get(method)
                judged = [mean_and_interval(found.by_seed), found.verdict] if found else ["", ""]
                more = [mean_and_interval(own[name]) for name in beside]
                rows.append([case, method, str(len(own)), mean_and_interval(own[metric]), *judged, *more])
        label = " or ".join(dict.fromkeys(LABELS[metric] for _, metric, _ in cases))
        header = ["Method", "Seeds", label, "Difference", "Verdict", *(LABELS[name] for name in beside)]
        note = f"Means over seeds with 95% intervals. Differences in {label} are from the first method, paired by seed."
        note += " False alarms are a share of the normal rows." * ("false_alarm_rate" in beside)
        return self._table("headline", "Final scores", header, rows, note=note)

    def _means(self, name: str, title: str, measures: Iterable[str], note: str = "") -> TextTable:
        known = self._known(measures)
        rows = [
            [case, method, *(mean_and_interval(own[each]) for each in known)] for case, method, own in self._by_method()
        ]
        return self._table(name, title, ["Method", *(LABELS[each] for each in known)], rows, note=note)

    def metric_table(self) -> TextTable:
        return self._means("metrics", "Every metric", LABELS)

    def sweep_table(self) -> TextTable:
        chosen: dict[tuple[str, str, str, str], Counter[str]] = {}
        for run in (run for run in self.runs if not run.trial.baseline):
            for name, value in run.entry.swept:
                tried = ", ".join(dict.fromkeys(str(dict(each.swept)[name]) for each in run.tried))
                chosen.setdefault((run.entry.case, run.entry.method, name, tried), Counter())[str(value)] += 1
        rows = [
            [*key, ", ".join(f"{value} ({counted(seeds, 'seed')})" for value, seeds in values.most_common())]
            for key, values in chosen.items()
        ]
        note = "Each seed chose on its own global test set, and never on the hold-out."
        return self._table("sweeps", "What each sweep chose", ["Method", "Setting", "Tried", "Chosen"], rows, 5, note)

    def cost_table(self) -> TextTable:
        goal, rows = self.experiment.target_score, []
        for case, method, own in self._by_method():
            row = [
                case,
                method,
                f"{own['inputs'].mean():,.0f}",
                *(number(own[name].mean()) for name in ("seconds_per_round", "seconds")),
                *(number(own[name].mean() / 1e6) for name in ("bytes", "bytes_up")),
            ]
            if goal is not None:
                reached = own.dropna(subset="rounds_to_target")
                row += [
                    f"{len(reached)} of {len(own)}" if own["seconds_per_round"].notna().any() else NO_FIGURE,
                    mean_and_interval(reached["rounds_to_target"]),
                    number(reached["seconds_to_target"].mean()),
                ]
            rows.append(row)
        header = ["Method", "Inputs", "Seconds a round", "Seconds", "MB sent", "MB up"] + (
            [f"Seeds at {goal:g}", "Rounds to it", "Seconds to it"] if goal is not None else []
        )
        return self._table(
            "cost",
            "Cost",
            header,
            rows,
            note="A run has one core. Bytes are measured: both ways, and up to the server.",
        )

    def pair_table(self) -> TextTable:
        rows = []
        for case, metric, runs in self.cases():
            methods = list(dict.fromkeys(runs["method"]))
            for index, first in enumerate(methods if len(methods) <= _MOST_METHODS_IN_PAIRS else methods[:1]):
                differences = _against(runs, metric, first, [method for method in methods if method != first])
                rows += [
                    [
                        case,
                        method,
                        first,
                        mean_and_interval(differences[method].by_seed),
                        differences[method].verdict,
                    ]
                    for method in methods[index + 1 :]
                ]
        return self._table(
            "pairs", "Every pair of methods", ["Method", "Against", "Difference", "Verdict"], rows, words=3
        )


def _against(runs: pd.DataFrame, metric: str, first: str, others: list[str]) -> dict[str, Difference]:
    scores = runs.pivot_table(index="seed", columns="method", values=metric).reindex(columns=[first, *others])
    differences = {method: (scores[method] - scores[first]).dropna().to_numpy(float) for method in others}
    return compare(differences, metric in metrics.LOWER_IS_BETTER)


@dataclass
class StudyResult:
    study: Study
    folder: Path
    frame: pd.DataFrame
    comparisons: list[Comparison]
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
        if (
            goal is not None
            and (met := rounds[metric] <= goal if metric in metrics.LOWER_IS_BETTER else rounds[metric] >= goal).any()
        ):
            row |= {
                "rounds_to_target": rounds["round"][met.idxmax()],
                "seconds_to_target": rounds["seconds"].cumsum()[met.idxmax()],
            }
    return row


def _setting(entry: Entry, name: str) -> Any:
    name = name.replace("-", "_")
    return entry.settings.get("set", {}).get(name[4:]) if name.startswith("set.") else entry.settings.get(name)


def _chosen(planned: list[Planned], folder: Path) -> list[tuple[Planned, list[Entry]]]:
    """Return the candidate of each sweep that did best on the global test set, with all that were tried.

    Each seed chooses for itself, because one seed's global test set holds another's hold-out rows.
    """

    def merit(candidate: Planned) -> float:
        if isinstance(trial := candidate[1], str):
            return -np.inf
        results = Results(folder / "runs" / trial.key)
        name = "loss" if results.config.unsupervised else results.summary["headline"]
        score = results.summary["global_test"][name]
        return -np.finfo(float).max.item() if score is None else float(metrics.signed(name, score))

    sweeps: dict[tuple[Any, ...], list[Planned]] = {}
    for entry, trial in planned:
        sweeps.setdefault((entry.experiment, entry.case, entry.method, entry.seed), []).append((entry, trial))
    chosen, first = [], dict[tuple[Any, ...], Any]()
    for (experiment, case, _, seed), candidates in sweeps.items():
        if candidates[0][0].baseline:  # it takes what the first method chose
            best = next(each for each in candidates if each[0].swept == first[experiment, case, seed])
        else:
            best = max(candidates, key=merit) if len(candidates) > 1 else candidates[0]
            first.setdefault((experiment, case, seed), best[0].swept)
        chosen.append((best, [entry for entry, _ in candidates]))
    return chosen


def analyse(study: Study, planned: list[Planned], folder: Path) -> StudyResult:
    rows, finished, failures = [], [], {}
    for (entry, trial), tried in _chosen(planned, folder):
        experiment = study.experiments[entry.experiment]
        row = {"experiment": experiment.title, "case": entry.case, "method": entry.method, "seed": entry.seed}
        varied = {name: _setting(entry, name) for name in experiment.grid} | dict(entry.swept)
        if isinstance(trial, str):
            failures[", ".join(filter(None, (experiment.title, entry.case, entry.method, f"seed {entry.seed}")))] = (
                trial
            )
            rows.append(row | varied | {"error": trial})
        else:
            finished.append((len(rows), run := Finished(entry, trial, Results(folder / "runs" / trial.key), tried)))
            rows.append(row | varied | _measures(run, experiment.target_score) | {"error": None})
    frame, comparisons = pd.DataFrame(rows), []
    for index, experiment in enumerate(study.experiments):
        if own := {place: run for place, run in finished if run.entry.experiment == index}:
            comparisons.append(Comparison(index + 1, experiment, list(own.values()), frame.loc[list(own)]))
    notices = [run.results.summary["synthetic_notice"] for each in comparisons if each.synthetic for run in each.runs]
    if any(run.results.summary["rows"]["holdout"] == 0 for _, run in finished):
        notices.append("Some runs have no hold-out, so their scores were selected on.")
    return StudyResult(study, folder, frame, comparisons, failures, list(filter(None, dict.fromkeys(notices))))
