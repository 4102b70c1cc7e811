"""Reads a study's runs back, and compares their methods."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..reports.tables import Table, number
from ..store.results import Results
from ..tasks import metrics
from .plan import Entry, Experiment, Study
from .statistics import Difference, compare, mean_and_interval
from .trials import Trial

_MOST_METHODS_IN_PAIRS = 16


@dataclass(frozen=True)
class Finished:
    entry: Entry
    trial: Trial
    results: Results


@dataclass
class Comparison:
    """One experiment's finished runs."""

    number: int
    experiment: Experiment
    runs: list[Finished]
    frame: pd.DataFrame

    def cases(self) -> list[tuple[str, str, pd.DataFrame]]:
        """Return each case with the metric that it is judged by."""
        return [(case, rows["metric"].iloc[0], rows) for case, rows in self.frame.groupby("case", sort=False)]

    def _table(
        self, name: str, title: str, header: list[str], rows: list[list[str]], words: int = 2, note: str = ""
    ) -> Table:
        skip = int(not self.frame["case"].any())
        return Table(
            f"{self.number}-{name}", title, ["Case", *header][skip:], [row[skip:] for row in rows], words - skip, note
        )

    def _by_method(self) -> list[tuple[str, str, pd.DataFrame]]:
        return [
            (case, method, own) for case, _, rows in self.cases() for method, own in rows.groupby("method", sort=False)
        ]

    def headline_table(self) -> Table:
        rows, cases = [], self.cases()
        for case, metric, runs in cases:
            first, *others = dict.fromkeys(runs["method"])
            differences = _against(runs, metric, first, others)
            for method, own in runs.groupby("method", sort=False):
                found = differences.get(method)
                judged = [mean_and_interval(found.by_seed), found.verdict] if found else ["", ""]
                rows.append([case, method, str(len(own)), mean_and_interval(own[metric]), *judged])
        label = " or ".join(dict.fromkeys(metrics.LABELS[metric] for _, metric, _ in cases))
        note = "Means over seeds with 95% intervals. Differences are from the first method, paired by seed."
        return self._table(
            "headline", "Final scores", ["Method", "Seeds", label, "Difference", "Verdict"], rows, note=note
        )

    def metric_table(self) -> Table:
        labels = {
            name: label
            for name, label in (
                metrics.LABELS | {"unseen_roc_auc": "Unseen ROC AUC", "false_alarm_rate": "False alarms"}
            ).items()
            if name in self.frame and self.frame[name].notna().any()
        }
        rows = [
            [case, method, *(mean_and_interval(own[name]) for name in labels)]
            for case, method, own in self._by_method()
        ]
        return self._table("metrics", "Every metric", ["Method", *labels.values()], rows)

    def cost_table(self) -> Table:
        goal, rows = self.experiment.target_score, []
        for case, method, own in self._by_method():
            row = [
                case,
                method,
                f"{own['inputs'].mean():,.0f}",
                *(number(own[name].mean()) for name in ("seconds_per_round", "seconds")),
                number(own["bytes"].mean() / 1e6),
            ]
            if goal is not None:
                reached = own.dropna(subset="rounds_to_target")
                row += [
                    f"{len(reached)} of {len(own)}",
                    mean_and_interval(reached["rounds_to_target"]),
                    number(reached["seconds_to_target"].mean()),
                ]
            rows.append(row)
        header = ["Method", "Inputs", "Seconds a round", "Seconds", "MB sent"] + (
            [f"Seeds at {goal:g}", "Rounds to it", "Seconds to it"] if goal is not None else []
        )
        return self._table("cost", "Cost", header, rows, note="A run has one core. Bytes are measured, both ways.")

    def pair_table(self) -> Table:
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
    metric = summary["headline"]
    row = {
        "metric": metric,
        **{name: np.nan if value is None else value for name, value in summary["holdout"].items()},
        "unseen_roc_auc": summary.get("unseen", {}).get("roc_auc") or np.nan,
        **{name: summary[name] for name in ("synthetic", "inputs", "seconds", "bytes", "bytes_up", "split")},
        "false_alarm_rate": np.nan if (rate := (summary.get("alarms") or {}).get("false_alarm_rate")) is None else rate,
        "epsilon_spent": (summary.get("privacy") or {}).get("epsilon") or np.nan,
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


def _chosen(planned: list[tuple[Entry, Trial | str]], folder: Path) -> list[tuple[Entry, Trial | str]]:
    """Keep the candidate of each sweep that did best on the global test set.

    Each seed chooses for itself, because one seed's global test set holds another's hold-out rows.
    """

    def merit(candidate: tuple[Entry, Trial | str]) -> float:
        if isinstance(trial := candidate[1], str):
            return -np.inf
        summary = Results(folder / "runs" / trial.key).summary
        name = "loss" if trial.config.unsupervised else summary["headline"]
        return float(metrics.signed(name, summary["global_test"][name] or 0.0))

    sweeps: dict[tuple[Any, ...], list[tuple[Entry, Trial | str]]] = {}
    for entry, trial in planned:
        sweeps.setdefault((entry.experiment, entry.case, entry.method, entry.seed), []).append((entry, trial))
    chosen, first = [], dict[tuple[Any, ...], Any]()
    for (experiment, case, _, seed), candidates in sweeps.items():
        if candidates[0][0].baseline:  # it takes what the first method chose
            chosen.append(next(each for each in candidates if each[0].swept == first[experiment, case, seed]))
        else:
            chosen.append(max(candidates, key=merit) if len(candidates) > 1 else candidates[0])
            first.setdefault((experiment, case, seed), chosen[-1][0].swept)
    return chosen


def analyse(study: Study, planned: list[tuple[Entry, Trial | str]], folder: Path) -> StudyResult:
    """`planned` gives each entry its trial, or the cause of its failure."""
    rows, finished, failures = [], [], {}
    for entry, trial in _chosen(planned, folder):
        experiment = study.experiments[entry.experiment]
        row = {"experiment": experiment.title, "case": entry.case, "method": entry.method, "seed": entry.seed}
        varied = {name: _setting(entry, name) for name in experiment.grid} | dict(entry.swept)
        if isinstance(trial, str):
            failures[", ".join(filter(None, (experiment.title, entry.case, entry.method, f"seed {entry.seed}")))] = (
                trial
            )
            rows.append(row | varied | {"error": trial})
        else:
            finished.append((len(rows), run := Finished(entry, trial, Results(folder / "runs" / trial.key))))
            rows.append(row | varied | _measures(run, experiment.target_score) | {"error": None})
    frame, comparisons = pd.DataFrame(rows), []
    for index, experiment in enumerate(study.experiments):
        if own := {place: run for place, run in finished if run.entry.experiment == index}:
            comparisons.append(Comparison(index + 1, experiment, list(own.values()), frame.loc[list(own)]))
    notices = [run.results.summary["synthetic_notice"] for _, run in finished]
    if any(run.results.summary["rows"]["holdout"] == 0 for _, run in finished):
        notices.append("Some runs have no hold-out, so their scores were selected on.")
    return StudyResult(study, folder, frame, comparisons, failures, list(filter(None, dict.fromkeys(notices))))
