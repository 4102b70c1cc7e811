"""Runs a cohort's steps on tensors that stay in place: on a GPU, each step as one compiled CUDA graph."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from ..training import TrainRequest, batches
from .cohort_network import MaskedNetwork, StepPlan
from .cohort_state import CohortState
from .cohort_step import take_step
from .cohort_table import inputs_of
from .losses import Tensors
from .torch_trainer import reproducible
from .tracing import Traced

_log = logging.getLogger(__name__)

ROWS_DRAWN_AT_ONCE = 1 << 20
# Every size is compiled anew, and for a few clients a GPU gains nothing from fewer.
_SHRINK, _FEWEST_TO_SHRINK_TO = 4, 8


class Program:
    """The tensors of up to `capacity` clients, and the step for all of them and for a few leading parts."""

    def __init__(self, network: MaskedNetwork, plan: StepPlan, capacity: int, table: Tensors) -> None:
        self.state, self._network, self._plan, self._table = (
            CohortState(network, plan, capacity),
            network,
            plan,
            dict(table),
        )
        self._replays: dict[int, Callable[[], None]] = {}
        slots = max(plan.batch_size, network.fewest_rows)
        self._steps_drawn = max(1, ROWS_DRAWN_AT_ONCE // (capacity * slots))
        mask = torch.zeros(capacity, self._steps_drawn, slots, device=self.state.device)
        self._drawn = {"rows": mask.long(), "mask": mask}

    def serves(self, clients: int, table: Tensors) -> bool:
        same_table = table.keys() == self._table.keys() and all(table[name] is self._table[name] for name in table)
        return same_table and clients <= self.state.capacity

    def run(self, cohort: list[TrainRequest], rows: torch.Tensor) -> None:
        """Train `cohort`, which has the most steps first, given all its clients' `rows` in turn."""
        size, stages, done = self.state.capacity, [], 0
        steps = np.pad([request.steps for request in cohort], (0, size - len(cohort)))
        while done < steps[0]:
            smaller = -(-size // _SHRINK) if size >= _SHRINK * _FEWEST_TO_SHRINK_TO else 0
            if steps[smaller] > done:
                stages.append((self._replay(size), range(done, steps[smaller])))
            size, done = smaller, steps[smaller]
        self.state.load(cohort)
        with reproducible(sum(int(request.seed) for request in cohort) % (1 << 63)):
            for replay, stage in stages:
                for step in stage:
                    if step % self._steps_drawn == 0:
                        self._draw(rows, int((steps > step).sum()), step, min(int(steps[0]), step + self._steps_drawn))
                    replay()

    def _draw(self, rows: torch.Tensor, active: int, first: int, end: int) -> None:
        """This stays out of the step, since the compiler takes exponential time over a chain of hashes."""
        clients = self.state.tensors["clients"]
        count, seed, offset = (clients[name][:active, None, None] for name in ("count", "seed", "offset"))
        steps = torch.arange(first, end, device=rows.device)[:, None]
        slots = torch.arange(self._drawn["mask"].shape[2], device=rows.device)
        places, mask = batches(steps, slots, count, seed, self._plan.batch_size, self._network.fewest_rows)
        self._drawn["rows"][:active, : end - first] = rows[offset + places]
        self._drawn["mask"][:active, : end - first] = mask

    def _step(self, state: dict[str, Tensors]) -> None:
        table, now = state["table"], state["clients"]["step"][:1] % self._steps_drawn
        rows, mask = (state["drawn"][name].index_select(1, now)[:, 0] for name in ("rows", "mask"))
        batch = {"x": inputs_of(table, rows, self._plan.row_shape), "y": table["y"][rows], "mask": mask}
        take_step(self._network, self._plan, state | {"batch": batch})

    def _replay(self, size: int) -> Callable[[], None]:
        if size not in self._replays:
            whole = self.state.tensors | {"drawn": self._drawn}
            state = {kind: {name: value[:size] for name, value in part.items()} for kind, part in whole.items()}
            with reproducible(0):
                self._replays[size] = replayable(self._step, state | {"table": self._table})
        return self._replays[size]


def capacity_for(clients: int) -> int:
    """Round up by at most a quarter, so that cohorts of about one size share their compiled step."""
    unit = 1 << max(0, clients.bit_length() - 3)
    return clients + -clients % unit


def compile_step(step: Callable[[Any], None], state: dict[str, Tensors], **options: Any) -> Callable[[], None]:
    """Return `step` on `state`, compiled. It runs once meanwhile."""
    traced = Traced(step, state)  # so that no limit on recompiling applies
    return partial(torch.compile(traced.graph, fullgraph=True, dynamic=False, **options), *traced.examples)


def replayable(step: Callable[[Any], None], state: dict[str, Tensors]) -> Callable[[], None]:
    """Return a function that runs `step` on `state`: on a GPU, as one CUDA graph. It may run a few times meanwhile."""
    device = state["clients"]["step"].device
    if device.type == "cuda":
        try:
            return _capture(step, state, device)
        except Exception as error:  # no Triton, say, or a module that waits for the GPU
            _log.warning("The training step cannot be compiled for the GPU, and runs more slowly: %s", error)
    return partial(step, state)


def _capture(step: Callable[[Any], None], state: dict[str, Tensors], device: torch.device) -> Callable[[], None]:
    from torch._inductor import list_options

    # Otherwise kernels are chosen by timing them, and sums would differ between runs.
    compiled = compile_step(step, state, options={"deterministic": True} if "deterministic" in list_options() else {})
    with torch.cuda.device(device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(3):  # compiling and other work that is done once must stay out of the graph
                compiled()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            compiled()
    # The graph holds bare addresses, so the function that owns the tensors must live as long.
    return lambda _owner=compiled: graph.replay()  # type: ignore[misc]
