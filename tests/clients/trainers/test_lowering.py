"""Lowered layers against torch's own."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.func import functional_call, vmap
from torch.utils._pytree import tree_leaves

from flwr_iot.clients.trainers.lowering import Lowered

LAYERS = [
    partial(nn.Conv1d, 4, 5, 3),
    partial(nn.Conv1d, 4, 5, 1, bias=False),
    partial(nn.Conv1d, 4, 5, 3, stride=2, padding=2, dilation=2),
    partial(nn.Conv1d, 4, 5, 4, padding="same"),
    partial(nn.Conv1d, 4, 5, 3, padding=1, padding_mode="circular"),
    partial(nn.Conv1d, 4, 6, 3, groups=2),
    *(
        partial(kind, 9, 5, **options)
        for kind in (nn.LSTM, nn.GRU)
        for options in ({}, {"batch_first": True, "bias": False}, {"num_layers": 2, "bidirectional": True})
    ),
    partial(nn.LSTM, 9, 5, proj_size=3),
]


def results_and_gradients(layer, *arguments):
    results = tree_leaves(layer(*arguments))
    loss = sum((result * torch.arange(result.numel()).view(result.shape).cos()).sum() for result in results)
    return results, torch.autograd.grad(loss, [arguments[0], *layer.parameters()])


@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:LSTM with projections")
@pytest.mark.parametrize("shape", [(3, 4, 9), (4, 9)], ids=["batch", "one row"])
@pytest.mark.parametrize("build", LAYERS)
def test_a_lowered_layer_gives_the_same_results_and_gradients(build, shape):
    torch.manual_seed(0)
    layer, inputs = build(), torch.randn(shape, requires_grad=True)
    with Lowered():
        lowered = results_and_gradients(layer, inputs)
    torch.testing.assert_close(lowered, results_and_gradients(layer, inputs))


def test_a_given_first_state_counts():
    torch.manual_seed(0)
    layer, inputs = nn.LSTM(9, 5, 2), torch.randn(3, 4, 9, requires_grad=True)
    start = tuple(torch.randn(2, 2, 4, 5))
    with Lowered():
        lowered = results_and_gradients(layer, inputs, start)
    torch.testing.assert_close(lowered, results_and_gradients(layer, inputs, start))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_vmap_can_run_a_lowered_layer_for_several_clients(kind):
    layers, inputs = [kind(9, 5), kind(9, 5)], torch.randn(3, 4, 9)
    weights, _ = torch.func.stack_module_state(layers)
    with Lowered():
        outputs = vmap(lambda each: functional_call(layers[0], each, (inputs,))[0])(weights)
    torch.testing.assert_close(outputs[1], layers[1](inputs)[0])
