"""Figures that compare a study's methods."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ..reports.curves import trace_clients
from ..reports.drawing import GREY, Gallery, short
from ..tasks.metrics import LOWER_IS_BETTER
from .comparison import LABELS, ExperimentResult, Finished
from .progress import COSTS, CostAxis, draw_curve, has_spent, label_costs, mean_curve, spread_errors
from .statistics import half_width
from .styles import Style

Runs = dict[str, list[Finished]]
"""One case's runs by method, without the baselines, which have no rounds and no settings of their own."""

_PANELS_A_FIGURE = 9
_MOST_BANDS = 4
_DASHES = ("-", ":", "-.", (0, (5, 1, 1, 1, 1, 1)))
_OF_PRIVACY = ("epsilon", "dp_noise")


def _axis_label(metric: str) -> str:
    return f"{LABELS[metric]} ({'lower' if metric in LOWER_IS_BETTER else 'higher'} is better)"


def _dot(style: Style) -> Style:
    return style | {"linestyle": "", "markersize": 5.5}


def _within_reach(limits: tuple[float, float], metric: str) -> tuple[float, float]:
    """An interval from a few seeds may run past the scores that there are."""
    low, high = max(limits[0], 0), limits[1] if metric in LOWER_IS_BETTER else min(limits[1], 1)
    margin = 0.03 * (high - low)
    return max(limits[0], low - margin), min(limits[1], high + margin)


def _final_scores(axes: Any, rows: pd.DataFrame, metric: str, styles: dict[str, Style], best: list[str]) -> None:
    methods = list(dict.fromkeys(rows["method"]))
    for place, method in enumerate(methods):
        values, style = rows.loc[rows["method"] == method, metric].dropna().to_numpy(float), styles[method]
        if len(values):
            axes.plot(values, np.full(len(values), place), "|", color=style["color"], alpha=0.6, markersize=9)
            axes.errorbar(values.mean(), place, xerr=np.nan_to_num(half_width(values)), **_dot(style))
    labels = [short(method, 24) + (" (best)" if method in best else "") for method in methods]
    axes.set_yticks(range(len(methods)), labels)
    axes.set(xlabel=_axis_label(metric), xlim=_within_reach(axes.get_xlim(), metric), ylim=(len(methods) - 0.5, -0.5))
    axes.locator_params(axis="x", nbins=4)


def _client_curves(axes: Any, runs: list[Finished], centralised: list[Finished]) -> None:
    chooser, logs = str(runs[0].results.config.select_by), pd.concat([run.results.clients for run in runs])
    trace_clients(axes, runs[0].results.summary, logs)
    for group, label, style in (
        (runs, "Global", {"color": "black"}),
        (centralised, "Centralised", {"color": GREY, "linestyle": "--"}),
    ):
        if group and chooser in group[0].results.rounds:
            draw_curve(axes, mean_curve(group, chooser, None), chooser, band=True, label=label, linewidth=2, **style)
    axes.set_ylabel(_axis_label(chooser))
    spread_errors(axes, chooser)


def _means(rows: pd.DataFrame, methods: list[str], x: str, y: str) -> list[tuple[float, float, float]]:
    """Return each method's mean x, its mean y and half the interval of that, from left to right."""
    pairs = [rows.loc[rows["method"] == method, [x, y]].dropna().to_numpy(float) for method in methods]
    return sorted((*own.mean(axis=0), np.nan_to_num(half_width(own[:, 1]))) for own in pairs if len(own))


def _but_for_privacy(run: Finished) -> str:
    left_out = (*_OF_PRIVACY, *dict(run.entry.swept))
    return repr({name: value for name, value in sorted(run.entry.settings.items()) if name not in left_out})


def _differ(runs: Runs, setting: Callable[[Finished], Any]) -> bool:
    return len({setting(own[0]) for own in runs.values()}) > 1


