"""Measures the luck in a set of test rows, in ways that respect runs of rows, devices, and what devices share."""

from collections.abc import Iterator
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..datasets.streams import changes, memory, run_starts
from ..tasks import Task
from ..tasks.metrics import signed
from .answers import Answers

_DRAWS, _MOST_PICKS = 2000, 4_000_000
_SLIDES, _MOST_SLID_ROWS = 500, 10_000
_STRETCHES, _FEWEST_STRETCHES, _RUNS_A_STRETCH = 1000, 8, 3


class Tested(NamedTuple):
    in_order: bool
    new_devices: bool
    """Whether the devices that were tested had no rows to train on."""
    shared: bool = False
    """Whether the devices share what happens."""


class Stretches:
    """Cuts each device's test rows into stretches so long that one says little about the next, and resamples those."""

    def __init__(self, task: Task, answers: Answers, rng: np.random.Generator, across_devices: bool = False) -> None:
        """With `across_devices`, a stretch is one period of the whole fleet, so that an event in it counts once."""
        self.task, self.rng, self.labelled = task, rng, np.flatnonzero(~np.isnan(answers.y))
        self.y, starts = answers.y[self.labelled], changes(answers.device[self.labelled])
        which = np.cumsum(starts) - 1
        rows = np.bincount(which)
        errors = [np.abs(each[self.labelled] - self.y).astype(float) for each in (answers.predicted, answers.trivial)]
        within = [each - (np.bincount(which, each) / rows)[which] for each in errors]
        alike = max(*map(memory, within), task.horizon**2)  # forecasts within a horizon of each other overlap
        length = _RUNS_A_STRETCH * alike * (len(rows) if across_devices else 1)
        length = max(length, len(self.y) / _STRETCHES)
        if across_devices:
            self.labelled = self.labelled[np.argsort(answers.moments[self.labelled], kind="stable")]
            self.y, which, rows = answers.y[self.labelled], 0 * which, rows.sum(keepdims=True)
            starts = changes(which)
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
        yield from map(np.take, self._turns(wholes), self._turns(cuts))

    def _turns(self, starts: NDArray[np.bool_]) -> Iterator[NDArray[np.intp]]:
        """Yield orders in which each piece is turned by a random number of rows."""
        firsts = np.flatnonzero(starts)
        sizes = np.diff(firsts, append=len(starts))
        places, rows, ends = np.arange(len(starts)), np.repeat(sizes, sizes), np.repeat(firsts + sizes, sizes)
        while True:
            turned = places + np.repeat((self.rng.integers(sizes) + firsts) % sizes, sizes)
            yield np.where(turned < ends, turned, turned - rows)
