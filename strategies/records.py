"""Between Flower's messages and the rules' updates."""

import io
from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, Message
from numpy.lib import format as npy
from numpy.typing import NDArray

from .updates import BadReplyError, Update, Updates, Weights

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


def _to_update(message: Message, weighted_by_key: str) -> Update:
    metrics, weights = only_record(message, "metric"), to_weights(only_record(message, "array"))
    return Update(message.metadata.src_node_id, weights, metrics.get(weighted_by_key), metrics, message)


def in_client_order(replies: Iterable[Message]) -> list[Message]:
    return sorted(replies, key=lambda reply: reply.metadata.src_node_id)


def screen(replies: Iterable[Message], current: Weights | None, weighted_by_key: str, min_updates: int) -> Updates:
    """Screen replies that come in client order. Each is decoded only when the rule gets to it."""
    decoders = ((reply.metadata.src_node_id, partial(_to_update, reply, weighted_by_key)) for reply in replies)
    return Updates(decoders, current, min_updates)
