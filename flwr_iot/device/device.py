"""The `NumPyClient` of every run: simulated on any engine, or deployed."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from flwr.common import Scalar
from numpy.typing import NDArray

from ..algorithms.finetune import SECOND, STRETCHES, own_network
from ..clients import RebalancingClient
from ..clients.local_round import LocalRound
from ..clients.training import Arrays, Trained, Trainer, TrainRequest
from ..models.module import Module
from ..models.predictor import Predictor
from ..seeds import generator, seed_globals
from ..strategies import Algorithm, Payload, Served, Update
from ..strategies.client_state import Versions, state_that_counts, with_state
from ..strategies.updates import Weights
from .encoded import Encoded
from .federation import Federation
from .own_detector import better_detector

STEPS, REBALANCING, NAMES = "steps", "rebalancing", "arrays"
"""Among a turn's metrics. Flower's parameters are a plain list, so their `NAMES` travel beside them, one a line."""
_AFTER_THE_ROUNDS = 0  # seeds what a device does once the rounds, which count from 1, are over

Run = Callable[[TrainRequest], Trained]


class Turn(NamedTuple):
    update: Update
    versions: Versions
    steps: int
    rebalancing: int


class Device(RebalancingClient):
    """Its `fit` takes the algorithm's client step. Its state is handed in and out, so a restart loses nothing."""

    def __init__(
        self,
        federation: Federation,
        algorithm: Algorithm,
        trainer: Trainer,
        rows: Encoded,
        targets: NDArray[np.float32],
        number: int,
    ) -> None:
        local, validation = federation.local, rows.clients[number].validation
        super().__init__(
            trainer, rows.x, targets, sampler=local.rebalance, training=local.training, seed=federation.seed,
            client_id=number, raw=rows.raw, rows=rows.trained[number],
            validation=validation if federation.task.can_choose_on(rows.y[validation]) else None,
        )  # fmt: skip
        self.federation, self.algorithm, self.encoded = federation, algorithm, rows
        self._versions: Versions = {}
        self._run: Run | None = None

    def _seed_users_code(self, number: int) -> None:
        if self.federation.method.source is not None:
            seed_globals(self.seed, "train", number, self.client_id)

    def take_turn(
        self, payload: Payload, config: Mapping[str, Any], versions: Versions, run: Run | None = None
    ) -> Turn:
        """Call `fit` with named arrays. `run` trains in place of the trainer, so that devices can train together."""
        self._versions, self._run, self.names, sent = versions, run, list(payload.weights), payload.arrays
        arrays, rows, metrics = self.fit(list(sent.values()), {**config, NAMES: "\n".join(sent)})
        names, steps, rebalancing = (metrics.pop(key) for key in (NAMES, STEPS, REBALANCING))
        update = Update.of(dict(zip(str(names).splitlines(), arrays, strict=True)), rows, metrics)
        versions, self._versions, self._run = self._versions, {}, None
        return Turn(update, versions, int(steps), int(rebalancing))

    def local_step(self, parameters: Arrays, config: dict[str, Scalar], local: LocalRound) -> tuple[Arrays, Any, Any]:
        self._seed_users_code(local.number)
        local.run = self._run or local.run
        payload = Payload.of(dict(zip(str(config[NAMES]).splitlines(), parameters, strict=True)))
        update, state = self.algorithm.client_step(payload, state_that_counts(self._versions, config), local)
        if not isinstance(update, Update):
            raise TypeError(f"client_step returned {type(update).__name__}, not an Update and a state.")
        self._versions, arrays = with_state(self._versions, state, config), update.arrays
        return list(arrays.values()), update.rows, {**update.metrics, NAMES: "\n".join(arrays)}

    def own_network(self, run: Run | None = None) -> Weights | None:
        """Return a network of this device's rows alone, unless its training diverged."""
        federation, fitted = self.federation, self.encoded.fitted_alone
        has_true_labels = self.client_id not in federation.faults.afflicted["flip_labels"]
        if (key := ("network", self.client_id, self.seed, federation.local, has_true_labels)) not in fitted:
            like = federation.family.initial_weights(generator(self.seed, "weights"))
            self.names, local = list(like), self.for_round(_AFTER_THE_ROUNDS)
            local.run = run or local.run
            trained = own_network(local, like)
            fitted[key] = None if trained is like else trained
        network: Weights | None = fitted[key]
        return network

    def personalise(self, weights: Served, state: Weights, final: bool, run: Run | None = None) -> Predictor | None:
        """Return the model that this device makes of the `final` one, or of a round's, unless it keeps that."""
        family, chooses = self.federation.family, final and self.federation.method.personal == "auto"
        if chooses and len(self.validation) >= STRETCHES and not isinstance(family, Module):
            state = state | {SECOND + name: array for name, array in (self.own_network(run) or {}).items()}
        self._seed_users_code(_AFTER_THE_ROUNDS)
        self.names, local = list(weights), self.for_round(_AFTER_THE_ROUNDS)
        local.run = run or local.run
        own = (self.algorithm.client_model if final else self.algorithm.current_model)(weights, state, local)
        model = None if own is None else Predictor.personal(family, own, weights)
        if not chooses:
            return model
        so_far = model or Predictor.personal(family, weights, weights)
        return better_detector(self.federation, self.encoded, self.client_id, so_far) or model
