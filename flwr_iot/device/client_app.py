"""The `ClientApp`: the same devices as in a cohort, a message at a time."""

from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from .. import plugins
from ..clients import reply
from ..seeds import seed_globals
from ..strategies import Payload
from ..strategies.records import config_of, keep_versions, to_content, to_weights, versions_in
from .cohort import Cohort
from .device import REBALANCING, STEPS, Device


def train(device: Device, message: Message, context: Context) -> Message:
    (key, arrays), *_ = message.content.array_records.items()
    payload, more = Payload.of(to_weights(arrays)), dict[str, Any]()
    if device.federation.method.reports_loss:
        more["train_loss"] = device.evaluate(list(payload.weights.values()), {})[0]
    config = config_of(message) | {"server-round": int(message.metadata.group_id)}
    turn = device.take_turn(payload, config, versions_in(context.state))
    keep_versions(context.state, turn.versions)
    content = to_content(turn.update, key)
    content.metric_records["metrics"].update(more | {STEPS: turn.steps, REBALANCING: turn.rebalancing})
    return Message(content, reply_to=message)


def simulated_app(cohort: Cohort) -> ClientApp:
    def seeding(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        asked = message.metadata
        seed_globals(cohort.federation.seed, asked.message_type, int(asked.group_id), context.node_id)
        return call_next(message, context)

    cohort.warm_up()
    app = ClientApp(mods=[seeding, *map(plugins.load, cohort.federation.local.mods)])
    app.train()(lambda message, context: train(cohort.device(context.node_id), message, context))
    app.evaluate()(lambda message, context: reply(cohort.device(context.node_id), message))
    return app
