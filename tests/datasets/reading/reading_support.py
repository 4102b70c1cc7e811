"""Shared by the tests of reading."""

from flwr_iot.datasets.dataset import Reading, load


def read(source=None, **flags):
    return load(source, Reading(**flags))


def saved(folder, content, name="table.csv"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name
