"""When the server takes its step: after all whom it asked, when a buffer is full, or after its edges' own rounds."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import Protocol

import numpy as np

from ..device.cohort import Counted
from ..device.federation import Federation
from ..device.reception import Collected
from ..seeds import generator
from ..strategies import Algorithm, Edges, Kept, Mean, Report
from ..strategies.algorithm import wants_reports
from ..strategies.changes import Received, VectorLayout
from ..strategies.intake import Intake
from ..strategies.server_half import Call, ServerHalf
from ..strategies.updates import finite_numbers
from .clock import Arrival
from .couriers import Devices
from .invitations import invite
from .participation import CLIENT, Participation, Visit, seconds_waited, visits_of
from .state import ServerState
from .users_code import users_code

_NEXT_TO_NOTHING = 1e-30  # bounding divides by an update's factor


class Coordinator(Protocol):
    """The server, as far as a policy needs it."""

    federation: Federation
    algorithm: Algorithm
    half: ServerHalf
    state: ServerState

    @property
    def counted(self) -> Counted: ...


def gather(server: Coordinator, devices: Devices, call: Call) -> tuple[Intake, Participation]:
    """Return the updates for the server's next step, and move the clock on to that step."""
    algorithm, clock, federation = server.algorithm, server.state.clock, server.federation
    idle = 0.0 if clock.under_way else federation.faults.wait_for(federation.schedule.min_updates, clock.now)
    clock.now += idle
    call = replace(call, now=clock.now)
    if algorithm.async_buffer:
        intake, participation = _buffered(server, devices, call, algorithm.async_buffer)
    elif algorithm.edge_tier:
        intake, participation = _tiered(server, devices, call, algorithm.edge_tier)
    else:
        intake, participation = _synchronous(server, devices, call)
    participation.simulated_seconds += idle
    if wants_reports(algorithm):
        for client, seconds in zip(participation.client.tolist(), participation.seconds.tolist(), strict=True):
            intake.reports[client] = intake.reports.get(client, Report(0.0))._replace(seconds=seconds)
    return intake, participation


def _invite(server: Coordinator, call: Call, busy: Collection[int] = ()) -> list[int]:
    return invite(server.federation, server.half, call.number, call.now, busy)


def _ask(server: Coordinator, devices: Devices, call: Call, invited: list[int]) -> tuple[Collected, set[int]]:
    with users_code(server.federation, "client_payload", call.number):
        call = server.half.addressed(call, invited)
    return devices.fit(call, invited, server.counted)


def _synchronous(server: Coordinator, devices: Devices, call: Call) -> tuple[Intake, Participation]:
    """Only the last arrival matters, so the workers fold the updates and the clock jumps to that one."""
    collected, dropped = _ask(server, devices, call, _invite(server, call))
    visits, faults = visits_of(collected, dropped), server.federation.faults
    seconds = seconds_waited(visits, faults.rates.round_timeout)
    server.state.clock.now += seconds
    return collected.intake, Participation(visits, collected.intake.rejected, seconds, faults)


def _buffered(server: Coordinator, devices: Devices, call: Call, size: int) -> tuple[Intake, Participation]:
    """Send the new model to as many as have come back, and take in arrivals until the buffer is full."""
    algorithm, clock = server.algorithm, server.state.clock
    layout, intake = VectorLayout(algorithm.blank(call.weights)), Intake(call.zero, wants_reports(algorithm))
    visits: list[Visit] = []
    if invited := _invite(server, call, busy={arrival.client for arrival in clock.under_way}):
        _dispatch(server, devices, call, invited, layout)
    while clock.under_way and len(intake.accepted) < size:
        arrival = clock.next_arrival()
        client, staleness = arrival.client, call.number - arrival.version
        visits.append((*arrival.visit, arrival.version))
        if arrival.cause:
            intake.rejected[client] = arrival.cause
        if arrival.change is None:
            continue
        metrics = arrival.metrics | {"staleness": staleness}
        with users_code(server.federation, "staleness_factor", call.number):
            factor = float(algorithm.staleness_factor(staleness)) or _NEXT_TO_NOTHING
        update = Received(client, arrival.rows, layout, metrics, vector=arrival.change, score=arrival.score)
        intake.add(update.scaled(factor), None)
        intake.versions[client] = arrival.version
        if arrival.score:
            intake.scores[client] = arrival.score
    return intake, Participation(visits, intake.rejected, clock.now - call.now, server.federation.faults, "version")


