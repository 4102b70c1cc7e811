"""Joins a device's row, its timeline and its alarms by the device's name, and puts alarms in time order."""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace

from .tables import TextTable

ALARMS = "alarms"
"""The name of the table of episodes, which has the longest first."""

_MOST_ALARMS_A_DEVICE = 20


def _moment(start: str) -> float | str:
    """An episode starts at a date, which sorts as it is written, or at "row 1,200" or "time 3.5"."""
    kind, _, place = start.partition(" ")
    return float(place.replace(",", "")) if kind in ("row", "time") else start


def in_time_order(alarms: TextTable) -> TextTable:
    start = alarms.header.index("Start")
    rows = sorted(alarms.rows, key=lambda row: _moment(row[start]))
    return replace(alarms, name=f"{alarms.name}-by-time", title="The same alarms in time order", rows=rows, note="")


def _by_device(alarms: TextTable, devices: Container[str]) -> dict[str, TextTable]:
    rows = defaultdict(list)
    for device, *rest in alarms.rows:
        if device in devices:
            rows[device].append(rest)
    tables = {}
    for device, own in rows.items():
        longest = TextTable(ALARMS, "", alarms.header[1:], own[:_MOST_ALARMS_A_DEVICE], alarms.text_columns - 1)
        which = "alarms" if len(own) == len(longest.rows) else f"{len(longest.rows)} longest alarms of {len(own):,}"
        tables[device] = replace(in_time_order(longest), title=f"Its {which}, in time order")
    return tables


class Links:
    """Anchors are numbered, so that no name of a user's stands in an address."""

    def __init__(self, timelines: Sequence[str], alarms: TextTable | None) -> None:
        self.numbers = {device: number for number, device in enumerate(timelines, 1)}
        self.alarms = _by_device(alarms, self.numbers) if alarms and alarms.header[0] == "Device" else {}

    def timeline_anchor(self, device: str) -> str:
        return f"timeline-{self.numbers[device]}"

    def alarms_anchor(self, device: str) -> str:
        return f"alarms-of-{self.numbers[device]}"

    def _names_devices(self, table: TextTable) -> bool:
        """Devices that are numbered from 0 are called clients, but so are the parts of a partition."""
        if table.header[0] == "Client":
            return {row[0] for row in table.rows} == self.numbers.keys()
        return table.header[0] == "Device"

    def targets(self, table: TextTable) -> dict[tuple[int, int], str]:
        """Return the anchor that each cell leads to, by its row and column."""
        if not self._names_devices(table):
            return {}
        drawn = [(place, row[0]) for place, row in enumerate(table.shown_rows) if row[0] in self.numbers]
        targets = {(place, 0): self.timeline_anchor(device) for place, device in drawn}
        if "Alarms" in table.header:
            column = table.header.index("Alarms")
            targets |= {(place, column): self.alarms_anchor(name) for place, name in drawn if name in self.alarms}
        return targets
