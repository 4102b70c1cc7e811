"""Tells when the code behind a run has changed, so that a study never serves an old result for it."""

import hashlib
import importlib.metadata
import sys
from collections.abc import Iterable
from functools import cache
from modulefinder import ModuleFinder
from pathlib import Path

from .. import plugins


@cache
def _our_own() -> bytes:
    package = Path(__file__).parents[1]
    # One level at a time, since in a checkout the three libraries are links, which rglob would not follow.
    sources = [
        *package.glob("*.py"),
        *(path for part in package.iterdir() if part.is_dir() for path in part.rglob("*.py")),
    ]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).digest()


def _users(reference: str) -> Iterable[bytes]:
    """Yield the source of a module and of all that it imports from beside it. An installed one also has a version."""
    if plugins.is_object(reference):  # its name holds a digest of it
        return
    plugins.load(reference)
    name = reference.partition(":")[0]
    while name not in sys.modules:  # `pkg.module.name` loads too
        name = name.rpartition(".")[0]
    if not (file := getattr(sys.modules[name], "__file__", None)):
        return
    path, files = Path(file), {file}
    if plugins.is_installed(path):
        distributions = importlib.metadata.packages_distributions().get(name.partition(".")[0], ())
        yield from (importlib.metadata.version(each).encode() for each in distributions)
    elif path.suffix == ".py":
        folders = (entry for entry in sys.path if entry and Path(entry).is_dir())
        own = [each for each in folders if not (plugins.is_installed(Path(each)) or each.startswith(sys.base_prefix))]
        finder = ModuleFinder(own, excludes=["flwr_iot"])
        if name == "__main__":
            finder.run_script(file)
        else:
            finder.import_hook(name)
        files |= {found for module in finder.modules.values() if (found := getattr(module, "__file__", None))}
    yield from (Path(each).read_bytes() for each in sorted(files))


def code_digest(references: Iterable[str]) -> str:
    return hashlib.sha256(b"".join([_our_own(), *(part for each in references for part in _users(each))])).hexdigest()
