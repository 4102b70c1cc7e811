"""The server's own table. It sets the columns and the classes, and every choice is made on its rows."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ..datasets.fleet import ClientData
from ..datasets.split import Split
from ..run.planning import Planner
from ..run.setup import Setup, federate
from ..run.splitting import divide
from ..run.table import read
from ..settings.config import Config
from ..settings.resolve import Draft
from ..settings.resolved import FaultRates, Splitting
from .exchange import Description, Question

_NO_ROWS = np.zeros(0, np.intp)


class Reference:
    def __init__(self, config: Config) -> None:
        self.draft, self.clients = Draft(config), config.clients or 0
        loaded = read(config)
        self.data = loaded.data
        # Whichever devices these rows are from, the defaults are those of a fleet of the configured size.
        as_a_fleet = replace(self.data, owners=pd.Categorical([], range(self.clients)))
        self.task = self.draft.read(as_a_fleet, loaded.has_anomalies)
        shares = self.draft.group(Splitting, split="time")
        self.question = Question.of(self.data.schema, shares, self.task)

        # Nothing trains here, so the rows are cut in two as a simulation's training and validation rows would be.
        in_two = self.draft.copy()
        in_two.settle(global_test=shares.holdout / (shares.holdout + shares.global_test) or 0.5, holdout=0.0)
        division = divide(in_two, loaded, self.task.classes, self.task.supervised)
        self.draft.settle(split=in_two["split"])
        first, second, given = division.split.train, division.split.global_test, division.split.holdout
        chosen_on, held_out = (first, second) if shares.holdout else (np.union1d(first, second), given)
        self.split = Split(_NO_ROWS, chosen_on, held_out, division.split.restarts)
        self.division = replace(
            division,
            split=Split(first, _NO_ROWS, held_out if len(held_out) else second),
            devices=[name or "server" for name in division.devices],
            explanation=f"The final scores come from the server's own table. {division.explanation}",
        )

    def setup(self, described: Description | None) -> Setup:
        """Plan the run. The global test set stands in for the training rows, which are on the devices."""
        draft, data, split = self.draft.copy(), self.data, self.split
        shared = [(described.features, described.y)] if described else []
        plan = Planner(draft, data, self.task, self.division.streams, split, shared).plan(tests_known_devices=True)
        settings = draft.finish()
        privacy = replace(settings.method.privacy, seeded=not draft.private)
        settings = replace(settings, method=replace(settings.method, privacy=privacy), faults=FaultRates())
        inputs = plan.inputs(data.features)
        devices = [ClientData(str(client), _NO_ROWS, _NO_ROWS, _NO_ROWS) for client in range(self.clients)]
        federation = federate(settings, plan.blueprint, inputs, data.y, devices, split.global_test)
        server = ClientData("server", split.global_test, split.global_test, split.holdout)
        split = replace(split, train=split.global_test)
        return Setup(settings, data, self.division, split, [server], plan, inputs, federation, 0, draft)
