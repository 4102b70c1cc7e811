"""The `ClientApp` of a real device. Its node config names its table as `data`, and may give an `out` and a `name`."""

from pathlib import Path

from flwr.app import Context, Error, Message, MetricRecord
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from ..clients import reply
from ..engines.private import CLIENT_RAISED
from ..errors import LOG, DataError
from ..run.client_app import train
from ..store.folder import write_files
from ..store.model_files import model_files
from ..strategies.records import ROWS_KEY, client_state, to_weights
from .encoded import Encoded
from .storage import PlanLostError, Storage, as_file_name, digest_of
from .ticket import PLAN_LOST, Ticket


def _keep_errors_here(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """An error may quote a reading, so it goes to this node's log and not to the server."""
    try:
        return call_next(message, context)
    except PlanLostError:
        reason = PLAN_LOST
    except DataError as error:
        LOG.error("Error: %s", error)
        reason = "it cannot use its table, and its own log says why"
    except Exception as error:
        LOG.exception("The %s message failed.", message.metadata.message_type)
        reason = f"it met a {type(error).__name__}, which its own log shows"
    return Message(Error(CLIENT_RAISED, reason), reply_to=message)


client_app = ClientApp(mods=[_keep_errors_here])


def _table(context: Context) -> Path:
    if "data" not in context.node_config:
        raise DataError("Start the SuperNode with --node-config 'data=\"PATH\"'.")
    return Path(str(context.node_config["data"])).expanduser().absolute()


def _open(message: Message, context: Context) -> tuple[Storage, Encoded]:
    table, ticket = _table(context), Ticket.taken_from(message.content)
    home = context.node_config.get("out") or f"~/.flwr-iot/{as_file_name(table.stem)}-{digest_of(str(table))[:6]}"
    storage = Storage(Path(str(home)).expanduser().absolute(), ticket)

    def encode() -> Encoded:
        from . import device, exchange

        return device.encode(table, exchange.Plan.model_validate_json(storage.plan()), ticket.client)

    return storage, storage.rows(table, encode)


@client_app.query("name")
def _name(message: Message, context: Context) -> Message:
    from .exchange import Name

    return Message(Name(name=str(context.node_config.get("name") or _table(context).name)).record(), reply_to=message)


@client_app.query("describe")
def _describe(message: Message, context: Context) -> Message:
    from . import device, exchange

    description = device.description(_table(context), exchange.Question.read(message.content))
    return Message(description.record(), reply_to=message)


@client_app.train()
def _train(message: Message, context: Context) -> Message:
    storage, encoded = _open(message, context)
    here, number = encoded.cohort(), int(message.metadata.group_id)
    here.seed_users_code("train", number, encoded.client)
    own = Context(context.run_id, context.node_id, context.node_config, storage.state(number), context.run_config)
    answer = train(here, encoded.client, message, own)
    storage.keep_state(number, own.state)
    if here.federation.method.privacy.dp_clip:  # the budget covers neither its rows nor its steps
        metrics = answer.content.metric_records["metrics"]
        covered = {name: metrics[name] for name in here.algorithm.needed_metrics if name in metrics}
        answer.content["metrics"] = MetricRecord(covered | {ROWS_KEY: 1})
    return answer


@client_app.evaluate()
def _evaluate(message: Message, context: Context) -> Message:
    """Only a user's own Flower strategy asks for this, and privacy refuses those."""
    _, encoded = _open(message, context)
    return reply(encoded.cohort().client(encoded.client), message)


@client_app.query("finish")
def _finish(message: Message, context: Context) -> Message:
    from . import device, exchange

    storage, encoded = _open(message, context)
    weights, ending = to_weights(message.content.array_records["arrays"]), exchange.Ending.read(message.content)
    model, counts = device.finish(encoded, weights, client_state(storage.state()), ending)
    write_files(storage.model_folder, model_files(model))
    LOG.warning("This device's model is in %s", storage.model_folder)
    private = encoded.federation.method.privacy.dp_clip
    return Message((exchange.Counts() if private else counts).record(), reply_to=message)
