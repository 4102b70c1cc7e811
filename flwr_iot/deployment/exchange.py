"""All that the server and a real device tell each other beside models and updates, as JSON."""

from typing import TypeVar

import numpy as np
from flwr.app import ConfigRecord, RecordDict
from pydantic import BaseModel, Field, FiniteFloat

from ..datasets.notes import Array, Count, Note, Size
from ..engines.private import state_from_bytes, state_to_bytes
from ..strategies.records import to_record, to_weights
from ..tasks import Task
from ..tasks.alarms import NO_DEBOUNCE, Debounce
from ..tasks.histogram import BINS
from ..tasks.sums import ScoreSums

Kind = TypeVar("Kind", bound=BaseModel)

TO_VALIDATE = "to-validate"
"""Where a round's message holds the model of the round before, if the device is to send its `Scores` for that too."""
_PACKED = "packed"


def record(*notes: BaseModel) -> RecordDict:
    return RecordDict({type(note).__name__: ConfigRecord({"json": note.model_dump_json()}) for note in notes})


def read(kind: type[Kind], content: RecordDict) -> Kind:
    """Raises `ValueError` if the content holds no such note."""
    return kind.model_validate_json(str(content.config_records.get(kind.__name__, ConfigRecord()).get("json")))


def packed(content: RecordDict) -> RecordDict:
    """Put a model and all that goes with it into one array. Flower makes several requests for each array."""
    if not content.array_records:
        return content
    return RecordDict({_PACKED: to_record({_PACKED: np.frombuffer(state_to_bytes(content), np.uint8)})})


def unpacked(content: RecordDict) -> RecordDict:
    """Raises `ValueError` for an array that `packed` did not make."""
    if _PACKED not in content:
        return content
    try:
        inner = state_from_bytes(to_weights(content.array_records[_PACKED])[_PACKED].tobytes())
    except Exception as error:  # damaged bytes can raise nearly anything
        raise ValueError(str(error)) from None
    return RecordDict({**inner, **{key: part for key, part in content.items() if key != _PACKED}})


class Name(Note):
    """What a node calls itself, which counts where its key was registered without a name."""

    name: str = Field(min_length=1)


class Scores(Note):
    """One device's `ScoreSums`. A device with too few rows sends none."""

    totals: Array | None = None
    counts: Array | None = None

    @classmethod
    def of(cls, sums: ScoreSums | None) -> "Scores":
        return cls() if sums is None else cls(totals=sums.totals[0], counts=sums.counts[:, 1:])

    def sums(self, task: Task, client: int) -> ScoreSums | None:
        """Raises `ValueError` for sums that no rows of this task could give."""
        if (totals := self.totals) is None or (counts := self.counts) is None:
            return None
        limits = task.classes + 1, BINS * (1 if task.raises_alarms else task.classes + 1), 1 << 40
        if totals.shape != (task.term_count,) or counts.shape[1:] != (3,) or counts.dtype != np.int64:
            raise ValueError
        sound = np.all(np.abs(totals) < 1e100) and np.all(totals[: 1 + task.error_terms] >= 0)
        if not (sound and np.all((counts >= [0, 0, 1]) & (counts < limits))):
            raise ValueError
        if task.classes and not task.raises_alarms and np.any((task.classes <= counts[:, 1]) & (counts[:, 1] < BINS)):
            raise ValueError
        return ScoreSums(np.array([client]), totals[None].astype(np.float64), np.insert(counts, 0, client, axis=1))


class AlarmCounts(Note):
    """As `Scorer.alarm_counts` gives them, if the device has enough validation rows."""

    counts: list[tuple[Count, Count, Count, Count]] = Field(default_factory=list)


class Ending(Note):
    """It comes with the final weights."""

    best_round: int = 0
    """The device's last round that went into them."""
    threshold: float = 0.0
    debounce: Debounce = NO_DEBOUNCE
    normal_quantiles: list[float] = Field(default_factory=list)
    guess: float = 0.0
    """The prediction of a model that looks at no feature."""


class Counts(Note):
    """What a device says of itself at the end. Under privacy, nothing."""

    rows: Count = 0
    train: Count = 0
    validation: Count = 0
    test: Count = 0
    targets: list[Count | FiniteFloat | None] | None = None
    """Of its training rows, as `Task.describe` gives them."""
    classes: list[Count] = Field(default_factory=list)
    personal: bool = False
    tally: list[FiniteFloat] | None = None
    """Of its own model on its test rows, or with none on its validation rows. So are the rest."""
    trivial_tally: list[FiniteFloat] | None = None
    scores: Scores = Scores()
    alarms: dict[str, Count] = Field(default_factory=dict)
    step: Size = 0.0
