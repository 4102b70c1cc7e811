"""Loads a user's own strategy, model or mod from `pkg.module:name`, and gives such a name to one that is an object."""

import copy
import hashlib
import pickle
import pkgutil
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from .errors import SettingsError

_packages: set[str] = set()

_objects: dict[str, bytes] = {}
"""What no other process could import, such as a class from a notebook's cell, pickled and by name."""


def _copy_of(module: Any, _inputs: int, _outputs: int) -> Any:
    return copy.deepcopy(module)


def name_of(given: Any) -> str:
    """Return a name by which `load` finds a class, a function or an instance, here and on this run's workers."""
    from ray import cloudpickle

    is_instance = not hasattr(given, "__qualname__")
    kind = type(given) if is_instance else given
    name = f"{kind.__module__}:{kind.__qualname__}"
    with suppress(ImportError, AttributeError, ValueError):
        if kind.__module__ != "__main__" and pkgutil.resolve_name(name) is given:
            return name
    try:
        is_module = is_instance and hasattr(given, "named_parameters")
        pickled: bytes = cloudpickle.dumps(partial(_copy_of, given) if is_module else given)
    except Exception as error:  # pickling runs the user's code
        raise ValueError(f"cannot be sent to workers: {error}") from None
    name += f"{'()' if is_instance else ''}#{hashlib.sha256(pickled).hexdigest()[:8]}"
    _objects[name] = pickled
    return name


def objects() -> dict[str, bytes]:
    return dict(_objects)


def with_objects(given: dict[str, bytes], then: Callable[[], Any] = tuple) -> Any:
    """Take over another process's `objects`."""
    _objects.update(given)
    return then()


def is_object(reference: str) -> bool:
    return reference in _objects


def load(reference: str) -> Any:
    if reference in _objects:
        return pickle.loads(_objects[reference])
    name, _, digest = reference.partition("#")
    if digest:  # a later process may have run the same cell
        with suppress(ImportError, AttributeError, ValueError):
            return pkgutil.resolve_name(name)
        raise SettingsError(
            f"{name} was passed as an object, which is not stored with a run. Define it again "
            "first, or put a class or a function in a module and pass that."
        )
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
