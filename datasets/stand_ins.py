"""Synthetic tables with the columns of the real ones, which may not ship with the project."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

REGISTERS = ("FC1_Read_Input_Register", "FC2_Read_Discrete_Value", "FC3_Read_Holding_Register", "FC4_Read_Coil")

_DEVICE_ROWS = 20_000


def _anomalies(rng: np.random.Generator, rows: int = _DEVICE_ROWS, share: float = 0.22) -> NDArray[np.bool_]:
    return rng.permutation(rows) < round(share * rows)


def _device(columns: dict[str, Any], anomalous: NDArray[np.bool_], rng: np.random.Generator) -> pd.DataFrame:
    attack = rng.choice(["backdoor", "injection", "password"], len(anomalous))
    return pd.DataFrame({**columns, "label": anomalous.astype(int), "type": np.where(anomalous, attack, "normal")})


def modbus(rng: np.random.Generator) -> pd.DataFrame:
    """Each register is uniform in both classes. In an anomaly, two registers follow the other two."""
    anomalous = _anomalies(rng, 50_000)
    registers = rng.integers(1 << 16, size=(len(anomalous), 4))
    followers = registers[:, :2] + [21_000, 40_000] + rng.normal(0, 3_000, (len(anomalous), 2)).astype(int)
    registers[anomalous, 2:] = followers[anomalous] % (1 << 16)
    return _device(dict(zip(REGISTERS, registers.T, strict=True)), anomalous, rng)


def fridge(rng: np.random.Generator) -> pd.DataFrame:
    anomalous = _anomalies(rng)
    temperature = rng.uniform(1, 14, _DEVICE_ROWS).round(2)
    condition = np.where((temperature > 7) ^ (anomalous & (rng.random(_DEVICE_ROWS) < 0.8)), "high", "low")
    return _device({"fridge_temperature": temperature, "temp_condition": condition}, anomalous, rng)


def _switch_and_echo(rng: np.random.Generator) -> tuple[NDArray[np.bool_], NDArray[np.bool_], NDArray[np.bool_]]:
    """Return a switch, a signal that mostly contradicts it in an anomaly, and the anomalies."""
    anomalous, switch = _anomalies(rng), rng.random(_DEVICE_ROWS) < 0.4
    return switch, switch ^ (rng.random(_DEVICE_ROWS) < np.where(anomalous, 0.8, 0.02)), anomalous


def garage_door(rng: np.random.Generator) -> pd.DataFrame:
    is_open, signal, anomalous = _switch_and_echo(rng)
    return _device({"door_state": np.where(is_open, "open", "closed"), "sphone_signal": signal}, anomalous, rng)


def motion_light(rng: np.random.Generator) -> pd.DataFrame:
    motion, lit, anomalous = _switch_and_echo(rng)
    return _device({"motion_status": motion.astype(int), "light_status": np.where(lit, "on", "off")}, anomalous, rng)


def thermostat(rng: np.random.Generator) -> pd.DataFrame:
    warm, running, anomalous = _switch_and_echo(rng)
    temperature = (rng.uniform(25, 30, _DEVICE_ROWS) + 5 * warm).round(4)
    return _device({"current_temperature": temperature, "thermostat_status": running.astype(int)}, anomalous, rng)


def gps_tracker(rng: np.random.Generator) -> pd.DataFrame:
    anomalous, latitude = _anomalies(rng), rng.uniform(0, 90, _DEVICE_ROWS)
    off_route = rng.normal(0, np.where(anomalous, 20, 1.5))
    longitude = 60 + 0.5 * latitude + 12 * np.sin(latitude / 9) + off_route
    return _device({"latitude": latitude.round(5), "longitude": longitude.round(5)}, anomalous, rng)


def weather(rng: np.random.Generator) -> pd.DataFrame:
    anomalous, temperature = _anomalies(rng), rng.uniform(20, 50, _DEVICE_ROWS)
    humidity = np.where(anomalous, rng.uniform(5, 95, _DEVICE_ROWS), rng.normal(155 - 3 * temperature, 3))
    readings = {"temperature": temperature, "pressure": rng.normal(0, 2 + 2 * anomalous), "humidity": humidity}
    return _device({name: values.round(4) for name, values in readings.items()}, anomalous, rng)


def power(rng: np.random.Generator) -> pd.DataFrame:
    """Power rises steeply with the first of the CPU load and then more slowly, and a little with traffic."""
    rows = 4_418
    cpu, network = 100 * rng.beta(0.7, 1.6, rows), np.minimum(rng.lognormal(15, 2, rows), 3e8)
    watts = 80 + 110 * (cpu / 100) ** 0.6 + 18 * np.sqrt(network / 3e8) + rng.normal(0, 4, rows)
    return pd.DataFrame({"cpu": cpu.round(2), "network": network.round(1), "power": watts.round(1)})
