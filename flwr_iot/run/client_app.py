"""The `ClientApp`: the same clients and the same algorithm as in a cohort, a message at a time."""

from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from .. import plugins
from ..clients import reply
from ..clients.client import pull_in
from ..strategies import answer
from ..strategies.records import to_weights
from .cohort import Cohort

STEPS, REBALANCING = "steps", "rebalancing"


def train(cohort: Cohort, client: int, message: Message, context: Context) -> Message:
    config: dict[str, Any] = {
        key: value for part in message.content.config_records.values() for key, value in part.items()
    }
    local = cohort.client(client).for_round(int(message.metadata.group_id))
    local.pull, more = pull_in(config), dict[str, Any]()
    if cohort.federation.method.reports_loss:
        arrays = to_weights(next(iter(message.content.array_records.values())))
        more["train_loss"] = cohort.client(client).evaluate(list(arrays.values()), {})[0]
    answered = answer(cohort.algorithm, local, message, context)
    answered.content.metric_records["metrics"].update(more | {STEPS: local.steps, REBALANCING: int(local.outcome)})
    return answered


def simulated_app(cohort: Cohort) -> ClientApp:
    def seeding(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        cohort.seed_users_code(message.metadata.message_type, int(message.metadata.group_id), context.node_id)
        return call_next(message, context)

    cohort.warm_up()
    app = ClientApp(mods=[seeding, *map(plugins.load, cohort.federation.local.mods)])
    app.train()(lambda message, context: train(cohort, context.node_id, message, context))
    app.evaluate()(lambda message, context: reply(cohort.client(context.node_id), message))
    return app
