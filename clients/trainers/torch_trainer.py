"""The torch trainer: any `nn.Module`, on any device."""

import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..training import (
    ADAM_BETAS,
    EPSILON,
    RMSPROP_DECAY,
    Arrays,
    Rows,
    Trained,
    Training,
    TrainRequest,
    dense,
    existing_rows,
    shuffled,
)
from .losses import forward, loss_of, own_losses

_MOST_FLOATS_AT_ONCE, _SHUFFLED_AT_ONCE = 1 << 22, 1 << 14
_TURN = threading.RLock()  # torch's generator and settings belong to the whole process


@contextmanager
def reproducible(seed: int) -> Iterator[None]:
    """Seed torch, and hold it to full float32 and to sums in one order, so to one thread. All is put back."""
    with _TURN, _full_precision(), torch.random.fork_rng(devices=[]):
        cudnn = torch.backends.cudnn
        threads, benchmark, deterministic = torch.get_num_threads(), cudnn.benchmark, cudnn.deterministic
        torch.set_num_threads(1)
        cudnn.benchmark, cudnn.deterministic = False, True
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)
        try:
            yield
        finally:
            torch.set_num_threads(threads)
            cudnn.benchmark, cudnn.deterministic = benchmark, deterministic


@contextmanager
def _full_precision() -> Iterator[None]:
    """Torch has an older and a newer switch for TF32, and refuses to read the older while the two disagree."""
    backends: Any = torch.backends
    cudnn, mkldnn, newer = backends.cudnn, backends.mkldnn, []
    for level in (backends, cudnn, backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn):
        newer.append((level, level.fp32_precision))
        level.fp32_precision = "none"
    older = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        cudnn.allow_tf32 = (cudnn.conv, "tf32") in newer
        for level, precision in newer:
            level.fp32_precision = precision


