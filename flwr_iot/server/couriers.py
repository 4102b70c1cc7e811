"""The two ways in which a round reaches its devices. Both run the same code on them, and give the same bytes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from numpy.typing import NDArray

from ..algorithms.catalogue import client_half
from ..algorithms.flowers import FlowerStrategy
from ..device.client_app import simulated_app
from ..device.cohort import Cohort, Counted, Share
from ..device.device import REBALANCING, STEPS
from ..device.encoded import Encoded
from ..device.federation import Federation
from ..device.reception import Collected, Cost, Reception, merged_elsewhere
from ..device.scoring import Models, Scorer
from ..engines import Nodes, open_grid
from ..engines.grid import VirtualGrid
from ..engines.host import States
from ..engines.pool import FEW_WORKERS, Future
from ..engines.private import flower_session
from ..engines.sharing import LAST_TOGETHER, ends_sooner_together
from ..errors import RunFailedError
from ..models.predictor import Predictor
from ..seeds import seed_globals
from ..settings.resolved import Running
from ..strategies import Algorithm, Update
from ..strategies.algorithm import innermost, overrides
from ..strategies.records import keep_versions, to_record, to_update, to_weights, versions_in
from ..strategies.server_half import Call
from ..strategies.updates import BadReplyError, Weights
from ..tasks.sums import ScoreSums
from .fleet import Fleet
from .placement import placed_for_training
from .state import ServerState


class Devices(Protocol):
    """What the server asks of its devices once the plan is made, whether they are simulated or real."""

    def fit(self, call: Call, invited: list[int], counted: Counted) -> tuple[Collected, set[int]]:
        """Return what the clients came to, and those that dropped out."""

    def evaluate(self, model: Predictor) -> ScoreSums | None:
        """Return the sums on their validation rows."""

    def evaluate_own(self, model: Predictor, published: Weights, counted: Counted) -> ScoreSums | None:
        """The same, each with its own model of the moment."""

    def personalise(
        self, model: Predictor, counted: Counted, scored: bool
    ) -> tuple[dict[int, Predictor], ScoreSums | None]:
        """Return the models that a simulation's devices made for themselves, and if `scored` the sums with those."""

    def alarm_counts(self, models: Models) -> list[NDArray[np.int64]]: ...

    def strategys_evaluation(self, number: int, weights: Weights) -> dict[str, float]:
        """Only a user's own Flower strategy asks for one."""

    def states(self) -> States: ...

    def restore(self, states: States) -> None: ...


class Receiver(Protocol):
    """The server, as far as it takes updates in."""

    federation: Federation
    algorithm: Algorithm
    scorer: Scorer | None
    state: ServerState


def reception_at(server: Receiver, call: Call) -> Reception:
    scores_all = server.scorer.rank if server.scorer and server.federation.schedule.score_clients else None
    return Reception(call, server.algorithm, server.federation.faults, server.algorithm.score_fn or scores_all)


def _silent(who: str, timeout: float, number: int) -> RunFailedError:
    return RunFailedError(
        f"{who} gave no reply within {timeout:g} s in round {number}. If it needs longer, raise --client-timeout."
    )


def _alarm_counts(rows: Encoded, federation: Federation, models: Models) -> list[NDArray[np.int64]]:
    return Scorer(federation, rows).alarm_counts(models)


def alarm_counts(fleet: Fleet, federation: Federation, models: Models) -> list[NDArray[np.int64]]:
    return [each for part in fleet.on_streams(_alarm_counts, federation, models=models) for each in part]


