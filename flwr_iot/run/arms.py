"""Trains one arm of a comparison in this process, and scores it: federated, each device alone, or all rows pooled."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..datasets.fleet import ClientData
from ..datasets.streams import Indices
from ..engines.pool import LocalPool
from ..errors import LOG, RunFailedError
from ..settings.resolved import Running
from .cohort import Cohort
from .federation import Federation
from .training import Engaged, Fitted, fit_here

Scored = dict[str, NDArray[Any]]
"""`scores` and `thresholds` for some `places` among the rows that were asked for."""

_BORROWED_ROWS = 500


@dataclass(frozen=True)
class Questions:
    """The rows that each arm scores, and the clients whose own they are."""

    rows: Indices
    owners: NDArray[np.intp]
    clients: list[ClientData]


def scored(fitted: Fitted, here: Cohort, questions: Questions, places: Indices | None = None) -> Scored:
    """Score all rows, or those at `places` with the model of the one active client."""
    owners = questions.owners if places is None else np.full(len(places), here.federation.active[0])
    places = np.arange(len(questions.rows)) if places is None else places
    scores = fitted.scores(here, questions.rows[places], owners)
    return {"places": places, "scores": scores, "thresholds": np.full(len(places), fitted.threshold)}


def federated(federation: Federation, questions: Questions, _part: int, _parts: int) -> Scored:
    here = Cohort(federation)
    return scored(fit_here(here), here, questions)


def pooled(federation: Federation, questions: Questions, _part: int, _parts: int) -> Scored:
    """All training rows are with one client. Each device then makes its own model of the result, as if federated."""
    rows = np.unique(np.concatenate([client.train for client in federation.clients]))
    central = federation.in_one_place([ClientData("pooled", rows, rows[:0], rows[:0])], federation.validation)
    fitted = fit_here(Cohort(replace(central, method=replace(central.method, personal="none"))))
    here = Cohort(federation.in_one_place(_own_rows(federation, questions), federation.validation))
    engaged = Engaged(here, LocalPool(), Running())
    return scored(engaged.fitted(fitted.weights, fitted.threshold, engaged.cohorts), here, questions)


def _own_rows(federation: Federation, questions: Questions) -> list[ClientData]:
    """Return the clients without any rows that they got by exchange."""
    pairs = zip(questions.clients, federation.clients, strict=True)
    return [replace(owned, train=owned.train[np.isin(owned.train, trained.train)]) for owned, trained in pairs]


def alone(federation: Federation, questions: Questions, part: int, parts: int) -> Scored:
    """Each device learns from its own rows. One that has none borrows another's model, as a new device must."""
    clients = _own_rows(federation, questions)
    lenders = np.array([client for client, data in enumerate(clients) if len(data.train)])
    lender = np.resize(np.random.default_rng(federation.seed).permutation(lenders), len(clients))
    lender[lenders] = lenders
    served, results = lender[questions.owners], []
    order = np.argsort(served, kind="stable")
    borrowed = federation.validation[:: 1 + len(federation.validation) // _BORROWED_ROWS]
    for places in np.split(order, np.flatnonzero(np.diff(served[order])) + 1)[part::parts]:
        data = clients[number := int(served[places[0]])]
        validation = data.validation if len(data.validation) else borrowed
        here = Cohort(federation.in_one_place(data.by_itself(number), validation))
        try:
            results.append(scored(fit_here(here), here, questions, places))
        except RunFailedError as error:
            LOG.warning("Alone, client %s learnt nothing, and is scored as the trivial baseline: %s", data.name, error)
            guess = federation.task.trivial(np.nan_to_num(federation.y[data.train]), own=True)
            results.append({"places": places, "scores": np.array([guess] * len(places)), "thresholds": 0.0 * places})
    return {name: np.concatenate([each[name] for each in results]) for name in results[0]} if results else {}


ARMS: dict[str, Callable[[Federation, Questions, int, int], Scored]] = {
    "federated": federated,
    "pooled": pooled,
    "alone": alone,
}
