"""Eager PyTorch on a bare process pool, with tensor slices in place of a DataLoader."""

import torch
import work
from torch.nn import functional

OPTIMIZERS = {
    "rmsprop": lambda weights, lr: torch.optim.RMSprop(weights, lr, alpha=0.9, eps=1e-7),
    "adam": lambda weights, lr: torch.optim.Adam(weights, lr, eps=1e-7),
    "sgd": torch.optim.SGD,
}


def train(start: work.Arrays, client: int) -> work.Arrays:
    torch.set_num_threads(1)
    settings, (x, y) = work.settings(), map(torch.from_numpy, work.arrays(client))
    weights = [torch.tensor(array, requires_grad=True) for array in start]
    optimizer = OPTIMIZERS[settings.optimizer](weights, settings.lr)
    loss_of = functional.binary_cross_entropy_with_logits if settings.loss == "binary" else functional.mse_loss
    for _ in range(settings.local_epochs):
        order = torch.randperm(len(y))
        for values, targets in zip(
            x[order].split(settings.batch_size), y[order].split(settings.batch_size), strict=True
        ):
            for layer in range(0, len(weights), 2):
                values = functional.linear(values.relu() if layer else values, *weights[layer : layer + 2])
            optimizer.zero_grad()
            loss_of(values, targets).backward()
            optimizer.step()
    return [tensor.detach().numpy() for tensor in weights]


if __name__ == "__main__":
    work.run_pool(train)
