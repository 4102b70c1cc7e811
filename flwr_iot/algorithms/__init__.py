"""Federated methods, each with both of its halves in one file. These names need Flower and NumPy alone."""

from ..strategies import (
    Algorithm,
    Choice,
    Edges,
    GroupMeans,
    Kept,
    Learner,
    Mean,
    Payload,
    Report,
    Round,
    Served,
    Start,
    Step,
    Total,
    Update,
    Wrapper,
    trainable,
)
from .ditto import Ditto
from .fedbuff import FedBuff
from .fedlc import FedLC
from .fednova import FedNova
from .fedper import FedPer
from .fedproto import FedProto
from .fedprox import FedProx
from .finetune import FineTuned
from .hierfavg import HierFAVG
from .ifca import IFCA
from .moon import Moon
from .oort import Oort
from .scaffold import Scaffold

__all__ = [
    "IFCA", "Algorithm", "Choice", "Ditto", "Edges", "FedBuff", "FedLC", "FedNova", "FedPer", "FedProto", "FedProx",
    "FineTuned", "GroupMeans", "HierFAVG", "Kept", "Learner", "Mean", "Moon", "Oort", "Payload", "Report", "Round",
    "Scaffold", "Served", "Start", "Step", "Total", "Update", "Wrapper", "trainable",
]  # fmt: skip
