"""The simulation's round loop and clients on Flower's deployment runtime, where each device reads only its own file.

Flower starts a new process for every message to a device, so each app loads what is heavy only when it needs it.
"""

from .node import client_app
from .server import server_app

__all__ = ["client_app", "server_app"]
