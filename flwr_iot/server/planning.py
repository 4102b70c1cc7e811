"""Draws up the blueprint from what devices say of their rows: the encoding, the history and each device's own scale."""

from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from ..datasets.dataset import Schema
from ..datasets.encode import FURTHEST_DEVIATIONS, fit_encoder
from ..datasets.history import History
from ..datasets.seasons import CALENDAR_INPUTS, DAY, SHORTEST_LOG
from ..datasets.split import SHUFFLED
from ..datasets.statistics import FEWEST_ROWS, GROUPS, Numbers, merge, merge_bounded, wild
from ..datasets.strictest import strongest
from ..device import probe
from ..device.plan import SplitRule
from ..device.questions import Describe, Description
from ..errors import LOG, SettingsError, require
from ..models.blueprint import Blueprint
from ..models.totals import totals_in
from ..settings.resolve import Draft
from ..settings.resolved import Encoding
from ..tasks.sums import most_allowed
from .forecasting import ForecastPlanner
from .logs import Respondents
from .splitting import sampling

MOST_WEIGHTS = 50_000_000
_LONGEST_WITHOUT_LABELS = 36  # longer means go on alarming long after a fault has ended
_PROBED_ROWS, _MOST_PROBED_DEVICES = 12_000, 128
_WORTHWHILE = 0.98  # a choice has to bring the probe's loss down to this share of the plainer one's
_SEASONAL = 0.95


def describe(
    draft: Draft, devices: Respondents, schema: Schema, rule: SplitRule, fewest: int = FEWEST_ROWS
) -> dict[int, Description]:
    looks_at_order = rule.task.learns_the_normal and draft["window"] == "auto"
    question = Describe(
        rule=rule, numeric={column.name: column.numeric for column in schema.columns}, fewest=fewest,
        groups=GROUPS if draft["quantiles"] else 2, **sampling(devices.count) if looks_at_order else {},
    )  # fmt: skip
    return devices.ask(question)


def wild_statistics(described: Mapping[int, Description]) -> dict[int, str]:
    """Return the devices whose statistics are left out of the encoding, each with one such column."""
    clients, fleet, found = list(described), list(described.values()), dict[int, str]()
    columns: dict[str, Any] = {name: [each.features[name] for each in fleet] for name in fleet[0].features}
    for name, parts in (columns | {"the target": [each.y for each in fleet]}).items():
        found |= {clients[place]: name for place in wild(parts)} if isinstance(parts[0], Numbers) else {}
    return dict(sorted(found.items()))


def settle_by_sizes(draft: Draft, fleet: Collection[Description], tests_new_devices: bool) -> None:
    draft.note_rows(sum(each.rows for each in fleet) / len(fleet))
    tested = [each for each in fleet if each.holdout] or [each for each in fleet if each.validation]
    if draft["personal"] == "auto" and (tests_new_devices or not any(each.train for each in tested)):
        draft.settle(personal="none")


def settle_by(draft: Draft, blueprint: Blueprint) -> Blueprint:
    """Settle the settings that follow from the encoding, and return the blueprint with its network."""
    draft.settle(window=blueprint.history.window if blueprint.history else 0)
    draft.slow_down(blueprint.widths[0] - blueprint.encoder.width - CALENDAR_INPUTS * blueprint.calendar)
    blueprint = blueprint.model_copy(update={"hidden": draft.hidden(blueprint.widths[0])})
    weights = sum(fan_in * fan_out for fan_in, fan_out in pairwise(blueprint.widths))
    if not blueprint.module and weights > MOST_WEIGHTS:
        raise SettingsError(
            f"The network would have {weights:,} weights, and the limit is {MOST_WEIGHTS:,}. Use a smaller --hidden."
        )
    return blueprint


def chosen_window(losses: Mapping[tuple[int, bool], float]) -> int:
    """Choose from the probe's loss for each window and scale. The shortest stays unless another is clearly better.

    Of those that do about as well as the best, the longest wins: a network makes more of history than the probe does.
    """
    lowest = {window: min(loss for (its, _), loss in losses.items() if its == window) for window, _ in losses}
    better = [window for window, loss in lowest.items() if loss < _WORTHWHILE * lowest[min(lowest)]]
    nearly_best = [window for window in better if _WORTHWHILE * lowest[window] <= min(lowest.values())]
    return max(nearly_best, default=min(lowest))


