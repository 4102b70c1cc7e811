"""Convolutions and recurrent layers as plain matrix products, which `vmap` can batch and the compiler can fuse."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class Lowered(TorchFunctionMode):
    """Within it, `Conv1d`, `LSTM` and `GRU` give their usual results from their usual weights, by way of products."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        lowered = _LOWERED[function](*args, **kwargs or {}) if function in _LOWERED else None
        return function(*args, **kwargs or {}) if lowered is None else lowered


def _convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:  # fmt: skip
    if groups != 1:
        return None
    stride, padding, dilation = map(_single, (stride, padding, dilation))
    reach = dilation * (weight.shape[2] - 1)
    sides = {"valid": (0, 0), "same": (reach // 2, reach - reach // 2)}.get(padding, (padding, padding))
    over_time = functional.pad(input.transpose(-1, -2), (0, 0, *sides))
    starts = over_time.shape[-2] - reach
    taps = [over_time[..., first : first + starts : stride, :] for first in range(0, reach + 1, dilation)]
    return functional.linear(torch.cat(taps, -1), weight.transpose(1, 2).flatten(1), bias).transpose(-1, -2)


def _single(setting: Any) -> Any:
    return setting if isinstance(setting, int | str) else setting[0]


def _lstm(
    sequence: Tensor, state: Sequence[Tensor], of_input: Tensor, of_hidden: Tensor, *biases: Tensor
) -> Iterator[Sequence[Tensor]]:
    """Yield the hidden state and the cell after each time step."""
    hidden, cell = state
    for from_input in functional.linear(sequence, of_input, biases[0] + biases[1] if biases else None):
        add, keep, new, show = (from_input + functional.linear(hidden, of_hidden)).chunk(4, 1)
        cell = keep.sigmoid() * cell + add.sigmoid() * new.tanh()
        hidden = show.sigmoid() * cell.tanh()
        yield hidden, cell


def _gru(
    sequence: Tensor, state: Sequence[Tensor], of_input: Tensor, of_hidden: Tensor, *biases: Tensor
) -> Iterator[Sequence[Tensor]]:
    (hidden,) = state
    for from_input in functional.linear(sequence, of_input, *biases[:1]):
        reset, keep, new = from_input.chunk(3, 1)
        hidden_reset, hidden_keep, hidden_new = functional.linear(hidden, of_hidden, *biases[1:]).chunk(3, 1)
        new = (new + (reset + hidden_reset).sigmoid() * hidden_new).tanh()
        hidden = new + (keep + hidden_keep).sigmoid() * (hidden - new)
        yield (hidden,)


def _recurrent(one_layer: Callable[..., Any], inputs: Tensor, *arguments: Any) -> tuple[Tensor, ...] | None:
    """Run all the layers and directions, with the arguments and results of `torch.lstm` and `torch.gru`."""
    start, weights, biased, layers, dropout, training, bidirectional, batch_first = arguments
    if not isinstance(biased, bool):  # packed sequences have other arguments
        return None
    start, directions, each = [start] if torch.is_tensor(start) else start, 1 + bidirectional, 4 if biased else 2
    if len(weights) != layers * directions * each:  # an LSTM with projections
        return None
    sequence, ends = inputs.transpose(0, 1) if batch_first else inputs, []
    for layer in range(layers):
        sequence, outputs = functional.dropout(sequence, dropout, training) if layer else sequence, []
        for backwards in range(directions):
            place = layer * directions + backwards
            first, own = [part[place] for part in start], weights[place * each : (place + 1) * each]
            states = list(one_layer(sequence.flip(0) if backwards else sequence, first, *own))
            outputs.append(torch.stack([state[0] for state in (reversed(states) if backwards else states)]))
            ends.append(states[-1])
        sequence = torch.cat(outputs, 2)
    return sequence.transpose(0, 1) if batch_first else sequence, *map(torch.stack, zip(*ends, strict=True))


_LOWERED: dict[Any, Callable[..., Any]] = {
    torch.conv1d: _convolution,
    torch.lstm: partial(_recurrent, _lstm),
    torch.gru: partial(_recurrent, _gru),
}
