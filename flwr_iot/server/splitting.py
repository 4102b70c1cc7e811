"""Decides by which rule the devices split their rows, from what they say of them, and says why."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from ..datasets.shared_time import MOST_BINS, FleetClock, change_together
from ..datasets.split import SHUFFLED, SOME_BLOCKS, Periods, blocks_for, deal_blocks, roles_of, rotation
from ..datasets.strictest import MOST_ROWS, Evidence, against_the_latest_rows, fleets_lasting, strictest
from ..datasets.target import Target
from ..device.plan import SplitRule
from ..device.questions import CountBlocks, Description, MeansInTime, Survey
from ..errors import DataError
from ..seeds import generator
from ..settings.resolve import Draft
from ..settings.resolved import Splitting
from .logs import Respondents

_MOST_SAMPLED_DEVICES, _ROWS_A_BIN = 64, 7
_TEST_ROWS = {
    "time": "the latest rows of each device, after a gap",
    "client": "whole devices that training never saw, each in its turn",
    "blocks": "long runs of consecutive rows, with gaps around them",
    "random": "random rows",
    "grouped": "random rows whose features stand in no training row",
}


@dataclass(frozen=True)
class Division:
    rule: SplitRule
    folds: list[SplitRule]
    """Where devices are held out in turn, the turns. The run's own model then holds none out."""
    name: str
    """The summary's word for it."""
    in_order: bool
    """Whether the test rows come in runs, so that incidents and episodes mean something."""
    explanation: str
    shared: bool = False
    """Whether the devices share what happens, as those on one site do."""
    ordered: str = "time"
    """A split that keeps rows together and that the table bears, for a warning to suggest."""


