"""From settings to a simulation that is ready to run: the table is dealt out, split, planned and encoded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .. import plugins
from ..datasets import partition
from ..datasets.dataset import Dataset
from ..datasets.exchange import exchange
from ..datasets.fleet import ClientData
from ..datasets.split import TEST
from ..datasets.statistics import FEWEST_ROWS
from ..device.encoded import NO_ROWS, Encoded
from ..device.federation import Federation
from ..device.log import Log
from ..device.plan import Plan, SplitRule
from ..device.questions import Description
from ..engines.pool import LocalPool, Pool
from ..errors import DataError, SettingsError, require
from ..models.blueprint import Blueprint
from ..seeds import generator
from ..settings.applicable import check_quorum
from ..settings.config import Config
from ..settings.resolve import Draft
from ..settings.resolved import Running, Settings, Sharing
from . import public, warm_start
from .fleet import Fleet
from .logs import Logs
from .planning import Planner, describe, settle_by, settle_by_sizes, wild_statistics
from .splitting import Division, divide, refuse_useless
from .table import Fingerprint, FleetTable, read

OpenPool = Callable[[Running, int], Pool]
"""Gets where to run, and the most workers that could be kept busy."""


@dataclass
class Planned:
    """All that a server knows before round 1, in a simulation or a deployment."""

    settings: Settings
    head: Dataset
    """What is known of the table, without its rows."""
    division: Division
    plan: Plan
    federation: Federation
    servers: Encoded | None
    """The rows that the server validates on, where the method needs it to have some."""
    wild: dict[int, str]
    """As `wild_statistics` gives them."""
    earlier: warm_start.Earlier | None = field(default=None, kw_only=True)

    def begin_with(self, earlier: warm_start.Earlier | None) -> None:
        if earlier:
            self.earlier, self.federation = earlier, replace(self.federation, start=earlier.model.weights)


@dataclass
class Setup(Planned):
    logs: Logs
    fleet: Fleet
    described: dict[int, Description]
    names: list[str]
    """The clients'."""
    server_rows: int
    rows_shared: int
    fingerprint: str
    _source: "_Source" = field(repr=False)

    def fold(self, number: int) -> "Setup":
        """Prepare one turn of holding devices out. It makes every choice afresh, without them."""
        return self._source.assemble(self.division.folds[number], tests_new_devices=True)


