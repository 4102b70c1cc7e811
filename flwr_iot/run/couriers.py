"""The two ways in which a round reaches its clients. Both run the same code on them, and give the same bytes."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict

from ..algorithms.flowers import FlowerStrategy
from ..engines.grid import VirtualGrid
from ..engines.host import States
from ..engines.pool import FEW_WORKERS, Future, LocalPool, Pool
from ..engines.sharing import LAST_TOGETHER, balance, ends_sooner_together
from ..errors import RunFailedError
from ..models.predictor import Predictor
from ..seeds import seed_globals
from ..strategies import Update
from ..strategies.algorithm import innermost, overrides
from ..strategies.records import STATE_KEY, client_state, to_record, to_update, to_weights
from ..strategies.updates import BadReplyError, Weights
from .client_app import REBALANCING, STEPS
from .cohort import Cohort, Share
from .evaluator import Evaluation, Validated
from .reception import Call, Collected, Cost, merged_elsewhere

_PRODUCTS_WORTH_A_CALL = 20_000_000  # rows times weights
_VALIDATED_ROW = 0.4  # of a trained row's cost
_SLIGHT = 0.02  # of a worker's round


class Courier(Protocol):
    def collect(self, call: Call, invited: list[int]) -> tuple[Collected, set[int]]:
        """Return what the clients came to, and those that dropped out."""

    def evaluate(self, weights: Weights) -> Evaluation: ...

    def validates_on_the_way(self, weights: Weights) -> bool:
        """Tell whether a call may hold this model `to_validate`. Such a round must be one that can be thrown away."""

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
        self.validating = _VALIDATED_ROW * len(here.evaluator.rows)
        scoring = self.validating if here.score_fn else 0
        self.loads = {client: load + scoring for client, load in here.federation.loads().items()}
        self.shares = balance(self.loads, pool.workers)
        self.kept: list[Any] = [{} for _ in self.shares]
        """Each worker's clients' states, or where they lie. A worker that dies leaves them behind."""
        self.has_states, self.built_in = overrides(here.algorithm, "client_step"), here.federation.method.source is None
        self.parts = self._validation_parts()

    def _validation_parts(self) -> dict[int, range]:
        """Give the global test set to the least loaded workers, and to as few as it would hardly hold up."""
        totals = [sum(self.loads[client] for client in share) for share in self.shares]
        workers = np.argsort(totals, kind="stable")[: 1 + int(self.validating / (_SLIGHT * max(totals)))].tolist()
        return {
            worker: part for worker, part in zip(workers, self.here.evaluator.parts(len(workers)), strict=True) if part
        }

    def collect(self, call: Call, invited: list[int]) -> tuple[Collected, set[int]]:
        pool, shares, dropped = self.pool, self.shares, self.here.federation.faults.dropped(call.number, invited)
        if len(invited) < len(self.loads) or dropped:
            present = set(invited) - dropped
            shares = [[client for client in share if client in present] for share in shares]
        # A user's code may draw from the global generators, in an order that threads would change.
        threads = pool.has_every_core and self.built_in and self.here.federation.local.trainer == "fused"
        together = LAST_TOGETHER if threads and ends_sooner_together(shares, self.loads) else 0
        parts = self.parts if call.to_validate else {}
        sent, sums = pool.to_all(call), list[Future]()
        for machine in pool.machines:
            busy = [worker for worker in machine if shares[worker] or worker in parts]
            partials = [
                self._start(worker, sent, Share(shares[worker], together, parts.get(worker))) for worker in busy
            ]
            one_for_the_machine = len(partials) > (1 if len(pool.machines) > 1 else FEW_WORKERS)
            sums += [pool.call(machine[0], merged_elsewhere, *partials)] if one_for_the_machine else partials
        reception = self.here.reception(call)
        try:
            return reception.complete(*pool.results(sums, self.timeout)), dropped
        except TimeoutError:
            raise _silent("A worker", self.timeout or 0, call.number) from None

    def _start(self, worker: int, call: Any, share: Share) -> Future:
        if not self.has_states:
            return self.pool.call(worker, Cohort.train_stateless, self.resident, call, share)
        both = self.pool.call_for_two(worker, Cohort.train, self.resident, call, share, self.kept[worker])
        partial, self.kept[worker] = both
        return partial

    def _worth_sending(self, weights: Weights) -> bool:
        work = len(self.here.evaluator.rows) * sum(array.size for array in weights.values())
        heavy = work >= _PRODUCTS_WORTH_A_CALL or self.here.federation.local.device != "cpu"
        return heavy and not isinstance(self.pool, LocalPool)

    def validates_on_the_way(self, weights: Weights) -> bool:
        return self._worth_sending(weights) and not self.has_states and self.built_in

    def evaluate(self, weights: Weights) -> Evaluation:
        if not self._worth_sending(weights):
            return self.here.evaluator.evaluate_model(weights)
        sent = self.pool.to_all(weights)
        asked = [
            self.pool.call(worker, Cohort.validate, self.resident, sent, part) for worker, part in self.parts.items()
        ]
        validated = Validated()
        for part in self.pool.results(asked):
            validated.merge(part)
        return self.here.evaluator.conclude(validated)

    def evaluate_on_clients(self, number: int, weights: Weights) -> dict[str, float]:
        return {}

    def states(self) -> States:
        held = (each if isinstance(each, dict) else each.result() for each in self.kept)
        states = {client: state for each in held for client, state in each.items()}
        return {client: RecordDict({STATE_KEY: to_record(states[client])}) for client in sorted(states)}

    def restore(self, states: States) -> None:
        self.kept = [{c: client_state(states[c]) for c in share if c in states} for share in self.shares]

    def personal_models(self, weights: Weights) -> dict[int, Predictor]:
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

    def evaluate(self, weights: Weights) -> Evaluation:
        return self.here.evaluator.evaluate_model(weights)

    def validates_on_the_way(self, weights: Weights) -> bool:
        return False

    def evaluate_on_clients(self, number: int, weights: Weights) -> dict[str, float]:
        """Only a user's own strategy asks for this."""
        if not self.strategy or not (messages := self._own_messages(self.strategy, "evaluate", number, weights)):
            return {}
        dropped = self.here.federation.faults.dropped(number, [each.metadata.dst_node_id for each in messages])
        return self.strategy.evaluated(number, [reply for _, reply in self._replies(number, messages, dropped)])
