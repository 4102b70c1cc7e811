"""The encoded rows of one device, or of all of a worker's devices packed into one matrix."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..clients.rebalancing.rebalancer import RawRows
from ..clients.training import Rows
from ..datasets.fleet import ClientData
from ..datasets.streams import Indices, Streams
from ..datasets.windows import Windows
from ..tasks import Units

NO_ROWS = np.zeros(0, np.intp)


@dataclass(frozen=True)
class Encoded:
    x: Rows
    y: NDArray[np.float64]
    targets: NDArray[np.float32]
    units: Units
    raw: RawRows | None
    """The readings behind `x`, where a sampler or an algorithm needs them."""
    streams: Streams
    places: Indices
    """Each row's number in the whole fleet's table."""
    clients: dict[int, ClientData]
    """The rows that each client owns."""
    trained: dict[int, Indices]
    """Those that it trains on: fewer where the task leaves some out, and more after an exchange."""
    scales: dict[int, NDArray[np.float64]]
    habits: dict[int, NDArray[np.float64]] = field(default_factory=dict)
    """Each log's, as `Habits.flat` gives them."""

    @cached_property
    def fitted_alone(self) -> dict[Any, Any]:
        """The models that devices have made of their own rows. Every arm of a comparison asks for the same ones."""
        return {}

    @property
    def readings(self) -> NDArray[np.float64] | None:
        return None if self.raw is None else self.raw.values[:, : self.raw.features]

    def part(self, name: str) -> tuple[Indices, NDArray[np.int64]]:
        """Return every client's rows of one part, client by client, and the owner of each."""
        parts = [getattr(own, name) for own in self.clients.values()]
        return np.concatenate([NO_ROWS, *parts]), np.repeat(
            np.array(list(self.clients), np.int64), list(map(len, parts))
        )

    def only(self, clients: Mapping[int, ClientData], trained: Mapping[int, Indices]) -> "Encoded":
        """Return a copy that holds these rows and no other."""
        kept = np.zeros(len(self.y), bool)
        for rows in (*(rows for own in clients.values() for rows in own), *trained.values()):
            kept[rows] = True
        rows, renumbered = np.flatnonzero(kept), np.cumsum(kept) - 1
        in_order = self.streams.order[kept[self.streams.order]]
        return Encoded(
            replace(self.x, position=self.x.position[rows]) if isinstance(self.x, Windows) else self.x[rows],
            self.y[rows], self.targets[rows], self.units.only(rows),
            self.raw and replace(self.raw, values=self.raw.values[rows]),
            Streams(self.streams.device[rows], renumbered[in_order], self.streams.breaks(in_order)), self.places[rows],
            {client: ClientData(*(renumbered[rows] for rows in own)) for client, own in clients.items()},
            {client: renumbered[rows] for client, rows in trained.items()}, {},
        )  # fmt: skip

    def for_training(self, clients: Iterable[int]) -> "Encoded":
        """Return what a worker needs for these clients' rounds."""
        clients = sorted(clients)
        own = {client: self.clients[client]._replace(test=NO_ROWS) for client in clients}
        return self.only(own, {client: self.trained[client] for client in clients})

    def as_one_client(self) -> "Encoded":
        order = sorted(self.clients)
        own = ClientData(*(np.concatenate(part) for part in zip(*map(self.clients.__getitem__, order), strict=True)))
        return replace(self, clients={0: own}, trained={0: np.concatenate([self.trained[client] for client in order])})


def packed(parts: Iterable[Encoded], rows: int) -> Encoded:
    """Put the `rows` rows of several clients into one matrix. Dense ones are copied in, and let go, one by one."""
    held, top = list[Encoded](), 0
    matrix: Any = None
    for part in parts:
        if len(part.y) == rows and not held:
            return part
        if isinstance(part.x, np.ndarray):
            matrix = np.empty((rows, *part.x.shape[1:]), np.float32) if matrix is None else matrix
            matrix[top : top + len(part.y)] = part.x
            part = replace(part, x=None)
        held.append(part)
        top += len(part.y)
    tops, first = np.cumsum([0, *(len(part.y) for part in held)]).tolist(), held[0]

    def joined(pick: Any) -> Any:
        return np.concatenate([pick(part) for part in held])

    def shifted(pick: Any, offsets: Any = tops) -> Any:
        return np.concatenate([pick(part) + np.intp(top) for part, top in zip(held, offsets, strict=False)])

    units = first.units
    if units.device is not None:
        own = shifted(lambda part: part.units.device, np.cumsum([0, *(len(part.units.centre) for part in held)]))
        centre, spread = joined(lambda part: part.units.centre), joined(lambda part: part.units.spread)
        plain = None if units.plain is None else joined(lambda part: part.units.plain)
        units = Units(centre, spread, own, units.lowest, plain)
    if isinstance(first.x, Windows):
        ends = np.cumsum([0, *(len(part.x.first) for part in held)])
        position, start = shifted(lambda part: part.x.position, ends), shifted(lambda part: part.x.first, ends)
        matrix = replace(first.x, encoded=_stacked([part.x.encoded for part in held]), position=position, first=start)
    elif matrix is None:
        matrix = _stacked([part.x for part in held])
    placed = list(zip(held, tops, strict=False))
    clients = {c: ClientData(*(rows + top for rows in own)) for part, top in placed for c, own in part.clients.items()}
    trained = {
        client: clients[client].train if np.array_equal(rows, part.clients[client].train) else rows + top
        for part, top in placed
        for client, rows in part.trained.items()
    }
    return Encoded(
        matrix, joined(lambda part: part.y), joined(lambda part: part.targets), units,
        first.raw and replace(first.raw, values=joined(lambda part: part.raw.values)),
        Streams(
            joined(lambda part: part.streams.device), _narrowed(shifted(lambda part: part.streams.order)),
            joined(lambda part: part.streams.starts),
        ),
        _narrowed(joined(lambda part: part.places)), clients, trained,
        {client: scale for part in held for client, scale in part.scales.items()},
        {client: habits for part in held for client, habits in part.habits.items()},
    )  # fmt: skip


def _narrowed(rows: Indices) -> Any:
    return rows.astype(np.int32) if rows.max(initial=0) < 1 << 31 else rows


def _stacked(matrices: list[Any]) -> Any:
    if isinstance(matrices[0], np.ndarray):
        return np.concatenate(matrices)
    from scipy.sparse import vstack

    return vstack(matrices, "csr")
