"""Runs a cohort's steps on tensors that stay in place: on a GPU, each step as one compiled CUDA graph."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..training import TrainRequest
from .cohort_step import MaskedNetwork, Plan, draw_batches, take_step
from .cohort_table import Tensors
from .torch_trainer import reproducible, tensor

_log = logging.getLogger(__name__)

ROWS_DRAWN_AT_ONCE = 1 << 20
# Every size is compiled anew, and for a few clients a GPU gains nothing from fewer.
_SHRINK, _FEWEST_TO_SHRINK_TO = 4, 8
_RATES = ("lr", "proximal_mu", "clip_norm", "momentum", "weight_decay")


class Program:
    """The tensors of up to `capacity` clients, and the step for all of them and for a few leading parts."""

    def __init__(self, network: MaskedNetwork, plan: Plan, capacity: int, like: Tensors, table: Tensors) -> None:
        def stacked(names: Any) -> Tensors:
            return {name: like[name].new_zeros(capacity, *like[name].shape) for name in names}

        self._step, self._table, self._capacity = partial(take_step, network, plan), dict(table), capacity
        self._replays: dict[int, Callable[[], None]] = {}
        self._device = table["x"].device
        self.state = {"weights": stacked(like)} | {kind: stacked(plan.moving) for kind in plan.kinds}
        self._batch = (plan.batch_size, network.fewest_rows)
        self._steps_drawn = max(1, ROWS_DRAWN_AT_ONCE // (capacity * max(self._batch)))
        mask = torch.zeros(capacity, self._steps_drawn, max(self._batch), device=self._device)
        self.state["batches"] = {"rows": mask.long(), "mask": mask}
        self.state["clients"] = {
            name: tensor(column).to(self._device) for name, column in _columns([], capacity).items()
        }

    def reads(self, table: Tensors) -> bool:
        return table.keys() == self._table.keys() and all(table[name] is self._table[name] for name in table)

    def run(self, cohort: list[TrainRequest], rows: torch.Tensor, names: list[str]) -> None:
        """Train `cohort`, which has the most steps first. `names` are those of the arrays in its weights."""
        steps, stages, size, done = np.array([request.steps for request in cohort]), [], self._capacity, 0
        while done < steps[0]:
            smaller = -(-size // _SHRINK) if size >= _SHRINK * _FEWEST_TO_SHRINK_TO else 0
            if steps[smaller] > done:
                stages.append((self._replay(size), range(done, steps[smaller])))
            size, done = smaller, steps[smaller]
        self._load(cohort, names)
        with reproducible(sum(int(request.seed) for request in cohort) % (1 << 63)):
            for replay, stage in stages:
                for step in stage:
                    if step % self._steps_drawn == 0:
                        self._draw(rows, int((steps > step).sum()), step, min(int(steps[0]), step + self._steps_drawn))
                    replay()

    def _draw(self, rows: torch.Tensor, active: int, first: int, end: int) -> None:
        clients = {name: column[:active] for name, column in self.state["clients"].items()}
        steps = torch.arange(first, end, device=self._device)
        for name, drawn in draw_batches(rows, clients, steps, *self._batch).items():
            self.state["batches"][name][:active, : end - first] = drawn

    def _replay(self, size: int) -> Callable[[], None]:
        if size not in self._replays:
            state = {kind: {name: value[:size] for name, value in part.items()} for kind, part in self.state.items()}
            with reproducible(0):
                self._replays[size] = replayable(self._step, state | {"table": self._table})
        return self._replays[size]

    def _load(self, cohort: list[TrainRequest], names: list[str]) -> None:
        for name, column in _columns(cohort, self._capacity).items():
            self.state["clients"][name].copy_(tensor(column))
        given = {
            "weights": [request.weights for request in cohort],
            "anchor": [request.anchor or request.weights for request in cohort],
            "correction": [request.correction or [] for request in cohort],
        }
        for kind in self.state.keys() - {"clients", "batches"}:
            for name, stack in self.state[kind].items():
                if kind not in given:
                    stack.zero_()
                    continue
                index = names.index(name)
                arrays = [each[index] for each in given[kind]]
                shared = all(array is arrays[0] for array in arrays)
                source = np.stack(arrays[:1] if shared else arrays)
                if source.shape[1:] != stack.shape[1:]:
                    raise ValueError(
                        f"The network expects {name} of shape {tuple(stack.shape[1:])}, not {source.shape[1:]}."
                    )
                stack[: len(cohort)] = tensor(source).to(self._device)


def _columns(cohort: list[TrainRequest], capacity: int) -> dict[str, NDArray[Any]]:
    """Return each client's numbers. The spare places have no steps to take."""
    counts = [len(request.rows) for request in cohort]
    whole: dict[str, Any] = {
        "step": [],
        "steps": [request.steps for request in cohort],
        "seed": [request.seed for request in cohort],
        "count": counts,
        "offset": np.cumsum([0, *counts])[:-1],
    }
    rates = {name: [getattr(request.training, name) for request in cohort] for name in _RATES}
    return {
        name: np.pad(np.array(values, dtype), (0, capacity - len(values)))
        for columns, dtype in ((whole, np.int64), (rates, np.float32))
        for name, values in columns.items()
    }


def capacity_for(clients: int) -> int:
    """Round up by at most a quarter, so that cohorts of about one size share their compiled step."""
    unit = 1 << max(0, clients.bit_length() - 3)
    return clients + -clients % unit


def compile_step(step: Callable[[Any], None], state: dict[str, Tensors], **options: Any) -> Callable[[], None]:
    """Return `step` on `state`, compiled. It runs once meanwhile."""
    from torch.fx.experimental.proxy_tensor import make_fx

    names = [(kind, name) for kind, tensors in state.items() for name in tensors]

    def on_tensors(*tensors: torch.Tensor) -> None:
        given = dict(zip(names, tensors, strict=True))
        step({kind: {name: given[kind, name] for name in state[kind]} for kind in state})

    # Traced first, the compiler sees plain operations in place of a user's Python, and no limit on recompiling applies.
    tensors = [state[kind][name] for kind, name in names]
    return partial(torch.compile(make_fx(on_tensors)(*tensors), fullgraph=True, dynamic=False, **options), *tensors)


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
