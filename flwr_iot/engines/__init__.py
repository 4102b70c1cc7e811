"""Where clients run. Each engine gives the same results; they differ in speed and reach."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from flwr.app import Context, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from ..errors import require, suggest
from .grid import VirtualGrid, too_few_nodes
from .host import Nodes, PoolTransport
from .pool import LocalPool, Pool
from .private import RUN_ID, SUPERLINK_NODE_ID, classic_waits_checked, flower_session
from .sharing import balance

__all__ = ["ENGINES", "Nodes", "Pool", "VirtualGrid", "open_grid", "open_pool", "run_app"]

ENGINES = ("ray", "flower", "local")


def open_pool(
    engine: str, workers: int, most: int, address: str = "", needs_gpu: bool = False, modules: Sequence[str] = ()
) -> AbstractContextManager[Pool]:
    """Flower's engine carries messages alone, so its pool is this process."""
    if engine != "ray":
        return nullcontext(LocalPool())
    from .ray_pool import ray_pool

    return ray_pool(workers, most, address, needs_gpu, modules)


@contextmanager
def open_grid(
    engine: str,
    pool: Pool,
    nodes: Nodes,
    shares: list[list[int]],
    shared: list[Any],
    workers: int,
    needs_gpu: bool = False,
) -> Iterator[VirtualGrid]:
    """`shares` and `shared` are as for `PoolTransport`. On Flower's engine, `shared[0]()` gives the value."""
    if engine != "flower":
        yield VirtualGrid(PoolTransport(pool, nodes, shares, shared), nodes.ids)
        return
    from .flower import flower_engine

    with flower_engine(nodes, shared[0], workers, needs_gpu) as transport:
        yield VirtualGrid(transport, nodes.ids)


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
    """Run any Flower app, as `flwr.simulation.run_simulation` does, and return the server's context.

    Args:
        server_app: Of either of Flower's APIs. One that waits for more nodes than there are is stopped.
        client_app: Its mods and its `context.state` work as in Flower.
        num_supernodes: The nodes. Their ids, and each one's `partition-id`, count from 0.
        engine: `ray`, `flower` or `local`.
        workers: Worker processes, by default one for each core.
        ray_address: A Ray cluster to run on.
        run_config: What both apps find in `context.run_config`.
    """
    require(engine in ENGINES, f"Unknown engine {engine!r}. {suggest(engine, ENGINES)}")
    require(num_supernodes > 0, "num_supernodes must be 1 or more.")
    nodes = Nodes(lambda _: client_app, range(num_supernodes), num_supernodes, run_config or {})
    context = Context(RUN_ID, SUPERLINK_NODE_ID, {}, RecordDict(), dict(nodes.run_config))

    def check(wanted: int) -> None:
        if wanted > num_supernodes:
            raise too_few_nodes(num_supernodes)

    with (
        flower_session(),
        classic_waits_checked(check),
        open_pool(engine, workers or 0, num_supernodes, ray_address or "") as pool,
        open_grid(
            engine,
            pool,
            nodes,
            balance(dict.fromkeys(nodes.ids, 1), pool.workers),
            [tuple] * pool.workers,
            workers or 0,
        ) as grid,
    ):
        server_app(grid, context)
    return context
