"""From settings to a federation that is ready to run: table, split, blueprint and clients."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from .. import plugins
from ..clients import REBALANCERS
from ..clients.rebalancing.rebalancer import RawRows
from ..datasets import partition
from ..datasets.dataset import Dataset
from ..datasets.encode import Values
from ..datasets.exchange import exchange
from ..datasets.fleet import ClientData
from ..datasets.split import Split
from ..datasets.streams import Indices
from ..datasets.usual import usual
from ..errors import DataError, SettingsError, require
from ..models.blueprint import Blueprint, Inputs
from ..seeds import generator
from ..settings.applicable import check_quorum
from ..settings.config import Config
from ..settings.resolve import Draft
from ..settings.resolved import Settings, Sharing
from ..tasks import Task
from .federation import Federation
from .planning import Plan, Planner
from .splitting import Division, divide
from .table import Loaded, read


@dataclass
class Setup:
    settings: Settings
    data: Dataset
    division: Division
    split: Split
    clients: list[ClientData]
    """The rows that each client owns."""
    plan: Plan
    inputs: Inputs
    federation: Federation
    rows_shared: int
    _draft: Draft = field(repr=False)

    @property
    def blueprint(self) -> Blueprint:
        return self.plan.blueprint

    @property
    def task(self) -> Task:
        return self.settings.task

    @cached_property
    def final_rows(self) -> Indices:
        return self.split.holdout if len(self.split.holdout) else self.split.global_test

    def fold(self, number: int) -> "Setup":
        """Prepare one turn of holding devices out. It makes every choice afresh, without them."""
        return _assemble(self._draft, self.data, self.division, self.division.folds[number])


def prepare(config: Config, loaded: Loaded | None = None) -> Setup:
    """Raises `SettingsError` or `DataError` for anything wrong with the input, so before any engine starts."""
    draft = Draft(config)
    for reference in config.mods or ():
        require(callable(plugins.load(reference)), f"{reference} is not a mod: it cannot be called.")
    loaded = loaded or read(config)
    data = loaded.data
    task = draft.read(data, loaded.has_anomalies)
    division = divide(draft, loaded, task.classes, task.supervised)
    setup = _assemble(draft, data, division, division.split)
    if config.model:
        _try_module(setup)
    return setup


def _assemble(shared: Draft, data: Dataset, division: Division, split: Split) -> Setup:
    draft, streams = shared.copy(), division.streams
    sharing, task, seed = draft.group(Sharing), draft.task(), draft.config.seed
    request = partition.Request(
        data, split.train, sharing.clients, generator(seed, "partition"), sharing.alpha, sharing.shards,
        sharing.sort_by, task.supervised,
    )  # fmt: skip
    clients = partition.share_out(request, sharing.partition, split, streams)
    tested = [each for each in clients if len(each.test if len(split.holdout) else each.validation)]
    known = not division.folds and any(len(each.train) for each in tested)
    plan = Planner(draft, data, task, streams, split).plan(tests_known_devices=known)
    settings = draft.finish()
    if division.folds and shared["window"] == "auto":  # each turn chooses its own, and would again in a repeated run
        settings = replace(
            settings, config=settings.config.but(window="auto", lr=draft.config.lr, hidden=draft.config.hidden)
        )
    inputs = plan.inputs(data.features)

    trained, rows_shared = [each.train[task.trains_on(data.y[each.train])] for each in clients], 0
    if sharing.exchange:
        ranged = inputs.values[:, plan.blueprint.encoder.continuous]
        ranged = np.column_stack([ranged, data.y]) if task.supervised else ranged
        trained, rows_shared = exchange(ranged, trained, sharing.exchange)
    training = [replace(each, train=rows) for each, rows in zip(clients, trained, strict=True)]
    federation = federate(settings, plan.blueprint, inputs, data.y, training, split.global_test)
    check_quorum(settings.config, len(federation.active))
    return Setup(settings, data, division, split, clients, plan, inputs, federation, rows_shared, shared)


def federate(
    settings: Settings,
    blueprint: Blueprint,
    inputs: Inputs,
    y: Values,
    clients: list[ClientData],
    validation: Indices,
) -> Federation:
    """Put together what a simulation's workers, a deployment's server and each of its nodes all run on."""
    task, history = settings.task, blueprint.running_means
    if not task.supervised and history and inputs.past is not None:
        kept = (usual(history.middle_means(inputs.past[each.train]), 2 * history.window // 3) for each in clients)
        clients = [replace(each, train=each.train[rows]) for each, rows in zip(clients, kept, strict=True)]
    federation = Federation(
        inputs.x, y, task.targets(inputs.x, y, inputs.units), inputs.units, None, clients, validation,
        blueprint.family, blueprint.shape, task, settings.seed, settings.local, settings.method, settings.schedule,
        settings.faults,
    )  # fmt: skip
    if liars := [clients[client].train for client in federation.faults.afflicted["flip_labels"]]:
        rows = np.unique(np.concatenate(liars))
        federation.targets[rows] = task.flipped(federation.targets[rows])
    sampler = REBALANCERS[settings.local.rebalance]
    if not ((sampler and sampler.on_readings) or federation.algorithm(lambda _: 0.0).needs_readings):
        return federation
    require(inputs.x.ndim == 2, "This method works on single rows of readings, and not on a --model's windows.")
    joined = inputs.values if inputs.past is None else np.hstack([inputs.values, inputs.past])
    continuous = np.pad(
        blueprint.encoder.continuous, (0, joined.shape[1] - inputs.values.shape[1]), constant_values=True
    )
    return replace(federation, raw=RawRows(joined, continuous, blueprint.encode_joined, inputs.values.shape[1]))


def _try_module(setup: Setup) -> None:
    network, name, x = setup.blueprint.family, setup.blueprint.module, setup.inputs.x
    try:
        weights = network.initial_weights(np.random.default_rng(0))
        outputs = network.trainer().predict(list(weights.values()), x, np.arange(2))
    except (SettingsError, DataError):
        raise
    except Exception as error:  # the user's code
        raise SettingsError(
            f"{name}({network.widths[0]}, {network.widths[-1]}) gives no module that runs on a batch of the shape "
            f"{(2, *x.shape[1:])}: {type(error).__name__}: {error}"
        ) from None
    if setup.settings.method.privacy.dp_clip and any(array.dtype.kind != "f" for array in weights.values()):
        raise SettingsError(f"{name} holds integer buffers, as BatchNorm does, which privacy cannot clip.")
    if outputs.shape[1] != network.widths[-1]:
        raise SettingsError(f"{name} has {outputs.shape[1]} outputs, and this target needs {network.widths[-1]}.")
