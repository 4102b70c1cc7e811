"""Sends a client's change in fewer bytes. What top-k leaves out is added to its next update."""

import math
import zlib
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from .algorithm import Algorithm, Learner, Wrapper
from .changes import Received, Vector, VectorLayout
from .updates import BadReplyError, ClientId, Payload, Update, Weights

Codec: TypeAlias = Literal["fp16", "int8", "topk"]

_BLOCK = 256  # entries that share a scale in int8
_INT8_LARGEST = 127


class Compressed(Wrapper):
    """Compresses the updates that clients send.

    Args:
        codec: `fp16`, `int8` or `topk`. `topk` sends only the largest entries, as int8, and adds what it left out to
            the client's next update.
        share: The share of the entries that `topk` sends.
    """

    def __init__(self, inner: Algorithm, codec: Codec, share: float = 0.25) -> None:
        super().__init__(inner)
        if codec not in ("fp16", "int8", "topk") or not 0 < share <= 1:
            raise ValueError("The codec must be fp16, int8 or topk, and the share must be above 0 and at most 1.")
        self.codec, self.share = codec, share

    def client_step(self, payload: Payload, state: Weights, client: Learner) -> tuple[Update, Weights]:
        own, inner = self.apart(state)
        update, inner = self.inner.client_step(payload, inner, client)
        layout = VectorLayout(self.blank(payload.weights))
        change = layout.change(layout.conform(update.arrays))
        floats = change[: layout.floats] + own.get("unsent", 0)
        with np.errstate(all="ignore"):  # the server leaves out a model that has diverged
            packed = self._pack(floats)
            if self.codec == "topk" and np.isfinite(floats).all():
                own = {"unsent": floats - self._unpack(packed, len(floats))}
        packed["counters"] = change[layout.floats :]
        return replace(update, weights={}, extra=packed), self.together(own, inner)

    def receive(self, client: ClientId, update: Update, layout: VectorLayout) -> Received:
        try:
            with np.errstate(all="ignore"):
                floats = self._unpack(update.extra, layout.floats)
            change = np.concatenate([floats, update.extra["counters"]], dtype=layout.dtype).reshape(layout.origin.shape)
        except (KeyError, ValueError, IndexError, TypeError, zlib.error) as error:
            raise BadReplyError(f"its arrays are not a valid {self.codec} update of this model: {error}") from None
        return Received(client, update.rows, layout, update.metrics, vector=change)

    def _pack(self, change: Vector) -> Weights:
        if self.codec == "fp16":
            scale = np.abs(change).max(keepdims=True).astype(np.float32)  # float16 alone would lose small changes
            return {"scale": scale, "values": (change / np.where(scale > 0, scale, 1)).astype(np.float16)}
        packed = {}
        if self.codec == "topk":
            count, chosen = math.ceil(self.share * len(change)), np.zeros(len(change), bool)
            chosen[np.argpartition(np.abs(change), -count)[-count:]] = True
            packed["places"] = np.frombuffer(zlib.compress(np.packbits(chosen).data), np.uint8)
            change = change[chosen]
        blocks = np.pad(change, (0, -len(change) % _BLOCK)).reshape(-1, _BLOCK)
        scales = (np.abs(blocks).max(axis=1, keepdims=True) / _INT8_LARGEST).astype(np.float32)
        values = np.rint(blocks / np.where(scales > 0, scales, 1)).astype(np.int8).ravel()[: len(change)]
        return packed | {"values": values, "scale": scales.ravel()}

    def _unpack(self, packed: Weights, size: int) -> Vector:
        values, scale = packed["values"].astype(np.float32), packed["scale"]
        values *= scale if self.codec == "fp16" else np.repeat(scale, _BLOCK)[: len(values)]
        if self.codec != "topk":
            return values
        bits = zlib.decompressobj().decompress(packed["places"].tobytes(), math.ceil(size / 8))
        change = np.zeros(size, np.float32)
        change[np.unpackbits(np.frombuffer(bits, np.uint8), count=size).view(bool)] = values
        return change
