"""Writes the two reference pages from the code: `python docs/generate.py`."""

import ast
import importlib
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path

from flwr_iot.settings.config import GROUPS, Config, described, flag, group_of
from flwr_iot.settings.presets import PRESETS, ROUNDS_ON_SHORT_LOGS, SHORT_LOG_ROWS
from flwr_iot.strategies import Weights

HERE = Path(__file__).parent
NOTICE = "<!-- Written by docs/generate.py. Edit the code, and run that. -->"
PUBLIC = {
    "flwr_iot": None,
    "flwr_iot.fitting": ["Fitted"],
    "flwr_iot.prediction": ["Prediction"],
    "flwr_iot.strategies": None,
    "flwr_iot.strategies.algorithm": ["LocalModel"],
    "flwr_iot.algorithms": [
        "Scaffold", "FedNova", "FedProx", "FineTuned", "FedPer", "Ditto", "FedBuff", "HierFAVG", "IFCA", "Oort", "Moon",
        "FedLC", "FedProto",
    ],
    "flwr_iot.clients": ["RebalancingClient", "Training", "Batch", "reply"],
    "flwr_iot.clients.trainers.choice": ["trainer_for"],
    "flwr_iot.engines": ["run_app"],
    "flwr_iot.datasets.synthetic_fleet": ["fleet"],
}  # fmt: skip


def settings() -> Iterator[str]:
    yield "# Settings\n"
    yield "These are the flags of `flwr-iot run`. In `Config`, in a `--config` file and in a study, write them with"
    yield "underscores, as in `local_epochs = 2`. A switch whose default varies can be turned off with `--no-`, as in"
    yield "`--no-bound`. The [presets' defaults](#presets) are at the end of this page.\n"
    for group in GROUPS:
        yield f"## {group}\n\n| Flag | Meaning | Default |\n|---|---|---|"
        for name in Config.model_fields:
            if group_of(name) == group:
                meaning, default = described(name)
                yield f"| `{flag(name)}` | {meaning} | {default or ''} |"
        yield ""
    yield "## Presets\n"
    yield "A preset's first row applies to all tables. Later rows override it for a regression, a forecast, or a fleet,"
    yield f"which is a table that names its devices. If a fleet has fewer than {SHORT_LOG_ROWS:,} rows for each device"
    yield f"and the run is not private, the recipe runs {ROUNDS_ON_SHORT_LOGS['recipe']} rounds.\n"
    yield "| Preset | Tables | Values |\n|---|---|---|"
    for preset, parts in PRESETS.items():
        for tables, values in parts.items():
            yield f"| `{preset}` | {tables} | {', '.join(f'`{name}={value!r}`' for name, value in values.items())} |"


def prose(docstring: str | None) -> str:
    """Turn the `Args:` of a docstring into a list, and drop its doctest."""
    text = re.sub(r"\n+>>>.*", "", inspect.cleandoc(docstring or ""), flags=re.DOTALL).replace("Args:\n", "")
    return re.sub(r"^    (\w+):", r"- `\1`:", re.sub(r"\n {8}", " ", text), flags=re.MULTILINE)


def signature(name: str, function: Callable) -> str:
    """Leave out the types, and any default that is no plain value."""
    parameters = [
        each.replace(annotation=each.empty, default=each.default if is_plain(each.default) else ...)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return f"`{name}{inspect.Signature(parameters)}`".replace("Ellipsis", "…")


def is_plain(default: object) -> bool:
    return default is inspect.Parameter.empty or isinstance(default, int | float | str | tuple | None)


def members(owner: ast.ClassDef, found: type) -> Iterator[str]:
    for node, following in pairwise([*owner.body, None]):
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_") and ast.get_docstring(node):
            member = getattr(found, node.name)
            label = signature(node.name, member) if callable(member) else f"`{node.name}`"
            yield f"{label} | {inspect.getdoc(member)}"
        elif isinstance(node, ast.AnnAssign) and isinstance(following, ast.Expr):
            yield f"`{node.target.id}` | {following.value.value}"


def entry(name: str, found: object) -> Iterator[str]:
    yield f"### {name}\n"
    if found is Weights:
        yield "A model's NumPy arrays, in a dict by name.\n"
        return
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(found))).body
    if found is not Config and not getattr(found, "_is_protocol", False) and not name.endswith("Error"):
        yield signature(name, found) + "\n"
    yield prose(ast.get_docstring(node)) + "\n"
    if found is Config:
        yield "It takes every [setting](settings.md). `config.but(**changes)` returns a changed copy.\n"
    elif isinstance(node, ast.ClassDef) and (rows := [f"| {' '.join(row.split())} |" for row in members(node, found)]):
        yield from ("| Member | Meaning |\n|---|---|", *rows, "")


def api() -> Iterator[str]:
    yield "# Python API\n"
    yield "[Running](running.md#from-python) and [Add a method](tutorial-method.md) show these names in use.\n"
    for path, names in PUBLIC.items():
        module = importlib.import_module(path)
        yield f"## `{path}`\n"
        for name in names or module.__all__:
            yield from entry(name, getattr(module, name))


def pages() -> dict[Path, str]:
    return {HERE / f"{page.__name__}.md": "\n".join([NOTICE, *page()]).rstrip() + "\n" for page in (settings, api)}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
