"""Keeps what the user chose apart from what a run worked out, so that a change leaves no stale value behind."""

import json
import zlib
from typing import Any

from .config import PATHS, Config

WHERE_TO_RUN = ("engine", "workers", "ray_address", "client_timeout")
_FROM, _AUTO = "from", "auto"
"""Beside the values: a checksum of the settings that they came from, and those that the user set to auto."""


def _checksum(chosen: dict[str, Any]) -> int:
    telling = {name: value for name, value in chosen.items() if name not in (*WHERE_TO_RUN, "derived")}
    return zlib.crc32(json.dumps(telling, sort_keys=True).encode())


def _chosen(config: Config) -> dict[str, Any]:
    """A derived value that was edited in the file counts as chosen."""
    derived = config.derived or {}
    return {name: value for name, value in config.stored().items() if derived.get(name) != value}


def with_derived(given: Config, resolved: Config) -> Config:
    """Return the resolved settings, with a record of those that the user did not choose."""
    chosen, stored = _chosen(given), resolved.stored()
    derived = {
        name: value for name, value in stored.items() if chosen.get(name) != value and name not in (*PATHS, "derived")
    }
    auto = [name for name in derived if chosen.get(name) == "auto" or name in (given.derived or {}).get(_AUTO, ())]
    source = _checksum({name: value for name, value in stored.items() if name not in derived})
    return resolved.but(derived=derived | {_AUTO: auto, _FROM: source})


def without_stale(config: Config) -> Config:
    """Once a setting has changed, all that was derived is left open again."""
    if not config.derived or config.derived.get(_FROM) == _checksum(chosen := _chosen(config)):
        return config
    kept = {name: getattr(config, name) for name in config.model_fields_set if name in chosen or name == "out"}
    return Config(**dict.fromkeys(config.derived.get(_AUTO, ()), "auto") | kept | {"derived": None})
