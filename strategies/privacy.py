"""Client-level differential privacy for any algorithm whose server step reads a mean."""

import math
import os
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .algorithm import Algorithm, Learner, Wrapper
from .changes import Received, VectorLayout
from .rounds import Round, Step
from .sums import Mean, Sum, Total
from .updates import Payload, Update, Weights

_CLIP_RATE = 0.5
_SIDE_SHARE = 0.05  # of the budget, for the clipping bound and the needed metrics
_MOST_DOUBLINGS = 16
_UNCLIPPED = ""  # beside the needed metrics, whose names it cannot clash with: whether an update was within the bound


class SystemRandom:
    """Draws from the operating system. NumPy's generators can be predicted from their output."""

    def random(self, size: int) -> NDArray[np.float64]:
        return ((np.frombuffer(os.urandom(8 * size), np.uint64) >> 11) + 0.5) / 2.0**53

    def standard_normal(self, size: int) -> NDArray[np.float64]:
        return np.asarray(np.sqrt(-2 * np.log(self.random(size))) * np.cos(2 * np.pi * self.random(size)))


class _PrivateSum:
    """The clipped updates' sum, and beside it a few numbers from -1/2 to 1/2 for each client, each sum with noise."""

    def __init__(self, clip: float, noise: float, expected: float, asked: tuple[str, ...], seeded: bool) -> None:
        self.clip, self.noise, self.expected, self.asked, self.seeded = clip, noise, expected, asked, seeded
        self.mean = Mean()

    def add(self, update: Received) -> None:
        if update.layout.floats < len(update.layout.origin):
            raise ValueError(
                "Privacy cannot clip the whole numbers among a model's arrays, such as BatchNorm's count. Use a layer "
                "without such buffers, such as LayerNorm."
            )
        counts = {name: np.clip(np.nan_to_num(update.metrics.get(name, 1)), 1, None) for name in self.asked}
        side = {name: min(math.log2(count) / _MOST_DOUBLINGS, 1) - 0.5 for name, count in counts.items()}
        if _UNCLIPPED in side:
            side[_UNCLIPPED] = (update.length <= self.clip) - 0.5
        self.mean.add(replace(update.shortened(self.clip, rows=1), metrics=side))

    def merge(self, other: "_PrivateSum") -> None:
        self.mean.merge(other.mean)

    def finish(self, layout: VectorLayout, rng: np.random.Generator) -> Total:
        draws: Any = rng if self.seeded else SystemRandom()
        mean, share = self.mean.finish(layout, rng), _SIDE_SHARE if self.asked else 0.0
        # Together, the two noisy sums give away as much as one Gaussian mechanism with the multiplier `noise`.
        deviation = self.noise * self.clip / math.sqrt(1 - share)
        change = (mean.change * mean.count + deviation * draws.standard_normal(len(mean.change))) / self.expected
        side = np.array([mean.metrics.get(name, 0.0) * mean.count for name in self.asked])
        side += self.noise * math.sqrt(len(side) / _SIDE_SHARE) / 2 * draws.standard_normal(len(side))
        return Total(layout, change, self.expected, notes={"side": side / self.expected + 0.5})


class Private(Wrapper):
    """Client-level differential privacy: clips each update, counts all clients equally, and adds noise to their sum.

    No other algorithm or wrapper may define `zero`, because its sum would see the updates without their noise. So
    `Bounded` can go neither inside `Private` nor around it. Wrappers that only use the result, such as `Stepped`, can.

    Args:
        noise: The noise multiplier. `noise_for` finds the one for a budget.
        clients: How many clients would answer if all were asked. The sum is divided by `chance` times this number.
            Dividing by the number that did answer would reveal it.
        chance: The probability that a client takes part in a round, independently of the others.
        clip: The norm to which longer updates are shortened.
        adaptive: Move `clip` towards the median norm in each round, using a noisy count (Andrew et al., 2021).
        seeded: Draw the noise from the round's seeded generator, and not from the operating system. That makes a
            simulation repeatable, but protects nobody.
    """

    def __init__(
        self,
        inner: Algorithm,
        noise: float,
        clients: float,
        *,
        chance: float = 1.0,
        clip: float = 0.1,
        adaptive: bool = True,
        seeded: bool = False,
    ) -> None:
        super().__init__(inner)
        if not (noise >= 0 and clients > 0 and 0 < chance <= 1 and clip > 0):
            raise ValueError("Private needs a noise of 0 or more, clients and a clip above 0, and a chance in (0, 1].")
        if type(inner.zero({})) is not Mean:
            raise ValueError("Noise hides a client only within a sum, but this method looks at each update on its own.")
        self.noise, self.expected, self.chance = noise, chance * clients, chance
        self.clip, self.adaptive, self.seeded = clip, adaptive, seeded

    def check_wrapper(self, outer: Wrapper) -> None:
        name = type(outer).__name__
        if type(outer).zero is not Wrapper.zero:
            raise ValueError(f"{name} cannot go around Private: its own sum would see the updates without their noise.")
        if outer.chance != self.chance:
            raise ValueError(f"{name} cannot change Private's chance of taking part, on which the budget rests.")

    def zero(self, state: Weights) -> Sum:
        clip = float(self.apart(state)[0].get("clip", self.clip))
        asked = (*self.needed_metrics, _UNCLIPPED) if self.adaptive else self.needed_metrics
        return _PrivateSum(clip, self.noise, self.expected, asked, self.seeded)

    def server_step(self, round: Round, total: Total) -> Step:
        own, inner = self.apart(round.state)
        side, clip = total.notes["side"], float(own.get("clip", self.clip))
        rounds = int(own.get("rounds", 0)) + 1
        sums = own.get("sums", 0.0) + side[: len(self.needed_metrics)]
        counts = 2 ** (_MOST_DOUBLINGS * np.clip(sums / rounds, 0, 1))
        total = replace(total, metrics=dict(zip(self.needed_metrics, counts.tolist(), strict=True)))
        step = self.inner.server_step(replace(round, state=inner), total)
        next_clip = clip * math.exp(-_CLIP_RATE * (np.clip(side[-1], 0, 1) - 0.5)) if self.adaptive else clip
        own = {"clip": np.asarray(next_clip), "rounds": np.asarray(rounds), "sums": sums}
        return replace(step, state=self.together(own, step.state), metrics=step.metrics | {"clip": clip})


class ClippedOnClients(Wrapper):
    """Has each client shorten its update to `clip` before sending it, so that the server never sees a longer one."""

    def __init__(self, inner: Algorithm, clip: float) -> None:
        super().__init__(inner)
        self.clip = clip

    def client_step(self, payload: Payload, state: Weights, client: Learner) -> tuple[Update, Weights]:
        update, state = self.inner.client_step(payload, state, client)
        clipped = Received(0, 1, VectorLayout(self.blank(payload.weights)), sent=update.arrays).shortened(self.clip)
        return replace(update, weights=clipped.weights, extra=clipped.extra), state