class _Figures:
    def __init__(self, gallery: Gallery, comparison: ExperimentResult, styles: dict[str, Style]) -> None:
        self.gallery, self.goal = gallery, comparison.experiment.target_score
        self.runs: dict[str, Runs] = defaultdict(lambda: defaultdict(list))
        for run in (run for run in comparison.runs if not run.trial.baseline):
            self.runs[run.entry.case][run.entry.method].append(run)
        scored = [(case, metric, rows) for case, metric, rows in comparison.cases() if rows[metric].notna().any()]
        self.cases = {case: (metric, rows) for case, metric, rows in scored}
        self.styles, self.best = styles, comparison.best()
        self.bands = all(len(runs) <= _MOST_BANDS for runs in self.runs.values())  # more would only be mud

    def for_cases(
        self, name: str, caption: str, cases: list[str], draw: Callable[[Any, str], None], height: float = 3.0
    ) -> None:
        for first in range(0, len(cases), _PANELS_A_FIGURE):
            page, stem = cases[first : first + _PANELS_A_FIGURE], f"{name}-{first // _PANELS_A_FIGURE + 1}"
            with self.gallery.panels(stem, caption, len(page), height=height) as grid:
                for axes, case in zip(grid, page, strict=True):
                    axes.set_title(short(case, 36))
                    draw(axes, case)

    def curves(self, axes: Any, case: str, cost: CostAxis | None = None) -> None:
        metric, _ = self.cases[case]
        curves = {
            method: mean_curve(runs, metric, cost)
            for method, runs in self.runs[case].items()
            if not cost or has_spent(runs, cost)
        }
        for method, curve in curves.items():
            weight = {"linewidth": 2.2, "zorder": 3} if method in self.best.get(case, ()) else {"linewidth": 1.2}
            draw_curve(axes, curve, metric, self.bands, label=short(method, 32), **self.styles[method], **weight)
        if self.goal is not None:
            axes.axhline(self.goal, color=GREY, linestyle=":", label="Target")
        axes.set_ylabel(_axis_label(metric))
        spread_errors(axes, metric)
        label_costs(axes, list(curves.values()), cost)

    def final(self, axes: Any, case: str) -> None:
        metric, rows = self.cases[case]
        _final_scores(axes, rows, metric, self.styles, self.best.get(case, []))

    def _points(self, axes: Any, rows: pd.DataFrame, method: str, x: str, y: str, label: str = "") -> None:
        for point in _means(rows, [method], x, y):
            axes.errorbar(*point, label=label, **_dot(self.styles[method]))

    def against_bytes(self, axes: Any, case: str) -> None:
        metric, rows = self.cases[case]
        rows = rows.assign(megabytes=rows["bytes_up"] / 1e6)
        for method in self.runs[case]:
            self._points(axes, rows, method, "megabytes", metric, short(method, 32))
        axes.set(xlabel="MB sent to the server, measured", ylabel=_axis_label(metric))
        axes.set(xlim=(0, None), ylim=_within_reach(axes.get_ylim(), metric))

    def against_epsilon(self, axes: Any, case: str) -> None:
        """Methods that differ in their budget alone make one line."""
        metric, rows = self.cases[case]
        runs, spent = self.runs[case], rows.groupby("method")["epsilon_spent"].mean().dropna()
        metric = "roc_auc" if all(own[0].results.summary.get("alarms") for own in runs.values()) else metric
        lines: dict[str, list[str]] = defaultdict(list)
        for method in spent.index.intersection(list(runs)):
            lines[_but_for_privacy(runs[method][0])].append(method)
        for index, methods in enumerate(lines.values()):
            shared = [part for part in methods[0].split(", ") if all(part in each.split(", ") for each in methods)]
            label = "With privacy" if len(lines) == 1 else short(", ".join(shared) or methods[0], 32)
            if points := _means(rows, methods, "epsilon_spent", metric):
                x, y, _ = zip(*points, strict=True)
                axes.plot(x, y, color=GREY, linestyle=_DASHES[index % len(_DASHES)], label=label)
            for method in methods:
                self._points(axes, rows, method, "epsilon_spent", metric)
        for method in (method for method in runs if method not in spent):
            label = short(method, 24) + ("" if "privacy" in method.lower() else ", no privacy")
            level = rows.loc[rows["method"] == method, metric].mean()
            axes.axhline(level, color=self.styles[method]["color"], linestyle="--", linewidth=1.2, label=label)
        axes.set(xscale="log", xlabel="ε spent (less is more private)", ylabel=_axis_label(metric))
        budgets = sorted({float(f"{each:.2g}") for each in spent})
        ticks = budgets[:: 1 + len(budgets) // 9]
        axes.set_xticks(ticks, [f"{each:g}" for each in ticks])
        axes.set_ylim(_within_reach(axes.get_ylim(), metric))
        axes.minorticks_off()

    def local_models(self) -> None:
        traced = [
            (case, method, own)
            for case, runs in self.runs.items()
            for method, own in runs.items()
            if own[0].results.config.score_clients and own[0].results.config.clients != 1
        ][:_PANELS_A_FIGURE]
        if not traced:
            return
        caption = "Each local model, the global model and centralised training, on the validation set."
        with self.gallery.panels("clients", caption, len(traced), height=3.0) as grid:
            for axes, (case, method, own) in zip(grid, traced, strict=True):
                pooled = (others for others in self.runs[case].values() if others[0].results.config.clients == 1)
                axes.set_title(short(", ".join(filter(None, (case, method))), 36))
                _client_curves(axes, own, next(pooled, []))


def _budget(run: Finished) -> float | None:
    return (run.results.summary.get("privacy") or {}).get("epsilon")


def draw_comparison(gallery: Gallery, comparison: ExperimentResult, styles: dict[str, Style]) -> None:
    figures = _Figures(gallery, comparison, styles)
    cases, runs = list(figures.cases), figures.runs
    height = max(3.0 if len(cases) == 1 else 1.5, 0.8 + 0.24 * comparison.frame["method"].nunique())
    figures.for_cases(
        "final",
        "Final scores. Each tick is a seed, and each dot is the mean with its 95% interval.",
        cases,
        figures.final,
        height,
    )
    compressed = [case for case in cases if _differ(runs[case], lambda run: run.results.config.compress or "none")]
    caption = "The final score against {}: means over seeds, with 95% intervals."
    figures.for_cases("bytes", caption.format("the bytes uploaded"), compressed, figures.against_bytes)
    private = [case for case in cases if _differ(runs[case], _budget)]
    figures.for_cases("epsilon", caption.format("the privacy budget"), private, figures.against_epsilon)
    learnt = [case for case in cases if any(own[0].results.summary["rounds"] > 1 for own in runs[case].values())]
    caption = "Scores on the validation set{}: means over seeds" + (", with 95% bands." if figures.bands else ".")
    if figures.best:
        caption += " The thick line is the method with the best final score."
    height = 3.0 if figures.bands else 3.6
    figures.for_cases("curves", caption.format(" after each round"), learnt, figures.curves, height)
    for cost in COSTS:
        spent = [case for case in learnt if any(has_spent(own, cost) for own in runs[case].values())]
        draw = partial(figures.curves, cost=cost)
        figures.for_cases(f"by-{cost.name}", caption.format(f", against {cost.words}"), spent, draw, height)
    figures.local_models()
