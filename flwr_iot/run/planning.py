"""Draws up the blueprint: the encoding, the history and each device's own scale."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..datasets.dataset import Dataset
from ..datasets.encode import FURTHEST_DEVIATIONS, Values, fit_encoder
from ..datasets.history import History
from ..datasets.scaling import scale_of
from ..datasets.split import Split
from ..datasets.statistics import Numbers, Statistics, describe, merge
from ..datasets.streams import Indices, Streams, changes, files_are_devices
from ..datasets.strictest import follows_on
from ..errors import LOG, SettingsError, require
from ..models.blueprint import Blueprint, Inputs
from ..settings.resolve import Draft
from ..settings.resolved import Encoding
from ..store import format1
from ..tasks import Task
from . import probe
from .splitting import SHUFFLED

MOST_WEIGHTS = 50_000_000

_PAUSE_STEPS = 10
_LONGEST_WITHOUT_LABELS = 36  # longer means go on alarming long after a fault has ended
_SHORTEST_THIRDS = 900
_PROBED_ROWS, _PROBED_STRETCH = 150_000, 3000


@dataclass(frozen=True)
class Plan:
    blueprint: Blueprint
    streams: Streams
    """With every restart of history."""
    scales: Values | None
    """Each device's own, if the blueprint scales by device."""
    scaled_as: NDArray[Any]
    """Each row's place in `scales`."""

    def inputs(self, features: pd.DataFrame) -> Inputs:
        return self.blueprint.inputs(features, replace(self.streams, device=self.scaled_as), self.scales)


def history_for(task: Task, window: int, step: float) -> History | None:
    """`step` is the usual time between two rows."""
    if not window:
        return None
    normal: dict[str, Any] = {"limit": FURTHEST_DEVIATIONS, "settled": True} if task.learns_the_normal else {}
    return History(window=window, pause=step * max(window, _PAUSE_STEPS), **normal)


def draw_blueprint(data: Dataset, task: Task, encoding: Encoding, features: Statistics, y: Numbers) -> Blueprint:
    """Agree on the encoding, from statistics alone."""
    units = task.units(y.mean, y.variance**0.5)
    return Blueprint(
        table=data.schema,
        encoder=fit_encoder(features, encoding.bin_size, encoding.quantiles),
        task_name=task.name,
        module=encoding.model or None,
        by_file=files_are_devices(data),
        centre=units.centre,
        spread=units.spread,
    )


def with_network(blueprint: Blueprint, draft: Draft) -> Blueprint:
    draft.slow_down(blueprint.widths[0] - blueprint.encoder.width)
    blueprint = blueprint.model_copy(update={"hidden": draft.hidden(blueprint.widths[0])})
    weights = sum(fan_in * fan_out for fan_in, fan_out in pairwise(blueprint.widths))
    if not blueprint.module and weights > MOST_WEIGHTS:
        raise SettingsError(
            f"The network would have {weights:,} weights, and the limit is {MOST_WEIGHTS:,}. Narrow --hidden."
        )
    return blueprint


