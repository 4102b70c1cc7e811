"""A forecast against what happened, and its error step by step."""

from typing import Any

import numpy as np

from ..datasets.streams import changes
from ..evaluation.assessment import Assessment
from ..evaluation.forecasts import Forecasts
from .drawing import BLUE, GREY, Gallery, line_style, short, whole_ticks
from .page import Section
from .scores import Summary, interval_line
from .tables import TextTable, numbers

_MOST_DEVICES, _STEPS_DRAWN = 6, 120


def _draw_device(axes: Any, answers: Forecasts, entries: Any, horizon: int, lowest: float) -> None:
    """Each forecast starts where the one before has ended."""
    starts = np.flatnonzero(changes(answers.rows[entries]))
    forecasts = np.split(entries, starts[1:])[::horizon][: max(2, _STEPS_DRAWN // horizon)]
    steps = np.concatenate([number * horizon + answers.steps[own] for number, own in enumerate(forecasts)])
    shown = np.concatenate(forecasts)
    predicted, half = answers.predicted[shown], answers.thresholds[shown]
    low, high = np.maximum(predicted - half, lowest), predicted + half
    axes.fill_between(steps, low, high, color=BLUE, alpha=0.2, linewidth=0, label="80% interval")
    axes.plot(steps, answers.y[shown], color="black", linewidth=1, label="What happened")
    axes.plot(steps, predicted, color=BLUE, label="The forecast")
    if len(forecasts) <= _STEPS_DRAWN // 4:
        axes.set_xticks(np.arange(len(forecasts) + 1) * horizon, minor=True)
        axes.grid(which="minor", axis="x", color=GREY, linewidth=0.5)
    axes.set_xlabel("Step")


def _draw_forecasts(gallery: Gallery, summary: Summary, assessment: Assessment, answers: Forecasts) -> None:
    lags, devices = assessment.model.blueprint.lags, np.unique(answers.device)
    assert lags is not None
    shown = devices[np.linspace(0, len(devices) - 1, min(len(devices), _MOST_DEVICES)).round().astype(int)]
    caption = f"The first test rows, with a new forecast every {lags.horizon:,} steps."
    caption += f" These are {len(shown)} of the {len(devices):,} devices." * (len(shown) < len(devices))
    with gallery.panels("forecasts", caption, len(shown), most_across=2, height=2.3) as grid:
        for axes, device in zip(grid, shown.tolist(), strict=True):
            _draw_device(axes, answers, np.flatnonzero(answers.device == device), lags.horizon, lags.lowest)
            axes.set(title=short(assessment.devices[device]), ylabel=short(summary.get("target") or "", 20))


def _draw_errors(gallery: Gallery, forecast: Summary) -> None:
    steps = np.arange(forecast["horizon"]) + 1
    lines = {"The model": forecast["mae_by_step"]} | {
        name.capitalize(): errors for name, errors in forecast["rules_by_step"].items()
    }
    with gallery.chart(
        "error-by-step", "The MAE on the test rows at each step ahead, for the model and for plain rules."
    ) as axes:
        for index, (name, errors) in enumerate(lines.items()):
            style = line_style(index) | {"linewidth": 1 if index else 2.2, "marker": "o" * (len(steps) < 4)}
            axes.plot(steps, np.array(errors, float), label=name, **style)
        axes.set(xlabel="Step", ylabel="MAE", ylim=(0, None))
        whole_ticks(axes.xaxis)


def _table(forecast: Summary) -> TextTable:
    columns = {
        "Step": [f"{step:,}" for step in range(1, forecast["horizon"] + 1)],
        "MAE": numbers(forecast["mae_by_step"]),
        "Within the interval": ["" if share is None else f"{share:.0%}" for share in forecast["coverage_by_step"]],
    }
    return TextTable.of("steps", "Step by step", columns)


def forecast_section(gallery: Gallery, summary: Summary, assessment: Assessment | None) -> Section:
    section = Section("Forecasts", lines=[interval_line(summary)])
    if assessment and isinstance(answers := assessment.answers, Forecasts):
        _draw_forecasts(gallery, summary, assessment, answers)
        _draw_errors(gallery, summary["forecast"])
        section.drawings, section.folded = gallery.take(), [_table(summary["forecast"])]
    return section
