"""Strategies and algorithms for any Flower project. They need Flower and NumPy alone.

`classic` holds the strategies of Flower's older API.
"""

from .accounting import epsilon_spent, noise_for
from .algorithm import Algorithm, Learner, Wrapper
from .bounding import Bounded
from .compression import Compressed
from .groups import GroupMeans
from .message_api import AlgorithmStrategy, BestLocal, FedAvg, RuleStrategy
from .optimizers import Adam, Momentum, Smoothed, Stepped, Yogi
from .privacy import Private
from .records import answer
from .rounds import Choice, Edges, Report, Round, Served, Start, Step
from .rules import Best
from .sums import Kept, Mean, Total
from .updates import Payload, Update, Weights, trainable

__all__ = [
    "Adam", "Algorithm", "AlgorithmStrategy", "Best", "BestLocal", "Bounded", "Choice", "Compressed", "Edges", "FedAvg",
    "GroupMeans", "Kept", "Learner", "Mean", "Momentum", "Payload", "Private", "Report", "Round", "RuleStrategy",
    "Served", "Smoothed", "Start", "Step", "Stepped", "Total", "Update", "Weights", "Wrapper", "Yogi", "answer",
    "epsilon_spent", "noise_for", "trainable",
]  # fmt: skip
