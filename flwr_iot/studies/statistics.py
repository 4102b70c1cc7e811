"""Means, intervals and paired differences over seeds."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from ..reports.tables import NO_FIGURE, fixed, shared_places

LEVEL = 0.95
FEWEST_SEEDS = 3
_EQUAL = 1e-12


def half_width(values: NDArray[Any]) -> Any:
    """Return half the width of Student's interval for the mean over the first axis; NaN for one value."""
    if len(values) < 2:
        return np.full(values.shape[1:], np.nan)
    return stats.t.ppf((1 + LEVEL) / 2, len(values) - 1) * values.std(axis=0, ddof=1) / len(values) ** 0.5


def _known(values: Any) -> NDArray[np.float64]:
    values = np.asarray(values, float)
    return np.asarray(values[~np.isnan(values)])


def table_places(samples: Iterable[Any]) -> int:
    """Return the places for several methods' means: about three digits, and one more if their intervals need it."""
    known = [values for values in map(_known, samples) if len(values)]
    places = shared_places(values.mean() for values in known)
    halves = [half for values in known if (half := float(half_width(values))) > _EQUAL]
    return places + bool(halves and np.median(halves) < 10**-places)


def mean_and_interval(values: Any, places: int) -> str:
    if not len(values := _known(values)):
        return NO_FIGURE
    mean = fixed(values.mean(), places)
    mean = "−" + mean[1:] if mean.startswith("-") else mean  # a spreadsheet takes a hyphen for a formula
    return f"{mean} ± {fixed(float(half_width(values)), places)}" if len(values) > 1 else mean


@dataclass(frozen=True)
class Difference:
    by_seed: NDArray[np.float64]
    verdict: str


def compare(differences: dict[str, NDArray[np.float64]], lower_is_better: bool) -> dict[str, Difference]:
    """Judge several methods against one, by paired t-tests with Holm's correction for their number."""
    tested = {name: values for name, values in differences.items() if len(values) >= FEWEST_SEEDS}
    chances = {name: _p_value(values) for name, values in tested.items()}
    verdicts = {name: "within noise" if name in tested else "too few seeds" for name in differences}
    # Seeds that change neither the split nor the method give one measurement, many times over.
    verdicts |= {name: "same for all seeds" for name, values in tested.items() if np.ptp(values) < _EQUAL}
    for rank, name in enumerate(sorted(chances, key=chances.__getitem__)):
        if chances[name] * (len(chances) - rank) >= 1 - LEVEL:
            break
        verdicts[name] = "better" if (tested[name].mean() < 0) == lower_is_better else "worse"
    return {name: Difference(values, verdicts[name]) for name, values in differences.items()}


def _p_value(values: NDArray[np.float64]) -> float:
    error = values.std(ddof=1) / len(values) ** 0.5
    if error < _EQUAL:  # equal steps in a coarse score: the t-test has nothing to go by, so count signs
        return 1.0 if abs(values.mean()) < _EQUAL else 2 * 0.5 ** len(values)
    return float(2 * stats.t.sf(abs(values.mean()) / error, len(values) - 1))
