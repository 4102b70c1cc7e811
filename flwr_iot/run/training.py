"""Trains a federation on an engine, from its first round to each client's own model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..algorithms.catalogue import client_half
from ..algorithms.flowers import FlowerStrategy
from ..datasets.streams import Indices
from ..engines import Nodes, open_grid
from ..engines.pool import LocalPool, Pool
from ..engines.private import flower_session
from ..models.predictor import Predictor
from ..settings.resolved import Running
from ..strategies.algorithm import innermost, overrides
from ..strategies.updates import Weights
from .client_app import simulated_app
from .cohort import Cohort
from .couriers import CohortCourier, Courier, MessageCourier
from .server import Server


@dataclass(frozen=True)
class Fitted:
    weights: Weights
    personal: dict[int, Predictor]
    threshold: float

    def scores(self, here: Cohort, rows: Indices, owners: NDArray[Any]) -> NDArray[Any]:
        """Score each row with the model of the client that owns it."""
        has_own = np.isin(owners, list(self.personal))
        scores = here.evaluator.scores(here.evaluator.served(self.weights), rows[~has_own])
        if not has_own.any():
            return scores
        everyone = np.empty((len(rows), *scores.shape[1:]), scores.dtype)
        everyone[~has_own] = scores
        places = np.flatnonzero(has_own)[np.argsort(owners[has_own], kind="stable")]
        for own in np.split(places, np.flatnonzero(np.diff(owners[places])) + 1):
            everyone[own] = here.evaluator.scores(self.personal[int(owners[own[0]])], rows[own])
        return everyone


class Engaged:
    """A federation whose clients are on a pool's workers."""

    def __init__(self, here: Cohort, pool: Pool, running: Running) -> None:
        self.here, self.pool, self.running = here, pool, running
        federation = here.federation
        self.for_workers = replace(federation, method=client_half(federation.method, here.algorithm))
        alike = isinstance(pool, LocalPool) and self.for_workers.method is federation.method
        self.resident = here if alike else pool.resident(Cohort, self.for_workers)
        self.cohorts = CohortCourier(here, pool, self.resident, running.client_timeout)

    @contextmanager
    def courier(self) -> Iterator[Courier]:
        """Mods, a user's Flower strategy and Flower's engine need a message for each client."""
        federation, running = self.here.federation, self.running
        by_message = federation.local.mods or isinstance(innermost(self.here.algorithm), FlowerStrategy)
        with flower_session(quiet=True), ExitStack() as stack:
            if not by_message and running.engine != "flower":
                workers = [worker for machine in self.pool.machines for worker in machine]
                for started in [self.pool.call(worker, Cohort.warm_up, self.resident) for worker in workers]:
                    started.result()
                yield self.cohorts
                return
            nodes = Nodes(simulated_app, federation.loads(), len(federation.clients))
            elsewhere, gpu = partial(Cohort, self.for_workers), running.device != "cpu"
            grid = stack.enter_context(
                open_grid(running.engine, self.pool, nodes, elsewhere, self.resident, running.workers, gpu)
            )
            yield MessageCourier(self.here, grid, running.client_timeout)

    def fitted(self, weights: Weights, threshold: float, courier: Courier) -> Fitted:
        """Let each client make its own model of the final one."""
        if not overrides(self.here.algorithm, "client_model"):
            return Fitted(weights, {}, threshold)
        if courier is not self.cohorts:
            self.cohorts.restore(courier.states())
        fitted, federation = Fitted(weights, self.cohorts.personal_models(weights), threshold), self.here.federation
        # Personal models are outside a privacy budget, so nothing that is shared may follow from them.
        if not fitted.personal or not federation.task.raises_alarms or federation.method.privacy.dp_clip:
            return fitted
        rows = np.concatenate([client.validation for client in federation.clients])
        owners = np.repeat(np.arange(len(federation.clients)), [len(each.validation) for each in federation.clients])
        scores = fitted.scores(self.here, rows, owners)
        return replace(fitted, threshold=federation.task.threshold(federation.y[rows], scores))


def fit_here(here: Cohort) -> Fitted:
    """Do a whole run in this process."""
    server, engaged = Server(here), Engaged(here, LocalPool(), Running())
    with engaged.courier() as courier:
        server.run(courier)
        return engaged.fitted(server.state.final, server.state.threshold, courier)
