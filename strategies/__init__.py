"""Strategies for any Flower project. They need Flower and NumPy alone; `classic` holds those of the older API."""

from .message_api import BestLocal, FedAvg, RuleStrategy
from .optimizers import Adam, Momentum, Yogi

__all__ = ["Adam", "BestLocal", "FedAvg", "Momentum", "RuleStrategy", "Yogi"]
