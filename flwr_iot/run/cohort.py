"""A worker's side of a round: it trains its clients, screens and scores their updates, and folds them."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ..clients import REBALANCERS, RebalancingClient
from ..clients.in_step import in_step
from ..clients.local_round import LocalRound
from ..errors import RunFailedError
from ..models.module import Module
from ..models.predictor import Predictor
from ..seeds import seed_globals
from ..strategies import Update
from ..strategies.algorithm import ScoreFn, overrides
from ..strategies.changes import Received
from ..strategies.updates import Weights
from .evaluator import Evaluator, Validated
from .federation import Federation
from .reception import Call, Collected, Cost, Reception

ClientStates = Mapping[int, Weights]

AFTER_THE_ROUNDS = 0
"""The number that seeds what a client does once the rounds, which count from 1, are over."""
_BURST_BYTES, _BURST_CLIENTS = 8 << 20, 32


def _in_bursts(results: Iterator[Any], count: int) -> Iterator[Any]:
    """Training empties the caches, so folding is quicker for several updates in a row."""
    while burst := list(islice(results, count)):
        yield from burst


class Share(NamedTuple):
    """One worker's part of a round."""

    clients: list[int]
    together: int = 0
    """How many of the last of them train at the same time."""
    validation: range | None = None


class Cohort:
    """It can run any client of the federation, and holds nothing that a restart would lose."""

    def __init__(self, federation: Federation) -> None:
        local = federation.local
        self.federation, self.trainer = federation, federation.network.trainer(local.trainer, local.device)
        self.evaluator = Evaluator(federation, self.trainer if local.device != "cpu" else None)
        self.algorithm = federation.algorithm(self.evaluator.rank, self.evaluator.guide)
        self.score_fn: ScoreFn | None = self.algorithm.score_fn
        if federation.schedule.score_clients:
            self.score_fn = self.score_fn or self.evaluator.rank
        self._clients: dict[int, RebalancingClient] = {}

    def warm_up(self) -> None:
        """Load the libraries now, so that round 1 is timed like any other."""
        if not isinstance(self.federation.network, Module):
            from ..clients.trainers.fused import compile_kernels

            compile_kernels()
        if (method := REBALANCERS[self.federation.local.rebalance]) and method.make:
            method.make()

    def client(self, client: int) -> RebalancingClient:
        if client not in self._clients:
            own, data = self.federation, self.federation.clients[client]
            self._clients[client] = RebalancingClient(
                self.trainer, own.x, own.targets, sampler=own.local.rebalance, training=own.local.training,
                seed=own.seed, client_id=client, raw=own.raw, rows=data.train,
                validation=data.validation if own.task.can_choose_on(own.y[data.validation]) else None,
            )  # fmt: skip
        return self._clients[client]

    def reception(self, call: Call) -> Reception:
        return Reception(call, self.algorithm, self.federation.faults, self.score_fn)

    def seed_users_code(self, action: str, number: int, client: int) -> None:
        if self.federation.method.source is not None or self.federation.local.mods:
            seed_globals(self.federation.seed, action, number, client)

    def train(self, call: Call, share: Share, states: ClientStates) -> tuple[Collected, ClientStates]:
        reception, states, sent, clients = self.reception(call), dict(states), call.payload.nbytes, share.clients
        if call.to_validate and share.validation:
            reception.collected.validated = self.evaluator.validate(call.to_validate, share.validation)
        if hasattr(self.trainer, "train_stack") and self._stacks(reception):
            self._train_stacked(reception, clients)
            return reception.collected, states
        steps = [partial(self._step, call, client, states.get(client, {})) for client in clients]
        burst = min(_BURST_CLIENTS, 1 + _BURST_BYTES // (1 + sent))
        results = _in_bursts(in_step(self.trainer, steps, share.together), burst)
        for client, (update, state, local) in zip(clients, results, strict=True):
            if isinstance(update, str):
                reception.take(client, update, Cost(0, 0, sent, 0))
            else:
                reception.take(client, update, Cost(local.steps, local.outcome, sent, update.nbytes))
                if state or client in states:
                    states[client] = state
        return reception.collected, states

    def train_stateless(self, call: Call, share: Share) -> Collected:
        return self.train(call, share, {})[0]

    def _local(self, client: int, number: int, run: Callable[..., Any]) -> LocalRound:
        self.seed_users_code("train", number, client)
        local = self.client(client).for_round(number)
        local.run = run
        return local

    def _step(self, call: Call, client: int, state: Weights, run: Callable[..., Any]) -> tuple[Update | str, Any, Any]:
        try:
            local = self._local(client, call.number, run)
            update, state = self.algorithm.client_step(call.payload, dict(state), local)
            if not isinstance(update, Update):
                raise TypeError(f"client_step returned {type(update).__name__}, not an Update and a state.")
            return update, {key: np.asarray(array) for key, array in state.items()}, local
        except Exception:  # the user's code
            return f"it reported an error: {traceback.format_exc()}", None, None

    def _stacks(self, reception: Reception) -> bool:
        plain = not any(overrides(self.algorithm, step) for step in ("client_step", "broadcast", "blank", "receive"))
        return plain and reception.layout.floats == len(reception.layout.origin)

    def _train_stacked(self, reception: Reception, clients: list[int]) -> None:
        """Where clients just train, their models need not leave the device to be measured, scored and added up."""
        trainer: Any = self.trainer
        call, evaluator = reception.call, self.evaluator
        weights, sent = list(call.weights.values()), call.payload.nbytes
        for top in range(0, len(clients), trainer.at_once):
            rounds = {each: self.client(each).for_round(call.number) for each in clients[top : top + trainer.at_once]}
            stack = trainer.train_stack([local.request(weights) for local in rounds.values()])
            outputs = stack.outputs(self.federation.x, evaluator.rows) if self.score_fn == evaluator.rank else None
            for place, ((client, local), length) in enumerate(zip(rounds.items(), stack.lengths(), strict=True)):
                update = Received(client, local.rows, reception.layout, batch=(stack, place), sent_length=float(length))
                if outputs is not None and np.isfinite(rank := evaluator.evaluate(outputs[place]).rank).all():
                    update.score = rank
                reception.take(client, update, Cost(local.steps, local.outcome, sent, sent))

    def validate(self, weights: Weights, part: range) -> Validated:
        return self.evaluator.validate(weights, part)

    def personal_models(self, weights: Weights, clients: list[int], states: ClientStates) -> dict[int, Predictor]:
        def step(client: int, run: Callable[..., Any]) -> Predictor | None:
            try:
                local = self._local(client, AFTER_THE_ROUNDS, run)
                own = self.algorithm.client_model(weights, dict(states.get(client, {})), local)
                return None if own is None else Predictor.personal(self.federation.network, own, weights)
            except Exception:  # the user's code
                raise RunFailedError(f"Client {client} could not make its model: {traceback.format_exc()}") from None

        models = in_step(self.trainer, [partial(step, client) for client in clients])
        return {client: model for client, model in zip(clients, models, strict=True) if model is not None}
