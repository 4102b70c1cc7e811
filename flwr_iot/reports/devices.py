"""How each device fared: federated against alone, and what the server made of its updates."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..tasks.metrics import LABELS, signed
from .data_figures import per_client
from .drawing import BLUE, GREY, VERMILION, Gallery, short
from .scores import Summary, client_word
from .tables import NO_FIGURE, TextTable, fixed, listed, number, shared_places

_ARMS = {"holdout": "Federated", "alone": "Alone", "pooled": "Pooled"}
_QUIET, _FALSE_ALARM = "quiet", "false alarm"
_MOST_CLASS_COLUMNS = 10
_NAMED_HELD_BACK, _NOTABLY_HELD_BACK = 3, 0.1
_FEW_DEVICES, _MOST_DRAWN_DEVICES = 100, 2000


def _counts(values: Sequence[int]) -> list[str]:
    return [f"{value:,}" for value in values]


def _name_and_rows(summary: Summary) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    rows = summary.get("client_rows") or ()
    return {client_word(summary).capitalize(): summary["client_names"]}, {"Training rows": _counts(rows)} if any(
        rows
    ) else {}


def client_data_table(summary: Summary) -> TextTable | None:
    names, columns = _name_and_rows(summary)
    if not columns:
        return None
    for index, label in enumerate(list(summary.get("classes", ()))[:_MOST_CLASS_COLUMNS]):
        if summary.get("client_classes"):
            columns[f"Class {label}"] = _counts([counts[index] for counts in summary["client_classes"]])
    for index, name in enumerate(("Lowest", "Median", "Highest") if summary.get("client_targets") else ()):
        columns[name] = [number(values[index]) for values in summary["client_targets"]]
    return TextTable.of("clients", f"Each {client_word(summary)}'s training rows", names | columns)


def _was_tested(measured: Mapping[str, Any]) -> bool:
    return any(value is not None for value in measured.values())


def _had_nothing_to_find(measured: Mapping[str, Any]) -> bool:
    """Recall is undefined where the test rows hold no anomaly."""
    return "recall" in measured and measured["recall"] is None and _was_tested(measured)


class DeviceScores:
    """The clients of a summary, and their headline scores on their own test rows."""

    def __init__(self, summary: Summary) -> None:
        self.entries: list[Mapping[str, Any]] = summary.get("per_client") or []
        self.names: list[str] = summary.get("client_names") or [entry["name"] for entry in self.entries]
        self.summary, self.headline = {**summary, "client_names": self.names}, summary["headline"]
        self.word = client_word(self.summary)
        self.scores: dict[str, NDArray[np.float64]] = {}
        """NaN for a client that was not tested, or had nothing to find."""
        measured = {arm: [entry.get(arm) or {} for entry in self.entries] for arm in _ARMS}
        self._measured = {arm: own for arm, own in measured.items() if any(map(_was_tested, own))}
        for arm, own in self._measured.items():
            self.scores[arm] = np.array([None if _had_nothing_to_find(m) else m.get(self.headline) for m in own], float)
        self.places = shared_places(score for scores in self.scores.values() for score in scores.tolist())
        self.differences: NDArray[np.float64] | None = None
        self.gains: NDArray[np.float64] | None = None
        """The differences, but 0 for each that counts as neither help nor harm."""
        if {"holdout", "alone"} <= self.scores.keys():
            self.differences = signed(self.headline, self.scores["holdout"] - self.scores["alone"])
            self.gains = self._judged(self.differences)

    def _judged(self, differences: NDArray[np.float64]) -> NDArray[np.float64]:
        """The verdict has the last word, so that the page agrees with its sentence."""
        detail = self.summary.get("verdict_detail") or {}
        if "lose" in detail and "gain" in detail:
            counts = np.isin(self.names, detail["lose"])
            counts[np.argsort(-differences, kind="stable")[: detail["gain"]]] = True
        else:
            counts = differences.round(self.places) != 0
        return np.where(counts | np.isnan(differences), differences, 0.0)

    def order(self, alarms: NDArray[Any] | None) -> NDArray[np.intp]:
        """Put first what needs a look: the greatest losses, then the worst scores, then the most alarms."""
        keys: list[Any] = [np.zeros(len(self.names)) if alarms is None else -alarms]
        if "holdout" in self.scores:
            keys.append(signed(self.headline, self.scores["holdout"]))
        if self.gains is not None:
            keys.append(np.fmin(self.gains, 0))
        return np.lexsort(keys)

    def _cell(self, measured: Mapping[str, Any]) -> str:
        if _had_nothing_to_find(measured):
            return _QUIET if measured.get(self.headline) is None else _FALSE_ALARM
        return fixed(measured.get(self.headline), self.places)

    @cached_property
    def _written(self) -> dict[str, list[str]]:
        return {arm: list(map(self._cell, own)) for arm, own in self._measured.items()}

    def _gain_columns(self) -> dict[str, list[str]]:
        if self.gains is None or self.differences is None:
            return {}
        rounded = self.differences.round(self.places).tolist()
        return {
            "Gain": ["+" * (gain > 0) + fixed(gain, self.places) for gain in rounded],
            "Effect": np.select([self.gains > 0, self.gains < 0], ["helps", "harms"], "").tolist(),
        }

    def standing(self, client: int) -> str:
        """Sum up one device's scores in a few words."""
        ours, alone = (self._written[arm][client] if arm in self.scores else NO_FIGURE for arm in ("holdout", "alone"))
        if ours in (NO_FIGURE, _QUIET, _FALSE_ALARM):
            return ""
        return f"{LABELS[self.headline]} {ours}" + f", alone {alone}" * (alone != NO_FIGURE)

    def _server_columns(self) -> dict[str, list[str]]:
        columns, faults = {}, [""] * len(self.names)
        if any(held := self.summary.get("held_back") or ()):
            columns["Held back"] = [f"{share:.0%}" for share in held]
        for status, counts in list((self.summary.get("attendance") or {}).items())[1:]:
            columns |= {status.capitalize(): _counts(counts)} if any(counts) else {}
        for fault, clients in (self.summary.get("faulty_clients") or {}).items():
            for client in clients:
                faults[client] += ", " * bool(faults[client]) + fault.replace("_", " ")
        return columns | ({"Simulated fault": faults} if any(faults) else {})

    def table(self, alarms: NDArray[Any] | None) -> TextTable:
        """`alarms` counts each client's episodes."""
        (columns, rows), label = _name_and_rows(self.summary), LABELS[self.headline]
        if any(tested := [entry.get("rows", 0) for entry in self.entries]):
            rows["Test rows"] = _counts(tested)
        columns |= {_ARMS[arm] if len(self.scores) > 1 else label: cells for arm, cells in self._written.items()}
        columns |= self._gain_columns()
        columns |= {"Pooled": columns.pop("Pooled")} if "Pooled" in columns else {}  # the gain is over alone
        if alarms is not None:
            columns["Alarms"] = _counts(alarms.tolist())
        columns |= rows | self._server_columns()
        notes = {
            "Those that federating harms come first, and then those with the worst scores.": self.gains is not None,
            "The worst scores come first.": bool(self.scores) and self.gains is None,
            f"A {self.word} with no anomaly in its test rows has no score: it is quiet, or has a false alarm.": any(
                map(_had_nothing_to_find, self._measured.get("holdout", ()))
            ),
            "Held back is the share of its updates' weight that bounding removed.": "Held back" in columns,
        }
        order = self.order(alarms).tolist()
        return TextTable.of(
            "devices",
            f"{label} on each {self.word}'s own test rows" if self.scores else f"Each {self.word}",
            {name: [cells[client] for client in order] for name, cells in columns.items()},
            note=" ".join(note for note, applies in notes.items() if applies),
        )

    def held_back_line(self) -> str:
        held = np.array(self.summary.get("held_back") or ())
        most = [
            each for each in np.argsort(-held, kind="stable")[:_NAMED_HELD_BACK] if held[each] >= _NOTABLY_HELD_BACK
        ]
        named = listed([f"{self.names[client]} ({held[client]:.0%})" for client in most], _NAMED_HELD_BACK)
        return f"Bounding held back these most: {named}. Honest but unusual data can cause that." * bool(most)

    def draw(self, gallery: Gallery) -> None:
        if np.isnan(self.scores.get("holdout", np.nan)).all() or len(self.names) < 2:
            return
        label, ours = LABELS[self.headline], self.scores["holdout"]
        if self.gains is None or np.isnan(self.gains).all():
            with gallery.chart("client-scores", f"{label} on each {self.word}'s own test rows.") as axes:
                per_client(axes, self.summary, ours, color=BLUE)
                axes.set_ylabel(label)
            return
        alone, caption = (
            self.scores["alone"],
            f"Each {self.word}'s score, federated against alone. On the line, they are equal.",
        )
        with gallery.chart("client-scores", caption) as axes:
            for name, members, colour in (
                ("Gains", self.gains > 0, BLUE), ("Loses", self.gains < 0, VERMILION), ("Same", self.gains == 0, GREY)
            ):  # fmt: skip
                style: dict[str, Any] = {
                    "markersize": 7 if len(ours) <= _FEW_DEVICES else 4,
                    "rasterized": len(ours) > _MOST_DRAWN_DEVICES,
                }
                if members.any():
                    entry = f"{name} ({members.sum():,})"
                    axes.plot(alone[members], ours[members], "o", color=colour, alpha=0.7, mew=0, label=entry, **style)
            ends = [min(np.nanmin(alone), np.nanmin(ours)), max(np.nanmax(alone), np.nanmax(ours))]
            axes.plot(ends, ends, color=GREY, linewidth=1, zorder=1)
            if self.gains[worst := np.nanargmin(self.gains)] < 0 and len(ours) <= _FEW_DEVICES:
                side = -1 if alone[worst] > np.mean(ends) else 1
                style = {"textcoords": "offset points", "ha": "left" if side > 0 else "right", "va": "center"}
                name, place = short(self.names[worst], 20), (alone[worst], ours[worst])
                axes.annotate(name, place, (7 * side, 0), color=VERMILION, **style)
            axes.set(xlabel=f"{label} alone", ylabel=f"{label} federated")
