"""The server's side of going alone: from the rivals' sums on validation rows, it picks one for each device."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..algorithms.finetune import beyond_noise
from ..device.scoring import Models
from ..engines.pool import Future, Job, as_completed
from ..errors import LOG
from ..server.setup import Setup
from ..tasks import Task
from ..tasks.metrics import signed
from ..tasks.sums import alarm_rule_of
from . import arms, trials
from .answers import Scored, in_stream_order
from .rivals import NETWORK, OURS, Rival, Ways, has_second_model, rivals_of
from .trials import Lineup, Pick, Record

ALONE = "alone"
_BORROWED_ROWS, _PIECES_A_WORKER, _MOST_LENDERS = 3000, 8, 48
_FLATTERED = 0.03  # the network alone stops where the validation rows like it best, so they overrate it
_SUITS_BETTER = 0.7  # of the error of the model that is best for all


def _merit(task: Task, tallies: NDArray[Any]) -> float:
    """Rows that hold no anomaly give every rival 0, rather than favour the one that never alarms."""
    return float(signed(task.headline, np.nan_to_num(task.headlines(tallies.sum(axis=0)))))


def own_choices(task: Task, names: list[str], records: Mapping[Pick, Record]) -> tuple[str, dict[int, str]]:
    """Return the rival that is best for the fleet, and the devices whose own rows clearly speak for another.

    One device's validation rows are few, and choosing by them alone would mostly pick the luckiest rival.
    """
    if not (clients := sorted({client for client, _ in records})):
        return names[0], {}

    def merit(name: str, among: list[int]) -> float:
        score = _merit(task, np.concatenate([records[client, name].tallies for client in among]))
        return score - _FLATTERED * abs(score) * (name == NETWORK)

    def errors(client: int, name: str) -> NDArray[np.float64]:
        return records[client, name].errors * (1 + _FLATTERED * (name == NETWORK))

    usual, others = max(names, key=lambda name: merit(name, clients)), {}
    for client in clients:
        best = max([usual, *names], key=lambda name: merit(name, [client]))
        if beyond_noise(errors(client, usual) - errors(client, best)):
            others[client] = best
    return usual, others


def lent_choices(
    task: Task, records: Mapping[Pick, Record], judges: list[int], nearest: Mapping[int, NDArray[np.intp]]
) -> dict[int, Pick]:
    """Give each new device the model that is best on other devices' validation rows, or on those most like it.

    Args:
        records: Each has an entry for each of the `judges`.
        nearest: For each new device, the places among the `judges` of those most like it.
    """
    picks = list(records)
    # A lender's own rows cannot say how its model travels, so there it counts as a usual one.
    own = np.array([lender for lender, _ in picks])[:, None] == np.array(judges)
    errors = np.array([record.errors for record in records.values()])
    errors = np.where(own, np.median(errors, axis=0), errors)
    usual = max(range(len(picks)), key=lambda place: _merit(task, records[picks[place]].tallies))
    chosen = {}
    for client, places in nearest.items():
        there = errors[:, places].sum(axis=1)
        chosen[client] = picks[int(there.argmin()) if there.min() < _SUITS_BETTER * there[usual] else usual]
    return chosen


class Alone:
    """Run its `jobs`, and hand each to `take`. The rivals then lie with the workers."""

    def __init__(self, setup: Setup, part: str, only_ours: bool = False) -> None:
        """With `only_ours`, every device trains the models that it could keep, whether or not it is tested."""
        self.setup, self.part, self.fleet, self.pool = setup, part, setup.fleet, setup.fleet.pool
        self.federation, active = setup.federation.in_one_place(setup.federation.active), setup.federation.active
        self._quick = has_second_model(self.federation)
        ways = rivals_of(self.federation, setup.plan.blueprint, self._quick)
        self._ways = {name: way for name, way in ways.items() if name in OURS or not only_ours}
        self.names = list(self._ways)
        tested = {client for client, size in self.fleet.sizes.items() if getattr(size, part)}
        self.borrowers = [] if only_ours else sorted(tested.difference(active))
        self.lenders = set(active[:: -(-len(active) // _MOST_LENDERS)] if self.borrowers else ())
        self.trainers = set(active) if only_ours else tested.intersection(active) | self.lenders
        self.pieces: list[list[Future]] = [[] for _ in self.fleet.shares]
        self._whole = self.fleet.whole and self.pool.put(self.fleet.whole)

    def jobs(self, ways: Ways | None = None) -> list[Job]:
        fleet, jobs = self.fleet, []
        every = 1 + sum(size.validation for size in fleet.sizes.values()) // _BORROWED_ROWS
        borrowed, blueprint = fleet.gathered(arms.own_rows, every, False), self.setup.plan.blueprint
        for worker, share in enumerate(fleet.shares):
            own = [client for client in share if client in self.trainers]
            given = self.federation, blueprint, ways or self._ways, self._whole or fleet.packs[worker], borrowed
            pieces = filter(None, (own[piece::_PIECES_A_WORKER] for piece in range(_PIECES_A_WORKER)))
            jobs += [Job(worker, trials.train, (*given, clients, self.lenders), worker) for clients in pieces]
        return jobs

    def take(self, worker: int, piece: Future) -> None:
        self.pool.call(worker, bool, piece).result()  # so that it has run, without fetching it
        self.pieces[worker].append(piece)

    def train(self, ways: Ways | None = None) -> None:
        """A later rival takes the place of an earlier one of its name."""
        for worker, piece in as_completed(self.pool, self.jobs(ways)):
            self.take(worker, piece)
        vars(self).pop("_records", None)

    def _of_each_piece(self, function: Any, *shared: Any) -> list[Any]:
        calls = [self.pool.call(w, function, piece, *shared) for w, own in enumerate(self.pieces) for piece in own]
        return self.pool.results(calls)

    def _on_streams(self, function: Any, *shared: Any) -> list[Any]:
        if self._whole:
            places = [(0, self._whole, [piece for own in self.pieces for piece in own])]
        else:
            places = [(worker, self.fleet.packs[worker], own) for worker, own in enumerate(self.pieces)]
        return self.pool.results([self.pool.call(w, function, rows, *shared, *own) for w, rows, own in places])

    @cached_property
    def _records(self) -> trials.TrainedRivals:
        parts = self._of_each_piece(trials.records)
        own, lent = ({pick: r for part in parts for pick, r in getattr(part, kind).items()} for kind in ("own", "lent"))
        return trials.TrainedRivals({}, own, lent, sorted({pick for part in parts for pick in part.failed}))

    @cached_property
    def _judges(self) -> list[int]:
        return [client for client, size in self.fleet.sizes.items() if size.validation]

    @cached_property
    def _nearest(self) -> dict[int, NDArray[np.intp]]:
        """For each borrower, the places of the judges that are most like it; without labels, that of one lender."""
        profiles = {c: each for part in self.fleet.on_streams(trials.profiles) for c, each in part.items()}
        supervised = self.federation.task.supervised
        others = np.array([profiles[client] for client in (self._judges if supervised else sorted(self.lenders))])
        count = max(2, len(others) // 3) if supervised else 1
        distances = ((client, np.square(others - profiles[client]).sum(axis=1)) for client in self.borrowers)
        return {client: np.argsort(each, kind="stable")[:count] for client, each in distances}

    def _lineup(self, names: list[str]) -> Lineup:
        task, records = self.federation.task, self._records
        usual, others = own_choices(task, names, records.own)
        picks = {client: (client, others.get(client, usual)) for client in self.trainers}
        if not self.borrowers:
            return Lineup(picks)
        lenders = sorted(self.lenders)
        if not task.supervised:
            return Lineup(picks | {client: picks[lenders[places[0]]] for client, places in self._nearest.items()})
        lent = {(lender, name): records.lent[lender, name] for name in names for lender in lenders}
        return Lineup(picks | lent_choices(task, lent, self._judges, self._nearest))

    def _fetched(self, picks: Collection[Pick]) -> dict[Pick, Rival]:
        return {pick: rival for part in self._of_each_piece(trials.picked, set(picks)) for pick, rival in part.items()}

    def _debounced(self, lineups: dict[str, Lineup], lent: dict[Pick, Rival]) -> dict[str, Lineup]:
        if not self.federation.debounces:
            return lineups
        parts, task = self._on_streams(trials.alarm_counts, self.federation, lineups, lent), self.federation.task
        return {
            name: replace(lineup, debounce=alarm_rule_of(task, [each for part in parts for each in part[name]]))
            for name, lineup in lineups.items()
        }

    def tested(self) -> tuple[Scored, dict[str, NDArray[np.float64]]]:
        """Return the answers of the best rivals, and the sums of each rival as `sums_by_client` gives them."""
        # A whole run on each device costs more than all other rivals, so the network gets one only where it leads.
        if self._quick and own_choices(self.federation.task, self.names, self._records.own)[0] == NETWORK:
            self.train({NETWORK: rivals_of(self.federation, self.setup.plan.blueprint)[NETWORK]})
        if failed := [self.setup.names[client] for client, name in self._records.failed if name == NETWORK]:
            LOG.warning("Alone, the network of %s learnt nothing, and is scored as a constant.", ", ".join(failed[:5]))
        lineups = {name: self._lineup([name]) for name in self.names} | {ALONE: self._lineup(self.names)}
        lent = self._fetched([lineup.picks[client] for lineup in lineups.values() for client in self.borrowers])
        lineups = self._debounced(lineups, lent)
        parts = self._on_streams(trials.tested, self.federation, self.part, ALONE, lineups, lent)
        sums = {name: np.concatenate([own[name] for _, own in parts if own]) for name in self.names}
        by_client = {name: each[np.argsort(each[:, 0])] for name, each in sums.items()}
        return in_stream_order([scored for scored, _ in parts]), by_client

    def kept(self, fleets: Models) -> Models:
        """Return the best of our models for each device. One that could train none keeps the `fleets`."""
        task, lacking = self.federation.task, {pick for part in self._of_each_piece(trials.unkeepable) for pick in part}
        names = [name for name in self.names if any((client, name) not in lacking for client in self.trainers)]
        usual, others = own_choices(task, names or self.names, self._records.own)
        picks = {}
        for client in sorted(self.trainers):
            if able := [name for name in (others.get(client, usual), usual, *names) if (client, name) not in lacking]:
                picks[client] = client, able[0]
        rivals, lineup = self._fetched(picks.values()), self._debounced({ALONE: Lineup(picks)}, {})[ALONE]
        personal = {client: own for client, pick in picks.items() if (own := rivals[pick].predictor)}
        thresholds = {client: rivals[pick].threshold for client, pick in picks.items() if task.raises_alarms}
        return replace(fleets, personal=personal, thresholds=thresholds, debounce=lineup.debounce)
