"""The episodes of alarms among the test rows: where, when, how long, and which sensors drove each."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ..datasets.streams import Indices
from ..device.encoding import inputs_of
from ..device.log import Log
from ..device.plan import Plan
from ..evaluation.assessment import Assessment
from ..models.causes import MOST_NAMED, causes, spelled
from ..models.model import Model
from ..tasks.alarms import episodes
from .tables import MOST_ROWS_SHOWN, TextTable, duration

# About two seconds. Each model is run for each feature, on rows that take longer to encode the more features they have.
_CAUSES_BUDGET = 15_000
_LAST_DATE = 253_402_300_800  # the year 10000


def when(moments: NDArray[np.float64], lines: NDArray[np.int64], dated: bool) -> list[str]:
    """Spell some rows' times, or with no time their numbers in their files."""
    if np.isnan(moments).any():
        return [f"row {row:,}" for row in lines.tolist()]
    if not dated or not (np.abs(moments) < _LAST_DATE).all():
        return [f"time {moment:,.10g}" for moment in moments.tolist()]
    return [str(moment).replace("T", " ") for moment in moments.astype("datetime64[s]")]


def by_log(assessment: Assessment, places: Indices) -> dict[int, Indices]:
    """Sort places among the answers by the log that holds their rows."""
    logs = assessment.answers.device[places] * (assessment.planned.head.owners is not None)
    return {int(log): places[logs == log] for log in np.unique(logs)}


def models_at(assessment: Assessment, places: Indices) -> tuple[Model, list[str]]:
    """Return the model with no personal weights but those that scored these places, and the client of each."""
    model, names = assessment.model, [assessment.clients[client] for client in assessment.answers.client[places]]
    return replace(model, personal={name: model.personal[name] for name in set(names) & model.personal.keys()}), names


def _drivers(log: Log, plan: Plan, rows: Indices, model: Model, names: list[str]) -> NDArray[np.intp]:
    inputs, rows = inputs_of(log, plan, log.split(plan.rule))[0], np.searchsorted(log.places, rows)
    # Clients that share the global model are asked about together, since each call has a cost of its own.
    models, drivers = (
        np.array([name * (name in model.personal) for name in names]),
        np.full((len(rows), MOST_NAMED), -1),
    )
    for name in list(dict.fromkeys(models.tolist()))[: _most_calls(model)]:
        drivers[models == name] = causes(model, inputs, rows[models == name], name)
    return drivers


def _most_calls(model: Model) -> int:
    features = len(model.blueprint.encoder.features)
    return max(1, _CAUSES_BUDGET // (features * (features + 20)))


@dataclass(frozen=True)
class Episodes:
    """The longest come first. `starts` and `ends` are places among the assessment's answers."""

    assessment: Assessment
    starts: Indices
    ends: Indices
    drivers: NDArray[np.intp]
    """For the episodes that a page shows, the features behind each at its highest score, as `causes` gives them."""

    @classmethod
    def of(cls, assessment: Assessment) -> "Episodes":
        answers = assessment.answers
        starts, ends = episodes(answers.predicted == 1, answers.breaks)
        order = np.argsort(starts - ends, kind="stable")
        starts, ends = starts[order], ends[order]
        shown = zip(starts[:MOST_ROWS_SHOWN], ends, strict=False)
        peaks = np.array([start + answers.scores[start:end].argmax() for start, end in shown], np.intp)
        groups = by_log(assessment, peaks).items()
        asked = dict(
            sorted(groups, key=lambda group: np.isin(peaks, group[1]).argmax())[: _most_calls(assessment.model)]
        )
        own = {log: (answers.rows[places], *models_at(assessment, places)) for log, places in asked.items()}
        drivers = np.full((len(peaks), MOST_NAMED), -1)
        for log, found in assessment.logs.visit(_drivers, assessment.planned.plan, own=own).items():
            drivers[np.isin(peaks, asked[log])] = found
        return cls(assessment, starts, ends, drivers)

    def by_client(self) -> NDArray[np.intp]:
        return np.bincount(self.assessment.answers.client[self.starts], None, len(self.assessment.clients))

    def drivers_between(self, first: int, last: int) -> list[int]:
        """Return the features that were named first in the episodes there, the longest episode's first."""
        starts, named = self.starts[: len(self.drivers)], self.drivers[:, 0]
        return list(dict.fromkeys(named[(first <= starts) & (starts < last) & (named >= 0)].tolist()))

    def table(self) -> TextTable:
        answers, devices, rows = self.assessment.answers, self.assessment.devices, self.starts
        columns = {}
        if any(devices):
            columns["Device"] = [devices[device] for device in answers.device[rows].tolist()]
        columns["Start"] = when(answers.written[rows], answers.lines[rows], self.assessment.planned.head.dated)
        columns["Driven by"] = spelled(self.assessment.model, self.drivers) + [""] * (len(rows) - len(self.drivers))
        if not np.isnan(answers.y).all():
            anomalous, normal = (np.append(0, np.cumsum(answers.y == label)) for label in (1, 0))
            real, false = anomalous[self.ends] > anomalous[self.starts], normal[self.ends] - normal[self.starts]
            labels = np.select([real, false == self.ends - self.starts], ["incident", "false"], "no label")
            columns["Truth"] = labels.tolist()
        words = len(columns)
        columns["Rows"] = [f"{length:,}" for length in (self.ends - self.starts).tolist()]
        if step := self.assessment.step:
            columns["Length"] = list(
                map(duration, (answers.moments[self.ends - 1] + step - answers.moments[rows]).tolist())
            )
        note = "An episode is an unbroken series of alarms, and the longest come first. It is driven by the sensors "
        note += "whose change would do most to clear it"
        note += (
            ", according to the final model, and not the one that this device was tested with."
            if self.assessment.planned.division.folds
            else "."
        )
        if (named := np.count_nonzero(self.drivers[:, 0] >= 0)) < len(rows):
            note += f" This table names them for {named} of the episodes. predict names them for every alarm."
        return TextTable.of("alarms", "Episodes of alarms", columns, words, note)
