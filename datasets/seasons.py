"""The time of day and the weekday, as a network's inputs."""

import numpy as np
from numpy.typing import NDArray

DAY, WEEKDAYS = 86_400, 7
THURSDAY = 3
"""The weekday from which seconds are counted, where Monday is 0."""
HARMONICS = (1, 2)
CALENDAR_INPUTS = 2 * len(HARMONICS) + WEEKDAYS
SHORTEST_LOG = 2 * WEEKDAYS * DAY
"""In a shorter one, a weekday would only name a date."""


def calendar(seconds: NDArray[np.float64]) -> NDArray[np.float32]:
    """Return the sines and the cosines of the time of day, and then the weekday one-hot."""
    days = seconds[:, None] / DAY
    angles = 2 * np.pi * (days % 1) * HARMONICS
    weekdays = (np.floor(days) + THURSDAY) % WEEKDAYS == np.arange(WEEKDAYS)
    return np.hstack([np.sin(angles), np.cos(angles), weekdays], dtype=np.float32)
