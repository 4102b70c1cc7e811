"""Curves of a score over seeds, against the round or against what the rounds cost."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..reports.drawing import whole_ticks
from ..tasks.metrics import COUNTED, LOWER_IS_BETTER
from .comparison import Finished
from .statistics import half_width

_MARKS_A_CURVE = 6
_LABELLED_TICKS = {300: "", 30: "3", 8: "25"}
"""By a logarithmic axis's span, the first digits of the minor ticks that there is room to label."""


class CostAxis(NamedTuple):
    column: str
    """Of rounds.csv, where each row holds what was spent since the row before."""
    name: str
    """Of its figures' files."""
    words: str
    label: str
    unit: float = 1


COSTS = (
    CostAxis("simulated_seconds", "time", "simulated time", "Simulated seconds"),
    CostAxis("bytes", "bytes", "the bytes sent", "MB sent, both ways", 1e6),
    CostAxis("joules", "energy", "energy", "Energy in joules"),
)


def has_spent(runs: list[Finished], cost: CostAxis) -> bool:
    return all(cost.column in run.results.rounds and run.results.rounds[cost.column].sum() > 0 for run in runs)


def _by_seed(series: list[pd.Series]) -> pd.DataFrame:
    """A run that stopped early keeps its last value."""
    return pd.concat(series, axis=1).sort_index().ffill()


def mean_curve(runs: list[Finished], metric: str, cost: CostAxis | None) -> pd.DataFrame:
    """Return for each round the mean over seeds of the score and of the cost so far, and half the score's interval."""
    logs = [run.results.rounds.set_index("round") for run in runs]
    scores = _by_seed([log[metric] for log in logs]).astype(float)
    spent = _by_seed([log[cost.column].cumsum() for log in logs]).mean(axis=1) / cost.unit if cost else scores.index
    curve = {"x": spent, "mean": scores.mean(axis=1, skipna=False), "half": half_width(scores.to_numpy().T)}
    return pd.DataFrame(curve, scores.index).dropna(subset="mean")


def draw_curve(axes: Any, curve: pd.DataFrame, metric: str, band: bool, **style: Any) -> None:
    x, mean, half = curve.to_numpy(float).T
    every = max(1, len(x) // _MARKS_A_CURVE)
    axes.plot(x, mean, markevery=(len(axes.lines) % every, every), **style)  # staggered, so that none hides another
    if band:
        low, high = (np.clip(edge, 0, 1 if metric in COUNTED else None) for edge in (mean - half, mean + half))
        limits = axes.dataLim.frozen()  # with few seeds a band can be wide enough to flatten the curves
        axes.fill_between(x, low, high, color=style["color"], alpha=0.13, linewidth=0)
        axes.dataLim.set(limits)


def _plain_log(axis: Any, span: float) -> None:
    """Label a logarithmic axis in plain numbers. `span` is its highest value over its lowest."""
    between = next((digits for least, digits in _LABELLED_TICKS.items() if span > least), "23468")
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(lambda value, _: f"{value:g}" if f"{value:e}"[0] in between else "")


def spread_errors(axes: Any, metric: str) -> None:
    """The first rounds' errors would press the last ones into one line, unless the scale is logarithmic."""
    low, high = axes.dataLim.intervaly
    if metric in LOWER_IS_BETTER and high > 3 * low > 0:
        axes.set_yscale("log")
        _plain_log(axes.yaxis, high / low)


def label_costs(axes: Any, curves: list[pd.DataFrame], cost: CostAxis | None) -> None:
    axes.set_xlabel(cost.label if cost else "Round")
    ends = [curve["x"].iloc[-1] for curve in curves if len(curve)]
    if not cost:
        whole_ticks(axes.xaxis)
    elif ends and max(ends) > 5 * min(ends):  # the cheapest method's curve would shrink to a corner
        axes.set_xscale("log")
        _plain_log(axes.xaxis, axes.dataLim.xmax / axes.dataLim.minposx)
