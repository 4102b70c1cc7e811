"""The report of a study."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ..store.folder import csv_bytes
from ..studies.analysis import Comparison, Finished, StudyResult
from ..studies.statistics import half_width
from ..tasks import metrics
from . import tables
from .data_figures import draw_clients, draw_features
from .drawing import GREY, Gallery, line_style, short, whole_ticks
from .page import Section, page_files

_PANELS_A_FIGURE = 9
_MOST_TRACED_CLIENTS = 6


@contextmanager
def _panels(gallery: Gallery, name: str, caption: str, titles: list[str], height: float) -> Iterator[list[Any]]:
    across = 2 if len(titles) == 4 else min(3, len(titles))
    down = -(-len(titles) // across)
    with gallery.figure(name, caption, wide=len(titles) > 1, height=0.6 + height * down) as figure:
        grid = [
            figure.add_subplot(down, across, index + 1, title=short(title, 44)) for index, title in enumerate(titles)
        ]
        yield grid
        entries = {
            label: handle for axes in grid for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
        }
        if entries:
            figure.legend(
                entries.values(), entries.keys(), loc="outside lower center", ncols=4 if len(titles) > 1 else 2
            )


def _band(axes: Any, curves: list[pd.Series], bounded: bool, **style: Any) -> None:
    """Draw the mean over seeds with its interval. A run that stopped early keeps its last score."""
    by_seed = pd.concat(curves, axis=1).sort_index().ffill()
    values = by_seed.to_numpy(float).T
    mean, half = values.mean(axis=0), half_width(values)
    axes.plot(by_seed.index, mean, marker="o" * (len(mean) < 12), markersize=3, **style)
    low, high = (np.clip(edge, 0, 1 if bounded else None) for edge in (mean - half, mean + half))
    limits = axes.dataLim.frozen()  # with few seeds a band can be wide enough to flatten the curves
    axes.fill_between(by_seed.index, low, high, color=style["color"], alpha=0.13, linewidth=0)
    axes.dataLim.set(limits)
    axes.set_xlabel("Round")
    whole_ticks(axes.xaxis)


def _curve(run: Finished, metric: str) -> pd.Series:
    return run.results.rounds.set_index("round")[metric]


def _draw(gallery: Gallery, comparison: Comparison) -> None:
    runs: dict[tuple[str, str], list[Finished]] = defaultdict(list)
    for run in comparison.runs:
        if not run.trial.baseline:
            runs[run.entry.case, run.entry.method].append(run)
    styles = {method: line_style(index) for index, method in enumerate(dict.fromkeys(comparison.frame["method"]))}
    every_case, goal = comparison.cases(), comparison.experiment.target_score
    for first in range(0, len(every_case), _PANELS_A_FIGURE):
        cases, stem = (
            every_case[first : first + _PANELS_A_FIGURE],
            f"{comparison.number}-{{}}-{first // _PANELS_A_FIGURE + 1}",
        )
        titles = [case for case, _, _ in cases]
        with _panels(
            gallery,
            stem.format("curves"),
            "Scores on the global test set: means over seeds, with 95% bands.",
            titles,
            3.0,
        ) as grid:
            for axes, (case, metric, _) in zip(grid, cases, strict=True):
                for method in (method for method in styles if (case, method) in runs):
                    _band(
                        axes,
                        [_curve(run, metric) for run in runs[case, method]],
                        metric == "f1",
                        label=short(method, 32),
                        **styles[method],
                    )
                if goal is not None:
                    axes.axhline(goal, color=GREY, linestyle=":", label="Target")
                axes.set_ylabel(metrics.LABELS[metric])
        with _panels(
            gallery,
            stem.format("final"),
            "Final scores: each seed, and the mean with its 95% interval.",
            titles,
            max(3.0 if len(titles) == 1 else 1.2, 0.5 + 0.27 * len(styles)),
        ) as grid:
            for axes, (_, metric, rows) in zip(grid, cases, strict=True):
                _final_scores(axes, rows, metric, styles)
    traced = {
        key: own
        for key, own in runs.items()
        if own[0].results.config.score_clients and (own[0].results.config.clients or 0) > 1
    }
    if traced := dict(list(traced.items())[:_PANELS_A_FIGURE]):
        titles = [", ".join(filter(None, key)) for key in traced]
        with _panels(
            gallery,
            f"{comparison.number}-clients",
            "Each local model, the global model and centralised training, on the global test set.",
            titles,
            3.0,
        ) as grid:
            for axes, ((case, _), own) in zip(grid, traced.items(), strict=True):
                pooled = [
                    others
                    for (where, _), others in runs.items()
                    if where == case and others[0].results.config.clients == 1
                ]
                _client_curves(axes, own, pooled[0] if pooled else [])


def _final_scores(axes: Any, rows: pd.DataFrame, metric: str, styles: dict[str, Any]) -> None:
    methods = list(dict.fromkeys(rows["method"]))
    for place, method in enumerate(methods):
        values, colour = rows.loc[rows["method"] == method, metric].dropna().to_numpy(float), styles[method]["color"]
        if len(values):
            axes.plot(values, np.full(len(values), place), "|", color=colour, alpha=0.6, markersize=9)
            axes.errorbar(
                values.mean(), place, xerr=np.nan_to_num(half_width(values)), fmt="o", color=colour, markersize=5
            )
    axes.set_yticks(range(len(methods)), [short(method, 24) for method in methods])
    axes.set(xlabel=metrics.LABELS[metric], ylim=(len(methods) - 0.5, -0.5))
    axes.locator_params(axis="x", nbins=4)


def _client_curves(axes: Any, runs: list[Finished], centralised: list[Finished]) -> None:
    summary, chooser = runs[0].results.summary, str(runs[0].results.config.select_by)
    scores = pd.concat([run.results.clients for run in runs]).pivot_table(
        index="round", columns="client", values="score"
    )
    if scores.shape[1] <= _MOST_TRACED_CLIENTS:
        for index, client in enumerate(scores):
            axes.plot(
                scores[client],
                linewidth=1,
                label=f"Client {short(summary['client_names'][client], 16)}",
                **line_style(index),
            )
    else:
        axes.fill_between(
            scores.index, scores.min(axis=1), scores.max(axis=1), alpha=0.25, label="Worst to best client"
        )
    for group, label, style in (
        (runs, "Global", {"color": "black"}),
        (centralised, "Centralised", {"color": GREY, "linestyle": "--"}),
    ):
        if group and chooser in group[0].results.rounds:
            _band(
                axes,
                [_curve(run, chooser) for run in group],
                chooser in metrics.COUNTED,
                label=label,
                linewidth=2,
                **style,
            )
    axes.set_ylabel(metrics.LABELS[chooser])
    if chooser in metrics.LOWER_IS_BETTER and scores.max(axis=None) > 3 * scores.min(axis=None):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(lambda value, _: f"{value:g}" if f"{value:e}"[0] in "2346" else "")


def _section(comparison: Comparison) -> Section:
    first = comparison.runs[0]
    summaries = [run.results.summary for run in comparison.runs if run.entry.seed == first.entry.seed]
    gallery, number = Gallery(any(summary["synthetic"] for summary in summaries)), comparison.number
    if comparison.experiment.show_data:
        draw_features(gallery, first.trial.loaded.data)
        draw_clients(gallery, first.results.summary)
    of_data = gallery.take()
    for drawing in of_data:
        drawing.name = f"{number}-{drawing.name}"
    _draw(gallery, comparison)
    audits = {
        summary["task"] or summary["target"]: summary["audit"]["findings"]
        for summary in reversed(summaries)
        if "audit" in summary
    }
    stored = {
        (run.entry.case, run.entry.method): run.results.config.stored()
        for run in reversed(comparison.runs)
        if not run.trial.baseline
    }
    shared = {
        name: value
        for name, value in next(iter(stored.values()), {}).items()
        if name != "seed" and all(each.get(name) == value for each in stored.values())
    }
    settings = tables.settings_table(shared)
    for key, own in reversed(stored.items()):
        rest = tables.settings_table(
            {name: value for name, value in own.items() if name not in shared and name != "seed"}
        )
        settings.rows.append([", ".join(filter(None, key)), "; ".join(" ".join(row) for row in rest.rows)])
    return Section(
        comparison.experiment.title,
        [comparison.experiment.note],
        [f"{name}: {finding}" for name, findings in audits.items() for finding in findings],
        [comparison.headline_table()],
        of_data + gallery.take(),
        [
            comparison.metric_table(),
            comparison.cost_table(),
            comparison.pair_table(),
            replace(settings, name=f"{number}-settings"),
        ],
    )


def study_report(result: StudyResult) -> dict[str, bytes]:
    sections, warned = [], set[str]()
    for section in map(_section, result.comparisons):
        section.warnings = [warning for warning in section.warnings if warning not in warned]
        warned.update(section.warnings)
        sections.append(section)
    if result.failures:
        failed = tables.Table("failures", "Failed runs", ["Run", "Cause"], list(map(list, result.failures.items())), 2)
        sections.insert(
            0, Section("Failures", warnings=["These runs are missing from the means below."], tables=[failed])
        )
    frame = result.frame.astype(object).where(result.frame.notna(), None)
    subtitle = (
        f"{result.study.note} {frame['seed'].nunique()} seeds. A method is better or worse only where a paired "
        "t-test, "
        "with Holm's correction, says so at the 95% level."
    )
    files = page_files(result.study.title, subtitle.strip(), result.notices, sections)
    return files | {"results.csv": csv_bytes([list(frame), *frame.itertuples(index=False)])}
