"""Writes a run's model in a form that runs without flwr-iot."""

from .writing import export

__all__ = ["export"]
