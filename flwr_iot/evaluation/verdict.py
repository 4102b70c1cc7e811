"""Says in one sentence whether these devices should federate, with an interval that respects runs and devices."""

from collections.abc import Iterator
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..datasets.streams import changes, memory, run_starts
from ..tasks import Task
from ..tasks.metrics import LABELS, signed
from .answers import Answers
from .summary_keys import VerdictSummary

NO_VERDICT = VerdictSummary(verdict=None, verdict_text=None, verdict_devices=None, verdict_detail=None)

_DRAWS, _MOST_PICKS = 2000, 4_000_000
_SLIDES, _MOST_SLID_ROWS = 500, 10_000
_LEVEL = 0.95
_LUCK = 0.036  # the chance that any arm beats the trivial baseline by luck
_LEAST_GAIN = 0.01
_STRETCHES, _FEWEST_STRETCHES, _RUNS_A_STRETCH = 1000, 8, 3
_FEWEST_FINDABLE = 4
_NAMED = 5
_SAME = 0.005  # a device whose score moves by less is neither helped nor harmed
_OPENINGS = {
    "federate": "These devices should federate",
    "alone": "These devices should each train alone",
    "no-difference": "Federating makes no clear difference",
}


class Tested(NamedTuple):
    in_order: bool
    new_devices: bool
    """Whether the devices that were tested had no rows to train on."""


