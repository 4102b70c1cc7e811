"""A SYNTHETIC fleet of electricity meters, each in a home with daily and weekly habits of its own."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

_HEATS_BELOW = 15.0
_FORGETTING = 0.05
_LOST_ROWS, _BLANK_LOADS = 0.005, 0.003


def meters(rng: np.random.Generator, devices: int = 12, days: int = 70) -> pd.DataFrame:
    """Return each meter's hourly `load` in kW, with the outdoor `temperature`. A few rows and readings are missing.

    >>> list(meters(np.random.default_rng(0), devices=2, days=7))
    ['time', 'meter', 'temperature', 'load']
    """
    time = pd.date_range("2025-01-06", periods=24 * days, freq="h")
    hour, weekend = np.asarray(time.hour, float), np.asarray(time.day_of_week >= 5)
    temperature = 9 + 4 * np.cos(2 * np.pi * (hour - 15) / 24) + 3 * _wandering(rng, len(time))
    homes = [
        pd.DataFrame({"time": time, "meter": f"meter-{index + 1:02}", "temperature": temperature.round(1)})
        .assign(load=_load(rng, hour, weekend, temperature))
        .loc[rng.random(len(time)) > _LOST_ROWS]
        for index in range(devices)
    ]
    return pd.concat(homes, ignore_index=True)


def _load(
    rng: np.random.Generator, hour: NDArray[np.float64], weekend: NDArray[np.bool_], temperature: NDArray[np.float64]
) -> NDArray[np.float64]:
    def peak(at: float | NDArray[np.float64], hours: float) -> NDArray[np.float64]:
        return np.exp(-0.5 * (((hour - at + 12) % 24 - 12) / hours) ** 2)

    habits = 0.3 + rng.uniform(0.4, 1) * peak(rng.normal(7, 0.7) + 2.5 * weekend, 1.2)
    habits += rng.uniform(0.8, 1.6) * peak(rng.normal(19, 1), 2) + 0.5 * weekend * peak(13, 2.5)
    heating = rng.uniform(0, 0.06) * np.maximum(_HEATS_BELOW - temperature, 0)
    noise = np.exp(0.12 * _wandering(rng, len(hour)) + rng.normal(0, 0.12, len(hour)))
    load = rng.lognormal(0, 0.4) * (habits + heating) * noise
    return np.where(rng.random(len(hour)) < _BLANK_LOADS, np.nan, load.round(3))


def _wandering(rng: np.random.Generator, rows: int) -> NDArray[np.float64]:
    """Return a running mean of noise, with unit variance."""
    noise = np.append(0, rng.standard_normal(rows - 1)) * (2 / _FORGETTING - 1) ** 0.5
    return np.asarray(pd.Series(noise).ewm(alpha=_FORGETTING, adjust=False).mean())
