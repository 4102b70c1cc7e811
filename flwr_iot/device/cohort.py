"""A worker's side of a round: it gives its devices their turns, screens and scores their updates, and folds them."""

import math
import traceback
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ..algorithms import FedProx
from ..clients import REBALANCERS
from ..clients.in_step import in_step
from ..clients.training import Trained, TrainRequest
from ..errors import LOG, RunFailedError
from ..models.module import Module
from ..models.predictor import Predictor
from ..strategies import Served
from ..strategies.algorithm import ScoreFn, overrides
from ..strategies.changes import Received
from ..strategies.client_state import BEST_ROUND, USED_ROUND, Versions, state_that_counts
from ..strategies.server_half import Call
from ..strategies.updates import ClientId, Weights
from ..tasks.sums import ScoreSums
from .device import Device, Run, Turn
from .encoded import Encoded
from .federation import Federation
from .reception import Collected, Cost, Reception
from .scoring import Models, Scorer

ClientStates = Mapping[int, Versions]


def load_kernels() -> None:
    from ..clients.trainers.fused import compile_kernels

    compile_kernels(
        lambda: LOG.warning("Compiling the trainer for this processor. That happens once, and takes a moment.")
    )


class Counted(NamedTuple):
    """Each client's last round that the server used: by now, and by the time of the model that it would end with."""

    used: Mapping[ClientId, int] = {}
    best: Mapping[ClientId, int] = {}

    def config(self, client: int) -> dict[str, int]:
        return {USED_ROUND: self.used.get(client, 0), BEST_ROUND: self.best.get(client, 0)}


class Share(NamedTuple):
    """One worker's part of a round."""

    clients: list[int]
    counted: Counted = Counted()
    together: int = 0
    """How many of the last of them train at the same time."""