def _dispatch(server: Coordinator, devices: Devices, call: Call, invited: list[int], layout: VectorLayout) -> None:
    """Train them now, as one cohort. Each update then waits until its device and link would have delivered it."""
    collected, dropped = _ask(server, devices, replace(call, zero=Kept()), invited)
    kept = collected.intake.sum.finish(layout, generator(server.federation.seed, "round", call.number))
    updates, timeout = {update.client: update for update in kept.updates}, server.federation.fault_rates.round_timeout
    for visit in visits_of(collected, dropped):
        client, time = visit[CLIENT], call.now + seconds_waited([visit], timeout)
        arrival = Arrival(time, call.number, client, visit, collected.intake.rejected.get(client))
        if update := updates.get(client):
            metrics = finite_numbers(update.metrics)
            arrival = arrival._replace(
                rows=float(update.rows), metrics=metrics, score=update.score, change=update.change
            )
        server.state.clock.expect(arrival)


def _tiered(server: Coordinator, devices: Devices, call: Call, edges: Edges) -> tuple[Intake, Participation]:
    """Each edge runs rounds of its own at its own pace. The server sums the edges' models, as if they were clients."""
    federation, algorithm = server.federation, server.algorithm
    layout, invited = VectorLayout(algorithm.blank(call.weights)), set(_invite(server, call))
    members = defaultdict(list)
    for place, client in enumerate(federation.active):
        if client in invited:
            members[edges.edge_of(place, len(federation.active))].append(client)
    # They share one sum, of the edges' models. `intake` also tells what became of the clients.
    intake, of_edges = Intake(call.zero), Intake(call.zero)
    visits: list[Visit] = []
    model_bytes, bytes_up = call.payload.nbytes, 0
    times = [(0.0, 0.0)]  # for each edge: its own rounds, and its exchange with the server
    for number, own in members.items():
        edge = _Edge(number, layout, replace(call, now=call.now + model_bytes / edges.link))
        for turn in range(edges.rounds):
            # Each turn has a number of its own, which seeds its batches and names its clients' states.
            edge.run_round(server, devices, own, (call.number - 1) * edges.rounds + turn + 1, intake)
        sent = 0
        if update := edge.update():
            of_edges.add(update, algorithm.score_fn)
            sent = update.payload.nbytes
        visits += edge.visits
        bytes_up += sent
        times.append((edge.seconds, (model_bytes + sent) / edges.link))
    intake.accepted = list(intake.versions) if of_edges.accepted else []
    edge_seconds, cloud_seconds = max(times, key=sum)
    server.state.clock.now += edge_seconds + cloud_seconds
    participation = Participation(visits, intake.rejected, edge_seconds + cloud_seconds, federation.faults, "edge")
    participation.add_tier(len(members) * model_bytes, bytes_up, cloud_seconds)
    return intake, participation


class _Edge:
    """One edge, within one of the server's rounds."""

    def __init__(self, number: int, layout: VectorLayout, call: Call) -> None:
        self.number, self.layout, self.call = number, layout, call
        self.change, self.seconds = np.zeros(len(layout.origin)), 0.0
        self.rows: dict[int | str, float] = {}
        self.metrics: dict[str, float] = {}
        self.visits: list[Visit] = []

    def run_round(self, server: Coordinator, devices: Devices, own: list[int], number: int, clients: Intake) -> None:
        """Have its `own` clients train its model, and note in `clients` what became of them."""
        federation, weights = server.federation, self.call.weights | self._so_far().weights
        with users_code(federation, "broadcast", number):
            call = replace(server.half.open(number, weights), zero=Mean(), now=self.call.now + self.seconds)
        collected, dropped = _ask(server, devices, call, own)
        intake, visits = collected.intake, visits_of(collected, dropped)
        self.visits += [(*visit, self.number) for visit in visits]
        self.seconds += seconds_waited(visits, federation.fault_rates.round_timeout)
        if intake.accepted:
            total = intake.sum.finish(
                VectorLayout(server.algorithm.blank(weights)), generator(federation.seed, "edge", number)
            )
            self.change, self.metrics = self.change + total.change, total.metrics
            self.rows |= {client: report.rows for client, report in intake.reports.items()}
        clients.versions |= dict.fromkeys(intake.accepted, number)
        clients.rejected |= intake.rejected
        clients.scores |= intake.scores
        clients.reports |= intake.reports
        server.half.use(dict.fromkeys(intake.accepted, number))

    def _so_far(self) -> Received:
        return Received(self.number, math.fsum(self.rows.values()), self.layout, self.metrics, vector=self.change)

    def update(self) -> Received | None:
        """It counts for the rows of all the clients that it has heard from."""
        return self._so_far() if self.rows else None
