"""The two ways in which a round reaches its clients. Both run the same code on them, and give the same bytes."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from numpy.typing import NDArray

from ..algorithms.flowers import FlowerStrategy
from ..engines.grid import VirtualGrid
from ..engines.host import States
from ..engines.pool import FEW_WORKERS, Future, Pool, balance
from ..errors import RunFailedError
from ..seeds import seed_globals
from ..strategies import Update
from ..strategies.algorithm import innermost, overrides
from ..strategies.records import STATE_KEY, client_state, to_record, to_update, to_weights
from ..strategies.updates import BadReplyError, Weights
from .client_app import REBALANCING, STEPS
from .cohort import Cohort
from .reception import Call, Collected, Cost, merged

_PRODUCTS_WORTH_A_CALL, _PRODUCTS_WORTH_SHARING = 20_000_000, 300_000_000  # rows times weights
_FEW_CLIENTS_EACH, _FEW_ROUNDS = 32, 5


class Courier(Protocol):
    def collect(self, call: Call, invited: list[int]) -> tuple[Collected, set[int]]:
        """Return what the clients came to, and those that dropped out."""

    def validation_outputs(self, weights: Weights) -> NDArray[np.float32]: ...

    def evaluate_on_clients(self, number: int, weights: Weights) -> dict[str, float]: ...

    def states(self) -> States: ...

    def restore(self, states: States) -> None: ...


def _silent(who: str, timeout: float, number: int) -> RunFailedError:
    return RunFailedError(
        f"{who} gave no reply within {timeout:g} s in round {number}. If it needs longer, raise --client-timeout."
    )


class CohortCourier:
    """Each worker trains its own clients and returns one partial sum. Their state stays out of the server's way."""

    def __init__(self, here: Cohort, pool: Pool, resident: Any, timeout: float | None) -> None:
        self.here, self.pool, self.resident, self.timeout = here, pool, resident, timeout
        self.shares = [sorted(share) for share in balance(here.federation.loads(), pool.workers)]
        self.kept: list[Any] = [{} for _ in self.shares]
        """Each worker's clients' states, or where they lie. A worker that dies leaves them behind."""
        self.seconds: dict[int, float] = {}
        self.has_states = overrides(here.algorithm, "client_step")

    def collect(self, call: Call, invited: list[int]) -> tuple[Collected, set[int]]:
        pool, dropped = self.pool, self.here.federation.faults.dropped(call.number, invited)
        everyone, present = len(invited) == len(self.here.federation.active) and not dropped, set(invited) - dropped
        sent, sums = pool.to_all(call), list[Future]()
        for machine in pool.machines:
            partials = []
            for worker in machine:
                if clients := self.shares[worker] if everyone else [c for c in self.shares[worker] if c in present]:
                    partials.append(self._start(worker, sent, clients))
            one_for_the_machine = len(partials) > (1 if len(pool.machines) > 1 else FEW_WORKERS)
            sums += [pool.call(machine[0], merged, *partials)] if one_for_the_machine else partials
        reception = self.here.reception(call)
        try:
            collected = reception.complete(*(each.result(self.timeout) for each in sums))
        except TimeoutError:
            raise _silent("A worker", self.timeout or 0, call.number) from None
        if everyone and not self.has_states and 1 < pool.workers < len(invited) <= _FEW_CLIENTS_EACH * pool.workers:
            self._share_by_time(collected.real_seconds, call.number)
        return collected, dropped

    def _share_by_time(self, seconds: dict[int, float], number: int) -> None:
        """Rows foretell a client's time only roughly, and with few clients the errors do not even out."""
        self.seconds = {client: 0.7 * self.seconds.get(client, new) + 0.3 * new for client, new in seconds.items()}
        if seconds and (number < _FEW_ROUNDS or number % _FEW_ROUNDS == 0):
            self.shares = [sorted(share) for share in balance(self.seconds, self.pool.workers)]

    def _start(self, worker: int, call: Any, clients: list[int]) -> Future:
        if not self.has_states:
            return self.pool.call(worker, Cohort.train_stateless, self.resident, call, clients)
        both = self.pool.call_for_two(worker, Cohort.train, self.resident, call, clients, self.kept[worker])
        partial, self.kept[worker] = both
        return partial

    def validation_outputs(self, weights: Weights) -> NDArray[np.float32]:
        evaluator, pool = self.here.evaluator, self.pool
        work = len(evaluator.rows) * sum(array.size for array in weights.values())
        if work < _PRODUCTS_WORTH_A_CALL and self.here.federation.local.device == "cpu":
            return evaluator.outputs(weights)
        workers = min(evaluator.blocks, pool.workers, 1 + work // _PRODUCTS_WORTH_SHARING)
        edges = np.linspace(0, evaluator.blocks, workers + 1).astype(int).tolist()
        sent = pool.to_all(weights) if workers > 1 else weights
        parts = [
            pool.call(worker, Cohort.validation_outputs, self.resident, sent, first, last)
            for worker, (first, last) in enumerate(pairwise(edges))
        ]
        return np.concatenate([part.result() for part in parts])

    def evaluate_on_clients(self, number: int, weights: Weights) -> dict[str, float]:
        return {}

    def states(self) -> States:
        held = (each if isinstance(each, dict) else each.result() for each in self.kept)
        states = {client: state for each in held for client, state in each.items()}
        return {client: RecordDict({STATE_KEY: to_record(states[client])}) for client in sorted(states)}

    def restore(self, states: States) -> None:
        self.kept = [{c: client_state(states[c]) for c in share if c in states} for share in self.shares]

    def personal_models(self, weights: Weights) -> dict[int, Weights]:
        sent = self.pool.put(weights)
        parts = [
            self.pool.call(worker, Cohort.personal_models, self.resident, sent, share, self.kept[worker])
            for worker, share in enumerate(self.shares)
        ]
        return dict(sorted((client, model) for part in parts for client, model in part.result().items()))


def _array_bytes(message: Message) -> int:
    records = message.content.array_records.values() if message.has_content() else ()
    try:
        return sum(array.nbytes for record in records for array in to_weights(record).values())
    except (ValueError, TypeError, EOFError):
        return sum(record.count_bytes() for record in records)


class MessageCourier:
    """Each client gets a Flower message of its own, and the server folds the replies as they come."""

    def __init__(self, here: Cohort, grid: VirtualGrid, timeout: float) -> None:
        self.here, self.grid, self.timeout = here, grid, timeout
        self.states, self.restore = grid.transport.states, grid.transport.restore
        base = innermost(here.algorithm)
        self.strategy = base if isinstance(base, FlowerStrategy) else None

    def _replies(self, number: int, messages: list[Message], dropped: set[int]) -> Iterator[tuple[Message, Message]]:
        present = [message for message in messages if message.metadata.dst_node_id not in dropped]
        for message in present:
            message.metadata.group_id = str(number)
        for message, reply in self.grid.stream(sorted(present, key=lambda m: m.metadata.dst_node_id), self.timeout):
            if reply is None:
                raise _silent(f"Client {message.metadata.dst_node_id}", self.timeout, number)
            yield message, reply

    def _own_messages(self, strategy: FlowerStrategy, action: str, number: int, weights: Weights) -> list[Message]:
        seed_globals(self.here.federation.seed, f"configure {action}", number)
        return strategy.messages(action, number, weights, self.grid)

    def collect(self, call: Call, invited: list[int]) -> tuple[Collected, set[int]]:
        if self.strategy:
            messages = self._own_messages(self.strategy, "train", call.number, call.weights)
        else:
            config = ConfigRecord({"server-round": call.number})
            content = RecordDict({"arrays": to_record(call.payload.arrays), "config": config})
            messages = [Message(content, client, "train") for client in invited]
        dropped = self.here.federation.faults.dropped(call.number, [each.metadata.dst_node_id for each in messages])
        reception = self.here.reception(call)
        for message, reply in self._replies(call.number, messages, dropped):
            update: Update | str
            try:
                update = to_update(reply)
                counted: Any = update.metrics  # a copy of the reply's
                work = int(counted.pop(STEPS, 0)), int(counted.pop(REBALANCING, 0))
            except BadReplyError as error:
                update, work = str(error), (0, 0)
            cost = Cost(*work, _array_bytes(message), _array_bytes(reply))
            reception.take(message.metadata.dst_node_id, update, cost, reply if self.strategy else None)
        return reception.complete(), dropped

    def validation_outputs(self, weights: Weights) -> NDArray[np.float32]:
        return self.here.evaluator.outputs(weights)

    def evaluate_on_clients(self, number: int, weights: Weights) -> dict[str, float]:
        """Only a user's own strategy asks for this."""
        if not self.strategy or not (messages := self._own_messages(self.strategy, "evaluate", number, weights)):
            return {}
        dropped = self.here.federation.faults.dropped(number, [each.metadata.dst_node_id for each in messages])
        return self.strategy.evaluated(number, [reply for _, reply in self._replies(number, messages, dropped)])
