"""The simulation's round loop and clients, for Flower's deployment runtime, where each node reads only its own file."""

from .node import client_app
from .server import server_app

__all__ = ["client_app", "server_app"]
