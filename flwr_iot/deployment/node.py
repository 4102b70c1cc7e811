"""The `ClientApp` of a real device. Its node config names its table as `data`, and may give an `out` and a `name`."""

from dataclasses import replace
from pathlib import Path

from flwr.app import ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable
from pydantic import BaseModel

from ..clients import reply
from ..datasets.wild import FEWEST_ROWS
from ..device.client_app import train
from ..device.cohort import Cohort, Counted, Share
from ..device.scoring import Models
from ..device.thresholds import has_own_thresholds, own_thresholds
from ..engines.private import CLIENT_RAISED
from ..errors import LOG, DataError
from ..models.predictor import Predictor, served_by
from ..strategies import Payload
from ..strategies.algorithm import overrides
from ..strategies.records import ROWS_KEY, keep_versions, to_weights, versions_in
from ..strategies.updates import Weights
from .exchange import TO_VALIDATE, AlarmCounts, Counts, Ending, Name, Scores, packed, read, record, unpacked
from .prepared import Prepared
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


def _in_one_array(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    message.content = unpacked(message.content)
    answer = call_next(message, context)
    answer.content = packed(answer.content)
    return answer


client_app = ClientApp(mods=[_keep_errors_here, _in_one_array])


def _table(context: Context) -> Path:
    if "data" not in context.node_config:
        raise DataError("Start the SuperNode with --node-config 'data=\"PATH\"'.")
    return Path(str(context.node_config["data"])).expanduser().absolute()


def _open(message: Message, context: Context) -> tuple[Storage, Prepared]:
    table, ticket = _table(context), Ticket.taken_from(message.content)
    home = context.node_config.get("out") or f"~/.flwr-iot/{as_file_name(table.stem)}-{digest_of(str(table))[:6]}"
    storage = Storage(Path(str(home)).expanduser().absolute(), ticket)

    def prepare() -> Prepared:
        from . import device, questions

        return device.prepare(table, questions.DevicePlan.model_validate_json(storage.plan()), ticket.client)

    return storage, storage.rows(table, prepare)


def _answer(note: BaseModel, message: Message) -> Message:
    return Message(record(note), reply_to=message)


def _sent(message: Message) -> Payload:
    """The model, and as `extra` what the server has published of its state."""
    return Payload.of(to_weights(message.content.array_records["arrays"]))


def _models(cohort: Cohort, weights: Weights) -> Models:
    return Models(Predictor(served_by(cohort.algorithm, cohort.federation.family), weights))


def _sent_model(cohort: Cohort, message: Message) -> Models:
    return _models(cohort, _sent(message).weights)


def _validates(cohort: Cohort) -> bool:
    return len(cohort.scorer.validation[0]) >= FEWEST_ROWS and not cohort.federation.method.privacy.dp_clip


def _scores(cohort: Cohort, models: Models) -> Scores:
    return Scores.of(cohort.evaluate(models) if _validates(cohort) else None)


def _own_models(storage: Storage, cohort: Cohort, message: Message) -> Models:
    """Make the device's own model of the final one, unless an earlier message has."""
    models, ending, client = _sent_model(cohort, message), read(Ending, message.content), storage.ticket.client

    def personalise() -> dict[int, Predictor]:
        share = Share([client], Counted(best={client: ending.best_round}))
        return cohort.personalise(models.shared.weights, _sent(message).extra, share, {client: storage.versions()})

    makes_one = overrides(cohort.algorithm, "client_model") and len(cohort.rows.trained[client])
    personal = storage.personal(_sent(message).arrays, personalise) if makes_one else {}
    models = replace(
        models, personal=personal, threshold=ending.threshold, debounce=ending.debounce,
        normal_quantiles=ending.normal_quantiles,
    )  # fmt: skip
    if not has_own_thresholds(cohort.federation):
        return models
    return replace(models, thresholds=own_thresholds(cohort.federation.task, ending.threshold, cohort.evaluate(models)))


@client_app.query("name")
def _name(message: Message, context: Context) -> Message:
    return _answer(Name(name=str(context.node_config.get("name") or _table(context).name)), message)


@client_app.query("outline")
def _outline(message: Message, context: Context) -> Message:
    from ..datasets.outlines import outline
    from .questions import HowToRead

    return _answer(outline(_table(context), read(HowToRead, message.content).reading), message)


@client_app.query("ask")
def _ask(message: Message, context: Context) -> Message:
    from . import device

    return _answer(device.answer(_table(context), message.content), message)


@client_app.train()
def _train(message: Message, context: Context) -> Message:
    storage, prepared = _open(message, context)
    cohort, state = prepared.cohort(), keep_versions(RecordDict(), storage.versions())
    own = Context(context.run_id, context.node_id, context.node_config, state, context.run_config)
    to_validate = message.content.pop(TO_VALIDATE, None)
    answer = train(cohort.device(storage.ticket.client), message, own)
    if isinstance(to_validate, ArrayRecord):
        answer.content.update(record(_scores(cohort, _models(cohort, to_weights(to_validate)))))
    storage.keep_versions(versions_in(own.state), int(message.metadata.group_id))
    if cohort.federation.method.privacy.dp_clip:  # the budget covers neither its rows nor its steps
        metrics = answer.content.metric_records["metrics"]
        covered = {name: metrics[name] for name in cohort.algorithm.needed_metrics if name in metrics}
        answer.content["metrics"] = MetricRecord(covered | {ROWS_KEY: 1})
    return answer


@client_app.evaluate()
def _evaluate(message: Message, context: Context) -> Message:
    """Only a user's own Flower strategy asks for this, and privacy refuses those."""
    storage, prepared = _open(message, context)
    return reply(prepared.cohort().device(storage.ticket.client), message)


@client_app.query("validate")
def _validate(message: Message, context: Context) -> Message:
    cohort = _open(message, context)[1].cohort()
    return _answer(_scores(cohort, _sent_model(cohort, message)), message)


@client_app.query("validate_own")
def _validate_own(message: Message, context: Context) -> Message:
    storage, prepared = _open(message, context)
    cohort, client, sums = prepared.cohort(), storage.ticket.client, None
    if _validates(cohort):
        trains = [client] if len(cohort.rows.trained[client]) else []
        share = Share(trains, Counted(used={client: read(Ending, message.content).best_round}))
        states = {client: storage.versions()}
        sums = cohort.evaluate_own(_sent_model(cohort, message), _sent(message).extra, share, states)
    return _answer(Scores.of(sums), message)


@client_app.query("personalise")
def _personalise(message: Message, context: Context) -> Message:
    storage, prepared = _open(message, context)
    models = _own_models(storage, cohort := prepared.cohort(), message)
    return _answer(_scores(cohort, models), message)


@client_app.query("alarms")
def _alarms(message: Message, context: Context) -> Message:
    storage, prepared = _open(message, context)
    models = _own_models(storage, cohort := prepared.cohort(), message)
    return _answer(
        AlarmCounts(counts=cohort.scorer.alarm_counts(models)[0].tolist() if _validates(cohort) else []), message
    )


@client_app.query("finish")
def _finish(message: Message, context: Context) -> Message:
    from ..models.blueprint import Blueprint
    from ..models.health import Habits
    from ..models.model import FLEET, Model
    from ..store.folder import write_files
    from ..store.model_files import model_files
    from . import device

    storage, prepared = _open(message, context)
    models = _own_models(storage, cohort := prepared.cohort(), message)
    client, blueprint = storage.ticket.client, Blueprint.model_validate_json(prepared.blueprint)
    threshold = models.thresholds.get(client, models.threshold)
    raised_by = threshold / models.threshold if models.thresholds else 1.0
    model = Model(
        blueprint, models.personal.get(client, models.shared), threshold, models.debounce,
        normal_quantiles=[raised_by * each for each in models.normal_quantiles],
        habits={FLEET: Habits.from_flat(cohort.rows.habits[client])} if cohort.rows.habits else {},
    )  # fmt: skip
    write_files(storage.model_folder, model_files(model))
    LOG.warning("This device's model is in %s", storage.model_folder)
    if cohort.federation.method.privacy.dp_clip:
        return _answer(Counts(), message)
    return _answer(device.counts(cohort, models, read(Ending, message.content).guess, prepared.step), message)
