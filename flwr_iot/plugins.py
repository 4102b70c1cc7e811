"""Loads a user's own strategy, model or mod from `pkg.module:name`."""

import pkgutil
import sys
from pathlib import Path
from typing import Any

from .errors import SettingsError

_packages: set[str] = set()


def load(reference: str) -> Any:
    # The `flwr-iot` script, unlike `python`, does not look in the working folder.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        found = pkgutil.resolve_name(reference)
    except Exception as error:  # importing runs the user's code
        raise SettingsError(f"Cannot load {reference}: {type(error).__name__}: {error}") from None
    _packages.add(reference.replace(":", ".").partition(".")[0])
    return found


def loaded_sources() -> list[Path]:
    """Return the files and folders of the user's code that is not installed, which a cluster has to be sent."""
    modules = [sys.modules[name] for name in sorted(_packages) if hasattr(sys.modules.get(name), "__file__")]
    paths = [
        Path(next(iter(module.__path__)) if hasattr(module, "__path__") else str(module.__file__)) for module in modules
    ]
    return [path for path in paths if not is_installed(path) and path.exists()]


def is_installed(path: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(path.parts))
