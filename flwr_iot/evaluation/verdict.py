"""Says in one sentence whether these devices should federate, with an interval that respects runs and devices."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..tasks import Task
from ..tasks.alarms import episodes
from ..tasks.metrics import LABELS, signed
from .answers import Answers
from .resampling import Stretches, Tested
from .summary_keys import VerdictSummary

__all__ = ["NO_VERDICT", "Tested", "judge"]

NO_VERDICT = VerdictSummary(verdict=None, verdict_text=None, verdict_devices=None, verdict_detail=None)

_LEVEL = 0.95
_LUCK = 0.036  # the chance that any arm beats the trivial baseline by luck
_LEAST_GAIN = 0.01
LEAST_SEPARATION = 0.25  # a detector's recall, less its rate of false alarms
_WORTH_HAVING, _CLOSE, _OTHER_SEEDS = 0.02, 0.06, 2  # the first two are shares of the score alone
_FEWEST_FINDABLE = 4
_MOSTLY_APART = 0.75
_NAMED = 5
_SAME = 0.005  # a device whose score moves by less is neither helped nor harmed
_OPENINGS = {
    "federate": "These devices should federate",
    "alone": "These devices should each train alone",
    "no-difference": "Federating makes no clear difference",
}


def _figure(value: float) -> str:
    return f"{value:.3g}" if abs(value) < 1000 else f"{value:,.0f}"


def _tallies(task: Task, answers: Answers) -> NDArray[Any]:
    known = ~np.isnan(answers.y)
    return task.tally(answers.y[known], answers.predicted[known], answers.client[known], answers.client.max() + 1)


def _main_gainer(task: Task, together: NDArray[Any], apart: NDArray[Any]) -> tuple[int, float]:
    """Return the device without whose gain the fleet's would shrink most, and by what share; 0 if there is little."""
    ours, theirs = (signed(task.headline, task.headlines(each.sum(axis=0))) for each in (together, apart))
    if not ours - theirs > _SAME * abs(theirs):
        return 0, 0.0
    without = np.nan_to_num(signed(task.headline, task.headlines(together.sum(axis=0) - together + apart)))
    return int(without.argmin()), float((ours - without.min()) / (ours - theirs))