class Cohorts:
    """Each worker trains its own devices and returns one partial sum. Their state stays out of the server's way."""

    def __init__(self, server: Receiver, fleet: Fleet, timeout: float | None = None) -> None:
        self.server, self.fleet, self.pool, self.timeout = server, fleet, fleet.pool, timeout
        federation, active = server.federation, set(server.federation.active)
        self.for_workers = replace(federation, method=client_half(federation.method, server.algorithm))
        scores = server.scorer and (server.algorithm.score_fn or federation.schedule.score_clients)
        self.servers = server.scorer.rows if server.scorer and scores else None
        sent = self.servers and self.pool.put(self.servers)
        self.cohorts = [self.pool.resident(Cohort, self.for_workers, pack, sent) for pack in fleet.packs]
        self.shares = [[client for client in share if client in active] for share in fleet.shares]
        self.loads = {client: fleet.sizes[client].load for client in active}
        self.kept: list[Any] = [{} for _ in self.shares]
        """Each worker's devices' states, or where they lie. A worker that dies leaves them behind."""
        self.has_states = overrides(server.algorithm, "client_step")

    def warm_up(self) -> None:
        self.pool.results([self.pool.call(worker, Cohort.warm_up, own) for worker, own in enumerate(self.cohorts)])

    def close(self) -> None:
        for cohort in self.cohorts:
            self.pool.forget(cohort)

    def fit(self, call: Call, invited: list[int], counted: Counted) -> tuple[Collected, set[int]]:
        pool, federation, shares = self.pool, self.server.federation, self.shares
        dropped = federation.faults.dropped(call.number, invited)
        if len(invited) < len(self.loads) or dropped:
            present = set(invited) - dropped
            shares = [[client for client in share if client in present] for share in shares]
        # A user's code may draw from the global generators, in an order that threads would change.
        threads = pool.has_every_core and federation.method.source is None and federation.local.trainer == "fused"
        together = LAST_TOGETHER if threads and ends_sooner_together(shares, self.loads) else 0
        sent, sums = None if call.own_payloads else pool.to_all(call), list[Future]()
        for machine in pool.machines:
            busy = [worker for worker in machine if worker < len(shares) and shares[worker]]
            calls = {worker: call.only_for(shares[worker]) if sent is None else sent for worker in busy}
            partials = [self._start(worker, calls[worker], Share(shares[worker], counted, together)) for worker in busy]
            one_for_the_machine = len(partials) > (1 if len(pool.machines) > 1 else FEW_WORKERS)
            sums += [pool.call(machine[0], merged_elsewhere, *partials)] if one_for_the_machine else partials
        reception = reception_at(self.server, call)
        try:
            return reception.complete(*pool.results(sums, self.timeout)), dropped
        except TimeoutError:
            raise _silent("A worker", self.timeout or 0, call.number) from None

    def _start(self, worker: int, call: Any, share: Share) -> Future:
        if not self.has_states:
            return self.pool.call(worker, Cohort.fit_stateless, self.cohorts[worker], call, share)
        both = self.pool.call_for_two(worker, Cohort.fit, self.cohorts[worker], call, share, self.kept[worker])
        partial, self.kept[worker] = both
        return partial

    def _sums(self, models: list[Any]) -> ScoreSums | None:
        calls = [
            self.pool.call(worker, Cohort.evaluate, own, models[worker]) for worker, own in enumerate(self.cohorts)
        ]
        return ScoreSums.joined(self.pool.results(calls))

    def evaluate(self, model: Predictor) -> ScoreSums | None:
        return self._sums([self.pool.to_all(Models(model))] * len(self.cohorts))

    def _with_states(self, step: Callable[..., Any], counted: Counted, *given: Any) -> list[Any]:
        sent = list(map(self.pool.to_all, given))
        calls = [
            self.pool.call(worker, step, own, *sent, Share(self.shares[worker], counted), self.kept[worker])
            for worker, own in enumerate(self.cohorts)
        ]
        return self.pool.results(calls)

    def evaluate_own(self, model: Predictor, published: Weights, counted: Counted) -> ScoreSums | None:
        return ScoreSums.joined(self._with_states(Cohort.evaluate_own, counted, Models(model), published))

    def personalise(
        self, model: Predictor, counted: Counted, scored: bool
    ) -> tuple[dict[int, Predictor], ScoreSums | None]:
        parts = self._with_states(Cohort.personalise, counted, model.weights, self.server.state.published)
        personal = dict(sorted((item for part in parts for item in part.items()), key=lambda item: item[0]))
        return personal, self._sums([Models(model, personal=part) for part in parts]) if scored else None

    def alarm_counts(self, models: Models) -> list[NDArray[np.int64]]:
        return alarm_counts(self.fleet, self.for_workers, models)

    def strategys_evaluation(self, number: int, weights: Weights) -> dict[str, float]:
        return {}

    def states(self) -> States:
        held = (each if isinstance(each, dict) else each.result() for each in self.kept)
        states = {client: versions for each in held for client, versions in each.items()}
        return {client: keep_versions(RecordDict(), states[client]) for client in sorted(states)}

    def restore(self, states: States) -> None:
        self.kept = [{c: versions_in(states[c]) for c in share if c in states} for share in self.shares]


def _array_bytes(message: Message) -> int:
    records = message.content.array_records.values() if message.has_content() else ()
    try:
        return sum(array.nbytes for record in records for array in to_weights(record).values())
    except (ValueError, TypeError, EOFError):
        return sum(record.count_bytes() for record in records)


