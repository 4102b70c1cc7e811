"""Judges a forecast: each step from each test row counts as one prediction, and the plain rules are its rivals."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..datasets.lags import Lags
from ..datasets.seasons import DAY
from ..datasets.streams import changes
from ..device.encoded import Encoded
from ..device.federation import Federation
from ..device.plan import Plan, SplitRule
from ..errors import DataError
from ..server.fleet import Fleet
from ..server.logs import Logs
from ..tasks.regress import INTERVAL_LEVEL
from .answers import Answers, Exam, Scored, in_stream_order

_CLEARLY_BETTER, _FEWEST_ROWS = 0.9, 100


@dataclass(frozen=True)
class Forecasts(Answers):
    """An entry for each step whose reading is known. A row is the one that its forecast starts from."""

    steps: NDArray[np.intp]
    """From 1."""
    rules: dict[str, NDArray[np.float64]]
    """Each plain rule's predictions."""
    best_rule: str
    """On the validation rows."""


def _ahead(rows: Encoded, part: str) -> Scored | None:
    """Return what came after the rows of a part, and what each plain rule made of that."""
    at = rows.streams.in_order(rows.part(part)[0])
    ahead = {"device": rows.streams.device[at], "y": rows.y[at], "guesses": rows.units.by_plain_rules(at)}
    return ahead if len(at) else None


class ForecastExam(Exam):
    def __init__(self, logs: Logs, fleet: Fleet, rule: SplitRule, federation: Federation, lags: Lags) -> None:
        super().__init__(logs, fleet, rule, federation)
        chosen_on, tested = (in_stream_order(fleet.on_streams(_ahead, part)) for part in ("validation", self.part))
        self._entries = rows, steps = np.nonzero(~np.isnan(tested["y"]))
        if not len(rows):
            raise DataError("No test row is followed by a reading within --horizon steps, so nothing can be scored.")
        chosen, luckiest = (
            np.nansum(np.abs(each["guesses"] - each["y"][..., None]), axis=(0, 1)).argmin()
            for each in (chosen_on, tested)
        )
        guesses, names = tested["guesses"][rows, steps].T, list(lags.plain_rules)
        self.known = {name: values[rows] for name, values in self.known.items()} | {
            "y": tested["y"][rows, steps], "unseen": np.ones(len(rows), bool), "trivial": guesses[chosen],
            "own_trivial": guesses[luckiest], "steps": steps + 1, "rules": dict(zip(names, guesses, strict=True)),
            "best_rule": names[chosen],
        }  # fmt: skip

    def answers(self, scored: Scored) -> Forecasts:
        rows, steps = self._entries
        by_entry: dict[str, Any] = {name: each[(rows, steps)[: each.ndim]] for name, each in scored.items()}
        return Forecasts(**self.known, **by_entry | {"breaks": by_entry["breaks"] & changes(rows)})


def exam_for(logs: Logs, fleet: Fleet, plan: Plan, federation: Federation) -> Exam:
    if lags := plan.blueprint.lags:
        return ForecastExam(logs, fleet, plan.rule, federation, lags)
    return Exam(logs, fleet, plan.rule, federation)


def _covered(answers: Answers) -> NDArray[np.bool_]:
    return np.asarray(np.abs(answers.predicted - answers.y) <= answers.thresholds)


def intervals(answers: Answers) -> dict[str, float]:
    known = ~np.isnan(answers.y)
    return {"level": INTERVAL_LEVEL, "coverage": float(_covered(answers)[known].mean())}


def describe_lags(lags: Lags) -> dict[str, Any]:
    return {
        "horizon": lags.horizon,
        "step": lags.step or None,
        "dated": lags.dated,
        "cycle": lags.cycle * (lags.cycle > 1),
    }


def describe_forecasts(answers: Forecasts, lags: Lags) -> dict[str, Any]:
    counts = np.bincount(answers.steps, None, lags.horizon + 1)[1:]

    def by_step(values: NDArray[Any]) -> list[float | None]:
        sums = np.bincount(answers.steps, values, lags.horizon + 1)[1:]
        return [float(total / count) if count else None for total, count in zip(sums, counts, strict=True)]

    errors, total = answers.predicted - answers.y, answers.y.sum()
    return describe_lags(lags) | {
        "bias": float(errors.mean()),
        "share_of_total": float(answers.predicted.sum() / total) if lags.never_negative and total > 0 else None,
        "mae_by_step": by_step(np.abs(errors)),
        "coverage_by_step": by_step(_covered(answers)),
        "rules_by_step": {name: by_step(np.abs(guess - answers.y)) for name, guess in answers.rules.items()},
    }


def better_from_the_past(answers: Answers, dated: bool) -> str | None:
    """Say so if a regression loses clearly to repeating its target. The test rows have to be in order."""
    y, errors, follows = answers.y, np.abs(answers.predicted - answers.y), ~answers.breaks
    earlier = {"the last reading": np.where(follows, np.roll(y, 1), np.nan)}
    if dated:
        # One long clock, on which the devices lie well apart.
        clock = answers.moments - answers.moments.min()
        clock = clock + np.cumsum(changes(answers.device)) * (clock.max() + 2 * DAY)
        yesterday = np.minimum(np.searchsorted(clock, clock - DAY), len(y) - 1)
        earlier["the same time yesterday"] = np.where(np.abs(clock - DAY - clock[yesterday]) < 60, y[yesterday], np.nan)
    found = []
    for name, guess in earlier.items():
        if np.count_nonzero(both := ~np.isnan(guess + errors)) >= max(_FEWEST_ROWS, len(y) / 2):
            found.append((float(np.abs(guess - y)[both].mean()), float(errors[both].mean()), name))
    if not found or (best := min(found))[0] >= _CLEARLY_BETTER * best[1]:
        return None
    return (
        f"The target's own past beats this model: {best[2]} has MAE {best[0]:.3g}, against {best[1]:.3g}. If devices "
        "will know their earlier targets, forecast with --horizon."
    )
