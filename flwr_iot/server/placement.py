"""Keeps a run's training in the server's process, where its calls to workers would take longer than the work."""

from dataclasses import replace
from itertools import pairwise

from ..algorithms.catalogue import asked_a_round
from ..device.federation import Federation
from ..engines.pool import LocalPool
from ..strategies import Algorithm
from .fleet import Fleet

# Measured with the fused trainer. They need only be right within a factor of two, and change no result.
_SECONDS_A_CALL = 0.005
_SECONDS_AN_UPDATE = 1e-4
_TRAINING_SECONDS, _SCORING_SECONDS = 3e-11, 1e-11  # for each row and weight


def _seconds_a_call(federation: Federation, algorithm: Algorithm, fleet: Fleet) -> float:
    """Estimate the work in one of the many small steps of an asynchronous run, or in one edge's round."""
    sizes = [fleet.sizes[client] for client in federation.active]
    asked = asked_a_round(federation.schedule.fraction, len(sizes))
    updates = asked / algorithm.edge_tier.count if algorithm.edge_tier else min(asked, algorithm.async_buffer or asked)
    weights = sum(fan_in * fan_out for fan_in, fan_out in pairwise(federation.family.widths))
    mean_load = sum(size.load for size in sizes) / len(sizes)
    training = updates * (_SECONDS_AN_UPDATE + _TRAINING_SECONDS * mean_load * weights)
    return training + _SCORING_SECONDS * weights * sum(size.validation for size in sizes)


def placed_for_training(federation: Federation, algorithm: Algorithm, fleet: Fleet) -> Fleet:
    """A user's code always stays on the workers, where its cost is spread and `--client-timeout` can stop it."""
    local = federation.local
    has_small_steps = algorithm.async_buffer or algorithm.edge_tier
    is_ours = federation.method.source is None and not local.mods and local.trainer == "fused"
    if isinstance(fleet.pool, LocalPool) or not (has_small_steps and is_ours):
        return fleet
    if _seconds_a_call(federation, algorithm, fleet) > _SECONDS_A_CALL:
        return fleet
    return replace(fleet, pool=LocalPool(), shares=[list(fleet.sizes)], packs=[fleet.whole or fleet.in_one_piece()])
