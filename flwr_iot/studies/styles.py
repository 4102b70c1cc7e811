"""Gives each of a study's methods one look, which it keeps in every figure."""

from collections import Counter
from collections.abc import Sequence
from itertools import count
from typing import Any

from ..reports.drawing import COLOURS, GREY
from .comparison import ExperimentResult

Style = dict[str, Any]

_COLOURS = (*COLOURS, "#882255", "#999933", "#5D3FD3")
_MARKERS = "osD^vPX<>*h"  # one more than there are colours, so that a colour returns with another marker
_DASHES = ("-", "--", "-.", ":")
_BASELINE: Style = {"color": GREY, "marker": "o", "linestyle": "--"}


def _style(place: int) -> Style:
    lap, colour = divmod(place, len(_COLOURS))
    dash = _DASHES[lap % len(_DASHES)]
    return {"color": _COLOURS[colour], "marker": _MARKERS[place % len(_MARKERS)], "linestyle": dash}


def places_of(experiments: Sequence[Sequence[str]]) -> dict[str, int]:
    """Give each method the least used colour that no method beside it has, while there is one."""
    places: dict[str, int] = {}
    uses: Counter[int] = Counter()
    for method in dict.fromkeys(method for methods in experiments for method in methods):
        beside = {places[other] for methods in experiments if method in methods for other in methods if other in places}
        free = set(range(len(_COLOURS))) - beside
        if free:
            places[method] = min(free, key=lambda place: (uses[place], place))
        else:
            places[method] = next(place for place in count(len(_COLOURS)) if place not in beside)
        uses[places[method]] += 1
    return places


def method_styles(comparisons: Sequence[ExperimentResult]) -> dict[str, Style]:
    """Baselines are grey."""
    experiments = [
        list(dict.fromkeys(run.entry.method for run in each.runs if not run.trial.baseline)) for each in comparisons
    ]
    baselines = {name: _BASELINE for each in comparisons for name in each.experiment.baselines}
    return baselines | {method: _style(place) for method, place in places_of(experiments).items()}
