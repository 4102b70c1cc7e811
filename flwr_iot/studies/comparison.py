"""One experiment's finished runs, its best methods, and the tables that compare them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ..reports.scores import which_way
from ..reports.tables import NO_FIGURE, TextTable, counted, listed, numbers
from ..store.results import Results
from ..tasks import metrics
from .plan import Entry, Experiment
from .statistics import Difference, compare, mean_and_interval, table_places
from .trials import Trial

_MOST_METHODS_IN_PAIRS = 16
_MOST_NAMED = 4
LABELS = metrics.LABELS | {
    "unseen_roc_auc": "Unseen ROC AUC", "false_alarm_rate": "False alarms", "incidents_caught": "Incidents caught",
    "alarm_episodes": "Alarm episodes", "epsilon_spent": "ε spent",
}  # fmt: skip
_MEANS = "Scores are means over the seeds, with 95% intervals."
_BESIDE_THE_HEADLINE = ("rmse", "false_alarm_rate")
_COSTS = {
    "seconds_per_round": ("Seconds per round", 1), "seconds": ("Seconds", 1),
    "simulated_seconds": ("Simulated seconds", 1), "joules": ("Joules", 1), "bytes": ("MB sent", 1e6),
    "bytes_up": ("MB uploaded", 1e6),
}  # fmt: skip
_LEADS = {
    "within noise": "is within noise",
    "too few seeds": "needs more seeds to be judged",
    "same for all seeds": "is the same for all seeds, and so cannot be judged",
}


@dataclass(frozen=True)
class Finished:
    entry: Entry
    trial: Trial
    results: Results
    tried: list[Entry]
    """The candidates of its sweep, itself among them."""


@dataclass
class ExperimentResult:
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

    def _by_method(self) -> list[tuple[str, str, pd.DataFrame]]:
        return [
            (case, method, own) for case, _, rows in self.cases() for method, own in rows.groupby("method", sort=False)
        ]

    def _ranked(self, metric: str, runs: pd.DataFrame) -> list[list[str]]:
        """Return a case's methods from the best mean down, with equal ones together. Baselines do not compete."""
        competing = runs[~runs["method"].isin(self.experiment.baselines)]
        if competing["method"].nunique() < 2:
            return []
        scores = competing.groupby("method", sort=False)[metric]
        # A method that failed on a seed has lost what may be its worst score.
        means = scores.mean()[scores.count() == scores.count().max()].dropna()
        levels = sorted(set(means), key=lambda mean: -metrics.signed(metric, mean))
        return [means.index[means == level].tolist() for level in levels]

    def best(self) -> dict[str, list[str]]:
        """Return the best methods of each case that compares several."""
        return {case: ranked[0] for case, metric, runs in self.cases() if (ranked := self._ranked(metric, runs))}

    def best_lines(self) -> list[str]:
        """Name the best method of each case, and say how sure its lead is."""
        lines = []
        for case, metric, runs in self.cases():
            if not (ranked := self._ranked(metric, runs)):
                continue
            best, scores = ranked[0], runs.loc[runs["method"] == ranked[0][0], metric]
            who = f"method is {best[0]}" if len(best) == 1 else f"methods are {listed(best, _MOST_NAMED)}, in a tie"
            score = f"{LABELS[metric]} {mean_and_interval(scores, self._headline_places())}"
            line = f"{case}: the best {who}, with {score}." if case else f"The best {who}, with {score}."
            if len(best) == 1 and len(ranked) > 1:
                verdict = _between(runs, metric, best[0], ranked[1][0]).verdict
                line += f" Its lead over the next, {ranked[1][0]}, {_LEADS.get(verdict, 'is clear')}."
            if len(splits := runs["split"].unique()) > 1:
                line += f" But they had different test rows ({', '.join(splits)}). Set one split for the study."
            lines.append(line)
        return lines

    def _table(
        self, name: str, title: str, header: list[str], rows: list[list[str]], words: int = 2, note: str = ""
    ) -> TextTable:
        """Each row starts with its case, which is left out if it has no name. `words` counts the columns of text."""
        has_cases = bool(self.frame["case"].any())
        skip = 0 if has_cases else 1
        return TextTable(
            f"{self.number}-{name}", title, ["Case", *header][skip:], [row[skip:] for row in rows], words - skip, note,
            grouped=has_cases, subject=self.experiment.title,
        )  # fmt: skip

    def _marked(self, table: TextTable) -> TextTable:
        """For a table that has a row for each case and method."""
        best, rows = self.best(), enumerate(self._by_method())
        return replace(table, best={place for place, (case, method, _) in rows if method in best.get(case, ())})

    def _places(self, measures: Iterable[str]) -> int:
        """One precision serves a whole table, so it is the finest that any of its cases and measures needs."""
        samples = [
            [own.to_numpy(float) for _, own in runs.groupby("method")[name]]
            for name in self._known(measures)
            for _, _, runs in self.cases()
        ]
        return max(map(table_places, samples), default=2)

    def _headline_places(self) -> int:
        return self._places({metric for _, metric, _ in self.cases()})

    def _which_ways(self) -> str:
        return " ".join(dict.fromkeys(which_way(metric) for _, metric, _ in self.cases()))

    def headline_table(self) -> TextTable:
        rows, cases = [], self.cases()
        if not self._known(metric for _, metric, _ in cases):
            return self._means(
                "headline", "Alarms", ["alarm_episodes"], "The rows have no labels, so only alarms are counted."
            )
        beside, places = self._known(_BESIDE_THE_HEADLINE), self._headline_places()
        for case, metric, runs in cases:
            differences = _against(runs, metric, runs["method"].iloc[0])
            for method, own in runs.groupby("method", sort=False):
                found = differences.get(method)
                judged = [found.verdict, mean_and_interval(found.by_seed, places)] if found else ["", ""]
                more = [mean_and_interval(own[name], places) for name in beside]
                rows.append([case, method, mean_and_interval(own[metric], places), *judged, *more, str(len(own))])
        label = " or ".join(dict.fromkeys(LABELS[metric] for _, metric, _ in cases))
        header = ["Method", label, "Verdict", "Difference", *(LABELS[name] for name in beside), "Seeds"]
        note = f"{self._which_ways()} {_MEANS} Each verdict and difference compares a method with the first one."
        if self.experiment.baselines and self.best():
            note += " Baselines cannot be marked as the best."
        if "false_alarm_rate" in beside:
            note += " False alarms are the share of the normal rows that alarm."
        return self._marked(self._table("headline", "Final scores", header, rows, note=note))

    def _means(self, name: str, title: str, measures: Iterable[str], note: str) -> TextTable:
        known = self._known(measures)
        places = self._places(each for each in known if each in metrics.LABELS or len(known) == 1)
        rows = [
            [case, method, *(mean_and_interval(own[each], places) for each in known)]
            for case, method, own in self._by_method()
        ]
        return self._table(name, title, ["Method", *(LABELS[each] for each in known)], rows, note=note)

    def metric_table(self) -> TextTable:
        return self._marked(self._means("metrics", "Every metric", LABELS, _MEANS))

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
        note = "For each seed, the value with the best validation score was chosen. Test rows played no part."
        return self._table("sweeps", "What each sweep chose", ["Method", "Setting", "Tried", "Chosen"], rows, 5, note)

    def cost_table(self) -> TextTable:
        cases, methods, groups = zip(*self._by_method(), strict=True)

        def means(name: str, unit: float = 1) -> list[str]:
            return numbers([own[name].mean() / unit for own in groups])

        columns: dict[str, Any] = {"Method": methods, "Inputs": [f"{own['inputs'].mean():,.0f}" for own in groups]}
        columns |= {_COSTS[name][0]: means(name, _COSTS[name][1]) for name in self._known(_COSTS)}
        if (goal := self.experiment.target_score) is not None:
            columns[f"Seeds that reach {goal:g}"] = list(map(_seeds_at_target, groups))
            columns["Rounds to reach it"] = [mean_and_interval(own["rounds_to_target"], 1) for own in groups]
            columns["Seconds to reach it"] = means("seconds_to_target")
            for name in self._known(("simulated_seconds_to_target", "joules_to_target")):
                columns[f"{_COSTS[name.removesuffix('_to_target')][0]} to reach it"] = means(name)
        rows = list(map(list, zip(cases, *columns.values(), strict=True)))
        note = "Seconds are real time on one core. MB sent counts both directions, and is measured."
        return self._table("cost", "Cost", list(columns), rows, note=note)

    def pair_table(self) -> TextTable:
        rows, places = [], self._headline_places()
        for case, metric, runs in self.cases():
            methods = list(dict.fromkeys(runs["method"]))
            for index, first in enumerate(methods if len(methods) <= _MOST_METHODS_IN_PAIRS else methods[:1]):
                differences = _against(runs, metric, first)
                for method in methods[index + 1 :]:
                    found = differences[method]
                    rows.append([case, method, first, found.verdict, mean_and_interval(found.by_seed, places)])
        header = ["Method", "Against", "Verdict", "Difference"]
        return self._table("pairs", "Every pair of methods", header, rows, 4, self._which_ways())


def _seeds_at_target(runs: pd.DataFrame) -> str:
    has_rounds = runs["seconds_per_round"].notna().any()
    return f"{runs['rounds_to_target'].count()} of {len(runs)}" if has_rounds else NO_FIGURE


def _against(runs: pd.DataFrame, metric: str, first: str) -> dict[str, Difference]:
    """Judge every other method of a case against one."""
    scores = runs.pivot_table(index="seed", columns="method", values=metric).reindex(columns=runs["method"].unique())
    differences = {
        method: np.asarray((scores[method] - scores[first]).dropna()) for method in scores if method != first
    }
    return compare(differences, metric in metrics.LOWER_IS_BETTER)


def _between(runs: pd.DataFrame, metric: str, *pair: str) -> Difference:
    """Judge two methods as the tables do, which is the later one against the earlier."""
    earlier, later = sorted(pair, key=runs["method"].tolist().index)
    return _against(runs, metric, earlier)[later]
