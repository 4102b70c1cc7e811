"""Figures that compare a study's methods."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from ..reports.curves import trace_clients
from ..reports.drawing import GREY, Gallery, line_style, plot_rounds, short
from ..tasks.metrics import COUNTED, LOWER_IS_BETTER
from .analysis import LABELS, Comparison, Finished
from .statistics import half_width

Styles = dict[str, dict[str, Any]]
Runs = dict[str, list[Finished]]
"""One case's runs by method, without the baselines, which have no rounds and no settings of their own."""

_PANELS_A_FIGURE = 9
_MARKERS = "osD^"
_OF_PRIVACY = ("epsilon", "dp_noise")


def _band(axes: Any, runs: list[Finished], metric: str, **style: Any) -> None:
    """Draw the mean over seeds with its interval. A run that stopped early keeps its last score."""
    by_seed = pd.concat([run.results.rounds.set_index("round")[metric] for run in runs], axis=1).sort_index().ffill()
    values = by_seed.to_numpy(float).T
    mean, half = values.mean(axis=0), half_width(values)
    plot_rounds(axes, pd.Series(mean, by_seed.index), markersize=3, **style)
    low, high = (np.clip(edge, 0, 1 if metric in COUNTED else None) for edge in (mean - half, mean + half))
    limits = axes.dataLim.frozen()  # with few seeds a band can be wide enough to flatten the curves
    axes.fill_between(by_seed.index, low, high, color=style["color"], alpha=0.13, linewidth=0)
    axes.dataLim.set(limits)


def _plain_log(axis: Any, span: float) -> None:
    """Label a logarithmic axis in plain numbers. `span` is its highest value over its lowest."""
    between = "" if span > 300 else "25" if span > 8 else "23468"
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(lambda value, _: f"{value:g}" if f"{value:e}"[0] in between else "")


def _within_reach(limits: tuple[float, float], metric: str) -> tuple[float, float]:
    """An interval from a few seeds may run past the best score that there is."""
    return limits if metric in LOWER_IS_BETTER else (limits[0], min(limits[1], 1 + 0.03 * (1 - limits[0])))


def _final_scores(axes: Any, rows: pd.DataFrame, metric: str, styles: Styles) -> None:
    methods = list(dict.fromkeys(rows["method"]))
    for place, method in enumerate(methods):
        values, colour = rows.loc[rows["method"] == method, metric].dropna().to_numpy(float), styles[method]["color"]
        if len(values):
            axes.plot(values, np.full(len(values), place), "|", color=colour, alpha=0.6, markersize=9)
            axes.errorbar(
                values.mean(), place, xerr=np.nan_to_num(half_width(values)), fmt="o", color=colour, markersize=5
            )
    axes.set_yticks(range(len(methods)), [short(method, 24) for method in methods])
    axes.set(xlabel=LABELS[metric], xlim=_within_reach(axes.get_xlim(), metric), ylim=(len(methods) - 0.5, -0.5))
    axes.locator_params(axis="x", nbins=4)


def _client_curves(axes: Any, runs: list[Finished], centralised: list[Finished]) -> None:
    chooser, logs = str(runs[0].results.config.select_by), pd.concat([run.results.clients for run in runs])
    trace_clients(axes, runs[0].results.summary, logs)
    for group, label, style in (
        (runs, "Global", {"color": "black"}),
        (centralised, "Centralised", {"color": GREY, "linestyle": "--"}),
    ):
        if group and chooser in group[0].results.rounds:
            _band(axes, group, chooser, label=label, linewidth=2, **style)
    axes.set_ylabel(LABELS[chooser])
    low, high = logs["score"].min(), logs["score"].max()
    if chooser in LOWER_IS_BETTER and high > 3 * low > 0:
        axes.set_yscale("log")
        _plain_log(axes.yaxis, high / low)


def _means(rows: pd.DataFrame, methods: list[str], x: str, y: str) -> list[tuple[float, float, float]]:
    """Return each method's mean x, its mean y and half the interval of that, from left to right."""
    pairs = [rows.loc[rows["method"] == method, [x, y]].dropna().to_numpy(float) for method in methods]
    return sorted((*own.mean(axis=0), np.nan_to_num(half_width(own[:, 1]))) for own in pairs if len(own))


def _but_for_privacy(run: Finished) -> str:
    return repr(
        {
            name: value
            for name, value in sorted(run.entry.settings.items())
            if name not in (*_OF_PRIVACY, *dict(run.entry.swept))
        }
    )


def _differ(runs: Runs, setting: Callable[[Finished], Any]) -> bool:
    return len({setting(own[0]) for own in runs.values()}) > 1


