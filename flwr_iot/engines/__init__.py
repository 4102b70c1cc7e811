"""Engines run a Flower app's clients behind a `Grid`. Each gives the same replies; they differ in speed and reach."""

import importlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from flwr.app import Context, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from .grid import VirtualGrid
from .host import Clients
from .private import RUN_ID, SUPERLINK_NODE_ID, flower_session

__all__ = ["ENGINES", "Clients", "VirtualGrid", "open_grid", "run_app", "serve"]

ENGINES = {"ray": "ray_pool", "flower": "flower", "local": "local"}


@contextmanager
def open_grid(
    engine: str, clients: Clients, workers: int | None = None, ray_address: str | None = None, quiet: bool = True
) -> Iterator[VirtualGrid]:
    module = importlib.import_module(f".{ENGINES[engine]}", __name__)
    with flower_session(quiet), module.start(clients, workers, ray_address) as started:
        yield VirtualGrid(started, clients.data)


def serve(server_app: ServerApp, grid: VirtualGrid, run_config: Mapping[str, Any] | None = None) -> Context:
    context = Context(RUN_ID, SUPERLINK_NODE_ID, {}, RecordDict(), dict(run_config or {}))
    server_app(grid, context)
    return context


def run_app(
    server_app: ServerApp,
    client_app: ClientApp,
    num_supernodes: int,
    *,
    engine: str = "ray",
    workers: int | None = None,
    ray_address: str | None = None,
    run_config: Mapping[str, Any] | None = None,
) -> Context:
    """Run any Flower app, as `flwr.simulation.run_simulation` does. Return the server's context."""
    clients = Clients(
        lambda _: client_app, dict.fromkeys(range(num_supernodes)), num_supernodes, run_config=run_config or {}
    )
    with open_grid(engine, clients, workers, ray_address, quiet=False) as grid:
        return serve(server_app, grid, run_config)
