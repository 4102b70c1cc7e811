"""Writes a run's model in a form that runs without flwr-iot."""
