"""Brings a run of format 1 or 2 up to format 3 when it is resumed. From then on, today's code carries it on.

Those formats stored neither their split nor, until they ended, their encoding. The split is worked out again here, and
stored, so that no row that the run has trained on is ever tested.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..algorithms.flowers import OWN, FlowerStrategy
from ..datasets.dataset import Dataset, joined, load, load_like
from ..datasets.split import SPLITS, Parts, Split, SplitRequest, by_role, class_counts, lasting_of, roles_of
from ..datasets.streams import Streams, devices_of, files_are_devices, run_starts
from ..engines.private import state_from_bytes, state_to_bytes
from ..errors import SettingsError
from ..seeds import generator
from ..settings.config import FORMAT, Config
from ..settings.files import read_toml
from ..settings.resolve import class_count, reading_of
from ..strategies import Algorithm, AlgorithmStrategy, Smoothed, Stepped
from ..strategies.algorithm import innermost
from ..strategies.records import STATE_KEY
from . import format1
from .checkpoint import Checkpoint
from .layout import CONFIG_FILE
from .logs import CsvLog
from .model_files import DESCRIPTION_FILE, load_model


def data_has_changed(folder: Path) -> SettingsError:
    return SettingsError(
        f"The data has changed since the run in {folder} began, or was misread then, so it cannot go on. To carry its "
        f"model on with these rows, begin a new run with --start-from {folder}."
    )


def _table_of_format_1(folder: Path, config: Config) -> tuple[Config, Dataset]:
    """It took other columns for features. Return settings that name those, and the table as they read it."""
    features = config.features or format1.stored_features(folder)
    if not features and not config.task:
        data = load(config.data, reading_of(config))
        wider = load(config.data, reading_of(config.but(features=(*data.features, *format1.date_parts(data)))))
        features = format1.features(wider.take(~np.isnan(wider.y)))
    config = config if config.task else config.but(features=features)
    return config, load(config.data, reading_of(config))


def _table_of_format_2(folder: Path, config: Config) -> tuple[Config, Dataset]:
    """Without labels, it dropped a switch that never changed, and kept what describes a device."""
    data = load(config.data, reading_of(config))
    if not (folder / DESCRIPTION_FILE).is_file():
        return config, data
    features = tuple(column.name for column in load_model(folder).blueprint.table.columns)
    if set(features) == set(data.features):
        return config, data
    config = config.but(features=features)
    return config, load(config.data, reading_of(config))


def _with_test_data(data: Dataset, config: Config) -> Dataset:
    return data if config.test_data is None else joined(data, load_like(data.schema, config.test_data))


def _request(config: Config, data: Dataset, own_rows: int) -> tuple[SplitRequest, Any]:
    device, given = devices_of(data, files_are_devices(data))[0], np.arange(len(data.y)) >= own_rows
    streams, held = replace(Streams.of(2 * device.astype(np.int64) + given, data.moments), device=device), given
    if config.train_rows:
        held[streams.order] = np.arange(len(held)) - run_starts(streams.starts) >= config.train_rows
    usable = np.ones(len(held), bool) if config.unsupervised else ~np.isnan(data.y)
    classes = class_count(config.kind, data.target)
    request = SplitRequest(
        data, streams, np.flatnonzero(usable & ~held), None if config.unsupervised else data.y, classes,
        config.global_test or 0.1, 0.0 if held.any() else config.holdout, config.gap or 0,
        generator(config.seed, "split"),
    )  # fmt: skip
    return replace(request, lasting=lasting_of(request)[0]), np.flatnonzero(usable & held)


def _split_of_format_2(request: SplitRequest, method: str) -> Split:
    if method != "client":
        return SPLITS[method](request)
    devices, parts = request.streams.by_device(request.rows), request.unused()
    roles = roles_of(class_counts(request, devices), request.validation, request.rng)
    if len(set(roles)) == 1:
        return by_role(request, roles[0])
    for rows, role in zip(devices, roles, strict=True):
        parts[rows] = role
    return Split.of(parts)


def _parts(folder: Path, config: Config, saved: Checkpoint) -> tuple[Config, Parts]:
    """Check that the table is the run's, and return each row's part."""
    if 1 in (saved.format, read_toml(folder / CONFIG_FILE)[0].get("began_in_format")):
        config, whole = _table_of_format_1(folder, config)
        data = whole.take(labelled := np.flatnonzero(~np.isnan(whole.y)))
        data = replace(data, owners=None if data.owners is None else data.owners.remove_unused_categories())
        prints = {data.fingerprint(), *format1.fingerprints(data, timed=config.split == "time")}
        split = format1.split(_request(config, data, len(data.y))[0], config.split)
        split = Split(
            labelled[split.train], labelled[split.validation], labelled[split.holdout], labelled[split.restarts]
        )
        rows = len(whole.y)
    else:
        config, own = _table_of_format_2(folder, config)
        data = _with_test_data(own, config)
        request, held = _request(config, data, len(own.y))
        split, prints, rows = _split_of_format_2(request, config.split), {data.fingerprint()}, len(data.y)
        split = replace(split, holdout=held) if len(held) else split
    if saved.values["data"] not in prints:
        raise data_has_changed(folder)
    return config, split.parts(rows)


def stored_blueprint(folder: Path) -> dict[str, Any]:
    """Return the encoding as a checkpoint now keeps it, if the run got as far as a model."""
    if not (folder / DESCRIPTION_FILE).is_file():
        return {}
    return {"blueprint": load_model(folder).blueprint.model_dump(mode="json")}


def with_split_and_encoding(folder: Path, config: Config, saved: Checkpoint) -> tuple[Config, Checkpoint]:
    """The first step, before a simulation's table is dealt out."""
    if saved.format == FORMAT:
        return config, saved
    config, parts = _parts(folder, config, saved)
    choices = saved.values.get("choices", {}) | stored_blueprint(folder)
    return config, replace(
        saved, groups=saved.groups | {"table": {"parts": parts}}, values=saved.values | {"choices": choices}
    )


