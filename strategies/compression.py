"""Sends a client's change in fewer bytes. What rounding or leaving out loses is added to its next update."""

import math
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from .algorithm import Algorithm, Learner, Wrapper
from .changes import Layout, Received, Vector
from .updates import BadReplyError, ClientId, Payload, Update, Weights

Codec: TypeAlias = Literal["fp16", "int8", "topk"]

_BLOCK = 256  # entries that share a scale in int8
_INT8_LARGEST = 127


class Compressed(Wrapper):
    """Sends updates as `fp16`, as `int8`, or as the largest `share` of their entries (`topk`, with error feedback)."""

    def __init__(self, inner: Algorithm, codec: Codec, share: float = 0.05) -> None:
        super().__init__(inner)
        if codec not in ("fp16", "int8", "topk") or not 0 < share <= 1:
            raise ValueError("The codec is fp16, int8 or topk, and the share is above 0 and at most 1.")
        self.codec, self.share = codec, share

    def client_step(self, payload: Payload, state: Weights, client: Learner) -> tuple[Update, Weights]:
        own, inner = self.apart(state)
        update, inner = self.inner.client_step(payload, inner, client)
        layout = Layout(self.blank(payload.weights))
        change = layout.change(layout.conform(update.arrays))
        floats = change[: layout.floats] + own.get("unsent", 0)
        with np.errstate(all="ignore"):  # the server leaves out a model that has diverged
            packed = self._pack(floats)
            if self.codec == "topk" and np.isfinite(floats).all():
                own = {"unsent": floats - self._unpack(packed, len(floats))}
        packed["counters"] = change[layout.floats :]
        return replace(update, weights={}, extra=packed), self.together(own, inner)

    def receive(self, client: ClientId, update: Update, layout: Layout) -> Received:
        try:
            with np.errstate(all="ignore"):
                floats = self._unpack(update.extra, layout.floats)
            change = np.concatenate([floats, update.extra["counters"]], dtype=layout.dtype).reshape(layout.origin.shape)
        except (KeyError, ValueError, IndexError, TypeError) as error:
            raise BadReplyError(f"its arrays are no {self.codec} update of this model: {error}") from None
        return Received(client, update.rows, layout, update.metrics, vector=change)

    def _pack(self, change: Vector) -> Weights:
        if self.codec == "int8":
            blocks = np.pad(change, (0, -len(change) % _BLOCK)).reshape(-1, _BLOCK)
            scales = (np.abs(blocks).max(axis=1, keepdims=True) / _INT8_LARGEST).astype(np.float32)
            values = np.rint(blocks / np.where(scales > 0, scales, 1)).astype(np.int8).ravel()[: len(change)]
            return {"values": values, "scale": scales.ravel()}
        scale = np.abs(change).max(keepdims=True).astype(np.float32)  # float16 alone would lose small changes
        packed = {"scale": scale}
        if self.codec == "topk":
            count = math.ceil(self.share * len(change))
            places = np.sort(np.argpartition(np.abs(change), -count)[-count:])
            packed["places"], change = places.astype(np.min_scalar_type(len(change))), change[places]
        return packed | {"values": (change / np.where(scale > 0, scale, 1)).astype(np.float16)}

    def _unpack(self, packed: Weights, size: int) -> Vector:
        scale = np.repeat(packed["scale"], _BLOCK)[:size] if self.codec == "int8" else packed["scale"]
        values = packed["values"].astype(np.float32) * scale
        if self.codec != "topk":
            return np.asarray(values)
        change = np.zeros(size, np.float32)
        change[packed["places"]] = values
        return change
