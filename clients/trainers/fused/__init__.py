"""The fused trainer. Importing it loads numba."""

from .trainer import FusedTrainer, compile_kernels

__all__ = ["FusedTrainer", "compile_kernels"]
