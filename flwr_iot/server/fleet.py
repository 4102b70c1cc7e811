"""A simulation's encoded devices, on the workers that keep them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..device.encoded import Encoded, packed
from ..device.encoding import encode
from ..device.plan import Plan
from ..device.scoring import Models
from ..engines.pool import Future, LocalPool, Pool
from ..engines.sharing import balance
from ..settings.resolved import LocalWork
from ..tasks import Task
from .logs import Logs, Shelf

Result = TypeVar("Result")


class Size(NamedTuple):
    """One client's numbers of rows."""

    train: int
    validation: int
    test: int
    trained: int
    load: int
    """Those that it trains on in a round, with a batch an epoch for what any client costs."""
    targets: list[Any]
    """As `Task.describe` gives them."""


def _sizes(rows: Encoded, task: Task, local: LocalWork) -> dict[int, Size]:
    def drawn(trained: Any) -> int:
        if local.rebalance == "none" or not len(trained):
            return len(trained)
        counts = np.bincount(rows.targets[trained].astype(np.intp))
        counts = counts[counts > 0]
        return int(len(counts) * (counts.min() if local.rebalance == "undersample" else counts.max()))

    batch, epochs = local.training.batch_size, local.training.epochs
    return {
        client: Size(
            len(own.train), len(own.validation), len(own.test), len(rows.trained[client]),
            epochs * (drawn(rows.trained[client]) + batch), task.describe(rows.y[own.train])[1],
        )
        for client, own in rows.clients.items()
    }  # fmt: skip


def _encode(shelf: Shelf, devices: list[int], plan: Plan, with_readings: bool) -> Encoded:
    return packed((encode(shelf.log(device), plan, with_readings) for device in devices), shelf.rows)


@dataclass(frozen=True)
class Fleet:
    pool: Pool
    shares: list[list[int]]
    packs: list[Any]
    """For each worker, the rows of its share, or where they lie."""
    sizes: dict[int, Size]
    whole: Encoded | None = None
    """Of a table that was dealt out. Its streams run across its clients, so only here can alarms be followed."""

    @classmethod
    def of_logs(cls, logs: Logs, plan: Plan, local: LocalWork, with_readings: bool) -> "Fleet":
        pool, held = logs.pool, zip(logs.shelves, logs.shares, strict=True)
        packs = [pool.resident(_encode, shelf, share, plan, with_readings) for shelf, share in held]
        counted = pool.results(
            [pool.call(worker, _sizes, pack, plan.rule.task, local) for worker, pack in enumerate(packs)]
        )
        return cls(pool, logs.shares, packs, dict(sorted(item for part in counted for item in part.items())))

    @classmethod
    def dealt(cls, whole: Encoded, task: Task, local: LocalWork) -> "Fleet":
        return cls(LocalPool(), [list(whole.clients)], [whole], _sizes(whole, task, local), whole)

    def moved_to(self, pool: Pool) -> "Fleet":
        """Send the clients of a table that was dealt out to the workers that will train them."""
        if self.whole is None or isinstance(pool, LocalPool):
            return self
        shares = [share for share in balance({c: size.load for c, size in self.sizes.items()}, pool.workers) if share]
        return replace(self, pool=pool, shares=shares, packs=[pool.put(self.whole.for_training(own)) for own in shares])

    @property
    def active(self) -> list[int]:
        return [client for client, size in self.sizes.items() if size.trained]

    def on_streams(self, function: Callable[..., Result], *shared: Any, models: Models | None = None) -> list[Result]:
        """Call `function(rows, *shared)`, and with the `models` of those rows, wherever whole streams lie."""
        if self.whole is not None:
            return [function(self.whole, *shared, *[models] * bool(models))]
        calls = [
            self.pool.call(worker, function, self.packs[worker], *shared, *([models.of(share)] if models else []))
            for worker, share in enumerate(self.shares)
        ]
        return self.pool.results(calls)

    def gathered(self, pick: Callable[..., Encoded], *shared: Any) -> Future:
        """Bring the rows that `pick` takes from each worker's together, on one of them."""
        if self.whole is not None:
            return self.pool.call(0, _pack, pick(self.whole, *shared))
        return self.pool.call(0, _pack, *(self.pool.call(w, pick, own, *shared) for w, own in enumerate(self.packs)))

    def in_one_piece(self) -> Encoded:
        rows: Encoded = self.gathered(_pack).result()
        return rows

    def forget(self) -> None:
        for pack in self.packs if self.whole is None else ():
            self.pool.forget(pack)


def _pack(*parts: Encoded) -> Encoded:
    return packed(parts, sum(len(part.y) for part in parts))
