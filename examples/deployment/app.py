from flwr_iot.deployment import client_app, server_app

__all__ = ["client_app", "server_app"]
