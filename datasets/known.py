"""The tables that are recognised from their columns."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from . import stand_ins, synthetic_fleet, synthetic_meters
from .errors import DataError, suggestion
from .reading.cells import name_key
from .reading.options import Reading
from .reading.table import Table

TON_IOT_SOURCE = (
    "TON_IoT (UNSW Canberra) is at https://research.unsw.edu.au/projects/toniot-datasets. It is free for academic "
    "research, commercial use needs its authors' permission, and no right to redistribute it is stated."
)
# In TON_IoT, attacks ran at known times, and `type` names them.
STAMPS = ("ts", "date", "time")
GIVEAWAYS = (*STAMPS, "type", "label")
REGISTER_RANGE = 65_536


@dataclass(frozen=True)
class KnownTable:
    features: tuple[str, ...]
    stand_in: Callable[[np.random.Generator], pd.DataFrame]
    real_data: str
    """How to get the real table."""
    target: str = "label"
    regression: bool = False
    text_features: tuple[str, ...] = ()
    registers: bool = False
    """Whether the features are 16-bit registers, which the paper puts in bins."""
    giveaways: tuple[str, ...] = GIVEAWAYS
    """Columns that are never features."""
    client_column: str | None = None
    recognised: bool = True
    """Whether a table with these columns is taken for this one without --task."""


def _ton_iot(device: str) -> str:
    return f"Pass --data Train_Test_IoT_{device}.csv or IoT_{device}.csv. {TON_IOT_SOURCE}"


KNOWN_TABLES = {
    "modbus": KnownTable(stand_ins.REGISTERS, stand_ins.modbus, _ton_iot("Modbus"), registers=True),
    "fridge": KnownTable(
        ("fridge_temperature", "temp_condition"),
        stand_ins.fridge,
        _ton_iot("Fridge"),
        text_features=("temp_condition",),
    ),
    "garage-door": KnownTable(
        ("door_state", "sphone_signal"), stand_ins.garage_door, _ton_iot("Garage_Door"), text_features=("door_state",)
    ),
    "gps-tracker": KnownTable(("latitude", "longitude"), stand_ins.gps_tracker, _ton_iot("GPS_Tracker")),
    "motion-light": KnownTable(("motion_status", "light_status"), stand_ins.motion_light, _ton_iot("Motion_Light")),
    "thermostat": KnownTable(
        ("current_temperature", "thermostat_status"), stand_ins.thermostat, _ton_iot("Thermostat")
    ),
    "weather": KnownTable(("temperature", "pressure", "humidity"), stand_ins.weather, _ton_iot("Weather")),
    "power": KnownTable(
        ("cpu", "network"),
        stand_ins.power,
        "The poster's own data is not public. `flwr-iot fetch power` downloads a real table with the same columns, "
        "to pass as --data.",
        target="power",
        regression=True,
        giveaways=(),
    ),
    "fleet": KnownTable(
        synthetic_fleet.SENSORS,
        synthetic_fleet.fleet,
        "No real table has these columns. Pass your own fleet's as --data, without --task.",
        giveaways=("cause", "label"),
        client_column="device",
        recognised=False,
    ),
    "meters": KnownTable(
        ("temperature",),
        synthetic_meters.meters,
        "`flwr-iot fetch homes` downloads real homes' meters, and says how to run on them.",
        target="load",
        regression=True,
        giveaways=(),
        client_column="meter",
        recognised=False,
    ),
}


def known_table(task: str) -> KnownTable:
    if task not in KNOWN_TABLES:
        raise DataError(f"Unknown task {task!r}. {suggestion(task, KNOWN_TABLES)}")
    return KNOWN_TABLES[task]


def recognise(table: Table, reading: Reading) -> str | None:
    """Return the known table that this one is, or None if the user has said what to make of it."""
    if reading.task is not None:
        for column in known_table(reading.task).features:
            table.find(column)
        return reading.task
    if reading.incidents is not None:
        return None
    keys = set(map(name_key, table.columns))
    candidates = {
        task: (*known.features, known.target)
        for task, known in KNOWN_TABLES.items()
        if known.recognised and not (known.regression and reading.labels_optional)
    }
    lacking = {task: [name for name in names if name_key(name) not in keys] for task, names in candidates.items()}
    for task, names in candidates.items():
        # A user's own table may share a known one's columns and have more. With a target named, those count too.
        if not lacking[task] and (reading.target is None or keys <= set(map(name_key, (*names, *GIVEAWAYS)))):
            return task
    if reading.target is None and not reading.labels_optional:
        task = min(lacking, key=lambda task: len(lacking[task]))
        hint = ""
        if len(lacking[task]) == 1:
            hint = f"If it is meant to be the {task} table, it lacks the column {lacking[task][0]!r}."
        raise DataError(
            f"{table.name} is not one of the known tables, so name the column to predict with --target. "
            f"{suggestion('', table.columns)} {hint or table.pivot_hint()}".strip()
        )
    return None