class _Figures:
    def __init__(self, gallery: Gallery, comparison: Comparison) -> None:
        self.gallery, self.goal = gallery, comparison.experiment.target_score
        self.runs: dict[str, Runs] = defaultdict(lambda: defaultdict(list))
        for run in (run for run in comparison.runs if not run.trial.baseline):
            self.runs[run.entry.case][run.entry.method].append(run)
        scored = [(case, metric, rows) for case, metric, rows in comparison.cases() if rows[metric].notna().any()]
        self.cases = {case: (metric, rows) for case, metric, rows in scored}
        self.styles = {method: line_style(at) for at, method in enumerate(dict.fromkeys(comparison.frame["method"]))}

    def for_cases(
        self, name: str, caption: str, cases: list[str], draw: Callable[[Any, str], None], height: float = 3.0
    ) -> None:
        for first in range(0, len(cases), _PANELS_A_FIGURE):
            page, stem = cases[first : first + _PANELS_A_FIGURE], f"{name}-{first // _PANELS_A_FIGURE + 1}"
            with self.gallery.panels(stem, caption, len(page), height=height) as grid:
                for axes, case in zip(grid, page, strict=True):
                    axes.set_title(short(case, 36))
                    draw(axes, case)

    def curves(self, axes: Any, case: str) -> None:
        metric, _ = self.cases[case]
        for method, runs in self.runs[case].items():
            _band(axes, runs, metric, label=short(method, 32), **self.styles[method])
        if self.goal is not None:
            axes.axhline(self.goal, color=GREY, linestyle=":", label="Target")
        axes.set_ylabel(LABELS[metric])

    def final(self, axes: Any, case: str) -> None:
        metric, rows = self.cases[case]
        _final_scores(axes, rows, metric, self.styles)

    def against_bytes(self, axes: Any, case: str) -> None:
        metric, rows = self.cases[case]
        rows = rows.assign(megabytes=rows["bytes_up"] / 1e6)
        for method in self.runs[case]:
            marker = _MARKERS[list(self.styles).index(method) % len(_MARKERS)]
            for x, y, half in _means(rows, [method], "megabytes", metric):
                colour = self.styles[method]["color"]
                axes.errorbar(x, y, half, fmt=marker, markersize=6, color=colour, label=short(method, 32))
        axes.set(xlabel="MB sent to the server, measured", ylabel=LABELS[metric])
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
                axes.errorbar(*zip(*points, strict=True), marker="o", label=label, **line_style(index))
        for index, method in enumerate((method for method in runs if method not in spent), len(lines)):
            label = short(method, 24) + ", no privacy" * ("privacy" not in method.lower())
            level = rows.loc[rows["method"] == method, metric].mean()
            axes.axhline(level, color=line_style(index)["color"], linestyle="--", linewidth=1.2, label=label)
        axes.set(xscale="log", xlabel="ε spent (less is more private)", ylabel=LABELS[metric])
        budgets = sorted({float(f"{each:.2g}") for each in spent})
        axes.set_xticks(budgets := budgets[:: 1 + len(budgets) // 9], [f"{each:g}" for each in budgets])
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
        caption = "Each local model, the global model and centralised training, on the global test set."
        with self.gallery.panels("clients", caption, len(traced), height=3.0) as grid:
            for axes, (case, method, own) in zip(grid, traced, strict=True):
                pooled = (others for others in self.runs[case].values() if others[0].results.config.clients == 1)
                axes.set_title(short(", ".join(filter(None, (case, method))), 36))
                _client_curves(axes, own, next(pooled, []))


def _budget(run: Finished) -> float | None:
    return (run.results.summary.get("privacy") or {}).get("epsilon")


def draw_comparison(gallery: Gallery, comparison: Comparison) -> None:
    figures = _Figures(gallery, comparison)
    cases, runs = list(figures.cases), figures.runs
    height = max(3.0 if len(cases) == 1 else 1.5, 0.8 + 0.24 * len(figures.styles))
    figures.for_cases(
        "final", "Final scores: each seed, and the mean with its 95% interval.", cases, figures.final, height
    )
    compressed = [case for case in cases if _differ(runs[case], lambda run: run.results.config.compress or "none")]
    caption = "The final score against {}: means over seeds, with 95% intervals."
    figures.for_cases("bytes", caption.format("the bytes uploaded"), compressed, figures.against_bytes)
    private = [case for case in cases if _differ(runs[case], _budget)]
    figures.for_cases("epsilon", caption.format("the privacy budget"), private, figures.against_epsilon)
    learnt = [case for case in cases if any(own[0].results.summary["rounds"] > 1 for own in runs[case].values())]
    figures.for_cases(
        "curves", "Scores on the global test set: means over seeds, with 95% bands.", learnt, figures.curves
    )
    figures.local_models()
