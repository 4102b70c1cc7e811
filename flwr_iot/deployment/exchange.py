"""All that the server and a device tell each other beside models and updates, as JSON."""

from dataclasses import asdict
from typing import Annotated, Any, Self

from flwr.app import ConfigRecord, RecordDict
from pydantic import BaseModel, Field, FiniteFloat

from ..algorithms.catalogue import Method
from ..datasets.dataset import Schema
from ..datasets.statistics import Numbers, Statistics
from ..models.blueprint import Blueprint
from ..settings.resolved import LocalWork, Splitting
from ..tasks import TASKS, Task
from ..tasks.alarms import Debounce

Count = Annotated[int, Field(ge=0, lt=1 << 53)]


class Note(BaseModel):
    def record(self) -> RecordDict:
        return RecordDict({type(self).__name__: ConfigRecord({"json": self.model_dump_json()})})

    @classmethod
    def read(cls, content: RecordDict) -> Self:
        """Raises `ValueError` if the content holds no such note."""
        return cls.model_validate_json(str(content.config_records.get(cls.__name__, ConfigRecord()).get("json")))


class Name(Note):
    """What a node calls itself, which counts where its key was registered without a name."""

    name: str = Field(min_length=1)


class Question(Note):
    """How a device is to read its file, and to split its rows."""

    table: Schema
    splitting: Splitting
    task_name: str
    task_options: dict[str, Any]

    @classmethod
    def of(cls, table: Schema, splitting: Splitting, task: Task) -> Self:
        return cls(table=table, splitting=splitting, task_name=task.name, task_options=asdict(task))

    @property
    def task(self) -> Task:
        return TASKS[self.task_name](**self.task_options)


class Description(Note):
    """Statistics of training rows."""

    features: Statistics
    y: Numbers


class Plan(Note):
    """What every device trains by."""

    question: Question
    blueprint: Blueprint
    seed: int
    local: LocalWork
    method: Method


class Ending(Note):
    """It comes with the final weights."""

    threshold: float
    debounce: Debounce


class Counts(Note):
    """What a device says of itself at the end. Under privacy, nothing."""

    rows: Count = 0
    targets: list[Count | FiniteFloat | None] | None = None
    """As `Task.describe` gives them."""
    test_rows: Count = 0
    tally: list[FiniteFloat] | None = None
    personal: bool = False