class Planner:
    """Plans from the devices' training rows. Under privacy, the server's own rows stand in for the devices."""

    def __init__(
        self, draft: Draft, schema: Schema, devices: Respondents, rule: SplitRule, described: Mapping[int, Description]
    ) -> None:
        self.draft, self.schema, self.devices, self.rule, self.task = draft, schema, devices, rule, rule.task
        self.described, self.fleet = described, [each for each in described.values() if each.train]
        self.statistics = merge([each.features for each in self.fleet])
        self.y = merge_bounded([each.y for each in self.fleet])
        steps = [each.step for each in self.fleet if each.step]
        self.step = float(np.quantile(steps, 0.5, method="lower")) if steps else 0.0

    def _history(self, window: int) -> History | None:
        if not window:
            return None
        normal: dict[str, Any] = {"limit": FURTHEST_DEVIATIONS, "settled": True} if self.task.learns_the_normal else {}
        return History(window=window, pause=History(window=window).pause_at(self.step), **normal)

    def blueprint(self, encoding: Encoding, window: int, own_scale: bool, **more: Any) -> Blueprint:
        units, statistics, fleet_scale = self.task.units(self.y.mean, self.y.variance**0.5), self.statistics, None
        if own_scale:
            standard = fit_encoder(statistics).standard.values()
            fleet_scale = [
                [*(each.mean for each in standard), units.centre],
                [*(each.scale for each in standard), units.spread],
            ]
            own: list[Any] = [each.features for each in self.fleet]
            statistics = statistics | {
                column.name: merge_bounded([features[column.name].standardised(column.scale) for features in own])
                for column in standard
            }
        return Blueprint(
            table=self.schema, encoder=fit_encoder(statistics, encoding.bin_size, encoding.quantiles),
            task_name=self.task.name, module=encoding.model or None, history=self._history(window),
            by_file=any(each.by_file for each in self.fleet), fleet_scale=fleet_scale, centre=units.centre,
            spread=units.spread, stepped=totals_in(self.schema), **more,
        )  # fmt: skip

    def _probed(self, part: str) -> tuple[list[int], int]:
        """Return some of the devices that have rows of one part, and one in how many of those rows is to be used."""
        rows = {client: count for client, each in self.described.items() if (count := getattr(each, part))}
        chosen = list(rows)[:: 1 + len(rows) // _MOST_PROBED_DEVICES]
        counts = np.array([rows[client] for client in chosen])
        return chosen, 1 + int(np.minimum(counts, most_allowed(counts)).sum()) // _PROBED_ROWS if chosen else 1

    def _losses(self, blueprints: list[Blueprint], own_level: bool) -> list[float]:
        """Return the probe's validation loss for each blueprint, or nothing where no rows can tell."""
        (fitting, every), (judging, every_judged) = self._probed("train"), self._probed("validation")
        most = -(-int(most_allowed(np.array([each.train for each in self.fleet]))) // every)
        asked: dict[str, Any] = {
            "rule": self.rule, "blueprints": blueprints,
            "every": every, "every_judged": every_judged, "most": max(most, _PROBED_ROWS // len(fitting)),
        }  # fmt: skip
        moments = self.devices.total(probe.Moments(**asked), fitting)
        if moments is None or not probe.Moments.rows_in(moments):
            return []
        question = probe.Losses(**asked, weights=list(map(probe.solutions, moments.arrays)), own_level=own_level)
        sums = np.array([each.arrays for each in self.devices.ask(question, judging).values()])
        if not len(sums) or not sums[:, 0, 0].any() or not self._classes_are_told():
            return []
        losses = sums[:, :, 1:]
        preference = np.ptp(losses, axis=(1, 2))
        if len(sums) > 2 and preference.any():  # no device may favour a choice by much more than the others do
            share = np.minimum(1, most_allowed(preference[preference > 0]) / (preference + 1e-300))
            losses = losses * share[:, None, None]
        return list(losses.sum(axis=0).min(axis=1).tolist())

    def _classes_are_told(self) -> bool:
        """Validation rows that lack a class would favour the choice that never predicts it."""
        return not self.task.classes or len(set().union(*(each.validated for each in self.described.values()))) > 1

    def _windows(self, has_numbers: bool) -> list[int]:
        asked = self.draft["window"] or 0
        if asked != "auto":
            require(has_numbers or not asked or self.draft["model"], "--window needs a feature that is a number.")
            return [asked]
        if self.draft["split"] in SHUFFLED or not has_numbers:
            return [0]
        fitting = [window for window in probe.WINDOWS if window <= np.median([each.length for each in self.fleet])]
        if not self.task.learns_the_normal:
            return [0, *fitting]
        # No label can say what helps. A lasting change shows better in a longer mean, if the rows follow on at all.
        follows = fitting and strongest([each.dependence for each in self.fleet])[1]
        return [min(fitting[-1], _LONGEST_WITHOUT_LABELS) if follows else 0]

    def _has_numbers(self) -> bool:
        return not self.draft["bin_size"] and any(column.numeric for column in self.schema.columns)

    def _spans_weeks(self) -> bool:
        span = np.median([each.length * each.step * each.dated for each in self.fleet])
        return bool(span >= SHORTEST_LOG) and self.step <= DAY

    def _seasons(self, window: int, own_scale: bool, may_scale: bool, own_level: bool) -> dict[str, bool]:
        """Return the scale, and what the model is to know of the time. It then needs dates, so a gain must be clear."""
        draft, choices = self.draft, [{"own_scale": own_scale}]
        is_open = draft["window"] == "auto" and draft["split"] not in SHUFFLED and not draft["model"]
        if not is_open or self.task.learns_the_normal or not self._spans_weeks():
            return choices[0]
        choices.append({"own_scale": own_scale, "calendar": True})
        choices += [{"own_scale": True, "calendar": True, "daily_scale": True}] * may_scale
        losses, chosen = self._losses([self.blueprint(Encoding(), window, **each) for each in choices], own_level), 0
        for place, loss in enumerate(losses):
            chosen = place if loss < _SEASONAL * losses[chosen] else chosen
        return choices[chosen]

    def plan(self) -> Blueprint:
        draft, has_numbers = self.draft, self._has_numbers()
        if self.task.horizon:
            lags = ForecastPlanner(self.devices, self.rule, self.described).plan(self.step, self.y)
            calendar = lags.dated and lags.step <= DAY and (lags.cycle > 1 or self._spans_weeks())
            return settle_by(draft, self.blueprint(draft.group(Encoding), 0, False, lags=lags, calendar=calendar))
        may_scale = draft.values["named"] and has_numbers
        if draft["personal"] == "auto" and self.task.learns_the_normal:
            draft.settle(personal="scale" if may_scale else "none")
        require(
            may_scale or draft["personal"] != "scale",
            "--personal scale needs named clients, and a feature that is a number and is not put in bins.",
        )
        auto = draft["personal"] == "auto"
        own_scales = [False, True] if auto and may_scale and not draft["model"] else [draft["personal"] == "scale"]
        choices = [(window, own_scale) for own_scale in own_scales for window in self._windows(has_numbers)]
        window, own_scale = choices[0]
        own_level, tried = auto and not draft.private, [self.blueprint(Encoding(), *choice) for choice in choices]
        if len(choices) > 1 and (losses := dict(zip(choices, self._losses(tried, own_level), strict=False))):
            window = chosen_window(losses)
            # The server's few rows of a device give a rougher scale than the device will have.
            enough = _WORTHWHILE ** (-5 if draft.private else 1)
            own_scale |= losses.get((window, True), np.inf) < enough * losses.get((window, False), 0)
        seasons = self._seasons(window, own_scale, True in own_scales, own_level)
        blueprint = self.blueprint(draft.group(Encoding), window, **seasons)
        require(
            window or draft["detector"] != "forecast",
            "--detector forecast needs rows that follow one another in time, and a --window.",
        )
        if draft.config.quantiles and not any(each.knots for each in blueprint.encoder.standard.values()):
            LOG.warning(
                "--quantiles has no effect here, because no column of numbers has enough rows or distinct values."
            )
        return settle_by(draft, blueprint)
