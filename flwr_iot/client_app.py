"""The `ClientApp`: each node encodes its own rows and trains on them with a `RebalancingClient`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import fixedclipping_mod
from flwr.clientapp.typing import ClientAppCallable, Mod
from numpy.typing import NDArray

from . import plugins
from .clients import REBALANCERS, RebalancingClient, Trainer, Training, reply
from .clients.rebalancing.rebalancer import RawRows
from .clients.training import Loss
from .config import Config
from .faults import Faults, poison_mod
from .model import Blueprint
from .seeds import seed_globals

ClientFinder = Callable[[Message, Context], "Device"]


@dataclass(frozen=True)
class Shard:
    """One client's training rows, as `Encoder.compact` gives them."""

    values: NDArray[np.float64]
    y: NDArray[Any]


def training_loss(config: Config) -> Loss:
    if config.kind == "regression" or config.autoencoder:
        return config.loss or "mse"
    return "multiclass" if config.kind == "multiclass" else "binary"


def expected_rows(config: Config, shard: Shard) -> float:
    """Return the rows of a client's epoch after rebalancing, plus a batch for what any client costs."""
    if config.rebalance == "none":
        return len(shard.y) + (config.batch_size or 0)
    counts = np.bincount(shard.y)
    counts = counts[counts > 0]
    return int(len(counts) * (counts.min() if config.rebalance == "undersample" else counts.max())) + (
        config.batch_size or 0
    )


class Device:
    """One node: its client, and what it tells the server beside the weights."""

    def __init__(self, config: Config, blueprint: Blueprint, trainer: Trainer, shard: Shard, client_id: int) -> None:
        settings: Any = config  # resolved, so none of these is None
        training = Training(
            training_loss(config), settings.optimizer, settings.lr, settings.local_epochs, settings.batch_size,
            clip_norm=settings.clip_norm,
        )  # fmt: skip
        encoder = blueprint.encoder
        x = encoder.expand(shard.values)
        self.client = RebalancingClient(
            trainer, x, blueprint.training_targets(x, shard.y), sampler=config.rebalance, training=training,
            seed=config.seed, client_id=client_id, raw=RawRows(shard.values, encoder.continuous, encoder.expand),
        )  # fmt: skip
        self.reported: dict[str, Any] = {}
        if config.strategy == "bounds-fusion":
            known = np.where(encoder.continuous, shard.values, 0)
            self.reported |= {
                name: np.nan_to_num(edge.reduce(known)).tolist() for name, edge in (("low", np.fmin), ("high", np.fmax))
            }
        if config.dp_noise is not None:  # Flower sizes the noise for clients that count equally
            self.reported["num-examples"] = 1

    def answer(self, message: Message) -> Message:
        answer = reply(self.client, message)
        answer.content.metric_records["metrics"].update(self.reported)
        return answer


def add_training(app: ClientApp, find: ClientFinder) -> ClientApp:
    def answer(message: Message, context: Context) -> Message:
        return find(message, context).answer(message)

    app.train()(answer)
    app.evaluate()(answer)
    return app


def _mods(config: Config) -> list[Mod]:
    def seeding(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        seed_globals(config.seed, message.metadata.message_type, int(message.metadata.group_id), context.node_id)
        return call_next(message, context)

    def clipping(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        training = message.metadata.message_type == "train"
        return fixedclipping_mod(message, context, call_next) if training else call_next(message, context)

    mods: list[Mod] = [seeding]
    if config.poison:
        mods.append(poison_mod(Faults(config).afflicted["poison"]))
    if config.dp_noise is not None and config.dp_side == "client":
        mods.append(clipping)
    return mods + [plugins.load(reference) for reference in config.mods or ()]


def simulated_app(config: Config, blueprint: Blueprint, shards: Mapping[int, Shard]) -> ClientApp:
    """Build the app for one process, and load its libraries now so that round 1 is timed like any other."""
    trainer, devices = blueprint.trainer(str(config.trainer), config.device), dict[int, Device]()
    if config.trainer == "fused":
        from .clients.trainers.fused import compile_kernels

        compile_kernels()
    if method := REBALANCERS[str(config.rebalance)]:
        method.make()

    def find(_message: Message, context: Context) -> Device:
        if context.node_id not in devices:
            devices[context.node_id] = Device(config, blueprint, trainer, shards[context.node_id], context.node_id)
        return devices[context.node_id]

    return add_training(ClientApp(mods=_mods(config)), find)
