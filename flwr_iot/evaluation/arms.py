"""The baselines of a comparison, each trained within one worker: all rows pooled, and each device alone."""

from dataclasses import replace

import numpy as np

from ..datasets.fleet import ClientData
from ..device.encoded import NO_ROWS, Encoded
from ..device.federation import Federation
from ..device.scoring import Models
from ..errors import RunFailedError
from ..server.couriers import Cohorts
from ..server.fleet import Fleet
from ..server.loop import Server

_PATIENCE_ROUNDS, _PATIENCE_STEPS = 8, 50_000


def own_rows(rows: Encoded, every: int = 1, trains: bool = True) -> Encoded:
    """Return one in `every` of the rows that clients train and validate on, without any that they got by exchange."""
    clients, trained = {}, {}
    for client, own in rows.clients.items():
        trained[client] = own.train[np.isin(own.train, rows.trained[client])][::every] if trains else NO_ROWS
        clients[client] = ClientData(trained[client], own.validation[::every], NO_ROWS)
    return replace(rows.only(clients, trained), scales=rows.scales)


def _train(federation: Federation, rows: Encoded, borrowed: Encoded | None = None) -> Models:
    """Do a whole run in this process, for the one client that has these rows."""
    federation = federation.in_one_place(list(rows.clients))
    server = Server(replace(federation, schedule=replace(federation.schedule, debounces=False)), borrowed)
    devices = Cohorts(server, Fleet.dealt(rows, federation.task, federation.local))
    server.run(devices)
    return server.finish(devices)


def pooled(federation: Federation, rows: Encoded) -> Models:
    """One client with everyone's rows gets far in a round. So it stops after many fruitless rounds and steps."""
    rows, schedule, training = rows.as_one_client(), federation.schedule, federation.local.training
    if schedule.keep_best and not schedule.patience:
        steps = training.epochs * (1 + len(rows.trained[0]) // training.batch_size)
        schedule = replace(schedule, patience=max(_PATIENCE_ROUNDS, _PATIENCE_STEPS // steps))
    return _train(replace(federation, schedule=schedule, method=replace(federation.method, personal="none")), rows)


def alone(federation: Federation, rows: Encoded, clients: list[int], borrowed: Encoded) -> dict[int, Models | str]:
    """Return each client's model, or why it has none. One with no validation rows chooses on the `borrowed` ones."""
    results: dict[int, Models | str] = {}
    for client in clients:
        own = rows.clients[client]
        trained = own.train[np.isin(own.train, rows.trained[client])]
        its = replace(rows, clients={client: own}, trained={client: trained})
        try:
            results[client] = _train(federation, its, None if len(own.validation) else borrowed.as_one_client())
        except RunFailedError as error:
            results[client] = str(error)
    return results