def federation_of(
    settings: Settings, blueprint: Blueprint, clients: int, active: Sequence[int], rows: int = 0
) -> Federation:
    """`rows` are all clients' training rows."""
    training, schedule = settings.local.training, settings.schedule
    steps = max(rows // training.batch_size, len(active)) * training.epochs * schedule.rounds * schedule.fraction
    return Federation(
        blueprint.family, blueprint.shape, settings.task, settings.seed, settings.local, settings.method,
        settings.schedule, clients, active, settings.faults, int(steps),
    )  # fmt: skip


def validation_rows(rows: Encoded) -> Encoded:
    only = {client: ClientData(NO_ROWS, own.validation, NO_ROWS) for client, own in rows.clients.items()}
    return rows.only(only, dict.fromkeys(only, NO_ROWS))


def prepare(
    config: Config,
    table: FleetTable | None = None,
    open_pool: OpenPool = lambda running, most: LocalPool(),
    resumed: Mapping[str, Any] | None = None,
    changed: Callable[[], Exception] = ValueError,
) -> Setup:
    """Raises `SettingsError` or `DataError` for anything wrong with the input.

    Args:
        resumed: What the run chose as it began. If its `data` is not the table's fingerprint, `changed()` is raised.
    """
    config, earlier = warm_start.opened(config, resumed is not None)
    draft = Draft(config, resuming=resumed is not None)
    for reference in config.mods or ():
        require(callable(plugins.load(reference)), f"{reference} is not a mod: it cannot be called.")
    table = table or read(draft.config)
    draft.read(table.facts)
    if draft.values.get("split") == "time" and table.head.time_fault:
        raise DataError(table.head.time_fault)
    if draft.private and resumed is None:
        public.refuse_found_codes(table.schema)
    pool, fingerprint = open_pool(draft.group(Running), draft["clients"]), Fingerprint(table)
    blocks = map(fingerprint.add, table.blocks())
    if table.client_rows is None:
        logs = Logs.here(list(blocks))
    else:
        own_their_rows = draft["partition"] == "column" and not draft["exchange"]
        logs = Logs.dealt(blocks, table.client_rows.tolist(), pool if own_their_rows else LocalPool())
    if (resumed or {}).get("data", fingerprint.digest) != fingerprint.digest:
        raise changed()
    division = divide(draft, logs, table.head.target, named=table.names is not None)
    if table.parts is not None:
        held_out = bool((table.parts == TEST).any())
        division = replace(division, rule=_preset(division.rule), folds=[] if held_out else division.folds)
    stored = (resumed or {}).get("blueprint")
    source = _Source(draft, table, logs, pool, division, fingerprint.digest)
    blueprint = Blueprint.model_validate(stored) if stored else earlier.blueprint_for(table.schema) if earlier else None
    setup = source.assemble(division.rule, bool(division.folds), blueprint)
    setup.begin_with(earlier)
    if config.model:
        _try_module(setup)
    return setup


@dataclass(frozen=True)
class _Source:
    """What all of a run's turns have in common."""

    draft: Draft
    table: FleetTable
    logs: Logs
    pool: Pool
    division: Division
    fingerprint: str

    def _describe(self, draft: Draft, logs: Logs, rule: SplitRule) -> tuple[dict[int, Description], int]:
        """Return the descriptions, and how many rows they give away: devices with very few could say nothing else."""
        described = describe(draft, logs, self.table.schema, rule)
        sizes = np.array([each.train for each in described.values()])
        if (few := int(sizes[sizes < FEWEST_ROWS].sum())) <= sizes.sum() / 2:
            return described, 0
        return describe(draft, logs, self.table.schema, rule, fewest=1), few

    def assemble(self, rule: SplitRule, tests_new_devices: bool, stored: Blueprint | None = None) -> Setup:
        draft, head = self.draft.copy(), self.table.head
        described, server_rows = self._describe(draft, self.logs, rule)
        fleet = described.values()
        refuse_useless(
            fleet, rule, head.target, bool(rule.holdout) and (rule is not self.division.rule or not self.division.folds)
        )
        settle_by_sizes(draft, fleet, tests_new_devices)
        logs, planned_by, planned_from, schema = self.logs, rule, described, head.schema
        if draft.private:
            theirs, planned_by = self.logs.visit(Log.for_the_server, rule), _preset(rule)
            own_logs = [log for log in theirs.values() if len(log.split(planned_by).train)]
            if not stored:
                public.refuse_clients_labels(schema, own_logs)
            schema = public.public_schema(schema, own_logs)
            logs = Logs.here([replace(log, data=replace(log.data, schema=schema)) for log in own_logs])
            planned_from, server_rows = (
                self._describe(draft, logs, planned_by)[0],
                sum(len(each.places) for each in theirs.values()),
            )
        if stored:
            blueprint = settle_by(draft, stored.model_copy(update={"table": schema, "devices": ()}))
        else:
            blueprint = Planner(draft, schema, logs, planned_by, planned_from).plan()
        settings = self._settings(draft)
        plan, clients = (
            Plan(rule=rule.model_copy(update={"task": settings.task}), blueprint=blueprint),
            draft["clients"],
        )
        readings = federation_of(settings, blueprint, clients, range(clients)).needs_readings
        encoded, rows_shared = self._encode(draft.group(Sharing), settings, plan, readings)
        active, servers = encoded.active, None
        check_quorum(settings.config, len(active))
        if draft.private:
            own = Fleet.of_logs(logs, plan.model_copy(update={"rule": _preset(plan.rule)}), settings.local, readings)
            servers = own.in_one_piece().as_one_client()
        elif draft.needs_servers_rows:
            servers = encoded.gathered(validation_rows).result().as_one_client()
            server_rows += len(servers.y)
        federation = federation_of(settings, blueprint, clients, active, sum(each.train for each in fleet))
        names = self.table.names if self.table.names and len(self.table.names) == clients else map(str, range(clients))
        return Setup(
            settings, head, self.division, plan, federation, servers, wild_statistics(planned_from), self.logs,
            encoded.moved_to(self.pool), described, list(names), server_rows, rows_shared, self.fingerprint, self,
        )  # fmt: skip

    def _settings(self, draft: Draft) -> Settings:
        settings = draft.finish()
        if not self.division.folds or self.draft["window"] != "auto":
            return settings
        # Each turn chooses its own window, and would again in a repeated run.
        return replace(
            settings, config=settings.config.but(window="auto", lr=draft.config.lr, hidden=draft.config.hidden)
        )

    def _encode(self, sharing: Sharing, settings: Settings, plan: Plan, readings: bool) -> tuple[Fleet, int]:
        """Return the clients, and how many rows they gave one another."""
        fleet, task = Fleet.of_logs(self.logs, plan, settings.local, readings or bool(sharing.exchange)), settings.task
        if sharing.partition == "column" and not sharing.exchange:
            return fleet, 0
        whole, rows_shared = fleet.in_one_piece(), 0
        if self.table.names is None:
            whole = _dealt_out(self.logs.shelves[0].log(0), whole, sharing, plan)
        elif sharing.partition != "column":
            whole = whole.as_one_client()
        if sharing.exchange and (values := whole.readings) is not None:
            ranged = values[:, plan.blueprint.encoder.continuous]
            ranged = ranged if task.visible(whole.y) is None else np.column_stack([ranged, whole.y])
            trained, rows_shared = exchange(ranged, list(whole.trained.values()), sharing.exchange)
            whole = replace(whole, trained=dict(enumerate(trained)), raw=whole.raw if readings else None)
        return Fleet.dealt(whole, task, settings.local), rows_shared


def _preset(rule: SplitRule) -> SplitRule:
    return rule.model_copy(update={"preset": True})


def _dealt_out(log: Log, whole: Encoded, sharing: Sharing, plan: Plan) -> Encoded:
    """Share a table that names no devices among clients."""
    split, rng = log.split(plan.rule), generator(plan.rule.seed, "partition")
    request = partition.Request(
        log.data, split.train, sharing.clients, rng, sharing.alpha, sharing.shards, sharing.sort_by,
        plan.rule.task.supervised,
    )  # fmt: skip
    clients, trains = (
        dict(enumerate(partition.share_out(request, sharing.partition, split, log.streams))),
        np.zeros(len(whole.y), bool),
    )
    trains[whole.trained[0]] = True
    return replace(
        whole, clients=clients, trained={client: own.train[trains[own.train]] for client, own in clients.items()}
    )


def _try_module(setup: Setup) -> None:
    blueprint, family = setup.plan.blueprint, setup.federation.family
    name, (inputs, *_, wanted) = blueprint.module, family.widths
    batch = np.zeros((2, blueprint.history.window + 1, inputs) if blueprint.history else (2, inputs), np.float32)
    try:
        weights = family.initial_weights(np.random.default_rng(0))
        outputs = family.outputs(weights, batch, np.arange(2))
    except (SettingsError, DataError):
        raise
    except Exception as error:  # the user's code
        raise SettingsError(
            f"{name}({inputs}, {wanted}) gives no module that runs on a batch of the shape {batch.shape}: "
            f"{type(error).__name__}: {error}"
        ) from None
    if setup.settings.method.privacy.dp_clip and any(array.dtype.kind != "f" for array in weights.values()):
        raise SettingsError(f"{name} holds integer buffers, as BatchNorm does, which privacy cannot clip.")
    if outputs.shape[1] != wanted:
        raise SettingsError(f"{name} has {outputs.shape[1]} outputs, and this target needs {wanted}.")
