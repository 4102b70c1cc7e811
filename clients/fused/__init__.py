"""The fused trainer. Importing it loads numba."""

from .trainer import FusedTrainer

__all__ = ["FusedTrainer"]
