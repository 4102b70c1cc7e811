"""Picks the form and the device of an export, and writes its file without losing another."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import LOG, SettingsError, require, suggest
from ..models.model import DESCRIPTION_FILE, PERSONAL_FILE, WEIGHTS_FILE, Model
from ..store.folder import refuse_unwritable, write_files
from ..store.layout import EXPORT_FILES
from ..store.results import Results
from . import c_header, onnx_graph

_SEAL = "flwr-iot export "


@dataclass(frozen=True)
class _Form:
    render: Callable[[Model], tuple[bytes, list[str]]]
    """Returns the file, and what is worth saying about it."""
    footnote: Callable[[str], bytes]
    """Returns bytes that carry a text at the file's end, and change nothing else."""

    def seal(self, content: bytes, model_files: bytes) -> bytes:
        """Tie a file to its model, so that neither another model's nor an edited one passes for it."""
        digest = hashlib.sha256(model_files)
        digest.update(content)
        return self.footnote(_SEAL + digest.hexdigest())


_FORMS = {".onnx": _Form(onnx_graph.render, onnx_graph.footnote), ".h": _Form(c_header.render, c_header.footnote)}


def export(
    run: str | Path,
    out: str | Path | None = None,
    *,
    client: str | None = None,
    tell: Callable[[str], object] = LOG.warning,
) -> Path:
    """Write a run's model as one file that takes the raw columns, and return its path.

    Args:
        run: A finished run's folder.
        out: A file that ends in `.onnx`, or in `.h` for a C header. By default, `model.onnx` in the run's folder.
        client: The device whose own weights and scale to write. By default, those that a new device gets.
        tell: Gets each remark, such as the flash and RAM that a header needs.
    """
    folder, model = Path(run), Model.load(run)
    path = folder / EXPORT_FILES[0] if out is None else Path(out)
    require(not path.is_dir(), f"{path} is a folder. --out names a file.")
    if (form := _FORMS.get(path.suffix.lower())) is None:
        raise SettingsError(f"{path} ends in neither .onnx nor .h, which choose between ONNX and a C header.")
    summary = _summary(folder)
    _order_columns(model, summary.get("features", []))
    if client is not None:
        known = [*model.blueprint.devices, *model.scales, *model.personal]
        known = known or [*summary.get("client_names", ()), *model.blueprint.table.clients]
        require(client in known, f"The run has no client {client!r}. {suggest(client, known)}")
    stored = (folder / name for name in (DESCRIPTION_FILE, WEIGHTS_FILE, PERSONAL_FILE))
    model_files = b"".join(each.read_bytes() for each in stored if each.exists())
    _refuse_to_lose(path, folder, form, model_files)
    content, remarks = form.render(model if client is None else model.of(client))
    refuse_unwritable(path)
    write_files(path.parent, {path.name: content + form.seal(content, model_files)})
    own = [part for part, kept in (("weights", model.personal), ("scale", model.scales)) if kept]
    if own and client is None:
        tell(
            f"This is the model of a new device, with the fleet's {' and '.join(own)}. --client writes a device's own."
        )
    for remark in remarks:
        tell(remark)
    return path


def _summary(folder: Path) -> dict[str, Any]:
    try:
        return Results(folder).summary
    except SettingsError:  # the model's own files are enough to export it
        return {}


def _order_columns(model: Model, features: list[str]) -> None:
    """In format 1, only the summary kept the table's order."""
    places = {name: place for place, name in enumerate(features)}
    model.blueprint.table.columns.sort(key=lambda column: places.get(column.name, len(places)))


def _refuse_to_lose(path: Path, folder: Path, form: _Form, model_files: bytes) -> None:
    if not (path.exists() or path.is_symlink()):
        return
    earlier, length = path.read_bytes() if path.is_file() else b"", len(form.seal(b"", b""))
    content, seal = earlier[:-length], earlier[-length:]
    from_format_1 = (
        _SEAL.encode() not in seal
        and onnx_graph.names_us_as_producer(earlier)
        and path.resolve() == folder.resolve() / EXPORT_FILES[0]
        and json.loads((folder / DESCRIPTION_FILE).read_bytes())["format"] == 1
    )
    require(
        from_format_1 or seal == form.seal(content, model_files),
        f"{path} exists, and is not an unchanged export of this model. Remove it, or name another --out.",
    )