def sampling(devices: int) -> dict[str, int]:
    """Say which devices look at their rows' order, and at how many rows."""
    every = -(-devices // _MOST_SAMPLED_DEVICES)
    return {"every": every, "most": MOST_ROWS // -(-devices // every)}


def plain_rule(draft: Draft, method: str = "time") -> SplitRule:
    shares = draft.group(Splitting, split=method)
    return SplitRule(
        task=draft.task(), seed=draft.config.seed, method=method, validation=shares.global_test,
        holdout=shares.holdout, gap=shares.gap, train_rows=shares.train_rows,
    )  # fmt: skip


def _with_blocks(rule: SplitRule, devices: Respondents, holders: list[int]) -> SplitRule:
    in_blocks = [device for device in holders if not rule.roles or rule.roles[device] == SOME_BLOCKS]
    if not in_blocks or not (answers := devices.ask(CountBlocks(rule=rule), in_blocks)):
        return rule
    shares = rule.validation, 0.0 if rule.roles else rule.holdout
    dealt = deal_blocks([each.counts for each in answers.values()], shares, generator(rule.seed, "split"))
    return rule.model_copy(
        update={"blocks": {device: tuple(own.tolist()) for device, own in zip(answers, dealt, strict=True)}}
    )


def _shared_clock(rule: SplitRule, devices: Respondents, answers: dict[int, Evidence]) -> FleetClock | None:
    """Return the fleet's clock, if its devices share what happens."""
    timed = {device: each for device, each in answers.items() if each.rows}
    if sum(each.streams for each in timed.values()) < 2 or not all(len(each.moments) for each in timed.values()):
        return None
    clock = FleetClock(
        [each.moments for each in timed.values()],
        [each.rows for each in timed.values()],
        max(each.streams for each in timed.values()),
    )
    edges = clock.edges(int(np.clip(clock.usual_rows // _ROWS_A_BIN, 2, MOST_BINS)))
    asked = list(timed)[:: sampling(len(timed))["every"]]
    means = [each.means for each in devices.ask(MeansInTime(rule=rule, edges=edges), asked).values()]
    return clock if means and change_together(np.concatenate(means)) else None


def _periods(rule: SplitRule, devices: Respondents, clock: FleetClock, in_blocks: bool, holdout: float) -> Periods:
    shares = rule.validation, holdout
    if not in_blocks:
        return clock.latest_held_out(shares, rule.gap, rule.lasting)
    answers = devices.ask(CountBlocks(rule=rule, edges=clock.edges(max(2, blocks_for(clock.usual_rows)))))
    counts = np.sum([each.counts for each in answers.values()], axis=0)
    return clock.in_blocks(deal_blocks([counts], shares, generator(rule.seed, "split"))[0].tolist(), rule.gap)


def _roles(rule: SplitRule, answers: dict[int, Evidence], devices: int) -> list[SplitRule]:
    """Return the rule of the run's own model, and then that of each turn of holding devices out."""
    rows = [each.counts[0] for each in answers.values()]
    counts = np.zeros((devices, len(rows[0])), np.int64)
    counts[list(answers)] = rows
    turns = rotation(counts, rule.validation, generator(rule.seed, "rotation")) if rule.holdout else []
    own = roles_of(counts, rule.validation, generator(rule.seed, "split"))
    return [rule.model_copy(update={"roles": tuple(roles.tolist())}) for roles in (own, *turns)]


def divide(draft: Draft, devices: Respondents, target: Target | None, named: bool) -> Division:
    asked, rule, reason = draft.values.get("split", "auto"), plain_rule(draft), ""
    answers = devices.ask(Survey(rule=rule, **sampling(devices.count) if asked == "auto" else {}))
    fleet, method, target = list(answers.values()), asked, target if rule.task.supervised else None
    held, usable = any(each.held for each in fleet), sum(each.rows for each in fleet)
    if rule.train_rows and not held:
        raise DataError(
            f"No device has more than the {rule.train_rows:,} rows of --train-rows, so none is left to test."
        )
    if usable < 3:
        raise DataError(f"{usable} rows are too few to set some aside for scoring.")
    rule = rule.model_copy(update={"lasting": fleets_lasting(fleet)})
    clock = _shared_clock(rule, devices, answers)
    # Where the user says which rows test, each device keeps its own rows to train on.
    cuts = None if held or asked in SHUFFLED else clock
    if cuts:
        latest = _periods(rule, devices, cuts, False, rule.holdout)
        again = devices.ask(Survey(rule=rule.model_copy(update={"periods": latest})))
        fleet = [
            each.model_copy(update={"dependence": answers[device].dependence, "twins": answers[device].twins})
            for device, each in again.items()
            if device in answers
        ]
    bears_time = against_the_latest_rows(fleet, target) is None
    if asked == "auto":
        method, reason = strictest(fleet, target, bool(rule.gap or rule.train_rows or cuts), bool(cuts))
    elif draft.config.split == "auto":
        reason = "a forecast is about later rows" if rule.task.horizon else "it is the papers' protocol for this table"
    draft.settle(split=method)
    rule, folds = rule.model_copy(update={"method": method}), list[SplitRule]()
    if method == "client":
        if not named:
            raise DataError(
                "--split client holds whole clients out, so the table must name them, as with --client-column."
            )
        rule, *folds = _roles(rule, answers, devices.count)
    if cuts:
        in_blocks = method == "blocks" or (method == "client" and not bears_time)
        tested = _periods(rule, devices, cuts, in_blocks, rule.holdout)
        folds = [each.model_copy(update={"periods": tested}) for each in folds]
        rule = rule.model_copy(update={"periods": _periods(rule, devices, cuts, in_blocks, 0.0) if folds else tested})
    elif named and method in ("blocks", "client"):
        holders = [device for device, each in answers.items() if each.rows]
        rule, *folds = (_with_blocks(each, devices, holders) for each in (rule, *folds))
    name, what = method, _TEST_ROWS[method] if folds or method != "client" else "whole devices"
    if held:
        name = "time" if rule.train_rows else "given"
        what = f"each device's rows after its first {rule.train_rows:,}" if rule.train_rows else "those of --test-data"
        explanation = f"The test rows are {what}. The validation set is taken by --split {method}"
    else:
        what = what if devices.count > 1 and not cuts else what.replace(" of each device", "")
        explanation = f"The test rows are {what} (--split {method})"
    explanation += f", because {reason}." if reason else "."
    if cuts:
        explanation += " The devices share what happens, so none trains at a time at which another is tested."
    in_order, ordered = held or method not in SHUFFLED, "time" if bears_time else "blocks"
    return Division(rule, folds, name, in_order, explanation, bool(clock), ordered)


def refuse_useless(fleet: Collection[Description], rule: SplitRule, target: Target | None, needs_holdout: bool) -> None:
    if not any(each.validation for each in fleet) or (needs_holdout and not any(each.holdout for each in fleet)):
        rows = sum(each.rows for each in fleet)
        raise DataError(f"With --split {rule.method}, {rows} rows are too few to set some aside for scoring.")
    classes = np.count_nonzero(np.sum([each.classes for each in fleet], axis=0))
    levels = {(each.y.mean, each.y.variance) for each in fleet if each.y.count}
    if target and (classes == 1 or (len(levels) == 1 and not levels.pop()[1])):
        raise DataError(
            f"With --split {rule.method}, every training row has the same {target.name!r}. Try another split."
        )
