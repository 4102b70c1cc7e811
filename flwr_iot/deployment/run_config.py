"""The settings that a deployment takes, as the Flower app that declares them and as a run's config."""

import shlex
from collections.abc import Mapping
from typing import Any

import tomli_w

from ..algorithms.catalogue import check_deployable
from ..errors import SettingsError, require
from ..settings.config import FAULTS, Config, group_of

SIMULATION_ONLY = {
    *(name for name in Config.model_fields if group_of(name) in (FAULTS, None)), "partition", "alpha", "shards",
    "sort_by", "exchange", "compare", "train_rows", "client_per_column", "incidents",
    "mods", "engine", "workers", "ray_address",
}  # fmt: skip
_CLIENT_TIMEOUT = 600

_APP = """from flwr_iot.deployment import client_app, server_app

__all__ = ["client_app", "server_app"]
"""
_PROJECT = """[project]
name = "flwr-iot-deployment"
version = "1.0.0"
description = "flwr-iot on Flower's deployment runtime"
# Install flwr-iot on the server and on each device. Flower would look for anything listed here in a package index.
dependencies = []

[tool.flwr.app]
publisher = "example"

[tool.flwr.app.components]
serverapp = "app:server_app"
clientapp = "app:client_app"

# The flags of `flwr-iot run` that apply to real devices. An empty one takes its default.
[tool.flwr.app.config]
"""


def app_files() -> dict[str, str]:
    """Flower overrides only the keys that an app declares, so this one declares all."""
    keys: dict[str, Any] = {name.replace("_", "-"): "" for name in Config.model_fields if name not in SIMULATION_ONLY}
    return {"app.py": _APP, "pyproject.toml": _PROJECT + tomli_w.dumps(keys | {"client-timeout": _CLIENT_TIMEOUT})}


def read_run_config(run_config: Mapping[str, Any]) -> Config:
    given = {name.replace("-", "_"): value for name, value in run_config.items() if value != ""}
    for name in given:
        require(name not in SIMULATION_ONLY, f"{name} belongs to simulations, and cannot be set in a deployment.")
    for name in ("out", "clients"):
        require(name in given, f"The run config needs {name}.")
    try:
        arguments = {"set": shlex.split(str(given["set"]))} if "set" in given else {}  # a run config has no lists
    except ValueError as error:
        raise SettingsError(f"The run config: set {given['set']!r}: {error}.") from None
    config = Config.checked({"client_timeout": _CLIENT_TIMEOUT} | given | arguments, "The run config: ")
    require(
        config.personal != "alone",
        "With personal = alone, the devices share nothing. Use `flwr-iot run` on each table instead.",
    )
    check_deployable(config.strategy)
    return config.but(out=config.out and config.out.expanduser().absolute(), compare=False)