def _every_third_stretch(rows: Indices) -> Indices:
    stretches = 3 * np.clip(len(rows) // _SHORTEST_THIRDS, 1, 4)
    return np.asarray(rows[np.arange(len(rows)) * stretches // len(rows) % 3 == 2])


class Planner:
    """Plans from the training rows; under privacy, from the server's rows alone.

    A split with no training rows is a deployment's. It plans from the server's rows and what the devices `shared`.
    """

    def __init__(
        self,
        draft: Draft,
        data: Dataset,
        task: Task,
        streams: Streams,
        split: Split,
        shared: Sequence[tuple[Statistics, Numbers]] = (),
    ) -> None:
        self.draft, self.data, self.task, self.split, self.shared = draft, data, task, split, shared
        self.deployed = not len(split.train)
        restarts = np.zeros(len(data.y), bool)
        restarts[streams.position[split.restarts]] = True
        self.train, self.validation = split.train, split.global_test
        self.apart = draft.private and draft.config.began_in_format > 1 and not self.deployed
        self.servers = np.ones(len(data.y), bool)
        self.servers[split.train] = self.servers[split.holdout] = False
        if self.deployed or self.apart:  # so that the server's rows hold nothing of a client's
            ours = self.servers[streams.order]
            restarts |= changes(np.isin(streams.order, split.train)) | (changes(ours) & ours & self.apart)
            self.known = split.global_test
            self.validation = np.concatenate([_every_third_stretch(rows) for rows in streams.by_device(self.known)])
            self.train = np.setdiff1d(self.known, self.validation)
        else:
            self.known = split.train
        self.known = self.known[task.trains_on(data.y[self.known])]
        self.streams, self.step = streams.restarted(restarts), streams.usual_step(data.moments, self.known)

    def _encoded(self, encoding: Encoding, own_scale: bool) -> tuple[Blueprint, Values | None]:
        data, task, known = self.data, self.task, self.known
        statistics = (format1.describe if self.draft.config.began_in_format == 1 else describe)(data.features, known)
        y = Numbers.of(data.y[known]) if task.has_units else Numbers()
        if self.shared:
            features, targets = zip(*self.shared, strict=True)
            statistics, y = merge([statistics, *features]), Numbers.merge([y, *targets])
        blueprint = draw_blueprint(
            data, task, replace(encoding, quantiles=encoding.quantiles and not own_scale), statistics, y
        )
        if not own_scale:
            return blueprint, None
        encoder, device = blueprint.encoder, self.streams.device
        fleet = np.array(
            [[each.mean, each.scale] for each in encoder.standard.values()] + [[blueprint.centre, blueprint.spread]]
        ).T
        values = encoder.compact(data.features)
        scales = self._scales(values[:, list(encoder.standard)], known, fleet)
        scaled = blueprint.scaled(values[known], device[known], scales)
        numbers = pd.DataFrame({each.name: scaled[:, place] for place, each in encoder.standard.items()})
        blueprint = draw_blueprint(data, task, encoding, statistics | describe(numbers), y)
        return blueprint.model_copy(update={"fleet_scale": fleet.tolist()}), scales

    def _scales(self, numbers: Values, known: Indices, fleet: Values) -> Values:
        device = self.streams.device
        scales = np.tile(fleet, (device.max() + 1, 1, 1))
        for rows in self.streams.by_device(known):
            target = self.data.y[rows] if self.task.has_units else np.full(len(rows), np.nan)
            scales[device[rows[0]]] = scale_of(np.column_stack([numbers[rows], target]), fleet)
        return scales

    def _with_private_scales(self, plan: Plan) -> Plan:
        """Scale a client's rows by its training rows, as a device would. The server's rows keep their own scale."""
        if plan.scales is None or not self.apart:
            return plan
        encoder, train = plan.blueprint.encoder, self.split.train
        numbers = encoder.compact(self.data.features)[:, list(encoder.standard)]
        own = self._scales(
            numbers, train[self.task.trains_on(self.data.y[train])], np.array(plan.blueprint.fleet_scale)
        )
        return replace(
            plan, scales=np.concatenate([own, plan.scales]), scaled_as=plan.scaled_as + len(own) * self.servers
        )

    def _plan(self, blueprint: Blueprint, scales: Values | None, window: int) -> Plan:
        history = history_for(self.task, window, self.step)
        streams = self.streams.after_pauses(self.data.moments, history.pause) if history else self.streams
        return Plan(blueprint.model_copy(update={"history": history}), streams, scales, streams.device)

    def _probe_rows(self) -> Indices:
        """Return all rows that a probe may see, or stretches of them from all through a large table."""
        rows = self.streams.with_rows_before(np.concatenate([self.train, self.validation]), max(probe.WINDOWS))
        rows = rows[~np.isin(rows, self.split.holdout)]
        stretch = np.arange(len(rows)) // _PROBED_STRETCH
        chosen = np.isin(rows, self.validation)
        every = np.where(
            np.bincount(stretch, chosen)[stretch] > 0,
            -(-chosen.sum() * 4 // _PROBED_ROWS),
            -(-len(rows) // _PROBED_ROWS),
        )
        return np.asarray(rows[stretch % every == 0])

    def _losses(self, own_scales: list[bool], windows: list[int], personal: bool) -> dict[tuple[int, bool], float]:
        rows = self._probe_rows()
        features, y, losses = self.data.features.iloc[rows], self.data.y[rows], {}
        train, validation = (
            probe.sampled(np.flatnonzero(np.isin(rows, part))) for part in (self.train, self.validation)
        )
        if not len(train) or not self.task.can_choose_on(y[validation]):
            return {(windows[0], own_scales[0]): 0.0}
        for own_scale in own_scales:
            blueprint, scales = self._encoded(Encoding(), own_scale)
            for window in windows:
                plan, device = self._plan(blueprint, scales, window), self.streams.device[rows]
                inputs = plan.blueprint.inputs(
                    features, Streams(device, np.arange(len(rows)), plan.streams.breaks(rows)), scales
                )
                losses[window, own_scale] = probe.probe_loss(
                    inputs, y, self.task.classes, train, validation, device.astype(np.intp) if personal else None
                )
        return losses

    def _windows(self, has_numbers: bool) -> list[int]:
        asked = self.draft["window"] or 0
        if asked != "auto":
            require(has_numbers or not asked or self.draft["model"], "--window needs a feature that is a number.")
            return [asked]
        if self.draft["split"] in SHUFFLED or not has_numbers:
            return [0]
        lengths = np.diff(
            np.flatnonzero(np.append(changes(self.streams.device[self.streams.in_order(self.known)]), True))
        )
        fitting = [window for window in probe.WINDOWS if window <= np.median(lengths)]
        if not self.task.learns_the_normal:
            return [0, *fitting]
        # No label can say what helps. A lasting change shows better in a longer mean, if the rows follow on at all.
        follows = fitting and follows_on(self.data.features, self.streams, self.known)
        return [min(fitting[-1], _LONGEST_WITHOUT_LABELS) if follows else 0]

    def plan(self, tests_known_devices: bool) -> Plan:
        draft, task = self.draft, self.task
        has_numbers = not draft["bin_size"] and any(column.numeric for column in self.data.schema.columns)
        may_scale = (self.deployed or self.data.owners is not None) and has_numbers
        if draft["personal"] == "auto" and not tests_known_devices:
            draft.settle(personal="none")
        elif draft["personal"] == "auto" and task.learns_the_normal:
            draft.settle(personal="scale" if may_scale else "none")
        require(
            may_scale or draft["personal"] != "scale",
            "--personal scale needs named clients and standardised numbers.",
        )
        auto = draft["personal"] == "auto"
        own_scales = [False, True] if auto and may_scale and not draft["model"] else [draft["personal"] == "scale"]
        windows = self._windows(has_numbers)
        window, own_scale = windows[0], own_scales[0]
        if len(windows) * len(own_scales) > 1:
            losses = self._losses(own_scales, windows, auto and not draft.private)
            best = min(losses, key=losses.__getitem__)
            plainest = min(loss for (tried, _), loss in losses.items() if tried == window)
            window = best[0] if losses[best] < probe.WORTHWHILE * plainest else window
            # The server's few rows of a device give a rougher scale than the device will have.
            enough = probe.WORTHWHILE ** (-5 if self.apart else 1)
            own_scale |= losses.get((window, True), np.inf) < enough * losses.get((window, False), 0)
        draft.settle(window=window)
        require(window or draft["detector"] != "forecast", "--detector forecast needs rows in order, and a --window.")
        plan = self._with_private_scales(self._plan(*self._encoded(draft.group(Encoding), own_scale), window))
        if draft.config.quantiles and not any(each.knots for each in plan.blueprint.encoder.standard.values()):
            LOG.warning("Quantiles add no input here, since no number has enough rows or distinct values for them.")
        return replace(plan, blueprint=with_network(plan.blueprint, draft))
