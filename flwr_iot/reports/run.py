"""The report of one run."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ..run.summary import Assessment
from ..store.results import Results
from ..tasks import metrics
from . import tables
from .data_figures import client_axis, draw_clients, per_client, thinned
from .drawing import BLUE, GREY, VERMILION, Gallery, line_style, short, whole_ticks
from .page import Section, page_files

_MOST_NAMED_CLASSES = 25
_MOST_TRACED_CLIENTS = 7


def _learning_curves(gallery: Gallery, rounds: pd.DataFrame, summary: Mapping[str, Any]) -> None:
    name = summary["headline"]
    scores = ["mae", "rmse"] if name == "mae" else ["f1", "precision", "recall", "accuracy"]
    for stem, names, what in (("learning-curve", scores, "scores"), ("loss", ["loss"], "loss")):
        with gallery.figure(stem, f"The global model's {what} on the global test set.") as figure:
            axes = figure.subplots()
            for index, each in enumerate(names):
                weight = {"linewidth": 2.2, "zorder": 3} if not index else {"linewidth": 1.1}
                axes.plot(
                    rounds["round"],
                    rounds[each],
                    marker="o" * (len(rounds) < 12),
                    label=metrics.LABELS[each],
                    **line_style(index),
                    **weight,
                )
            if name in names and summary["baseline"][name] is not None:
                axes.axhline(
                    summary["baseline"][name], color=GREY, linestyle=":", label=f"Baseline {metrics.LABELS[name]}"
                )
            if len(names) > 1:
                figure.legend(loc="outside lower center", ncols=5, columnspacing=1, handlelength=1.4)
            axes.set(
                xlabel="Round",
                ylabel="Loss" if len(names) == 1 else short(summary["target"]) if name == "mae" else "Score",
            )
            whole_ticks(axes.xaxis)


def _precision_recall(gallery: Gallery, assessment: Assessment, summary: Mapping[str, Any]) -> None:
    with gallery.figure(
        "precision-recall", "Precision against recall at every threshold. Dotted lines mark chance."
    ) as figure:
        axes = figure.subplots()
        for rows, label, colour in (
            (slice(None), "All scored rows", BLUE),
            (assessment.answers.unseen, "Unseen rows", VERMILION),
        ):
            y = assessment.answers.y[rows]
            if y.any() and (colour == BLUE or len(y) < len(assessment.answers.y)):
                _, hits, alarms = metrics.alarm_curve(y == 1, assessment.answers.scores[rows])
                axes.step(
                    np.append(0, hits / hits[-1]),
                    np.append(hits[0] / alarms[0], hits / alarms),
                    where="pre",
                    color=colour,
                    label=f"{label} ({len(y):,})",
                )
                axes.axhline(y.mean(), color=colour, linestyle=":", linewidth=1)
        axes.plot(
            summary["holdout"]["recall"] or 0,
            summary["holdout"]["precision"] or 0,
            "o",
            color="black",
            label="The threshold",
        )
        axes.set(xlabel="Recall", ylabel="Precision", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        figure.legend(loc="outside lower center", ncols=3, columnspacing=1, handlelength=1.2)


def _confusion(gallery: Gallery, summary: Mapping[str, Any]) -> None:
    counts, labels = np.array(summary["confusion"]), [short(label, 14) for label in summary["classes"]]
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    with gallery.figure("confusion", "The confusion matrix, shaded by share of the actual class.") as figure:
        axes = figure.subplots()
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
        if len(labels) <= _MOST_NAMED_CLASSES:
            axes.set_xticks(range(len(labels)), labels, **({"rotation": 40, "ha": "right"} if len(labels) > 4 else {}))
            axes.set_yticks(range(len(labels)), labels)
        for (row, column), count in np.ndenumerate(counts) if len(labels) <= 10 else ():
            axes.text(
                column,
                row,
                f"{count:,}",
                ha="center",
                va="center",
                color="white" if shares[row, column] > 0.55 else "black",
            )
        axes.set(xlabel="Predicted", ylabel="Actual")
        axes.grid(visible=False)


def _predicted_against_actual(gallery: Gallery, assessment: Assessment, target: str) -> None:
    rows = thinned(len(assessment.answers.y))
    with gallery.figure(
        "predicted-actual", "Predicted against actual values. The line marks a perfect prediction."
    ) as figure:
        axes = figure.subplots()
        axes.plot(
            assessment.answers.y[rows],
            assessment.answers.scores[rows],
            ".",
            color=BLUE,
            alpha=0.4,
            markeredgewidth=0,
            rasterized=True,
        )
        axes.axline((assessment.answers.y.mean(),) * 2, slope=1, color=GREY, linewidth=1)
        axes.set(xlabel=f"Actual {short(target)}", ylabel=f"Predicted {short(target)}")


def _local_models(gallery: Gallery, results: Results, summary: Mapping[str, Any], metric: str) -> None:
    rounds, names = results.rounds, summary["client_names"]
    if rounds["winner"].notna().any():
        with gallery.figure("winners", "The client whose model won each round.") as figure:
            axes = figure.subplots()
            axes.plot(rounds["round"], rounds["winner"], "o", color=BLUE, markersize=3.5)
            axes.set(xlabel="Round", ylim=(-0.5 - len(names) / 50, len(names) * 1.02 - 0.5))
            client_axis(axes.yaxis, names)
            whole_ticks(axes.xaxis)
    scores = results.clients.dropna(subset="score")
    with gallery.figure("local-models", "Each round's local models, scored on the global test set.") as figure:
        axes, dots = figure.subplots(), "o" * (len(rounds) < 12)
        if len(names) <= _MOST_TRACED_CLIENTS:
            for client, own in scores.groupby("client"):
                axes.plot(
                    own["round"],
                    own["score"],
                    marker=dots,
                    linewidth=1.1,
                    label=short(names[client], 16),
                    **line_style(client),
                )
            figure.legend(loc="outside right center", title="Client")
        else:
            by_round = scores.groupby("round")["score"].agg(["min", "median", "max"])
            axes.fill_between(
                by_round.index,
                by_round["min"],
                by_round["max"],
                color=BLUE,
                alpha=0.2,
                linewidth=0,
                label="Worst to best",
            )
            axes.plot(by_round["median"], color=BLUE, marker=dots, label="Median client")
            figure.legend(loc="outside lower center", ncols=2)
        axes.set(xlabel="Round", ylabel=metrics.LABELS[metric])
        whole_ticks(axes.xaxis)


def _attendance(gallery: Gallery, rounds: pd.DataFrame) -> None:
    with gallery.figure("attendance", "What became of the clients that each round asked.") as figure:
        axes, bottom = figure.subplots(), np.zeros(len(rounds))
        for index, status in enumerate(("took_part", "dropped_out", "late", "rejected")):
            top, style = (
                bottom + rounds[status].to_numpy(),
                {"color": line_style(index)["color"], "label": status.replace("_", " ")},
            )
            axes.stairs(top, np.arange(len(rounds) + 1) + 0.5, baseline=bottom, fill=True, **style)
            bottom = top
        axes.set(xlabel="Round", ylabel="Clients")
        whole_ticks(axes.xaxis)
        figure.legend(loc="outside lower center", ncols=4)


def run_report(summary: Mapping[str, Any], results: Results, assessment: Assessment | None = None) -> dict[str, bytes]:
    config, kind, gallery = results.config, summary["kind"], Gallery(summary["synthetic"])
    scores = Section("Result", summary["events"], summary["findings"], [tables.score_table(summary)])
    if kind == "multiclass":
        scores.tables.append(tables.class_table(summary))
    _learning_curves(gallery, results.rounds, summary)
    if assessment and kind == "binary":
        _precision_recall(gallery, assessment, summary)
    if assessment and kind == "regression":
        _predicted_against_actual(gallery, assessment, summary["target"])
    if "confusion" in summary:
        _confusion(gallery, summary)
    scores.drawings = gallery.take()

    draw_clients(gallery, summary)
    name = metrics.LABELS[summary["headline"]]
    with gallery.figure("client-scores", f"The final model's {name} on each client's own test rows.") as figure:
        per_client(axes := figure.subplots(), summary, summary["client_scores"], color=BLUE)
        axes.set_ylabel(name)
    if config.score_clients or config.strategy == "best-local":
        _local_models(gallery, results, summary, str(config.select_by))
    if results.rounds[["dropped_out", "late", "rejected"]].any(axis=None):
        _attendance(gallery, results.rounds)

    sections = [
        scores,
        Section("Clients", drawings=gallery.take(), folded=[tables.client_table(summary)]),
        Section(
            "Data",
            tables.data_lines(summary),
            tables=[tables.audit_table(summary["audit"], kind)],
            folded=[tables.settings_table(config.stored())],
        ),
    ]
    subtitle = (
        f"{config.clients:,} clients ({config.partition}), {summary['rounds']:,} rounds, {summary['steps']:,} steps, "
        f"{summary['bytes'] / 1e6:,.1f} MB sent, {summary['seconds']:,.1f} s"
    )
    return page_files(
        f"{config.strategy} on {config.task or summary['target']}", subtitle, [summary["synthetic_notice"]], sections
    )
