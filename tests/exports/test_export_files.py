"""Which file an export writes, which it may replace, and what the command says."""

import shutil

import onnx
import pytest
from export_support import train
from helpers import ROOT, SMALL, cli, sensors

from flwr_iot import Results, SettingsError, export


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One model that is the same for all clients, and one that scales each by its own rows."""
    folder, named = tmp_path_factory.mktemp("runs"), {"client_column": "site", "clients": None, "personal": "scale"}
    return train(folder / "same", data=sensors(400), **SMALL), train(folder / "own", data=sensors(400), **SMALL | named)


@pytest.mark.parametrize("name", ["model.onnx", "MODEL.H"])
def test_only_this_models_own_export_is_replaced(runs, tmp_path, name):
    (same, own), path = runs, tmp_path / "new" / name
    first = export(own, path).read_bytes()
    assert export(own, path, client="west").read_bytes() != first
    assert export(shutil.copytree(own, tmp_path / "moved"), path).read_bytes() == first
    for content in (export(same, tmp_path / name).read_bytes(), b"/* mine */" + first, first + b"\n", b"notes", b""):
        path.write_bytes(content)
        with pytest.raises(SettingsError, match="not an unchanged export of this model"):
            export(own, path)
        assert [each.read_bytes() for each in path.parent.iterdir()] == [content]


def test_format_1s_own_export_is_replaced_only_in_its_folder(runs, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "stored" / "format-1", tmp_path / "run")
    released = onnx.load(export(folder, tmp_path / "old.onnx"))
    released.ClearField("doc_string")
    for path in (tmp_path / "old.onnx", folder / "model.onnx"):
        onnx.save(released, path)
    assert onnx.load(export(folder)).doc_string.startswith("flwr-iot export")
    with pytest.raises(SettingsError, match="exists"):
        export(folder, tmp_path / "old.onnx")
    released.producer_name = "pytorch"
    for content in (released.SerializeToString(), export(runs[0]).read_bytes()):
        (folder / "model.onnx").write_bytes(content)
        with pytest.raises(SettingsError, match="exists"):
            export(folder)


def test_bad_input_is_named_and_writes_nothing(runs, tmp_path):
    same, own = runs
    (tmp_path / "link.h").symlink_to(tmp_path / "nowhere")
    for run, out, client, message in [
        (same, tmp_path / "model.tflite", None, "neither .onnx nor .h"),
        (same, tmp_path, None, "is a folder"),
        (same, tmp_path / "link.h", None, "exists"),
        (same, same / "model.json" / "model.h", None, "Cannot write"),
        (tmp_path, None, None, "holds no finished run"),
        (own, tmp_path / "model.h", "wets", "no client 'wets'. Did you mean 'west'"),
        (same, tmp_path / "model.h", "west", "no client 'west'"),
    ]:
        with pytest.raises(SettingsError, match=message):
            export(run, out, client=client)
    assert [each.name for each in tmp_path.iterdir()] == ["link.h"]


def test_a_model_that_is_the_same_for_all_takes_any_of_its_clients(runs):
    told, client = [], Results(runs[0]).summary["client_names"][-1]
    plain = export(runs[0], tell=told.append).read_bytes()
    assert (export(runs[0], client=client).read_bytes(), told) == (plain, [])


def test_the_command_says_what_the_header_needs(runs, tmp_path):
    done = cli("export", runs[1], "--out", tmp_path / "model.h")
    assert all(words in done.stdout + done.stderr for words in ("Wrote", "bytes of flash", "of RAM", "a new device"))
