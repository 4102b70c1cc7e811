"""Runs models on devices' own rows, for all that are packed together at once."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..clients.training import Trainer, dense
from ..datasets.blurring import row_weights, without_spikes
from ..datasets.streams import Indices, Mask, changes
from ..models.family import Trainable
from ..models.module import Module
from ..models.predictor import Predictor
from ..tasks import Task, metrics
from ..tasks.alarms import NO_DEBOUNCE, Debounce, count_alarms, debounced
from ..tasks.sums import ScoreSums, evaluation_of
from .encoded import Encoded
from .federation import Federation

_MODULE_ROWS = 1024  # a torch module's bits may depend on the rows in its batch, so those never vary
_CELLS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Models:
    """What each client predicts with."""

    shared: Predictor
    threshold: float = 0.0
    debounce: Debounce = NO_DEBOUNCE
    personal: dict[int, Predictor] = field(default_factory=dict)
    thresholds: dict[int, float] = field(default_factory=dict)
    normal_quantiles: list[float] = field(default_factory=list)

    def of(self, clients: Iterable[int]) -> "Models":
        return replace(self, personal={client: self.personal[client] for client in clients if client in self.personal})

    def threshold_of(self, owners: NDArray[Any]) -> NDArray[np.float64]:
        clients, places = np.unique(owners, return_inverse=True)
        return np.array([self.thresholds.get(client, self.threshold) for client in clients.tolist()])[places]


@dataclass(frozen=True)
class OrderedRows:
    """One part's rows in the order of their streams, with the rows just before that an alarm rule looks back on."""

    rows: Indices
    owners: NDArray[np.int64]
    breaks: Mask
    judged: Mask


def weights_in_sums(task: Task, encoded: Encoded, rows: Indices, owners: NDArray[Any]) -> NDArray[np.float64]:
    """Return the weight of each row in the sums of errors and targets that its client sends. A spike has none."""
    parts = [np.zeros(0)]
    for own in np.split(rows, np.flatnonzero(changes(owners))[1:]) if len(rows) else ():
        weights = row_weights(len(own), dense(encoded.x[own[[0, -1]]]))
        if task.has_units:
            y = encoded.y[own].reshape(len(own), -1)
            known = y[~np.isnan(y[:, 0]), 0]
            if (flat := without_spikes(known)) is not known:
                weights[((y != flat[0]) & ~np.isnan(y)).any(axis=1)] = 0
        parts.append(weights)
    return np.concatenate(parts)


