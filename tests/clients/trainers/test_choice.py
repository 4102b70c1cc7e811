"""Which trainer a network gets."""

import numpy as np
import pytest
import torch
from torch import nn
from trainer_cases import assert_same_training

from flwr_iot.clients.trainers.choice import trainer_for
from flwr_iot.clients.trainers.torch_trainer import TorchTrainer
from flwr_iot.clients.training import Training, TrainRequest


class Written(nn.Module):
    def __init__(self, forward, last_first=False):
        super().__init__()
        for name in ["head", "body"] if last_first else ["body", "head"]:
            self.add_module(name, nn.Linear(6, 1 if name == "head" else 6))
        self.written = forward

    def forward(self, rows):
        return self.written(self, rows)


def plain(net, rows):
    return net.head(net.body(rows).relu())


def stack(*between, **options):
    return nn.Sequential(nn.Linear(6, 6, **options), *between, nn.Linear(6, 1))


def changed(module, change):
    change(module)
    return module


def chosen(module, name="auto", device="cpu"):
    return trainer_for(lambda inputs, outputs: module, (6, 1), name, device, 0)


@pytest.mark.parametrize(
    ("module", "row_shape"),
    [
        (nn.Linear(6, 1), (6,)),
        (stack(nn.ReLU(inplace=True), nn.Dropout(0), nn.Identity()), (6,)),
        (Written(plain), (6,)),
        (Written(lambda net, rows: net.head(nn.functional.relu(net.body(rows.flatten(1)))).squeeze(-1)), (2, 3)),
        (nn.Sequential(nn.Flatten(), stack(nn.ReLU())), (2, 3)),
    ],
)
def test_a_stack_of_linear_layers_and_relus_is_fused(module, row_shape):
    rng, trainer, reference = np.random.default_rng(0), chosen(module), TorchTrainer(module)
    x, y = rng.normal(size=(30, *row_shape)).astype(np.float32), rng.normal(size=30)
    request = TrainRequest(reference.weights(), x, y, np.arange(25), Training("mse", "sgd", 0.05, 2, 8), 0)
    assert type(trainer).__name__ == "FusedTrainer"
    assert_same_training(request, trainer.train([request])[0], reference.train([request])[0])
    np.testing.assert_allclose(trainer.predict(request.weights, x), reference.predict(request.weights, x), atol=1e-6)


@pytest.mark.parametrize(
    "module",
    [
        stack(),
        stack(nn.Tanh()),
        stack(nn.ReLU(), nn.Dropout(0.1)),
        stack(nn.ReLU(), bias=False),
        nn.Sequential(stack(nn.ReLU()), nn.ReLU()),
        changed(stack(nn.ReLU()), lambda module: module[0].requires_grad_(False)),
        changed(stack(nn.ReLU()), lambda module: module[1].register_forward_hook(lambda *seen: 2 * seen[2])),
        changed(stack(nn.ReLU()), lambda module: module.register_buffer("unused", torch.ones(1))),
        Written(plain, last_first=True),
        Written(lambda net, rows: net.head((rows + net.body(rows)).relu())),
        Written(lambda net, rows: net.head(net.body(net.body(rows).relu()).relu())),
        Written(lambda net, rows: plain(net, rows) if net.training else plain(net, rows).sigmoid()),
        Written(lambda net, rows: plain(net, rows) if rows.sum() > 0 else -plain(net, rows)),
    ],
)
def test_any_other_module_takes_the_cohorts_step(module):
    assert type(chosen(module)).__name__ == "CompiledTrainer"
    with pytest.raises(ValueError, match="only linear layers"):
        chosen(module, "fused")


def test_a_trainer_for_a_gpu_can_be_made_where_there_is_none():
    trainer = chosen(stack(nn.ReLU()), device="cuda")
    assert (type(trainer).__name__, len(trainer.weights())) == ("CohortTrainer", 4)
