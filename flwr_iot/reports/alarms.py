"""The episodes of alarms among the test rows: where, when, how long, and which sensors drove each."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..datasets.dataset import Dataset
from ..datasets.streams import Indices
from ..models.causes import MOST_NAMED, causes, spelled
from ..run.summary import Assessment
from ..tasks.alarms import episodes
from .tables import MOST_ROWS_SHOWN, TextTable, duration

# About two seconds. Each model is run for each feature, on rows that take longer to encode the more features they have.
_CAUSES_BUDGET = 15_000
_LAST_DATE = 253_402_300_800  # the year 10000


def when(data: Dataset, rows: Indices) -> list[str]:
    """Spell the rows' times, or with no time their numbers in their files."""
    if data.moments is None:
        return [f"row {row:,}" for row in data.rows[rows].tolist()]
    moments = data.moments[rows]
    if not data.dated or not (np.abs(moments) < _LAST_DATE).all():
        return [f"time {moment:,.10g}" for moment in moments.tolist()]
    return [str(moment).replace("T", " ") for moment in moments.astype("datetime64[s]")]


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
        answers, setup, model = assessment.answers, assessment.setup, assessment.model
        starts, ends = episodes(answers.predicted == 1, answers.breaks)
        order = np.argsort(starts - ends, kind="stable")
        starts, ends = starts[order], ends[order]
        shown = zip(starts[:MOST_ROWS_SHOWN], ends, strict=False)
        peaks = np.array([start + answers.scores[start:end].argmax() for start, end in shown], np.intp)
        # Devices that share the global model are asked about together, since each call has a cost of its own.
        names = [setup.clients[client].name for client in answers.client[peaks]]
        models = [name if name in model.personal else "" for name in names]
        drivers = np.full((len(peaks), MOST_NAMED), -1)
        features = len(model.blueprint.encoder.features)
        for name in list(dict.fromkeys(models))[: max(1, _CAUSES_BUDGET // (features * (features + 20)))]:
            own = [place for place, each in enumerate(models) if each == name]
            drivers[own] = causes(model, setup.inputs, answers.rows[peaks[own]], name)
        return cls(assessment, starts, ends, drivers)

    def by_client(self) -> NDArray[np.intp]:
        return np.bincount(self.assessment.answers.client[self.starts], None, len(self.assessment.setup.clients))

    def drivers_between(self, first: int, last: int) -> list[int]:
        """Return the features that were named first in the episodes there, the longest episode's first."""
        starts, named = self.starts[: len(self.drivers)], self.drivers[:, 0]
        return list(dict.fromkeys(named[(first <= starts) & (starts < last) & (named >= 0)].tolist()))

    def table(self) -> TextTable:
        answers, setup = self.assessment.answers, self.assessment.setup
        data, streams, rows = setup.data, setup.division.streams, answers.rows[self.starts]
        columns = {}
        if any(setup.division.devices):
            columns["Device"] = [setup.division.devices[device] for device in streams.device[rows].tolist()]
        columns["Start"] = when(data, rows)
        columns["Driven by"] = spelled(self.assessment.model, self.drivers) + [""] * (len(rows) - len(self.drivers))
        if not np.isnan(answers.y).all():
            anomalous, normal = (np.append(0, np.cumsum(answers.y == label)) for label in (1, 0))
            real, false = anomalous[self.ends] > anomalous[self.starts], normal[self.ends] - normal[self.starts]
            labels = np.select([real, false == self.ends - self.starts], ["incident", "false"], "no label")
            columns["Truth"] = labels.tolist()
        words = len(columns)
        columns["Rows"] = [f"{length:,}" for length in (self.ends - self.starts).tolist()]
        if data.dated and data.moments is not None:
            last = data.moments[answers.rows[self.ends - 1]] + streams.usual_step(data.moments, answers.rows)
            columns["Length"] = list(map(duration, (last - data.moments[rows]).tolist()))
        note = "The longest come first. The sensors named are those whose change alone would do most to clear the alarm"
        note += ", by the final model, which is not that of the device's turn." if setup.division.folds else "."
        if (named := np.count_nonzero(self.drivers[:, 0] >= 0)) < len(rows):
            note += f" They are named for {named} of the episodes here, and by predict for every alarm."
        return TextTable.of("alarms", "Episodes of alarms", columns, words, note)
