"""Turns a noise multiplier into ε, and back, with dp-accounting. Neighbouring data sets differ by one whole client."""

import math
from functools import lru_cache
from typing import Any

_ORDERS = (*range(2, 65), 128, 256, 1024)
_STEPS_OF_LOSS = 2000  # finer steps would tighten ε by less than a percent


def _event(noise: float, rounds: int, chance: float) -> Any:
    import dp_accounting as dp

    return dp.SelfComposedDpEvent(dp.PoissonSampledDpEvent(chance, dp.GaussianDpEvent(noise)), rounds)


@lru_cache
def epsilon_spent(noise: float, rounds: int, delta: float, chance: float = 1.0) -> float:
    """Return the ε that `Private` spends in `rounds` rounds, if each client takes part with probability `chance`."""
    import dp_accounting as dp

    if not noise:
        return math.inf
    unsampled = float(dp.get_epsilon_gaussian(noise / math.sqrt(rounds), delta))
    if chance == 1:
        return unsampled
    loose = min(
        unsampled, float(dp.rdp.RdpAccountant(_ORDERS).compose(_event(noise, rounds, chance)).get_epsilon(delta))
    )
    if not 0 < loose < 100:
        return loose
    accountant = dp.pld.PLDAccountant(value_discretization_interval=loose / _STEPS_OF_LOSS / math.sqrt(rounds) * 10)
    return min(loose, float(accountant.compose(_event(noise, rounds, chance)).get_epsilon(delta)))


@lru_cache
def noise_for(epsilon: float, rounds: int, delta: float, chance: float = 1.0) -> float:
    """Return the smallest noise multiplier, to within 0.2%, with which `Private` spends no more than `epsilon`."""
    import dp_accounting as dp

    enough = float(dp.get_sigma_gaussian(epsilon, delta)) * math.sqrt(rounds) * (1 + 1e-6)
    too_little = enough * chance / 2 if chance < 1 else enough
    while enough > 1.002 * too_little:
        middle = math.sqrt(enough * too_little)
        spent = epsilon_spent(middle, rounds, delta, chance)
        too_little, enough = (middle, enough) if spent > epsilon else (too_little, middle)
    return enough
