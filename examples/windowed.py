"""Models over raw windows of history. From this folder:

flwr-iot run --task fleet --window 16 --personal scale --model windowed:convolution

`windowed:lstm` and `windowed:gru` run in the same way.
"""

import torch
from torch import nn


class OverTime(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.across = nn.Conv1d(inputs, 32, kernel_size=3)
        self.head = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, outputs))

    def forward(self, windows):  # (rows, window + 1, inputs), oldest first
        patterns = self.across(windows.transpose(1, 2)).relu()
        return self.head(torch.cat([patterns.mean(dim=2), patterns[:, :, -1]], dim=1))


class Recurrent(nn.Module):
    def __init__(self, kind, inputs, outputs):
        super().__init__()
        self.memory = kind(inputs, 32, batch_first=True)
        self.head = nn.Linear(32, outputs)

    def forward(self, windows):
        return self.head(self.memory(windows)[0][:, -1])


def convolution(inputs, outputs):
    return OverTime(inputs, outputs)


def lstm(inputs, outputs):
    return Recurrent(nn.LSTM, inputs, outputs)


def gru(inputs, outputs):
    return Recurrent(nn.GRU, inputs, outputs)
