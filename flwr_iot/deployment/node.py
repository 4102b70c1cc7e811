"""The `ClientApp` of a real node. Its node config names its file as `data`."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable
from numpy.typing import NDArray

from ..client_app import Device, Shard, add_training
from ..config import Config
from ..datasets import DataError, describe
from ..datasets.reading.columns import read_columns
from ..datasets.reading.table import read_table
from ..datasets.statistics import Numbers
from ..engines.private import CLIENT_RAISED
from ..errors import LOG
from .exchange import Description, Plan, Question


def _own_rows(context: Context, question: Question) -> tuple[pd.DataFrame, NDArray[Any]]:
    if "data" not in context.node_config:
        raise DataError("Start the SuperNode with --node-config 'data=\"PATH\"'.")
    table = read_table(str(context.node_config["data"]), question.decimal)
    table.find(question.target.name)
    y, new = question.target.read(table)
    if new:
        raise DataError(f"{table.name} holds the label {new[0]!r}, which the server's table does not.")
    if unlabelled := int(np.isnan(y).sum()):
        LOG.warning("Left out %s rows with no target.", unlabelled)
    used = y == 0 if question.normal_only else ~np.isnan(y)
    if not used.any():
        raise DataError(f"{table.name} has no rows to train on.")
    return pd.DataFrame(read_columns(table.keep(used), question.numeric)), y[used].astype(
        int if question.target.classes else float
    )


def _keep_cells_here(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """An error about the data quotes its cells, so it goes to this node's log and not to the server."""
    try:
        return call_next(message, context)
    except DataError as error:
        LOG.error("%s", error)
        return Message(Error(CLIENT_RAISED, "the node cannot use its table; its own log says why"), reply_to=message)


def _device(_message: Message, context: Context) -> Device:
    plan = Plan.read(context.state)
    config, (features, y) = Config(**plan.settings), _own_rows(context, plan.question)
    trainer = plan.blueprint.trainer(str(config.trainer), config.device)
    return Device(config, plan.blueprint, trainer, Shard(plan.blueprint.encoder.compact(features), y), plan.client)


client_app = add_training(ClientApp(mods=[_keep_cells_here]), _device)


@client_app.query("describe")
def _describe(message: Message, context: Context) -> Message:
    features, y = _own_rows(context, Question.read(message.content))
    name = str(context.node_config.get("name", Path(str(context.node_config["data"])).name))
    return Message(
        Description(name=name, rows=len(y), features=describe(features), y=Numbers.of(y.astype(float))).record(),
        reply_to=message,
    )


@client_app.query("plan")
def _keep_plan(message: Message, context: Context) -> Message:
    context.state.update(message.content)
    return Message(RecordDict(), reply_to=message)
