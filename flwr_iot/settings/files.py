"""Settings in TOML files: those that a user writes, and those that a run stores."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from ..errors import SettingsError
from .config import DATA_FRAME, FORMAT, PATHS, Config
from .presets import PRESET_SETTINGS

# Stored values that were worked out from another setting, and so go when a flag changes that one.
_FOLLOW_FROM = {
    "server_optimizer": ("server_lr", "server_momentum"),
    "preset": PRESET_SETTINGS,
    "window": ("gap",),
    "bin_size": ("quantiles",),
    "model": ("hidden", "trainer", "window"),
    "device": ("trainer",),
    "epsilon": ("dp_noise", "bound"),
    "false_alarm_rate": ("tune_threshold",),
}


def check_format(version: Any, path: Path) -> int:
    if str(version) not in map(str, range(1, FORMAT + 1)):
        raise SettingsError(f"{path} has format {version}, and this release reads up to {FORMAT}. Upgrade flwr-iot.")
    return int(version)


def read_toml(path: Path) -> tuple[dict[str, Any], int | None]:
    """Return a file's content, and its format if a run or a study stored it."""
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise SettingsError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    version = check_format(content.pop("format"), path) if "format" in content else None
    return content, version


def upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    """Spell out what format 1 did without saying."""
    return {
        "began_in_format": 1, "split": "random", "missing": ["none"], "window": 0, "personal": "none", "bound": False,
        "compare": False,
    } | settings  # fmt: skip


def read_settings(path: Path, flags: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Read a file of settings, which `flags` override. A relative path to a table starts at the file."""
    content, version = read_toml(path)
    config = Config.checked(upgraded(content) if version == 1 else content, f"{path}: ")
    settings = anchored({name: getattr(config, name) for name in config.model_fields_set}, path.parent)
    changed = {name for name, value in flags.items() if version and settings.get(name) != value}
    if "epsilon" in settings and changed & {"rounds", "fraction", "delta"}:
        changed.add("epsilon")
    stale = {follower for name in changed for follower in _FOLLOW_FROM.get(name, ())}
    return {name: value for name, value in settings.items() if name not in stale} | dict(flags)


def anchored(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    paths = {name: settings.get(name) for name in PATHS}
    named = {name: path for name, path in paths.items() if isinstance(path, str) and path != DATA_FRAME}
    return settings | {name: str(folder / Path(path).expanduser()) for name, path in named.items()}


def settings_file(config: Config) -> bytes:
    return tomli_w.dumps({"format": FORMAT, **config.stored()}).encode()
