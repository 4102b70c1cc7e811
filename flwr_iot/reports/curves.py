"""Figures of what happened from round to round."""

from typing import Any

import numpy as np
import pandas as pd

from ..server.participation import STATUSES
from ..store.results import Results
from ..tasks.metrics import LABELS
from .data_figures import client_axis
from .drawing import BLUE, COLOURS, GREY, Gallery, line_style, plot_rounds, short, whole_ticks
from .scores import Summary
from .tables import TextTable, number

_ATTENDANCE = {status.replace(" ", "_"): status for status in STATUSES}
_OUR_COLUMNS = {
    *LABELS, *_ATTENDANCE, "round", "seconds", "updated", "winner", "steps", "simulated_seconds", "bytes", "bytes_down",
    "bytes_up", "joules",
}  # fmt: skip
_ON_ANOTHER_SCALE = ("r2", "loss")
_MOST_OWN_METRICS = 12
_MOST_TRACED_CLIENTS = 6


def _own_metrics(rounds: pd.DataFrame) -> pd.DataFrame:
    return (
        rounds[[name for name in rounds if name not in _OUR_COLUMNS]].select_dtypes("number").dropna(axis=1, how="all")
    )


def own_metric_table(rounds: pd.DataFrame) -> TextTable | None:
    rows = [
        [name, *map(number, (*column.dropna().iloc[[0, -1]], column.min(), column.max()))]
        for name, column in _own_metrics(rounds).items()
    ]
    header = ["Metric", "First", "Last", "Lowest", "Highest"]
    return TextTable("own-metrics", "The method's own metrics", header, rows) if rows else None


def _mark_final_round(axes: Any, summary: Summary) -> None:
    if (final := summary.get("final_round")) and final != summary.get("rounds"):
        axes.axvline(final, color=GREY, linewidth=1, linestyle="--", label="The round kept")


def _learning_curves(gallery: Gallery, summary: Summary, rounds: pd.DataFrame) -> None:
    known = [name for name in LABELS if name in rounds and rounds[name].notna().any()]
    names = sorted((name for name in known if name not in _ON_ANOTHER_SCALE), key=lambda n: n != summary["headline"])
    if names:
        with gallery.chart("learning-curve", "Each round's scores on the validation set.") as axes:
            for index, name in enumerate(names):
                weight = {"linewidth": 1.0} if index else {"linewidth": 2.2, "zorder": 3}
                plot_rounds(axes, rounds[name], label=LABELS[name], **line_style(index), **weight)
            axes.set_ylabel("Score")
    if "loss" in known:
        with gallery.chart("loss", "Each round's loss on the validation set.") as axes:
            plot_rounds(axes, rounds["loss"], color=BLUE)
            _mark_final_round(axes, summary)
            axes.set_ylabel("Loss")


def trace_clients(axes: Any, summary: Summary, logs: pd.DataFrame) -> None:
    """Draw the local models' scores from rows of clients.csv: each client's, or the range of many."""
    logs, names = logs.dropna(subset="score"), summary.get("client_names")
    scores = logs.groupby(["client", "round"])["score"].mean()
    if logs["client"].nunique() <= _MOST_TRACED_CLIENTS:
        for index, (client, own) in enumerate(scores.groupby("client")):
            label = f"Client {short(names[client], 16) if names else client}"
            plot_rounds(axes, own.droplevel("client"), linewidth=1.1, label=label, **line_style(index))
        return
    low, median, high = (scores.groupby("round").agg(each) for each in ("min", "median", "max"))
    axes.fill_between(low.index, low, high, color=BLUE, alpha=0.2, linewidth=0, label="Worst to best client")
    plot_rounds(axes, median, color=BLUE, label="Median client")


def _local_models(gallery: Gallery, summary: Summary, results: Results, rounds: pd.DataFrame) -> None:
    won = "winner" in rounds and rounds["winner"].notna().any()
    if won:
        with gallery.chart("winners", "The client whose model won each round.") as axes:
            plot_rounds(axes, rounds["winner"], color=BLUE, linestyle="")
            axes.lines[0].set_marker("o")
            client_axis(axes.yaxis, summary)
    if (won or results.config.score_clients) and results.clients["score"].notna().any():
        with gallery.chart("local-models", "Each round's local models, scored on the validation set.") as axes:
            trace_clients(axes, summary, results.clients)
            axes.set_ylabel(LABELS[results.config.select_by or summary["headline"]])


def _attendance(gallery: Gallery, rounds: pd.DataFrame) -> None:
    counts = rounds.reindex(columns=list(_ATTENDANCE)).fillna(0).to_numpy().T
    if not counts[1:].any():
        return
    with gallery.chart("attendance", "What happened to the clients that were asked in each round.") as axes:
        edges = np.arange(len(rounds) + 1) + 0.5
        for label, own, top, colour in zip(STATUSES, counts, counts.cumsum(axis=0), COLOURS, strict=False):
            if own.any():
                axes.stairs(top, edges, baseline=top - own, fill=True, color=colour, label=label)
        axes.set(xlabel="Round", ylabel="Clients")
        whole_ticks(axes.xaxis)
        whole_ticks(axes.yaxis)


def draw_rounds(gallery: Gallery, summary: Summary, results: Results) -> None:
    rounds = results.rounds.set_index("round")
    if len(rounds) < 2:
        return
    _learning_curves(gallery, summary, rounds)
    _local_models(gallery, summary, results, rounds)
    _attendance(gallery, rounds)
    if own := list(_own_metrics(rounds).items())[:_MOST_OWN_METRICS]:
        with gallery.panels("own-metrics", "What the method itself reported in each round.", len(own)) as grid:
            for axes, (name, values) in zip(grid, own, strict=True):
                plot_rounds(axes, values, color=BLUE)
                axes.set_ylabel(short(name))
