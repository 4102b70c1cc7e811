"""What the server asks its devices before round 1. Each question works out a device's answer from its log."""

from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from ..datasets.notes import Array, Count, Note, Size
from ..datasets.shared_time import MOST_SERIES, MOST_STREAMS, binned_means
from ..datasets.split import MOST_BLOCKS, block_counts, class_counts, period_of
from ..datasets.statistics import FEWEST_ROWS, Numbers, Statistics, Words, describe
from ..datasets.streams import changes
from ..datasets.strictest import CLOCK_QUANTILES, Dependence, Evidence
from ..models.totals import totals_in
from ..tasks import Task
from .log import Log
from .plan import SplitRule

Answer = TypeVar("Answer", bound=Note)


class Question(Note, Generic[Answer]):
    rule: SplitRule
    answered_by: ClassVar[type[Note]]

    def answer(self, log: Log) -> Answer:
        raise NotImplementedError

    def accepts(self, answer: Answer) -> bool:
        """Tell whether any rows could have given this answer. A real device might say anything."""
        raise NotImplementedError


class _Sampled(Note):
    """Only every so many devices look at their rows' order, each in so many rows."""

    every: int = 1
    most: int = 0

    def rows_for(self, log: Log) -> int:
        return 0 if (log.number or 0) % self.every else self.most


class Survey(_Sampled, Question[Evidence]):
    """How could the rows be split?"""

    answered_by = Evidence

    def answer(self, log: Log) -> Evidence:
        request, held = log.request(self.rule)
        return Evidence.of(request, len(held), self.rows_for(log), self.rule.periods)

    def accepts(self, answer: Evidence) -> bool:
        counted = _are_counts(answer.counts, self.rule.task) and len(answer.counts) == 4
        timed = answer.moments.shape in ((0,), (CLOCK_QUANTILES,)) and np.all(np.abs(answer.moments) < 1e100)
        sound = answer.dependence.is_sound and all(map(_is_sound, (answer.earliest, answer.latest)))
        return bool(counted and timed and sound)


class Means(Note):
    means: Array


class MeansInTime(Question[Means]):
    """How did things go over time, in bins that all devices share?"""

    answered_by = Means
    edges: tuple[float, ...]

    def answer(self, log: Log) -> Means:
        return Means(means=binned_means(log.request(self.rule)[0], self.edges))

    def accepts(self, answer: Means) -> bool:
        shape = 1 if self.rule.task.supervised else MOST_SERIES, len(self.edges) + 1
        return answer.means.shape[1:] == shape and len(answer.means) <= MOST_STREAMS


class Blocks(Note):
    counts: Array


class CountBlocks(Question[Blocks]):
    """How many rows of each class would each block hold?"""

    answered_by = Blocks
    edges: tuple[float, ...] = ()
    """The moments between the blocks, where they are the same for all devices."""

    def answer(self, log: Log) -> Blocks:
        request = log.request(self.rule)[0]
        if not self.edges:
            return Blocks(counts=block_counts(request)[0])
        block = period_of(request, self.edges, request.rows)
        return Blocks(counts=class_counts(request, [request.rows[block == at] for at in range(len(self.edges) + 1)]))

    def accepts(self, answer: Blocks) -> bool:
        allowed = [len(self.edges) + 1] if self.edges else range(1, MOST_BLOCKS + 1)
        return _are_counts(answer.counts, self.rule.task) and len(answer.counts) in allowed


def _are_counts(counts: Any, task: Task) -> bool:
    shaped = counts.shape[1:] == (task.classes if task.supervised and task.classes else 1,)
    return bool(shaped and counts.dtype.kind == "i" and np.all((counts >= 0) & (counts < 1 << 40)))


class Description(Note):
    rows: Count
    train: Count
    validation: Count
    holdout: Count
    features: Statistics
    """Of the rows that it learns from, as is the rest."""
    y: Numbers
    classes: list[Count]
    validated: list[Count]
    """The classes that its validation rows hold."""
    step: Size
    """The usual time between two rows."""
    length: Size
    """The usual number of rows of one of its streams."""
    by_file: bool
    dated: bool
    dependence: Dependence


class Describe(_Sampled, Question[Description]):
    """What are the training rows like?"""

    answered_by = Description
    numeric: dict[str, bool]
    groups: int
    """Of the sorted readings, whose means stand in for quantiles."""
    fewest: int = FEWEST_ROWS

    def answer(self, log: Log) -> Description:
        task, data, split = self.rule.task, log.data, log.split(self.rule)
        rows, streams = log.learnt_from(self.rule, split), log.streams
        lengths = np.diff(np.flatnonzero(np.append(changes(streams.device[streams.in_order(rows)]), True)))
        features = log.features(totals_in(data.schema))
        labelled = task.supervised and task.classes
        labels, validated = (
            data.y[part if labelled else []].astype(np.intp) for part in (split.train, split.validation)
        )
        learnt = streams.in_order(rows) if log.is_a_devices else rows
        return Description(
            rows=len(data.y), train=len(split.train), validation=len(split.validation), holdout=len(split.holdout),
            features=describe(features, learnt, self.groups, self.fewest, log.is_a_devices),
            y=Numbers.of(task.quantities(data.y[learnt]), 1, self.fewest, log.is_a_devices),
            classes=np.bincount(labels, None, task.classes).tolist(), validated=np.unique(validated).tolist(),
            step=streams.usual_step(data.moments, rows), length=np.median(lengths) if len(rows) else 0,
            by_file=log.by_file, dated=data.dated,
            dependence=Dependence.of(dict(features.items()), streams, rows, self.rows_for(log)),
        )  # fmt: skip

    def accepts(self, answer: Description) -> bool:
        numeric = {name: isinstance(column, Numbers) for name, column in answer.features.items()}
        fits = numeric == self.numeric and len(answer.classes) == self.rule.task.classes
        return fits and answer.dependence.is_sound and all(map(_is_sound, (*answer.features.values(), answer.y)))


def _is_sound(column: Any) -> bool:
    if isinstance(column, Words):
        return min([column.missing, *column.counts.values()]) >= 0
    bounded = all(abs(value) < 1e100 for value in (column.count, column.mean, column.variance, *column.quantiles))
    return bounded and min(column.count, column.variance) >= 0 and bool(column.quantiles) == bool(column.count)
