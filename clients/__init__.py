"""Flower clients that rebalance and then train. torch, numba and imbalanced-learn load only when they are used."""

from .client import RebalancingClient, reply
from .network import default_hidden, initial_weights, mlp
from .own_loss import Batch
from .rebalancing.outcomes import Outcome
from .rebalancing.rebalancer import REBALANCERS, Rebalancer
from .training import Trainer, Training

__all__ = [
    "REBALANCERS",
    "Batch",
    "Outcome",
    "Rebalancer",
    "RebalancingClient",
    "Trainer",
    "Training",
    "default_hidden",
    "initial_weights",
    "mlp",
    "reply",
]
