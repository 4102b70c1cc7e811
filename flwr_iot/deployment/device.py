"""A device's work on its own table: it reads, splits, describes and encodes the rows, and ends with a model."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ..datasets.dataset import Dataset, load_like
from ..datasets.fleet import ClientData
from ..datasets.split import SPLITS, Request
from ..datasets.statistics import FEWEST_ROWS, Numbers, describe
from ..datasets.streams import Streams, devices_of, files_are_devices
from ..errors import LOG, DataError
from ..models.blueprint import Blueprint
from ..models.model import Model
from ..models.monitor import calibrated
from ..models.predictor import Predictor
from ..run.setup import federate
from ..seeds import generator
from ..settings.config import Config
from ..settings.resolved import FaultRates, Running, Schedule, Settings
from ..strategies.updates import Weights
from ..tasks.alarms import debounced
from .encoded import Encoded, with_users_code
from .exchange import Counts, Description, Ending, Plan, Question


def _read(table: Path, question: Question) -> tuple[Dataset, Streams, ClientData]:
    data, task, shares = load_like(question.table, table), question.task, question.splitting
    for note in filter(None, [*data.notes, data.time_fault]):
        LOG.warning("%s", note)
    if data.new_labels and task.supervised:
        raise DataError(f"{table} holds the label {next(iter(data.new_labels))!r}, which the server's table does not.")
    streams = Streams.of(devices_of(data, files_are_devices(data))[0], data.moments)
    usable = np.flatnonzero(~np.isnan(data.y)) if task.supervised else np.arange(len(data.y))
    split = SPLITS["time"](
        Request(data, streams, usable, None, 0, shares.global_test, shares.holdout, shares.gap, generator(0, "split"))
    )
    train = split.train[task.trains_on(data.y[split.train])]
    if len(train) < FEWEST_ROWS:
        raise DataError(
            f"{table} has {len(train)} rows to train on{', with a target' * task.supervised}. An update from fewer "
            f"than {FEWEST_ROWS} would give their readings away."
        )
    return data, streams, ClientData("", *map(streams.in_order, (train, split.global_test, split.holdout)))


def description(table: Path, question: Question) -> Description:
    data, _, own = _read(table, question)
    y = Numbers.of(data.y[own.train]) if question.task.has_units else Numbers()
    return Description(features=describe(data.features, own.train), y=y)


def encode(table: Path, plan: Plan, client: int) -> Encoded:
    (data, streams, own), blueprint = _read(table, plan.question), plan.blueprint
    if blueprint.fleet_scale is not None:
        as_one = Model(blueprint.model_copy(update={"by_file": False}), Predictor(blueprint.family, {}))
        blueprint = (
            replace(as_one, scales=calibrated(as_one, replace(data.take(own.train), owners=None))).of("").blueprint
        )
    blueprint = blueprint.model_copy(update={"by_file": files_are_devices(data)})
    if blueprint.history:
        streams = streams.after_pauses(data.moments, blueprint.history.pause)
    inputs = blueprint.inputs(data.features, streams, blueprint.scales_for(devices_of(data, blueprint.by_file)[1], {}))
    settings = Settings(
        Config(), plan.seed, plan.question.task, plan.local, with_users_code(plan.method), Schedule(rounds=0),
        FaultRates(), Running(), compare=False,
    )  # fmt: skip
    federation = federate(settings, blueprint, inputs, data.y, own.by_itself(client), own.validation)
    return Encoded(replace(federation, method=plan.method), streams, blueprint.model_dump_json())


def finish(encoded: Encoded, weights: Weights, state: Weights, ending: Ending) -> tuple[Model, Counts]:
    """Return the model that the device predicts with, and how that does on its test rows."""
    here, client, streams = encoded.cohort(), encoded.client, encoded.streams
    task, y, own = here.federation.task, here.federation.y, here.federation.clients[client]
    personal = here.personal_models(weights, [client], {client: state})
    blueprint = Blueprint.model_validate_json(encoded.blueprint)
    model = Model(blueprint, personal.get(client, here.evaluator.served(weights)), ending.threshold, ending.debounce)

    # The least and the greatest of a quantity are single readings, so the means of groups stand in for the rows.
    targets = np.array(Numbers.of(y[own.train]).quantiles) if task.has_units else y[own.train]
    test = own.test[~np.isnan(y[own.test])]
    counts = Counts(
        rows=len(own.train), targets=task.describe(targets)[1], test_rows=len(own.test), personal=bool(personal)
    )
    if len(test) >= FEWEST_ROWS:
        rows = streams.with_rows_before(test, model.debounce[1] - 1)
        above = task.decide(here.evaluator.scores(model.shared, rows), model.threshold)
        predicted = debounced(above, streams.breaks(rows), model.debounce)[np.isin(rows, test)]
        counts.tally = task.tally(y[test], predicted)[0].tolist()
    return model, counts
