"""Federated methods, each with both of its halves in one file. These names need Flower and NumPy alone."""

from ..strategies import Algorithm, Kept, Learner, Mean, Payload, Round, Step, Total, Update, Wrapper, trainable
from .ditto import Ditto
from .fednova import FedNova
from .fedper import FedPer
from .fedprox import FedProx
from .finetune import FineTuned
from .scaffold import Scaffold

__all__ = [
    "Algorithm", "Ditto", "FedNova", "FedPer", "FedProx", "FineTuned", "Kept", "Learner", "Mean", "Payload", "Round",
    "Scaffold", "Step", "Total", "Update", "Wrapper", "trainable",
]  # fmt: skip
