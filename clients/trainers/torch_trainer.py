"""The torch trainer: any `nn.Module`, on any device."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from ..training import ADAM_BETAS, EPSILON, RMSPROP_DECAY, Arrays, Rows, Training, dense

_LOSSES: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "binary": functional.binary_cross_entropy_with_logits,
    "multiclass": functional.cross_entropy,
    "mse": functional.mse_loss,
    "mae": functional.l1_loss,
}
_OPTIMIZERS: dict[str, Callable[[Any, float], torch.optim.Optimizer]] = {
    "rmsprop": lambda weights, lr: torch.optim.RMSprop(weights, lr, alpha=RMSPROP_DECAY, eps=EPSILON, foreach=True),
    "adam": lambda weights, lr: torch.optim.Adam(weights, lr, betas=ADAM_BETAS, eps=EPSILON, foreach=True),
    "sgd": lambda weights, lr: torch.optim.SGD(weights, lr, foreach=True),
}
_MOST_FLOATS_AT_ONCE = 1 << 22


@contextmanager
def reproducible(seed: int) -> Iterator[None]:
    """Seed torch and hold it to one thread, since sums depend on the thread count. Both are put back."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            if torch.cuda.is_initialized():
                torch.cuda.manual_seed_all(seed)
            yield
    finally:
        torch.set_num_threads(threads)


class TorchTrainer:
    """Trains `module`, which maps a batch of rows to raw outputs: logits, or the regression's value."""

    def __init__(self, module: torch.nn.Module, device: str = "cpu") -> None:
        self.module = module.to(device)
        self.device = device
        self._normalises_batches = any("BatchNorm" in type(part).__name__ for part in module.modules())

    def weights(self) -> Arrays:
        return [tensor.cpu().numpy().copy() for tensor in self.module.state_dict().values()]

    def train(
        self, weights: Arrays, x: Rows, y: NDArray[Any], orders: Iterable[NDArray[Any]], training: Training, seed: int
    ) -> Arrays:
        self._load(weights)
        self.module.train()
        parameters = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        anchors = [parameter.detach().clone() for parameter in parameters]
        optimizer, loss_of = _OPTIMIZERS[training.optimizer](parameters, training.lr), _LOSSES[training.loss]
        by_class = training.loss == "multiclass"
        with reproducible(seed):
            for inputs, targets in self._batches(x, y.astype(np.int64 if by_class else np.float32), orders, training):
                if self._normalises_batches and len(inputs) == 1:  # one row has no variance: train on it twice over
                    inputs, targets = torch.cat([inputs, inputs]), torch.cat([targets, targets])
                for parameter in parameters:
                    parameter.grad = None
                outputs = self.module(inputs)
                loss = loss_of(outputs, targets if by_class else targets.view_as(outputs))
                if training.proximal_mu:
                    drift = sum((now - then).square().sum() for now, then in zip(parameters, anchors, strict=True))
                    loss = loss + training.proximal_mu / 2 * drift
                loss.backward()
                if training.clip_norm:
                    torch.nn.utils.clip_grad_norm_(parameters, training.clip_norm)
                optimizer.step()
        return self.weights()

    def predict(self, weights: Arrays, x: Rows) -> NDArray[np.float32]:
        self._load(weights)
        self.module.eval()
        at_once = min(4096, max(1, _MOST_FLOATS_AT_ONCE // x.shape[1]))
        with reproducible(0), torch.no_grad():
            blocks = [self.module(self._tensor(dense(x[top : top + at_once]))) for top in range(0, x.shape[0], at_once)]
        outputs: NDArray[np.float32] = torch.cat(blocks).reshape(x.shape[0], -1).float().cpu().numpy()
        return outputs

    def _batches(
        self, x: Rows, y: NDArray[Any], orders: Iterable[NDArray[Any]], training: Training
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        size = training.batch_size
        at_once = size * max(1, _MOST_FLOATS_AT_ONCE // (size * int(np.prod(x.shape[1:]))))
        if x.shape[0] <= at_once:
            x = dense(x)
        for order in (order for block in orders for order in block):
            for top in range(0, len(order), at_once):
                rows = order[top : top + at_once]
                yield from zip(self._tensor(dense(x[rows])).split(size), self._tensor(y[rows]).split(size), strict=True)

    def _tensor(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(np.require(array, requirements="W")).to(self.device)

    def _load(self, weights: Arrays) -> None:
        self.module.load_state_dict(dict(zip(self.module.state_dict(), map(self._tensor, weights), strict=True)))