def reason_of(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def tensor(array: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(np.require(array, requirements="W"))


def _optimizer(parameters: list[torch.Tensor], training: Training) -> torch.optim.Optimizer:
    groups = [{"params": parameters}]  # which, unlike a plain list, may be empty
    shared: dict[str, Any] = {"lr": training.lr, "weight_decay": training.weight_decay, "foreach": True}
    if training.optimizer == "rmsprop":
        return torch.optim.RMSprop(groups, alpha=RMSPROP_DECAY, eps=EPSILON, **shared)
    if training.optimizer == "adam":
        return torch.optim.Adam(groups, betas=ADAM_BETAS, eps=EPSILON, **shared)
    return torch.optim.SGD(groups, momentum=training.momentum, **shared)


def _array(values: torch.Tensor) -> NDArray[Any]:
    array: NDArray[Any] = values.cpu().numpy().copy()
    return array


def first_indices(module: torch.nn.Module) -> list[int]:
    """For each entry of the `state_dict`, return the first that holds the same tensor. Tied weights do."""
    first: dict[int, int] = {}
    return [first.setdefault(id(each), index) for index, each in enumerate(module.state_dict(keep_vars=True).values())]


def movable(module: torch.nn.Module, frozen: frozenset[int]) -> list[int]:
    """Return the first `state_dict` index of each parameter that trains."""
    tensors, firsts = list(module.state_dict(keep_vars=True).values()), first_indices(module)
    return sorted({index for index in firsts if tensors[index].requires_grad} - {firsts[index] for index in frozen})


def rows_at_once(x: Rows) -> int:
    return max(1, _MOST_FLOATS_AT_ONCE // int(np.prod(x.shape[1:])))


class TorchTrainer:
    """Trains `module`, which maps a batch of rows to raw outputs: logits, or the regression's value."""

    at_once = 1

    def __init__(self, module: torch.nn.Module, device: str = "cpu") -> None:
        self._given, self.device, self.names = module, device, list(module.state_dict())
        self._normalises_batches = any("BatchNorm" in type(part).__name__ for part in module.modules())

    @cached_property
    def module(self) -> torch.nn.Module:
        """It moves to the device on first use, since a cluster's driver may lack the GPU that its workers have."""
        return self._given.to(self.device)

    def weights(self) -> Arrays:
        return [_array(each) for each in self._given.state_dict().values()]

    def train(self, requests: Sequence[TrainRequest]) -> list[Trained]:
        with _TURN:
            return [self._train(request) for request in requests]

    def predict(self, weights: Arrays, x: Rows, rows: NDArray[Any] | None = None) -> NDArray[np.float32]:
        return self._read(self.module, weights, x, rows)

    def embeddings(self, weights: Arrays, x: Rows, rows: NDArray[Any]) -> NDArray[np.float32]:
        return self._read(lambda inputs: forward(self.module, inputs).embeddings, weights, x, rows)

    def _read(
        self, run: Callable[[torch.Tensor], torch.Tensor], weights: Arrays, x: Rows, rows: NDArray[Any] | None
    ) -> NDArray[np.float32]:
        rows = existing_rows(x, rows)
        at_once = min(4096, rows_at_once(x))
        blocks = (dense(x[rows[top : top + at_once]]) for top in range(0, len(rows), at_once))
        with reproducible(0), torch.no_grad():
            self._load(weights)
            self.module.eval()
            parts = [run(self._tensor(block)) for block in blocks]
            # With no rows, one of zeros shows how many outputs there are.
            outputs = torch.cat(parts or [run(torch.zeros(1, *x.shape[1:], device=self.device))])
        flat: NDArray[np.float32] = outputs.reshape(len(outputs), -1)[: len(rows)].float().cpu().numpy()
        return flat

    def _train(self, request: TrainRequest) -> Trained:
        self._load(request.weights)
        self.module.train()
        training, indices = request.training, movable(self.module, request.frozen)
        tensors = list(self.module.state_dict(keep_vars=True).values())
        parameters = [tensors[index] for index in indices]
        anchors = [self._tensor((request.anchor or request.weights)[index]) for index in indices]
        correction = [self._tensor(request.correction[index]) for index in indices] if request.correction else []
        totals = {index: torch.zeros_like(tensors[index]) for index in indices}
        optimizer = _optimizer(parameters, training)
        batch_loss = self._batch_loss(request)
        with reproducible(request.seed):
            for inputs, targets in self._batches(request):
                if self._normalises_batches and len(inputs) == 1:  # one row has no variance: train on it twice over
                    inputs, targets = torch.cat([inputs, inputs]), torch.cat([targets, targets])
                loss = batch_loss(inputs, targets)
                if not parameters:
                    continue
                if training.proximal_mu:
                    drift = sum((now - then).square().sum() for now, then in zip(parameters, anchors, strict=True))
                    loss = loss + training.proximal_mu / 2 * drift
                for parameter in parameters:
                    parameter.grad = None
                loss.backward(inputs=parameters)
                for unused in (parameter for parameter in parameters if parameter.grad is None):
                    unused.grad = torch.zeros_like(unused)
                if training.clip_norm:
                    torch.nn.utils.clip_grad_norm_(parameters, training.clip_norm)
                for parameter, total, shift in zip(parameters, totals.values(), correction, strict=False):
                    total += parameter.grad
                    parameter.grad += shift
                optimizer.step()
        weights = self.weights()
        for index in request.frozen:  # buffers move in the forward pass
            weights[index][...] = request.weights[index]
        if not request.correction:
            return Trained(weights)
        means = {index: total / max(1, request.steps) for index, total in totals.items()}
        return Trained(
            weights,
            [_array(means.get(index, torch.zeros_like(tensors[index]))) for index in first_indices(self.module)],
        )

    def _batch_loss(self, request: TrainRequest) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
        loss, own = request.training.loss, request.own_loss
        if own is None:
            return lambda inputs, targets: loss_of(self.module(inputs), targets, loss)
        weights = self.module.state_dict(keep_vars=True)
        given = {name: self._tensor(array) for name, array in own.given.items()}
        others = {name: copy.deepcopy(self.module).eval().requires_grad_(False) for name in own.models}
        for name, other in others.items():
            self._load(own.models[name], other)

        def mean(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            seen, models = forward(self.module, inputs), {name: forward(each, inputs) for name, each in others.items()}
            return own_losses(own.function, loss, seen, inputs, targets, weights, models, given).mean()

        return mean

    def _batches(self, request: TrainRequest) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        x, count, size = request.x, len(request.rows), request.training.batch_size
        listed, at_once = existing_rows(x, request.rows), size * max(1, rows_at_once(x) // size)
        y, epochs, together = request.y, np.arange(request.training.epochs), 1 + _SHUFFLED_AT_ONCE // max(1, count)
        if count <= at_once:
            x, y, listed = dense(x[listed]), y[listed], np.arange(count)
        for some in np.split(epochs[:, None], range(together, len(epochs), together)):
            for order in listed[shuffled(np.arange(count), count, request.seed, some)]:
                for top in range(0, count, at_once):
                    rows = order[top : top + at_once]
                    inputs, targets = self._tensor(dense(x[rows])), self._tensor(dense(y[rows]))
                    yield from zip(inputs.split(size), targets.split(size), strict=True)

    def _tensor(self, array: NDArray[Any]) -> torch.Tensor:
        return tensor(array).to(self.device)

    def _load(self, weights: Arrays, module: torch.nn.Module | None = None) -> None:
        module = self.module if module is None else module
        module.load_state_dict(dict(zip(module.state_dict(), map(self._tensor, weights), strict=True)))
