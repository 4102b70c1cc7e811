"""Between Flower's messages and an algorithm's arrays."""

import io
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from numpy.lib import format as npy
from numpy.typing import NDArray

from .algorithm import Algorithm, Learner
from .client_state import Versions, state_that_counts, with_state
from .updates import BadReplyError, Payload, Update, Weights

ROWS_KEY, STATE_KEY = "num-examples", "flwr-iot/"

_NPY_VERSION_1 = b"\x93NUMPY\x01\x00"


@lru_cache(maxsize=4096)
def _layout(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    return npy.read_array_header_1_0(io.BytesIO(header[len(_NPY_VERSION_1) :]))


def decode(data: bytes) -> NDArray[Any]:
    """Return a read-only view of a serialised array. `np.load` would spend longer on the header than on the data."""
    if not data.startswith(_NPY_VERSION_1):
        return np.asarray(np.load(io.BytesIO(data), allow_pickle=False))
    start = 10 + int.from_bytes(data[8:10], "little")
    shape, by_column, dtype = _layout(data[:start])
    return np.frombuffer(data, dtype, offset=start).reshape(shape, order="F" if by_column else "C")


def to_weights(record: ArrayRecord) -> Weights:
    return {key: decode(array.data) for key, array in record.items()}


def to_record(weights: Weights) -> ArrayRecord:
    return ArrayRecord({key: Array(np.asarray(array)) for key, array in weights.items()})


def only_record(message: Message, kind: str) -> Any:
    if message.has_error():
        raise BadReplyError(f"it reported an error: {message.error.reason}")
    records = list(getattr(message.content, f"{kind}_records").values())
    if len(records) != 1:
        raise BadReplyError(f"its reply holds {len(records)} {kind} records, not one")
    return records[0]


def to_update(reply: Message, rows_key: str = ROWS_KEY) -> Update:
    metrics: Any = dict(only_record(reply, "metric"))
    try:
        arrays = to_weights(only_record(reply, "array"))
    except BadReplyError:
        raise
    except (ValueError, TypeError, EOFError) as error:
        raise BadReplyError(f"it is unreadable: {error}") from None
    return Update.of(arrays, metrics.pop(rows_key, None), metrics)


def to_content(update: Update, arrays_key: str = "arrays") -> RecordDict:
    metrics = {name: np.asarray(value).tolist() for name, value in update.metrics.items()}
    rows = np.asarray(update.rows).item()
    return RecordDict({arrays_key: to_record(update.arrays), "metrics": MetricRecord(metrics | {ROWS_KEY: rows})})


def in_client_order(replies: Iterable[Message]) -> list[Message]:
    return sorted(replies, key=lambda reply: reply.metadata.src_node_id)


def config_of(message: Message) -> dict[str, Any]:
    return {key: value for part in message.content.config_records.values() for key, value in part.items()}


def versions_in(node_state: RecordDict) -> Versions:
    records = node_state.array_records
    return {int(key.removeprefix(STATE_KEY)): to_weights(records[key]) for key in records if key.startswith(STATE_KEY)}


def keep_versions(node_state: RecordDict, versions: Versions) -> RecordDict:
    for key in [key for key in node_state if key.startswith(STATE_KEY)]:
        del node_state[key]
    node_state.update({f"{STATE_KEY}{number}": to_record(state) for number, state in versions.items()})
    return node_state


def answer(algorithm: Algorithm, client: Learner, message: Message, context: Context) -> Message:
    """Answer a train message with `algorithm`'s client step. The client's state is kept in `context.state`.

    Under `AlgorithmStrategy`, a client whose update was late or rejected goes back to its state from before that round.
    """
    (key, arrays), *_ = message.content.array_records.items()
    config, versions = config_of(message), versions_in(context.state)
    update, state = algorithm.client_step(Payload.of(to_weights(arrays)), state_that_counts(versions, config), client)
    keep_versions(context.state, with_state(versions, state, config))
    return Message(to_content(update, key), reply_to=message)
