"""A SYNTHETIC fleet of pumps, whose incidents each shift one sensor."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

# Each sensor's level, its deviation, and how closely it follows the load.
_PUMP = {
    "flow": (120.0, 6.0, 0.9),
    "pressure": (4.2, 0.2, -0.8),
    "current": (18.0, 0.9, 0.9),
    "speed": (1450.0, 12.0, 0.7),
    "vibration": (2.8, 0.2, 0.6),
    "temperature": (61.0, 1.5, 0.7),
}
SENSORS = tuple(_PUMP)
_DRIFTING = "temperature"
_SHORTEST, _LONGEST = 20, 80
_ROWS_AN_INCIDENT = 200
_LOAD_MEMORY = 0.95


def fleet(rng: np.random.Generator, devices: int = 20, rows: int = 4_000, shifted: str | None = None) -> pd.DataFrame:
    """Return `rows` readings a minute apart for each device. `cause` names the sensor that an incident shifts.

    Every incident shifts the sensor `shifted`, or else a random one.

    >>> table = fleet(np.random.default_rng(0), devices=2, rows=600, shifted="flow")
    >>> len(table), sorted(set(table["cause"]))
    (1200, ['flow', 'none'])
    """
    if shifted is not None and shifted not in SENSORS:
        raise ValueError(f"The fleet has no sensor {shifted!r}. Choose from: {', '.join(SENSORS)}.")
    pumps = [_pump(rng, index, rows, SENSORS if shifted is None else (shifted,)) for index in range(devices)]
    return pd.concat(pumps, ignore_index=True)


def _pump(rng: np.random.Generator, index: int, rows: int, causes: tuple[str, ...]) -> pd.DataFrame:
    load = _wandering(rng, rows)
    deviations = {
        name: follows * load + np.sqrt(1 - follows**2) * rng.standard_normal(rows)
        for name, (_, _, follows) in _PUMP.items()
    }
    deviations[_DRIFTING] += np.linspace(0, rng.uniform(0.5, 1), rows)
    cause = np.full(rows, "none", object)
    for top in range(0, rows - _LONGEST, _ROWS_AN_INCIDENT):
        if rng.random() < (0.12 if index % 4 == 3 else 0.5):  # every fourth pump seldom fails
            length, name = rng.integers(_SHORTEST, _LONGEST + 1), causes[rng.integers(len(causes))]
            start = rng.integers(top, min(rows, top + _ROWS_AN_INCIDENT) - length)
            deviations[name][start : start + length] += rng.choice([-1, 1]) * rng.uniform(3, 5)
            cause[start : start + length] = name
    readings = {
        name: (level + deviation * (rng.normal(0, 2) + rng.uniform(0.6, 1.5) * deviations[name])).round(4)
        for name, (level, deviation, _) in _PUMP.items()
    }
    return pd.DataFrame(
        {
            "time": pd.date_range("2025-01-06", periods=rows, freq="min"),
            "device": f"pump-{index + 1:02}",
            **readings,
            "label": (cause != "none").astype(int),
            "cause": cause,
        }
    )


def _wandering(rng: np.random.Generator, rows: int) -> NDArray[np.float64]:
    """Return a series of unit variance in which each value stays near the last."""
    values = rng.standard_normal(rows)
    for row in range(1, rows):
        values[row] = _LOAD_MEMORY * values[row - 1] + np.sqrt(1 - _LOAD_MEMORY**2) * values[row]
    return values
