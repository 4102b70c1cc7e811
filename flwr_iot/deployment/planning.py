"""Plans a deployment as a simulation would be planned, from what the devices say."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ..datasets.dataset import Dataset, Schema, as_feature
from ..datasets.outlines import agreed_schema
from ..device.plan import Plan, SplitRule
from ..errors import require
from ..models.blueprint import Blueprint
from ..server.fleet import Fleet
from ..server.planning import Planner, describe, settle_by, settle_by_sizes, wild_statistics
from ..server.setup import Planned, federation_of
from ..server.splitting import Division, divide, refuse_useless
from ..server.warm_start import Earlier
from ..settings.resolve import Draft, TableFacts, reading_of
from ..settings.resolved import FaultRates
from .reference import Reference
from .roster import Roster
from .survey import RemoteLogs, outlines

Choices = dict[str, Any]
"""All that was chosen before round 1, as a checkpoint keeps it."""


def _head(schema: Schema, task: str | None) -> Dataset:
    return Dataset(pd.DataFrame(), np.zeros(0), schema, np.zeros(0, np.int64), pd.Categorical([]), task)


def refuse_without_rows(draft: Draft) -> None:
    draft = draft.copy()
    draft.settle(named=True)
    require(draft.config.test_data is None, "To use test-data, also give the server a table of its own as data.")
    require(
        not draft.needs_servers_rows,
        "For privacy, best-local and score-clients, the server needs rows of its own. Give it a table as data.",
    )


def from_the_server(draft: Draft, reference: Reference, earlier: Earlier | None) -> Choices:
    """Under privacy, the server's own table stands in for the devices."""
    draft, schema = draft.copy(), reference.head.schema
    described = describe(draft, reference.logs, schema, reference.rule)
    planner = Planner(draft, schema, reference.logs, reference.rule, described)
    blueprint = earlier.blueprint_for(schema) if earlier else planner.plan()
    return _choices(draft, blueprint, reference.division)


def from_the_devices(draft: Draft, roster: Roster, reference: Reference | None, earlier: Earlier | None) -> Choices:
    draft, facts = draft.copy(), {}
    if reference:
        devices, division = RemoteLogs(roster, reference.head.schema), reference.division
    else:
        outlined = outlines(roster, reading := reading_of(draft.config))
        schema, tasks = agreed_schema(outlined, reading), [each.task for each in outlined]
        if draft.config.horizon and schema.target:
            schema.columns.append(as_feature(schema.target))
        facts = {"task": max(tasks, key=tasks.count), "has_anomalies": any(each.has_anomalies for each in outlined)}
        draft.read(TableFacts(schema.target, devices=roster.places, **facts))  # type: ignore[arg-type]
        devices = RemoteLogs(roster, schema)
        division = divide(draft, devices, schema.target, named=True)
    described = describe(draft, devices, devices.schema, division.rule)
    if not reference:
        refuse_useless(described.values(), division.rule, devices.schema.target, needs_holdout=False)
    settle_by_sizes(draft, described.values(), tests_new_devices=bool(division.folds))
    if division.folds:
        explanation = (
            "Some devices are set aside to validate (--split client). There are no test rows, because real devices "
            "cannot take turns at being held out."
        )
        division = replace(division, explanation=explanation)
    planner = Planner(draft, devices.schema, devices, division.rule, described)
    blueprint = earlier.blueprint_for(devices.schema) if earlier else planner.plan()
    commonest = np.sum([each.classes for each in described.values()], axis=0)
    return _choices(draft, blueprint, division) | {
        "facts": facts,
        "idle": [client for client, each in described.items() if not each.train],
        "rows": sum(each.train for each in described.values()),
        "wild": list(wild_statistics(described).items()),
        "commonest": int(commonest.argmax()) if len(commonest) else 0,
    }


def _choices(draft: Draft, blueprint: Blueprint, division: Division) -> Choices:
    return {
        "blueprint": blueprint.model_dump(mode="json"), "rule": division.rule.model_dump(mode="json"),
        "split": division.explanation, "in_order": division.in_order,
        "settled": {name: draft.values[name] for name in ("split", "personal", "rounds")},
    }  # fmt: skip


def planned_by(choices: Choices, draft: Draft, reference: Reference | None) -> tuple[Planned, Fleet | None]:
    """Return the plan, and the server's own rows if it has any. A new run and a resumed one both come through here."""
    draft, blueprint, clients = draft.copy(), Blueprint.model_validate(choices["blueprint"]), draft.config.clients or 0
    if not reference:
        draft.read(TableFacts(blueprint.target, devices=clients, **choices["facts"]))
    open_still = {name for name in choices.get("settled", ()) if getattr(draft.config, name) in (None, "auto")}
    draft.settle(**{name: choices["settled"][name] for name in open_still})
    blueprint = settle_by(draft, blueprint.model_copy(update={"devices": ()}))
    settings = draft.finish()
    privacy = replace(settings.method.privacy, seeded=not draft.private)
    settings = replace(settings, method=replace(settings.method, privacy=privacy), faults=FaultRates())
    if reference:
        head, division = reference.head, reference.division
    else:
        rule = SplitRule.model_validate(choices["rule"])
        head = _head(blueprint.table, choices["facts"]["task"])
        division = Division(rule, [], rule.method, choices["in_order"], choices["split"])
    plan = Plan(rule=division.rule.model_copy(update={"task": settings.task}), blueprint=blueprint)
    active = sorted(set(range(clients)).difference(choices.get("idle", ())))
    federation, own = federation_of(settings, blueprint, clients, active, choices.get("rows", 0)), None
    if reference:
        rule = reference.rule.model_copy(update={"task": settings.task})
        own = Fleet.of_logs(
            reference.logs, Plan(rule=rule, blueprint=blueprint), settings.local, federation.needs_readings
        )
    servers = own.in_one_piece().as_one_client() if own else None
    return Planned(settings, head, division, plan, federation, servers, dict(choices.get("wild", ()))), own
