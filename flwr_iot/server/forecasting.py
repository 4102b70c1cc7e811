"""Chooses a forecast's step, its cycle and its mix of plain rules, from the sums that devices return."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..datasets.lags import LAST, RULES, USUAL, Lags
from ..datasets.seasons import DAY, WEEKDAYS
from ..datasets.statistics import Numbers
from ..device.forecasting import Cycles, Mixing
from ..device.plan import SplitRule
from ..device.questions import Description
from ..errors import DataError
from ..tasks.sums import most_allowed
from .logs import Respondents

MOST_FORECASTS = 50_000_000
"""Rows times steps. Each takes about 50 bytes, and the comparison copies them."""
_SAMPLED_ROWS, _SAMPLED_FORECASTS, _MOST_DEVICES = 20_000, 1_000_000, 128
_LONGEST_CYCLE = 1440
_CYCLES_OF_ROWS = (7, 12, 24, 48, 96, 144, 288)
_WEEK, _YEAR = WEEKDAYS * DAY, 31_556_952
_ROUND_STEPS = [*(seconds for seconds in range(1, DAY + 1) if DAY % seconds == 0), _WEEK, _YEAR / 12, _YEAR / 4, _YEAR]
_JITTER = 0.03
_CLEAR_CYCLE = 0.95
_PASSES, _RIDGE_ROWS = 4, 10.0
_LEAST_GROWTH = 0.05


def round_step(seconds: float) -> float:
    """A median of jittery steps is a little off, and would drift against the day."""
    nearest = min(_ROUND_STEPS, key=lambda step: abs(step - seconds))
    return float(nearest) if abs(nearest - seconds) < _JITTER * seconds else seconds


def _possible_cycles(lags: Lags, rows: float) -> list[int]:
    cycles = [span / lags.step for span in (DAY, _WEEK, _YEAR)] if lags.dated else list(_CYCLES_OF_ROWS)
    possible = [int(each) for each in cycles if each % 1 == 0 and 2 <= each <= min(_LONGEST_CYCLE, rows / 2)]
    return possible[:1] if lags.dated else possible  # the rules of a daily cycle also look a week back


def _bounded_sum(parts: list[Any]) -> Any:
    """No device counts for much more than the others."""
    sizes = np.array([np.abs(part).max() for part in parts], float)
    most = most_allowed(sizes[sizes > 0]) if np.count_nonzero(sizes) > 2 else np.inf
    return sum(part * (most / size if size > most else 1.0) for part, size in zip(parts, sizes, strict=True))


class ForecastPlanner:
    def __init__(self, devices: Respondents, rule: SplitRule, described: Mapping[int, Description]) -> None:
        self.devices, self.rule, self.described = devices, rule, described

    def plan(self, step: float, y: Numbers) -> Lags:
        horizon, fleet = self.rule.task.horizon, [each for each in self.described.values() if each.train]
        length, dated = float(np.median([each.length for each in fleet])), bool(step) and fleet[0].dated
        if (rows := sum(each.rows for each in self.described.values())) * horizon > MOST_FORECASTS:
            raise DataError(
                f"{rows:,} rows with {horizon:,} steps each are more than the limit of {MOST_FORECASTS:,} forecasts. "
                "Use fewer rows, or a shorter --horizon."
            )
        deviation = float(np.median([each.y.variance for each in fleet])) ** 0.5 or y.variance**0.5 or 1.0
        lags = Lags(
            horizon=horizon, step=round_step(step) if dated else step, dated=dated, centre=y.mean,
            resolution=1e-6 * deviation,
        )  # fmt: skip
        return self._with_mix(self._with_cycle(lags, _possible_cycles(lags, length)))

    def _ask(self, kind: Any, lags: Lags, part: str = "train", **more: Any) -> list[list[Any]]:
        """Return each of the answers' arrays, with one entry for each device."""
        rows = {client: count for client, each in self.described.items() if (count := getattr(each, part))}
        chosen, wanted = list(rows)[:: 1 + len(rows) // _MOST_DEVICES], _SAMPLED_FORECASTS // lags.horizon
        counts = np.array([rows[client] for client in chosen])
        every = 1 + int(np.minimum(counts, most_allowed(counts)).sum()) // min(_SAMPLED_ROWS, wanted)
        question = kind(rule=self.rule, lags=lags, every=every, most=1 + int(most_allowed(counts)) // every, **more)
        if not (answers := self.devices.ask(question, chosen)):
            raise DataError("No device sent the statistics of its target, so the forecast cannot be planned.")
        return [list(arrays) for arrays in zip(*(each.arrays for each in answers.values()), strict=True)]

    def _with_cycle(self, lags: Lags, cycles: list[int]) -> Lags:
        _, errors, negative = self._ask(Cycles, lags, cycles=cycles or [1])
        same_time, opposite = _bounded_sum(errors).T
        clear = same_time < _CLEAR_CYCLE * opposite
        nearly_best = clear & (_CLEAR_CYCLE * same_time <= same_time[clear].min(initial=np.inf))
        cycle = cycles[np.argmax(nearly_best)] if clear.any() else 1  # the shortest, since its multiples do as well
        return lags.changed(cycle=cycle, never_negative=not np.any(negative))

    def _with_mix(self, lags: Lags) -> Lags:
        """Move from one plain rule towards the best mix, unless a plain rule does better on validation rows."""
        lags = lags.with_rule(USUAL if lags.cycle > 1 else LAST)
        for _ in range(_PASSES):
            rows, products, *_ = self._ask(Mixing, lags)
            lags = lags.changed(mix=_improved(np.array(lags.mix), _bounded_sum(products), np.sum(rows)).tolist())
        counts, errors = self._judged(lags, "validation")[::2]
        if not counts.all():
            raise DataError(
                f"The validation rows are too few to score a forecast of {lags.horizon:,} steps. Shorten --horizon, "
                "or raise --global-test."
            )
        best = min(lags.plain_rules.values(), key=errors.__getitem__)
        lags = lags.with_rule(best) if errors[best] < errors[-1] else lags
        counts, in_spreads, _ = self._judged(lags, "train")
        return lags.changed(growth=np.maximum(in_spreads / np.maximum(counts, 1), _LEAST_GROWTH).tolist())

    def _judged(self, lags: Lags, part: str) -> tuple[Any, Any, Any]:
        """Return each step's forecasts and their errors in spreads, and the error of each rule and then of the mix."""
        _, _, errors, by_step = self._ask(Mixing, lags, part, validating=part == "validation")
        counts, in_spreads = _bounded_sum(by_step)
        return counts, in_spreads, _bounded_sum(errors)


def _improved(mix: Any, products: Any, rows: float) -> Any:
    """Move each step's mix towards the rules that explain its errors. The weights still add up to one."""
    gram, wanted = products[..., :-1], products[..., -1:]
    ridge = _RIDGE_ROWS / max(rows, 1) * np.abs(np.diagonal(gram, axis1=1, axis2=2)) + 1e-9
    moves = (np.linalg.pinv(gram + ridge[..., None] * np.eye(RULES)) @ wanted)[..., 0]
    return mix * (1 - moves.sum(axis=1, keepdims=True)) + moves
