"""The fleet's rows in one table for the audit: all of them, or stretches from all through a large fleet."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ..datasets.audit import Audit, AuditContext, audit
from ..datasets.dataset import Dataset
from ..datasets.split import Split
from ..datasets.streams import Streams
from ..device.log import Log
from ..device.plan import SplitRule
from ..server.logs import stitched
from ..server.setup import Setup

MOST_AUDITED_ROWS = 300_000
_STRETCH = 200


def _thinned(log: Log, rules: list[SplitRule], every: int) -> tuple[Dataset, list[np.ndarray]]:
    order = log.streams.order
    rows = order[(np.arange(len(order)) // _STRETCH + (log.number or 0)) % every == 0]
    return log.data.take(rows), [log.split(rule).parts(len(order))[rows] for rule in rules]


def sample_of(setup: Setup, most: float = MOST_AUDITED_ROWS) -> tuple[Dataset, Streams, list[Split], bool]:
    """Return the table, its streams, its split in each turn, and whether it has every row."""
    rules = setup.division.folds or [setup.plan.rule]
    if setup.head.owners is None:
        log = setup.logs.shelves[0].log(0)
        return log.data, log.streams, [log.split(rule) for rule in rules], True
    every = 1 + int(sum(each.rows for each in setup.described.values()) // most)
    logs, parts = zip(*setup.logs.visit(_thinned, rules, every).values(), strict=True)
    device = np.repeat(np.arange(len(logs)), [len(each.y) for each in logs])
    features = {name: stitched([each.features[name].array for each in logs]) for name in setup.head.features}
    data = replace(
        setup.head, features=pd.DataFrame(features, copy=False), y=stitched([each.y for each in logs]),
        rows=stitched([each.rows for each in logs]), files=pd.Categorical(0 * device), sort_keys={},
        moments=None if logs[0].moments is None else stitched([each.moments for each in logs]),
        owners=pd.Categorical.from_codes(device, dtype=setup.head.owners.dtype),
    )  # fmt: skip
    splits = [Split.preset(np.concatenate(turn)) for turn in zip(*parts, strict=True)]
    return data, Streams.of(device, None), splits, every == 1


def setting_of(setup: Setup) -> AuditContext:
    division = setup.division
    return AuditContext(division.in_order, division.ordered, division.shared, setup.settings.task.supervised)


def audit_of(setup: Setup) -> Audit:
    data, streams, splits, whole = sample_of(setup)
    return audit(data, streams, splits, setting_of(setup), whole)