class Scorer:
    def __init__(self, federation: Federation, rows: Encoded, trainer: Trainer | None = None) -> None:
        self.federation, self.task, self.rows, self.trainer = federation, federation.task, rows, trainer
        self._in_fixed_blocks = isinstance(federation.family, Module) or trainer is not None
        self._weights: dict[str, NDArray[np.float64]] = {}

    def _groups(self, models: Models, owners: NDArray[Any]) -> Iterator[tuple[Predictor, Indices]]:
        """Yield each model with the places of the rows that it scores, a bounded number at a time."""
        family = self.federation.family
        most = _MODULE_ROWS if self._in_fixed_blocks else max(1, _CELLS_AT_ONCE // family.widths[-1])
        key = owners if self._in_fixed_blocks else np.where(np.isin(owners, list(models.personal)), owners, -1)
        order = np.argsort(key, kind="stable")
        for places in np.split(order, np.flatnonzero(changes(key[order]))[1:]):
            model = models.personal.get(int(key[places[0]]), models.shared)
            # The family that is at hand has its trainer made already.
            model = replace(model, family=family) if isinstance(model.family, Trainable) else model
            yield from ((model, places[top : top + most]) for top in range(0, len(places), most))

    def _by_row(self, models: Models, rows: Indices, owners: NDArray[Any], read: Callable[..., list[Any]]) -> list[Any]:
        """Return the arrays that `read` makes of each row's outputs."""
        own, parts, order = self.rows, [], []
        for model, places in self._groups(models, owners):
            parts.append(read(model.outputs(own.x, rows[places], own.readings, self.trainer), rows[places]))
            order.append(places)
        if len(parts) == 1:
            return parts[0]
        back = np.argsort(np.concatenate(order))
        return [np.concatenate(each)[back] for each in zip(*parts, strict=True)]

    def scores(self, models: Models, rows: Indices, owners: NDArray[Any]) -> NDArray[Any]:
        own = self.rows
        return np.asarray(
            self._by_row(models, rows, owners, lambda out, at: [self.task.scores(out, own.x, at, own.units)])[0]
        )

    def _terms_and_cells(self, outputs: NDArray[Any], rows: Indices) -> list[Any]:
        own, ranked = self.rows, self.federation.schedule.select_by in metrics.RANKED
        with np.errstate(all="ignore"):
            scores = self.task.scores(outputs, own.x, rows, own.units)
            cells = self.task.cells(self.task.counted(scores, own.y[rows], rows, own.units), ranked)
            return [self.task.terms(outputs, own.targets[rows], own.y[rows], scores), cells]

    @cached_property
    def validation(self) -> tuple[Indices, NDArray[np.int64]]:
        return self.rows.part("validation")

    def sums(self, models: Models, part: str = "validation", blurred: bool = False) -> ScoreSums | None:
        """Return each client's sums on its rows of one part, unless none has any. A device sends them `blurred`."""
        rows, owners = self.validation if part == "validation" else self.rows.part(part)
        if not len(rows):
            return None
        terms, cells = self._by_row(models, rows, owners, self._terms_and_cells)
        if blurred:
            if part not in self._weights:
                self._weights[part] = weights_in_sums(self.task, self.rows, rows, owners)
            with np.errstate(invalid="ignore"):
                terms = terms * self._weights[part][:, None]
        return ScoreSums.of(self.task, owners, self.rows.y[rows], terms, cells)

    def rank_of(self, outputs: NDArray[Any]) -> tuple[float, float]:
        """Rank a model by its outputs on the validation rows."""
        rows, owners = self.validation
        sums = ScoreSums.of(self.task, owners, self.rows.y[rows], *self._terms_and_cells(outputs, rows))
        return evaluation_of(self.task, sums, self.federation.schedule.select_by).rank

    @cached_property
    def _distinct(self) -> tuple[Indices, Indices]:
        """Sensors often repeat their readings. Return the rows that differ, and each row's place among them."""
        rows = self.validation[0]
        prints = self.rows.x[rows] @ np.random.default_rng(0).random(self.rows.x.shape[1])
        _, firsts, places = np.unique(prints, return_index=True, return_inverse=True)
        return rows[np.sort(firsts)], np.argsort(np.argsort(firsts))[places]

    def rank(self, arrays: list[NDArray[Any]]) -> tuple[float, float]:
        """The `score_fn` that a strategy is given, where these are the server's rows."""
        model = Predictor(self.federation.family, {str(index): array for index, array in enumerate(arrays)})
        if self._in_fixed_blocks:
            return self.rank_of(self._by_row(Models(model), *self.validation, lambda outputs, _: [outputs])[0])
        rows, places = self._distinct
        return self.rank_of(model.outputs(self.rows.x, rows)[places])

    def stretches(self, part: str, looks_back: int) -> OrderedRows:
        streams, (own, owners) = self.rows.streams, self.rows.part(part)
        rows, owner = streams.with_rows_before(own, looks_back - 1), np.full(len(self.rows.y), -1, np.int32)
        owner[own] = owners
        judged = np.flatnonzero(owner[rows] >= 0)
        next_judged = judged[np.searchsorted(judged, np.arange(len(rows)))]
        return OrderedRows(rows, owner[rows[next_judged]].astype(np.int64), streams.breaks(rows), owner[rows] >= 0)

    def predictions(self, models: Models, part: str) -> tuple[OrderedRows, NDArray[Any], NDArray[Any]]:
        """Return a part's rows alone, with their scores and their predictions."""
        asked = self.stretches(part, models.debounce[1])
        scores, judged = self.scores(models, asked.rows, asked.owners), asked.judged
        predicted = debounced(
            self.task.decide(scores, models.threshold_of(asked.owners)), asked.breaks, models.debounce
        )
        rows = asked.rows[judged]
        own = OrderedRows(rows, asked.owners[judged], self.rows.streams.breaks(rows), judged[judged])
        return own, scores[judged], predicted[judged]

    def alarm_counts(self, models: Models) -> list[NDArray[np.int64]]:
        """Return each device's counts for each alarm rule, as `alarm_rule_of` takes them."""
        if not len(self.validation[0]):
            return []
        rules, asked = self.task.alarm_rules, self.stretches("validation", self.task.alarm_rules[-1][1])
        above = self.task.decide(self.scores(models, asked.rows, asked.owners), models.threshold_of(asked.owners))
        alarms = [debounced(above, asked.breaks, rule)[asked.judged] > 0 for rule in rules]
        rows = asked.rows[asked.judged]
        y, breaks = self.task.visible(self.rows.y[rows]), self.rows.streams.breaks(rows)
        y = np.zeros(len(rows)) if y is None else y
        devices = np.split(np.arange(len(rows)), np.flatnonzero(changes(self.rows.streams.device[rows]))[1:])
        return [np.array([_counts(y[own], each[own], breaks[own]) for each in alarms]) for own in devices]


def _counts(y: NDArray[Any], alarming: Mask, breaks: Mask) -> list[int]:
    counts = count_alarms(y, alarming, breaks)
    hits, wrong = np.sum(alarming & (y == 1)), np.sum(alarming != (y == 1))
    return [counts["false_alarms"], counts["caught"], int(hits), int(wrong)]
