"""A table of the server's own. It sets the columns and the classes, and the server validates and tests on it."""

from dataclasses import replace

import numpy as np

from ..datasets.split import Split
from ..device.log import Log
from ..device.plan import SplitRule
from ..engines.pool import LocalPool
from ..server.logs import Logs
from ..server.planning import describe
from ..server.splitting import divide, plain_rule, refuse_useless
from ..server.table import Fingerprint, read
from ..settings.resolve import Draft


def _cut_in_two(log: Log, rule: SplitRule, tests: bool) -> Log:
    split = log.split(rule)
    chosen_on = split.train if tests else np.union1d(split.train, split.validation)
    return log.with_split(Split(chosen_on, chosen_on, split.validation if tests else split.holdout, split.restarts))


class Reference:
    def __init__(self, draft: Draft) -> None:
        """Reads the table into `draft`."""
        table = read(draft.config)
        self.head, fingerprint = table.head, Fingerprint(table)
        # Whichever devices these rows are from, the defaults are those of a fleet of the configured size.
        draft.read(table.facts._replace(devices=draft.config.clients))
        blocks = map(fingerprint.add, table.blocks())
        named = table.client_rows is not None
        logs = (
            Logs.here(list(blocks))
            if table.client_rows is None
            else Logs.dealt(blocks, table.client_rows.tolist(), LocalPool())
        )
        self.fingerprint, shares, in_two = fingerprint.digest, plain_rule(draft), draft.copy()
        # Nothing trains here, so the rows are cut in two as a simulation's training and validation rows would be.
        in_two.settle(global_test=shares.holdout / (shares.holdout + shares.validation) or 0.5, holdout=0.0)
        division = divide(in_two, logs, self.head.target, named)
        draft.settle(split=in_two["split"])
        refuse_useless(
            describe(in_two, logs, table.schema, division.rule).values(), division.rule, self.head.target, False
        )
        self.logs = Logs.here(list(logs.visit(_cut_in_two, division.rule, bool(shares.holdout)).values()))
        self.rule = division.rule.model_copy(update={"preset": True})
        self.division = replace(
            division,
            rule=shares.model_copy(update={"lasting": division.rule.lasting}),
            explanation=f"The final scores come from the server's own table. {division.explanation}",
        )
        """Its rule is the devices'."""