class Cohort:
    """Some devices, with their rows in one matrix. It holds nothing that a restart would lose."""

    def __init__(self, federation: Federation, rows: Encoded, servers: Encoded | None = None) -> None:
        """`servers` are the server's rows, where a method scores each local model on those."""
        local = federation.local
        self.federation, self.rows = federation, rows
        self.trainer = federation.family.trainer(local.trainer, local.device, federation.expected_steps)
        on_a_gpu = self.trainer if local.device != "cpu" else None
        self.scorer = Scorer(federation, rows, on_a_gpu)
        self.ranker = Scorer(federation, servers, on_a_gpu) if servers else None
        self.algorithm = federation.algorithm(self.ranker.rank if self.ranker else None)
        self.score_fn: ScoreFn | None = self.algorithm.score_fn
        if self.ranker and federation.schedule.score_clients:
            self.score_fn = self.score_fn or self.ranker.rank
        liars = federation.faults.afflicted["flip_labels"] & rows.clients.keys()
        self._targets = rows.targets.copy() if liars else rows.targets
        for client in liars:
            self._targets[rows.trained[client]] = federation.task.flipped(rows.targets[rows.trained[client]])
        self._devices: dict[int, Device] = {}

    def warm_up(self) -> None:
        """Load the libraries now, so that round 1 is timed like any other."""
        if not isinstance(self.federation.family, Module):
            load_kernels()
        if (method := REBALANCERS[self.federation.local.rebalance]) and method.make:
            method.make()

    def device(self, client: int) -> Device:
        if client not in self._devices:
            self._devices[client] = Device(
                self.federation, self.algorithm, self.trainer, self.rows, self._targets, client
            )
        return self._devices[client]

    def fit(self, call: Call, share: Share, states: ClientStates) -> tuple[Collected, ClientStates]:
        reception = Reception(call, self.algorithm, self.federation.faults, self.score_fn)
        if hasattr(self.trainer, "train_stack") and self._stacks(reception):
            self._fit_stacked(reception, share.clients)
            return reception.collected, states
        states, broadcast = dict(states), call.payload.nbytes
        steps = [partial(self._turn, call, share.counted, client, states.get(client, {})) for client in share.clients]
        for client, turn in zip(share.clients, in_step(self.trainer, steps, share.together), strict=True):
            sent = call.own_payloads[client].nbytes if call.own_payloads else broadcast
            if isinstance(turn, str):
                reception.take(client, turn, Cost(0, 0, sent, 0))
                continue
            reception.take(client, turn.update, Cost(turn.steps, turn.rebalancing, sent, turn.update.nbytes))
            if turn.versions:
                states[client] = turn.versions
        return reception.collected, states

    def fit_stateless(self, call: Call, share: Share) -> Collected:
        return self.fit(call, share, {})[0]

    def _turn(self, call: Call, counted: Counted, client: int, versions: Versions, run: Run) -> Turn | str:
        try:
            config = {"server-round": call.number, **counted.config(client)}
            return self.device(client).take_turn(call.payload_for(client), config, versions, run)
        except Exception:  # the user's code
            return f"it reported an error: {traceback.format_exc()}"

    def _stacks(self, reception: Reception) -> bool:
        steps = "client_step", "broadcast", "client_payload", "blank", "receive"
        # FedProx only asks for a pull, and sends what was trained as it is.
        plain = not any(overrides(self.algorithm, step, besides=FedProx) for step in steps)
        return plain and reception.layout.floats == len(reception.layout.origin)

    def _fit_stacked(self, reception: Reception, clients: list[int]) -> None:
        """Where clients just train, their models need not leave the GPU to be measured, scored and added up."""
        trainer: Any = self.trainer
        call, ranker, sent = reception.call, self.ranker, reception.call.payload.nbytes
        requests: list[TrainRequest] = []

        def put_off(request: TrainRequest) -> Trained:
            requests.append(request)
            return Trained(request.weights)

        for top in range(0, len(clients), trainer.at_once):
            requests.clear()
            turns = {
                client: self.device(client).take_turn(call.payload, {"server-round": call.number}, {}, put_off)
                for client in clients[top : top + trainer.at_once]
            }
            stack = trainer.train_stack(requests)
            ranks = ranker is not None and self.score_fn == ranker.rank
            outputs = stack.outputs(ranker.rows.x, ranker.validation[0]) if ranker and ranks else None
            for place, ((client, turn), length) in enumerate(zip(turns.items(), stack.lengths(), strict=True)):
                update = Received(
                    client, turn.update.rows, reception.layout, batch=(stack, place), sent_length=float(length)
                )
                if ranker and outputs is not None and not math.isnan((rank := ranker.rank_of(outputs[place]))[0]):
                    update.score = rank
                reception.take(client, update, Cost(turn.steps, turn.rebalancing, sent, sent))

    def evaluate(self, models: Models) -> ScoreSums | None:
        return self.scorer.sums(models, blurred=True)

    def evaluate_own(self, models: Models, published: Weights, share: Share, states: ClientStates) -> ScoreSums | None:
        """Score each device with the model that it would use after this round."""
        personal = self._own_models(Served(models.shared.weights, published), share, states, final=False)
        return self.evaluate(replace(models, personal=personal))

    def personalise(
        self, weights: Weights, published: Weights, share: Share, states: ClientStates
    ) -> dict[int, Predictor]:
        """Each device starts from its state as it was when the final model was made."""
        return self._own_models(Served(weights, published), share, states, final=True)

    def _own_models(self, served: Served, share: Share, states: ClientStates, final: bool) -> dict[int, Predictor]:
        rounds = share.counted.best if final else share.counted.used

        def step(client: int, run: Run) -> Predictor | None:
            state = state_that_counts(states.get(client, {}), {USED_ROUND: rounds.get(client, 0)})
            try:
                return self.device(client).personalise(served, state, final, run)
            except Exception:  # the user's code
                raise RunFailedError(f"Client {client} could not make its model: {traceback.format_exc()}") from None

        models = in_step(self.trainer, [partial(step, client) for client in share.clients])
        return {client: model for client, model in zip(share.clients, models, strict=True) if model is not None}
