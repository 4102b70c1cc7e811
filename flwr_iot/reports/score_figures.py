"""Figures of how the final model answered on the test rows. A task names those that suit it."""

from collections.abc import Callable

import numpy as np

from ..evaluation.answers import Answers
from ..evaluation.assessment import Assessment
from ..tasks.metrics import alarm_curve
from .drawing import BLUE, GREY, TILTED, VERMILION, Gallery, sample_note, scatter, short, thinned, whole_ticks
from .scores import Summary, many_were_seen

_MOST_NAMED_CLASSES, _MOST_COUNTED_CLASSES, _MOST_DRAWN_CLASSES = 14, 8, 100


def _precision_recall(gallery: Gallery, summary: Summary, answers: Answers) -> None:
    if not (answers.y == 1).any():
        return
    known, margins = ~np.isnan(answers.y), answers.scores - answers.thresholds
    curves = [(known, "Test rows", BLUE)]
    if many_were_seen(summary):
        curves.append((known & answers.unseen, "Unseen rows", VERMILION))
    with gallery.chart(
        "precision-recall", "Precision against recall at every threshold. A dotted line is chance."
    ) as axes:
        for rows, label, colour in curves:
            if (anomalous := answers.y[rows] == 1).any():
                _, hits, alarms = alarm_curve(anomalous, margins[rows])
                recall, precision = np.append(0, hits / hits[-1]), np.append(hits[0] / alarms[0], hits / alarms)
                axes.step(recall, precision, where="pre", color=colour, label=label)
                axes.axhline(anomalous.mean(), color=colour, linestyle=":", linewidth=1)
        final = summary["holdout"]
        axes.plot(
            final["recall"] or 0, final["precision"] or 0, "o", color="black", markersize=6, label="This model's alarms"
        )
        axes.set(xlabel="Recall", ylabel="Precision", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))


def _predicted_against_actual(gallery: Gallery, summary: Summary, answers: Answers) -> None:
    rows, target = thinned(len(answers.y)), short(summary.get("target") or "", 20)
    caption = "Predicted against actual values. A perfect model lies on the line." + sample_note(
        len(rows), len(answers.y)
    )
    with gallery.chart("predicted-actual", caption) as axes:
        scatter(axes, answers.y[rows], answers.predicted[rows])
        axes.axline((np.nanmean(answers.y),) * 2, slope=1, color=GREY, linewidth=1)
        axes.set(xlabel=f"Actual {target}", ylabel=f"Predicted {target}")


def _confusion(gallery: Gallery, summary: Summary) -> None:
    counts, caption = (
        np.array(summary["confusion"]),
        "The test rows by actual and predicted class. Darker is more of that actual class.",
    )
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    if len(counts) > _MOST_DRAWN_CLASSES:
        shown = np.sort(np.argsort(-counts.sum(axis=1), kind="stable")[:_MOST_DRAWN_CLASSES])
        shares, caption = shares[np.ix_(shown, shown)], f"{caption} The {len(shown)} commonest of {len(counts):,}."
    labels = [short(label, 12) for label in summary.get("classes") or map(str, range(len(counts)))]
    with gallery.chart("confusion", caption) as axes:
        edges = np.arange(len(shares) + 1) - 0.5
        axes.pcolormesh(
            edges, edges, shares, cmap="Blues", vmin=0, vmax=1, rasterized=len(shares) > _MOST_NAMED_CLASSES
        )
        if len(labels) <= _MOST_NAMED_CLASSES:
            tilted = max(map(len, labels)) * len(labels) > 36
            axes.set_xticks(range(len(labels)), labels, **(TILTED if tilted else {}))
            axes.set_yticks(range(len(labels)), labels)
        else:
            whole_ticks(axes.xaxis)
            whole_ticks(axes.yaxis)
        for (row, column), count in np.ndenumerate(counts) if len(labels) <= _MOST_COUNTED_CLASSES else ():
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, f"{count:,}", ha="center", va="center", color=colour)
        axes.set(xlabel="Predicted", ylabel="Actual", ylim=(edges[-1], edges[0]))
        axes.grid(visible=False)


_FROM_ROWS: dict[str, Callable[[Gallery, Summary, Answers], None]] = {
    "precision-recall": _precision_recall,
    "predicted-actual": _predicted_against_actual,
}


def draw_scores(gallery: Gallery, summary: Summary, assessment: Assessment | None) -> None:
    if assessment:
        for name in filter(_FROM_ROWS.__contains__, assessment.task.figures):
            _FROM_ROWS[name](gallery, summary, assessment.answers)
    if any(map(any, summary.get("confusion") or ())):
        _confusion(gallery, summary)
