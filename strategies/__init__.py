"""Strategies and algorithms for any Flower project. They need Flower and NumPy alone.

`classic` holds the strategies of Flower's older API.
"""

from .accounting import epsilon_spent, noise_for
from .algorithm import Algorithm, Learner, Round, Step, Wrapper
from .bounding import Bounded
from .compression import Compressed
from .message_api import AlgorithmStrategy, BestLocal, FedAvg, RuleStrategy
from .optimizers import Adam, Momentum, Smoothed, Stepped, Yogi
from .privacy import Private
from .records import answer
from .rules import Best
from .sums import Kept, Mean, Total
from .updates import Payload, Update, trainable

__all__ = [
    "Adam", "Algorithm", "AlgorithmStrategy", "Best", "BestLocal", "Bounded", "Compressed", "FedAvg", "Kept", "Learner",
    "Mean", "Momentum", "Payload", "Private", "Round", "RuleStrategy", "Smoothed", "Step", "Stepped", "Total", "Update",
    "Wrapper", "Yogi", "answer", "epsilon_spent", "noise_for", "trainable",
]  # fmt: skip
