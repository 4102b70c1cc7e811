"""Reads a file of settings, whether a user wrote it or a run of any released format stored it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..settings.config import Config, overridden
from ..settings.files import anchored, read_toml
from ..settings.presets import PRESET_SETTINGS

# Formats 1 and 2 did not say which values were derived. These were, from the setting that they stand under.
_FOLLOWED_FROM = {
    "server_optimizer": ("server_lr", "server_momentum"),
    "preset": PRESET_SETTINGS,
    "optimizer": ("lr",),
    "window": ("gap", "lr"),
    "bin_size": ("quantiles",),
    "model": ("hidden", "trainer", "window"),
    "device": ("trainer",),
    "epsilon": ("dp_noise", "bound"),
    "false_alarm_rate": ("tune_threshold",),
}
_UNSAID_IN_FORMAT_1 = {
    "split": "random", "missing": ["none"], "window": 0, "personal": "none", "bound": False, "compare": False,
}  # fmt: skip


def _from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Spell out what it did without saying, and leave out the settings that it stored but ignored."""
    from ..settings.applicable import unmet

    settings = _UNSAID_IN_FORMAT_1 | stored
    values = dict(Config.checked(settings)) | {"named": settings.get("partition") == "column", "labelled": True}
    return {name: value for name, value in settings.items() if not unmet(name, values)}


def read_settings(path: Path, flags: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Read a file of settings, which `flags` override. A relative path to a table starts at the file."""
    content, version = read_toml(path)
    if 1 in (version, content.pop("began_in_format", None)):
        content = _from_format_1(content)
    config = Config.checked(content, f"{path}: ")
    settings = anchored({name: getattr(config, name) for name in config.model_fields_set}, path.parent)
    changed = {name for name, value in flags.items() if version in (1, 2) and settings.get(name) != value}
    if "epsilon" in settings and changed & {"rounds", "fraction", "delta"}:
        changed.add("epsilon")
    stale = {follower for name in changed for follower in _FOLLOWED_FROM.get(name, ())}
    return overridden({name: value for name, value in settings.items() if name not in stale}, flags)