class Messages:
    """Each device gets a Flower message of its own, and the server folds the replies as they come."""

    def __init__(self, server: Receiver, grid: VirtualGrid, timeout: float) -> None:
        self.server, self.grid, self.timeout = server, grid, timeout
        base = innermost(server.algorithm)
        self.strategy = base if isinstance(base, FlowerStrategy) else None

    def states(self) -> States:
        return self.grid.transport.states()

    def restore(self, states: States) -> None:
        self.grid.transport.restore(states)

    def _replies(self, number: int, messages: list[Message], dropped: set[int]) -> Iterator[tuple[Message, Message]]:
        present = [message for message in messages if message.metadata.dst_node_id not in dropped]
        for message in present:
            message.metadata.group_id = str(number)
        for message, reply in self.grid.stream(sorted(present, key=lambda m: m.metadata.dst_node_id), self.timeout):
            if reply is None:
                raise _silent(f"Client {message.metadata.dst_node_id}", self.timeout, number)
            yield message, reply

    def _own_messages(self, strategy: FlowerStrategy, action: str, number: int, weights: Weights) -> list[Message]:
        seed_globals(self.server.federation.seed, f"configure {action}", number)
        return strategy.messages(action, number, weights, self.grid)

    def _dropped(self, number: int, messages: list[Message]) -> set[int]:
        return self.server.federation.faults.dropped(number, [each.metadata.dst_node_id for each in messages])

    def fit(self, call: Call, invited: list[int], counted: Counted) -> tuple[Collected, set[int]]:
        if self.strategy:
            messages = self._own_messages(self.strategy, "train", call.number, call.weights)
        else:
            config = ConfigRecord({"server-round": call.number})
            content = RecordDict({"arrays": to_record(call.payload.arrays), "config": config})
            own = {
                client: RecordDict({"arrays": to_record(payload.arrays), "config": config})
                for client, payload in call.own_payloads.items()
            }
            messages = [Message(own.get(client, content), client, "train") for client in invited]
        for message in messages if overrides(self.server.algorithm, "client_step") else ():
            told: Any = counted.config(message.metadata.dst_node_id)
            message.content = RecordDict({**message.content, "counted": ConfigRecord(told)})
        dropped, reception = self._dropped(call.number, messages), reception_at(self.server, call)
        for message, reply in self._replies(call.number, messages, dropped):
            update: Update | str
            try:
                update = to_update(reply)
                metrics: Any = update.metrics  # a copy of the reply's
                work = int(metrics.pop(STEPS, 0)), int(metrics.pop(REBALANCING, 0))
            except BadReplyError as error:
                update, work = str(error), (0, 0)
            cost = Cost(*work, _array_bytes(message), _array_bytes(reply))
            reception.take(message.metadata.dst_node_id, update, cost, reply if self.strategy else None)
        return reception.complete(), dropped

    def strategys_evaluation(self, number: int, weights: Weights) -> dict[str, float]:
        if not self.strategy or not (messages := self._own_messages(self.strategy, "evaluate", number, weights)):
            return {}
        replies = self._replies(number, messages, self._dropped(number, messages))
        return self.strategy.evaluated(number, [reply for _, reply in replies])


class _SimulatedMessages(Messages):
    """Only the training goes by message. Mods and Flower's strategies know of no other step."""

    def __init__(self, cohorts: Cohorts, grid: VirtualGrid, timeout: float) -> None:
        super().__init__(cohorts.server, grid, timeout)
        self.cohorts, self.evaluate, self.alarm_counts = cohorts, cohorts.evaluate, cohorts.alarm_counts

    def evaluate_own(self, model: Predictor, published: Weights, counted: Counted) -> ScoreSums | None:
        self.cohorts.restore(self.states())
        return self.cohorts.evaluate_own(model, published, counted)

    def personalise(
        self, model: Predictor, counted: Counted, scored: bool
    ) -> tuple[dict[int, Predictor], ScoreSums | None]:
        self.cohorts.restore(self.states())
        return self.cohorts.personalise(model, counted, scored)


@contextmanager
def simulated_devices(server: Receiver, fleet: Fleet, running: Running) -> Iterator[Devices]:
    """Mods, a user's Flower strategy and Flower's engine need a message for each device."""
    fleet = placed_for_training(server.federation, server.algorithm, fleet)
    federation, cohorts = server.federation, Cohorts(server, fleet, running.client_timeout)
    by_message = federation.local.mods or isinstance(innermost(server.algorithm), FlowerStrategy)
    with flower_session(quiet=True), ExitStack() as stack:
        stack.callback(cohorts.close)
        if not by_message and running.engine != "flower":
            cohorts.warm_up()
            yield cohorts
            return
        shared: list[Any] = cohorts.cohorts
        if running.engine == "flower":
            rows = fleet.in_one_piece()
            shared = [partial(Cohort, cohorts.for_workers, rows, cohorts.servers)]
        nodes, gpu = Nodes(simulated_app, federation.active, federation.clients), running.device != "cpu"
        grid = stack.enter_context(
            open_grid(running.engine, fleet.pool, nodes, cohorts.shares, shared, running.workers, gpu)
        )
        messages: Any = _SimulatedMessages(cohorts, grid, running.client_timeout)
        yield messages
