"""Settings in TOML files: those that a user writes, and those that a run stores."""

import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from ..errors import SettingsError
from .config import DATA_FRAME, FORMAT, PATHS, Config
from .profiles import ASSUMED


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


def anchored(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    paths = {name: settings.get(name) for name in PATHS}
    named = {name: path for name, path in paths.items() if isinstance(path, str) and path != DATA_FRAME}
    files = {name: path for name, path in named.items() if (name, path) != ("profiles", ASSUMED)}
    return settings | {name: str(folder / Path(path).expanduser()) for name, path in files.items()}


def settings_file(config: Config) -> bytes:
    return tomli_w.dumps({"format": FORMAT, **config.stored()}).encode()