class _Stretches:
    """Cuts each device's test rows into stretches so long that one says little about the next, and resamples those."""

    def __init__(self, task: Task, answers: Answers, device: NDArray[Any], rng: np.random.Generator) -> None:
        self.task, self.rng, self.labelled = task, rng, ~np.isnan(answers.y)
        self.y, starts = answers.y[self.labelled], changes(device[self.labelled])
        which = np.cumsum(starts) - 1
        rows = np.bincount(which)
        errors = [np.abs(each[self.labelled] - self.y).astype(float) for each in (answers.predicted, answers.trivial)]
        within = [each - (np.bincount(which, each) / rows)[which] for each in errors]
        length = max(_RUNS_A_STRETCH * max(map(memory, within)), len(self.y) / _STRETCHES)
        self.device, self.length = which, length
        fewest = -(-_FEWEST_STRETCHES // len(rows))
        self.counts = np.minimum(rows, np.maximum(rows // length, fewest)).astype(np.intp)
        self.first, self.total = np.cumsum(self.counts) - self.counts, int(self.counts.sum())
        self.stretch = (
            self.first[which] + (np.arange(len(which)) - run_starts(starts)) * self.counts[which] // rows[which]
        )
        self.draws = int(np.clip(_MOST_PICKS // self.total, 200, _DRAWS))

    def drawn(self, by_device: bool) -> NDArray[np.intp]:
        """Return how often each draw holds each stretch. `by_device` draws devices first, and then their stretches."""
        first, counts = (self.first, self.counts) if by_device else (np.zeros(1, np.intp), np.array([self.total]))
        groups = self.rng.integers(len(counts), size=self.draws * len(counts))
        picks = np.repeat(groups, counts[groups])
        picks = first[picks] + (self.rng.random(len(picks)) * counts[picks]).astype(np.intp)
        draw = np.repeat(np.arange(len(groups)) // len(counts), counts[groups])
        return np.bincount(draw * self.total + picks, None, self.draws * self.total).reshape(self.draws, -1)

    def gains(self, draws: NDArray[np.intp], ours: NDArray[Any], theirs: NDArray[Any]) -> NDArray[np.float64]:
        """Return by how much one set of predictions beats another, in each draw that has something to find."""

        def merit(predicted: NDArray[Any]) -> NDArray[np.float64]:
            tallies = self.task.tally(self.y, predicted[self.labelled], self.stretch, self.total).astype(float)
            return np.asarray(signed(self.task.headline, np.nan_to_num(self.task.headlines(draws @ tallies))))

        telling = draws @ self.findable > 0
        return np.asarray((merit(ours) - merit(theirs))[telling])

    @property
    def findable(self) -> NDArray[np.bool_]:
        """Which stretches can tell a good model from a bad one: for a detector, those with an anomaly."""
        return np.bincount(self.stretch, self.task.telling(self.y)) > 0

    def beats(self, predicted: NDArray[Any], trivial: NDArray[Any], kind: Tested, luck: float) -> bool:
        if self.task.has_units:
            return bool(np.quantile(self.gains(self.drawn(by_device=False), predicted, trivial), luck / 2) > 0)
        # Resampling a few incidents says little. Sliding the predictions past the labels is a fair test of any number.
        step = 1 + len(self.y) // _MOST_SLID_ROWS
        y, predicted = self.y[::step], predicted[self.labelled][::step]
        slid: Iterator[NDArray[np.intp]] = (
            self._slides(step, kind.new_devices) if kind.in_order else (self.rng.permutation(len(y)) for _ in count())
        )
        tallies = [self.task.tally(y, predicted[order]) for order in (np.arange(len(y)), *islice(slid, _SLIDES))]
        ours, *by_luck = np.nan_to_num(self.task.headlines(np.vstack(tallies)))
        return bool(np.mean(np.array(by_luck) >= ours) <= luck)

    def _slides(self, step: int, new_devices: bool) -> Iterator[NDArray[np.intp]]:
        """Yield orders of every `step`th row that keep long runs of them together.

        A known device's rows stay its own, since its state may just have lasted from its training rows. Long pieces
        also slide apart, or incidents that come like clockwork would often line up again.
        """
        device = self.device[::step]
        wholes = changes(0 * device if new_devices or len(device) < _FEWEST_STRETCHES * len(self.counts) else device)
        whole, first = np.cumsum(wholes) - 1, run_starts(wholes)
        rows = np.bincount(whole)[whole]
        pieces = np.clip(rows * step // self.length, 1, -(-_FEWEST_STRETCHES // (whole[-1] + 1)))
        cuts = wholes | changes((np.arange(len(rows)) - first) * pieces // rows)
        while True:
            yield self._turned(wholes)[self._turned(cuts)]

    def _turned(self, starts: NDArray[np.bool_]) -> NDArray[np.intp]:
        piece, first = np.cumsum(starts) - 1, run_starts(starts)
        rows = np.bincount(piece)
        return np.asarray(first + (np.arange(len(piece)) + self.rng.integers(rows)[piece]) % rows[piece])


def _figure(value: float) -> str:
    return f"{value:.3g}" if abs(value) < 1000 else f"{value:,.0f}"


def _by_client(task: Task, answers: Answers) -> NDArray[np.float64]:
    """A detector's client that had nothing to find has no score."""
    known, clients = ~np.isnan(answers.y), answers.client.max() + 1
    y, client = answers.y[known], answers.client[known]
    tested = np.bincount(client, task.telling(y), clients) > 0
    return np.where(tested, task.headlines(task.tally(y, answers.predicted[known], client, clients)), np.nan)


def _devices(task: Task, arms: dict[str, Answers], names: list[str]) -> tuple[str, dict[str, Any]]:
    together, apart = (_by_client(task, arms[arm]) for arm in ("federated", "alone"))
    gain, tested = signed(task.headline, together - apart), ~np.isnan(together)
    gain[np.abs(gain) < _SAME * np.fmax(1.0 * task.raises_alarms, np.fmax(together, apart))] = 0
    losers = [names[client] for client in np.argsort(gain, kind="stable") if gain[client] < 0]
    worst = {
        arm: float(
            signed(task.headline, np.sort(signed(task.headline, scores[tested]))[: -(-tested.sum() // 10)].mean())
        )
        for arm, scores in (("federated", together), ("alone", apart))
    }
    shown = ", ".join(losers[:_NAMED]) + (f" and {len(losers) - _NAMED:,} more" if len(losers) > _NAMED else "")
    text = (
        f"Of {tested.sum():,} device{'s' * int(tested.sum() != 1)}"
        f"{' with an anomaly to find' * task.raises_alarms}, federating helps "
        f"{np.sum(gain > 0):,} and harms {f'{len(losers):,} ({shown})' if losers else 'none'}. The worst tenth has "
        f"{LABELS[task.headline]} {_figure(worst['federated'])} federated, and {_figure(worst['alone'])} alone."
    )
    return text, {"gain": int(np.sum(gain > 0)), "lose": losers, "worst_tenth": worst}


def judge(
    task: Task, arms: dict[str, Answers], names: list[str], kind: Tested, rng: np.random.Generator
) -> VerdictSummary:
    """Return the summary's keys about the verdict."""
    ours, label = arms["federated"], LABELS[task.headline]
    found = NO_VERDICT
    if not task.telling(ours.y).any():
        return found
    stretches = _Stretches(task, ours, ours.device, rng)
    scores = {arm: answers.measure(task, ranked=False)[task.headline] or 0.0 for arm, answers in arms.items()}
    guesses = {task.measure(ours.y, guess)[task.headline] or 0.0: guess for guess in (ours.trivial, ours.own_trivial)}
    trivial = max(guesses, key=lambda score: signed(task.headline, score))
    if not any(
        signed(task.headline, scores[arm] - trivial) > _LEAST_GAIN * abs(trivial)
        and stretches.beats(answers.predicted, guesses[trivial], kind, _LUCK / len(arms))
        for arm, answers in arms.items()
    ):
        best = max(scores.values(), key=lambda score: signed(task.headline, score))
        text = (
            f"Nothing was learnt that these test rows can show: the {'best ' * (len(arms) > 1)}model has {label} "
            f"{_figure(best)}, which is not clearly better than the {_figure(trivial)} of a guess that looks at no "
            "reading."
        )
        return {**found, "verdict": "nothing-learnt", "verdict_text": text}
    if "alone" not in arms:
        return found
    gain = signed(task.headline, scores["federated"] - scores["alone"])
    figures = (
        f"{'on new devices, ' * kind.new_devices}{label} is {_figure(scores['federated'])} federated and "
        f"{_figure(scores['alone'])} {'with one other device’s model' if kind.new_devices else 'alone'}"
    )
    verdict, interval = "no-difference", None
    text = f"The test rows hold too few incidents to say whether federating helps: {figures}."
    if stretches.findable.sum() >= _FEWEST_FINDABLE:
        gains = stretches.gains(stretches.drawn(by_device=True), ours.predicted, arms["alone"].predicted)
        low, high = interval = np.quantile(gains, [(1 - _LEVEL) / 2, (1 + _LEVEL) / 2]).tolist()
        verdict = "federate" if low > 0 else "alone" if high < 0 else verdict
        way, low, high = ("gain", low, high) if gain >= 0 else ("loss", -high, -low)
        text = (
            f"{_OPENINGS[verdict]}: {figures}, a {way} of {_figure(abs(gain))} ({_LEVEL:.0%} interval {_figure(low)} "
            f"to {_figure(high)})."
        )
    devices, detail = _devices(task, arms, names)
    return {
        "verdict": verdict, "verdict_text": text, "verdict_devices": devices,
        "verdict_detail": detail | {"difference": gain, "interval": interval},
    }  # fmt: skip
