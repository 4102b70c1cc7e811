"""Picks the form and the device of an export, and writes its file without losing another."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..datasets.dataset import Source
from ..datasets.scaling import has_cycle
from ..errors import LOG, SettingsError, require, suggest
from ..models.calibration import in_service
from ..models.model import FLEET, Model
from ..store.folder import refuse_unwritable, write_files
from ..store.layout import EXPORT_FILES
from ..store.model_files import DESCRIPTION_FILE, PERSONAL_FILE, WEIGHTS_FILE, HoldsModel, model_files, model_in
from ..store.results import Results

_SEAL = "flwr-iot export "


@dataclass(frozen=True)
class _Form:
    render: Callable[[Model, str], tuple[bytes, list[str]]]
    """Takes the file's name without its ending. Returns the file, and what is worth saying about it."""
    footnote: Callable[[str], bytes]
    """Returns bytes that carry a text at the file's end, and change nothing else."""

    def seal(self, content: bytes, identity: bytes) -> bytes:
        """Tie a file to its model, so that neither another model's nor an edited one passes for it."""
        digest = hashlib.sha256(identity)
        digest.update(content)
        return self.footnote(_SEAL + digest.hexdigest())


def _form_of(path: Path) -> _Form:
    """Only the form that is asked for is imported, since onnx takes half a second to load."""
    if path.suffix.lower() == ".onnx":
        from . import onnx_graph

        return _Form(onnx_graph.render, onnx_graph.footnote)
    require(path.suffix.lower() == ".h", f"{path} ends in neither .onnx nor .h. Use .onnx for ONNX, or .h for C.")
    from . import c_header

    return _Form(c_header.render, c_header.footnote)


def export(
    run: str | Path | HoldsModel,
    out: str | Path | None = None,
    *,
    client: str | None = None,
    calibrate: "Source | None" = None,
    false_alarm_rate: float | None = None,
    tell: Callable[[str], object] = LOG.warning,
) -> Path:
    """Write a run's model as one file that takes the raw columns, and return its path.

    Args:
        run: A finished run's folder, its `Results`, or a fitted model.
        out: A file that ends in `.onnx`, or in `.h` for a C header. By default, `model.onnx` in the run's folder.
        client: The device whose own weights and scale to write. By default, those that a new device gets.
        calibrate: A table with a stretch of a new device's normal rows, from which to take its own scale.
        false_alarm_rate: The share of normal rows that may be above a detector's threshold, in place of the run's.
        tell: Gets each remark, such as the flash and RAM that a header needs.
    """
    trained, folder = model_in(run), _folder_of(run)
    if out is None and folder is None:
        raise SettingsError("This model has no folder, so name the file to write.")
    path = Path(out or Path(folder or "", EXPORT_FILES[0]))
    require(not path.is_dir(), f"{path} is a folder. --out names a file.")
    form = _form_of(path)
    model, known, _, calibrated = in_service(trained, client, calibrate, false_alarm_rate, decimal=None)
    if client is not None:
        known = known or [*_client_names(folder), *model.blueprint.table.clients]
        require(client in known, f"The run has no client {client!r}. {suggest(client, known)}")
    elif calibrated:
        require(len(calibrated) == 1, "--calibrate holds several devices' rows. Say with --client which to export.")
        (client,) = calibrated
    model.check_serves(client or FLEET)
    identity = _identity(trained, folder)
    _refuse_to_lose(path, folder, form, identity)
    content, remarks = form.render(model if client is None else model.of(client), path.stem)
    refuse_unwritable(path)
    write_files(path.parent, {path.name: content + form.seal(content, identity)})
    own = [part for part, kept in (("weights", model.personal), ("scale", model.scales)) if kept]
    if own and client is None:
        tell(
            f"This is the model for a new device, with the fleet's {' and '.join(own)}. "
            "To export a known device's own, pass --client."
        )
    if model.blueprint.calendar and not model.blueprint.lags:
        tell(
            "This model needs each row's time. "
            "Pass the input 'time' in ONNX, or call model_clock and model_weekday in C."
        )
    elif has_cycle(model.scale_of(client or FLEET)):
        tell(
            "This device has a daily cycle, so the model detects more if it knows each row's time. "
            "Pass the input 'time' in ONNX, or call model_clock in C."
        )
    for remark in remarks:
        tell(remark)
    return path


def _folder_of(run: str | Path | HoldsModel) -> Path | None:
    if isinstance(run, str | Path):
        return Path(run)
    return Path(run.folder) if isinstance(run, Results) else None


def _client_names(folder: Path | None) -> list[str]:
    try:
        return list(Results(folder).summary["client_names"]) if folder else []
    except (SettingsError, KeyError):  # the model's own files are enough to export it
        return []


def _identity(model: Model, folder: Path | None) -> bytes:
    """Return the model's files, as they are stored or would be."""
    names = DESCRIPTION_FILE, WEIGHTS_FILE, PERSONAL_FILE
    if folder is None:
        files = model_files(model)
        return b"".join(files.get(name, b"") for name in names)
    return b"".join((folder / name).read_bytes() for name in names if (folder / name).exists())


def _refuse_to_lose(path: Path, folder: Path | None, form: _Form, identity: bytes) -> None:
    if not (path.exists() or path.is_symlink()):
        return
    earlier, length = path.read_bytes() if path.is_file() else b"", len(form.seal(b"", b""))
    content, seal = earlier[:-length], earlier[-length:]
    from_format_1 = folder is not None and _SEAL.encode() not in seal and _is_export_of_format_1(path, folder)
    require(
        from_format_1 or seal == form.seal(content, identity),
        f"{path} exists, and is not an unchanged export of this model. Remove it, or name another --out.",
    )


def _is_export_of_format_1(path: Path, folder: Path) -> bool:
    """Those had no seal."""
    from .onnx_graph import names_us_as_producer

    return (
        path.is_file()
        and path.resolve() == folder.resolve() / EXPORT_FILES[0]
        and names_us_as_producer(path.read_bytes())
        and json.loads((folder / DESCRIPTION_FILE).read_bytes())["format"] == 1
    )