def with_encoding(folder: Path, config: Config, saved: Checkpoint, origin: str) -> Checkpoint:
    """The first step for a deployment, whose server then always had a table, and whose devices split theirs by time."""
    if saved.format == FORMAT:
        return saved
    data = _with_test_data(load(config.data, reading_of(config)), config)
    if saved.values["data"] != data.fingerprint():
        raise data_has_changed(folder)
    choices = saved.values["choices"] | stored_blueprint(folder)
    choices["deployment"] |= {"origin": origin, "counts": {}}
    return replace(saved, values=saved.values | {"choices": choices})


def upgraded(saved: Checkpoint, logs: dict[str, CsvLog], algorithm: Algorithm, settings: dict[str, Any]) -> Checkpoint:
    """The second step, once the `algorithm` is built and the `settings` are resolved."""
    if saved.format == FORMAT:
        return saved
    then, choices = saved.values["settings"], saved.values.get("choices", {})
    if saved.format == 1:
        users = base.strategy if isinstance(base := innermost(algorithm), FlowerStrategy) else None
        ours = users.algorithm if isinstance(users, AlgorithmStrategy) else algorithm
        saved = format1.as_format_2(saved, logs, isinstance(ours, Stepped | Smoothed), OWN if users else "")
    # Settings have since been added, and some that had no effect were stored.
    defaults, skipped = Config().stored(), {"features"} if 1 in (saved.format, then.get("began_in_format")) else set()
    then = {
        name: new if new == defaults.get(name) or name in skipped else then.get(name, new)
        for name, new in settings.items()
    }
    # Each client had one state, which counted whether or not its update had.
    rounds, states = saved.values["progress"]["rounds"], {}
    for client, data in saved.groups["clients"].items():
        state = state_from_bytes(data.tobytes())
        if (old_key := STATE_KEY.rstrip("/")) in state:
            state[f"{STATE_KEY}{rounds}"] = state.pop(old_key)
        states[client] = np.frombuffer(state_to_bytes(state), np.uint8)
    used = [(client, rounds) for client in range(len(saved.groups["tallies"]["attendance"]))]
    progress = saved.values["progress"] | {"used_by_final": used}
    values = {"settings": then, "used": used, "progress": progress, "choices": choices | saved.values["choices"]}
    return Checkpoint(saved.groups | {"clients": states}, saved.values | values)