def _devices(task: Task, arms: dict[str, Answers], names: list[str]) -> tuple[str, dict[str, Any]]:
    ours, tallies = arms["federated"], [_tallies(task, arms[arm]) for arm in ("federated", "alone")]
    tested = np.bincount(ours.client, task.telling(ours.y)) > 0  # a detector's device may have had nothing to find
    together, apart = (np.where(tested, task.headlines(each), np.nan) for each in tallies)
    gain = signed(task.headline, together - apart)
    gain[np.abs(gain) < _SAME * np.fmax(1.0 * task.raises_alarms, np.fmax(together, apart))] = 0
    losers = [names[client] for client in np.argsort(gain, kind="stable") if gain[client] < 0]
    # Picking the worst by one side would flatter the other.
    weakest = np.argsort(signed(task.headline, together + apart), kind="stable")[: -(-tested.sum() // 10)]
    worst = {"federated": float(together[weakest].mean()), "alone": float(apart[weakest].mean())}
    shown = ", ".join(losers[:_NAMED]) + (f" and {len(losers) - _NAMED:,} more" if len(losers) > _NAMED else "")
    text = (
        f"Of {tested.sum():,} device{'s' * int(tested.sum() != 1)}"
        f"{' with an anomaly to find' * task.raises_alarms}, federating helps "
        f"{np.sum(gain > 0):,} and harms {f'{len(losers):,} ({shown})' if losers else 'none'}. The worst tenth has "
        f"{LABELS[task.headline]} {_figure(worst['federated'])} federated, and {_figure(worst['alone'])} alone."
    )
    gainer, share = _main_gainer(task, *tallies)
    if leads := share > 0.5 and tested.sum() > 2:
        text += f" One device, {names[gainer]}, supplies {'all' if share > 0.995 else f'{share:.0%}'} of the gain."
    main = {"name": names[gainer], "share": share} if leads else None
    return text, {"gain": int(np.sum(gain > 0)), "lose": losers, "worst_tenth": worst, "main_gainer": main}


def _score(task: Task, answers: Answers) -> float:
    return answers.measure(task, ranked=False)[task.headline] or 0.0


def _alarm_rates(answers: Answers) -> tuple[float, float]:
    """Return the shares of the normal and of the anomalous rows that alarm, kept off 0 and 1."""
    alarms = [answers.predicted[answers.y == label] for label in (0, 1)]
    normal, anomalous = ((each.sum() + 0.5) / (len(each) + 1) for each in alarms)
    return float(normal), float(anomalous)


def _luck_with_shared_events(answers: Answers) -> float:
    """Return Chernoff's bound on the chance that alarms which know nothing cover so much of so few events."""
    chance, recall = _alarm_rates(answers)
    surprise = recall * np.log(recall / chance) + (1 - recall) * np.log((1 - recall) / (1 - chance))
    return float(np.exp(-_shared_incidents(answers) * surprise)) if recall > chance else 1.0


def _nothing_learnt(task: Task, arms: dict[str, Answers], stretches: Stretches, kind: Tested) -> str | None:
    ours, scores = arms["federated"], {arm: _score(task, answers) for arm, answers in arms.items()}
    guesses = {task.measure(ours.y, guess)[task.headline] or 0.0: guess for guess in (ours.trivial, ours.own_trivial)}
    trivial = max(guesses, key=lambda score: signed(task.headline, score))
    luck = _LUCK / len(arms)
    for arm, answers in arms.items():
        better = signed(task.headline, scores[arm] - trivial) > _LEAST_GAIN * abs(trivial)
        if task.raises_alarms:
            # Where most rows are anomalous, always alarming has a higher F1 than many a useful detector.
            false_alarm_rate, recall = _alarm_rates(answers)
            better |= recall - false_alarm_rate > LEAST_SEPARATION
            better &= not kind.shared or _luck_with_shared_events(answers) <= luck
        if better and stretches.beats(answers.predicted, guesses[trivial], kind, luck):
            return None
    best = max(scores.values(), key=lambda score: signed(task.headline, score))
    return (
        f"These test rows do not show that anything was learnt: the {'best ' * (len(arms) > 1)}model has "
        f"{LABELS[task.headline]} {_figure(best)}, which is not clearly better than the {_figure(trivial)} of "
        f"{'the best plain rule' if task.horizon else 'a guess that ignores the readings'}."
    )


def _incidents(answers: Answers) -> int:
    return len(episodes(answers.y == 1, answers.breaks)[0])


def _shared_incidents(answers: Answers) -> int:
    """Count incidents that overlap in time as one, unless a single device has more."""
    starts, ends = episodes(answers.y == 1, answers.breaks)
    begun, ended = np.sort(answers.moments[starts]), np.sort(answers.moments[ends - 1])
    return max(1 + int(np.sum(begun[1:] > ended[:-1])), int(np.bincount(answers.device[starts]).max()))


def _interval(task: Task, arms: dict[str, Answers], views: list[Stretches]) -> list[float] | None:
    """Return the widest that any view of the test rows gives, unless they hold too few incidents."""
    ours, theirs = arms["federated"], arms["alone"]
    findable = [int(view.findable.sum()) for view in views]
    if min(findable) < _FEWEST_FINDABLE or (
        len(views) > 1 and task.raises_alarms and _shared_incidents(ours) < _FEWEST_FINDABLE
    ):
        return None
    gains = (view.gains(view.drawn(by_device=True), ours.predicted, theirs.predicted) for view in views)
    ends = np.array([np.quantile(each, [(1 - _LEVEL) / 2, (1 + _LEVEL) / 2]) for each in gains])
    return [float(ends[:, 0].min()), float(ends[:, 1].max())]


def _decided(
    task: Task, gain: float, alone: float, interval: list[float], again: Callable[[int], Answers] | None
) -> tuple[str, str, list[float]]:
    """Return the verdict, a sentence on what else decided it, and the gains with other seeds."""
    if interval[0] <= 0 <= interval[1]:
        return "no-difference", "", []
    verdict, way = ("federate", 1) if interval[0] > 0 else ("alone", -1)
    if way * gain < _WORTH_HAVING * alone:
        return "no-difference", f" That is less than the {_WORTH_HAVING:.0%} that would be worth acting on.", []
    if way * gain >= _CLOSE * alone or again is None:
        return verdict, "", []
    gains = []
    for number in range(1, 1 + _OTHER_SEEDS):
        gains.append(signed(task.headline, (score := _score(task, again(number))) - alone))
        if way * gains[-1] < _WORTH_HAVING * alone:
            return (
                "no-difference",
                f" But that did not repeat: with another seed, federating gave {_figure(score)}.",
                gains,
            )
    return verdict, f" It held with {_OTHER_SEEDS} other seeds.", gains


def judge(
    task: Task,
    arms: dict[str, Answers],
    names: list[str],
    kind: Tested,
    rng: np.random.Generator,
    again: Callable[[int], Answers] | None = None,
) -> VerdictSummary:
    """Return the summary's keys about the verdict. `again` trains the federated arm with another seed."""
    ours = arms["federated"]
    if not task.telling(ours.y).any():
        return NO_VERDICT
    if kind.shared and task.raises_alarms:  # devices may share a daily cycle, and still fail each by itself
        kind = kind._replace(shared=_shared_incidents(ours) < _MOSTLY_APART * _incidents(ours))
    views = [Stretches(task, ours, rng, across) for across in (False, True)[: 1 + kind.shared]]
    # A detector's shared incidents are counted one by one instead.
    if text := _nothing_learnt(task, arms, views[0 if task.raises_alarms else -1], kind):
        return {**NO_VERDICT, "verdict": "nothing-learnt", "verdict_text": text}
    if "alone" not in arms:
        return NO_VERDICT
    together, alone = _score(task, ours), _score(task, arms["alone"])
    gain, verdict, other_seeds = signed(task.headline, together - alone), "no-difference", list[float]()
    figures = (
        f"{'on new devices, ' * kind.new_devices}{LABELS[task.headline]} is {_figure(together)} federated and "
        f"{_figure(alone)} {'with one other device’s model' if kind.new_devices else 'alone'}"
    )
    text = f"The test rows hold too few incidents to say whether federating helps: {figures}."
    if interval := _interval(task, arms, views):
        verdict, remark, other_seeds = _decided(task, gain, alone, interval, again)
        way, low, high = ("gain", interval[0], interval[1]) if gain >= 0 else ("loss", -interval[1], -interval[0])
        text = (
            f"{_OPENINGS[verdict]}: {figures}, a {way} of {_figure(abs(gain))} ({_LEVEL:.0%} interval {_figure(low)} "
            f"to {_figure(high)}).{remark}"
        )
    devices, detail = _devices(task, arms, names)
    return {
        "verdict": verdict, "verdict_text": text, "verdict_devices": devices,
        "verdict_detail": detail | {"difference": gain, "interval": interval, "other_seeds": other_seeds},
    }  # fmt: skip
