"""Simulated device faults. Time here is virtual, so a slow device costs no real time."""

from typing import Any

import numpy as np
from flwr.app import Context, Message
from flwr.clientapp.typing import ClientAppCallable, Mod
from numpy.typing import NDArray

from .config import Config
from .seeds import generator
from .strategies.records import to_record, to_weights
from .strategies.updates import like

POISON_FACTOR = -5.0
LASTING_FAULTS = ("slow_devices", "slow_links", "flip_labels", "poison")


class Faults:
    def __init__(self, config: Config) -> None:
        self.config, self.clients = config, int(config.clients or 0)
        self.afflicted = {fault: self._pick(fault) for fault in LASTING_FAULTS}

    def _pick(self, fault: str) -> frozenset[int]:
        share = getattr(self.config, fault)
        count = max(round(share * self.clients), share > 0)
        return frozenset(generator(self.config.seed, fault).permutation(self.clients)[:count].tolist())

    def dropped(self, server_round: int) -> NDArray[np.bool_]:
        return generator(self.config.seed, "dropout", server_round).random(self.clients) < self.config.dropout

    def seconds(self, client: int, steps: float, model_bytes: int) -> float:
        """Return how long a device would take to fetch the model, train it and send it back."""
        device, link = (self.config.slowdown if client in self.afflicted[fault] else 1 for fault in LASTING_FAULTS[:2])
        return steps * self.config.step_seconds * device + 2 * model_bytes / self.config.bandwidth * link


def flipped(y: NDArray[Any], classes: int, centre: float) -> NDArray[Any]:
    """Reverse the order of the classes, or mirror a regression's values about their mean."""
    return np.asarray((classes - 1 if classes else 2 * centre) - y)


def poison_mod(poisoners: frozenset[int]) -> Mod:
    def mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        if context.node_id not in poisoners or message.metadata.message_type != "train":
            return call_next(message, context)
        ((key, record),) = message.content.array_records.items()
        before = to_weights(record)
        reply = call_next(message, context)
        after = to_weights(reply.content.array_records[key])
        reply.content[key] = to_record(
            {name: like(old, old + POISON_FACTOR * (after[name] - old)) for name, old in before.items()}
        )
        return reply

    return mod
