"""From settings to a job that is ready to run: table, split, encoding and clients."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import plugins
from .checks import check, check_quorum
from .client_app import Shard
from .config import Config
from .datasets import DataError, Dataset, Split, describe, fit_encoder, partition, split
from .datasets.exchange import exchange
from .datasets.split import Indices
from .datasets.statistics import Numbers, Statistics
from .errors import SettingsError
from .faults import Faults, flipped
from .model import Blueprint
from .resolve import read_data, resolve, with_hidden
from .seeds import generator

MOST_WEIGHTS = 50_000_000


@dataclass
class Job:
    config: Config
    """With every setting resolved."""
    data: Dataset
    split: Split
    parts: list[Indices]
    """The rows that each client owns."""
    blueprint: Blueprint

    @cached_property
    def values(self) -> NDArray[np.float64]:
        return self.blueprint.encoder.compact(self.data.features)

    @property
    def final_rows(self) -> Indices:
        return self.split.holdout if len(self.split.holdout) else self.split.global_test

    @property
    def client_names(self) -> list[str]:
        owners = self.data.owners
        return list(map(str, range(len(self.parts)) if owners is None else owners.categories))

    @cached_property
    def exchanged(self) -> tuple[list[Indices], int]:
        """The rows that each client trains on, and how many rows were shared to get there."""
        parts = [rows[self.data.y[rows] == 0] for rows in self.parts] if self.config.autoencoder else self.parts
        if not self.config.exchange:
            return parts, 0
        ranged = self.values[:, self.blueprint.encoder.continuous]
        return exchange(np.column_stack([ranged, self.data.y]), parts, self.config.exchange)

    def shards(self) -> dict[int, Shard]:
        """Return the data of each client that has any. The others sit the run out."""
        liars, shards = Faults(self.config).afflicted["flip_labels"], {}
        for client, rows in enumerate(self.exchanged[0]):
            y = self.data.y[rows]
            if len(rows):
                lies = flipped(y, len(self.data.target.classes), self.blueprint.centre) if client in liars else y
                shards[client] = Shard(np.ascontiguousarray(self.values[rows]), lies)
        return shards


def draw_blueprint(config: Config, data: Dataset, features: Statistics, y: Numbers) -> tuple[Config, Blueprint]:
    """Agree on the encoding and the network, from statistics alone."""
    encoder = fit_encoder(features, config.bin_size or 0, bool(config.quantiles))
    config = with_hidden(config, encoder.width)
    scaling = {"centre": y.mean, "spread": y.variance**0.5 or 1.0} if data.target.kind == "regression" else {}
    blueprint = Blueprint(
        encoder=encoder,
        target=data.target,
        worded=data.worded,
        hidden=config.hidden or (),
        module=config.model,
        autoencoder=config.autoencoder,
        **scaling,
    )
    if (
        not config.model
        and (weights := sum(fan_in * fan_out for fan_in, fan_out in pairwise(blueprint.widths))) > MOST_WEIGHTS
    ):
        raise SettingsError(
            f"The network would have {weights:,} weights, and the limit is {MOST_WEIGHTS:,}. Narrow --hidden."
        )
    return config, blueprint


def prepare(config: Config, data: Dataset | None = None) -> Job:
    """Raises `SettingsError` or `DataError` for anything wrong with the input, so before any engine starts."""
    check(config)
    data = read_data(config) if data is None else data
    config = resolve(config, data)
    settings: Any = config
    rows = split(data, config.split, settings.global_test, config.holdout, rng=generator(config.seed, "split"))
    parts = partition(
        data, rows.train, settings.clients, settings.partition, rng=generator(config.seed, "partition"),
        alpha=config.alpha, shards=config.shards, column=config.sort_by,
    )  # fmt: skip
    known = rows.train[data.y[rows.train] == 0] if config.autoencoder else rows.train
    y = Numbers.of(data.y[known]) if data.target.kind == "regression" else Numbers()
    config, blueprint = draw_blueprint(config, data, describe(data.features, known), y)
    job = Job(config, data, rows, parts, blueprint)
    check_quorum(config, sum(len(part) > 0 for part in job.exchanged[0]))
    for reference in config.mods or ():
        if not callable(plugins.load(reference)):
            raise SettingsError(f"{reference} is not a mod: it cannot be called.")
    if config.model:
        _try_module(job)
    return job


def _try_module(job: Job) -> None:
    blueprint, name = job.blueprint, job.config.model
    try:
        weights = blueprint.initial_weights(np.random.default_rng(0))
        outputs = blueprint.trainer().predict(list(weights.values()), blueprint.encoder.expand(job.values[:2]))
    except (SettingsError, DataError):
        raise
    except Exception as error:  # the user's code
        call = f"{name}({blueprint.widths[0]}, {blueprint.widths[-1]})"
        raise SettingsError(
            f"{call} gives no module that runs on a batch of rows: {type(error).__name__}: {error}"
        ) from None
    if job.config.dp_noise is not None and any(array.dtype.kind != "f" for array in weights.values()):
        raise SettingsError(f"{name} holds integer buffers, as BatchNorm does, which --dp-noise cannot clip.")
    if outputs.shape[1] != blueprint.widths[-1]:
        raise SettingsError(f"{name} has {outputs.shape[1]} outputs, and this target needs {blueprint.widths[-1]}.")
