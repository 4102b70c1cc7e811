"""Kinds of simulated device, as `--profiles` lists them."""

import csv
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import SettingsError, require

ASSUMED = "assumed"
"""Stands in place of a file for the built-in example."""
HOURS_A_DAY = 24.0
_MOST_BYTES = 1 << 20
_LEAST, _MOST = 1e-9, 1e12  # so that times and energies stay finite


class Profile(NamedTuple):
    kind: str
    share: float
    """Of the fleet, in proportion to the other kinds' shares."""
    speed: float
    """Optimiser steps a second."""
    link: float
    """Bytes a second."""
    power: float
    """Watts, while it trains or uses its link."""
    hours: float = HOURS_A_DAY
    """Online each day, in one stretch."""


# Round figures of a plausible order. Nobody measured them.
ASSUMED_PROFILES = (
    Profile("gateway", 0.2, 500.0, 1e6, 5.0),
    Profile("single-board computer", 0.5, 100.0, 1e5, 2.0),
    Profile("battery sensor", 0.3, 10.0, 1e4, 0.2, 12.0),
)


def read_profiles(source: Any) -> tuple[Profile, ...]:
    """Read a CSV file or a DataFrame. With no source there are no profiles."""
    if source is None:
        return ()
    if isinstance(source, str) and source == ASSUMED:
        return ASSUMED_PROFILES
    require(not isinstance(source, dict), "--profiles takes one table, with a row for each kind of device.")
    rows = _rows_of(Path(source).expanduser()) if isinstance(source, str) else source.to_dict("records")
    profiles = tuple(_profile(row, number) for number, row in enumerate(rows, 1))
    require(any(profile.share for profile in profiles), "--profiles needs a row with a share above 0.")
    return profiles


def _rows_of(path: Path) -> list[dict[Any, Any]]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            text = file.read(_MOST_BYTES + 1)
        require(len(text) <= _MOST_BYTES, f"--profiles {path} is larger than 1 MB, which is the limit.")
        return list(csv.DictReader(text.splitlines(), restval=""))
    except (OSError, UnicodeError, csv.Error) as error:
        cause = getattr(error, "strerror", None) or error
        raise SettingsError(f"Cannot read --profiles {path}: {cause}. Give a CSV file, or {ASSUMED}.") from None


def _profile(row: Mapping[Any, Any], number: int) -> Profile:
    require(None not in row, f"--profiles: row {number} has more cells than the header.")
    cells = {"kind": number, "hours": HOURS_A_DAY} | {str(name).strip().lower(): cell for name, cell in row.items()}
    columns = f"Its columns are {', '.join(Profile._fields)}, separated by commas."
    if unknown := cells.keys() - Profile._fields:
        raise SettingsError(f"--profiles has an unknown column {min(unknown)!r}. {columns}")
    if missing := Profile._fields - cells.keys():
        raise SettingsError(f"--profiles lacks the column {min(missing)!r}. {columns}")
    return Profile(str(cells["kind"]), *(_figure(cells[name], name, number) for name in Profile._fields[1:]))


def _figure(cell: Any, name: str, number: int) -> float:
    least = 0 if name in ("share", "power") else _LEAST
    most = HOURS_A_DAY if name == "hours" else _MOST
    try:
        figure = float(cell)
    except (TypeError, ValueError):
        figure = math.nan
    wanted = f"a number {'above 0 and up' if least else 'from 0'} to {most:g}"
    require(least <= figure <= most, f"--profiles: {name} in row {number} is {cell!r}, and should be {wanted}.")
    return figure
