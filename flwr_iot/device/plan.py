"""What the server has decided, and every device goes by."""

from dataclasses import asdict
from typing import Annotated, Any

from pydantic import Field, PlainSerializer, PlainValidator

from ..datasets.notes import Note
from ..datasets.split import Periods
from ..models.blueprint import Blueprint
from ..tasks import TASKS, Task


def _task(value: Any) -> Task:
    return value if isinstance(value, Task) else TASKS[value["name"]](**value["options"])


TaskField = Annotated[
    Task, PlainValidator(_task), PlainSerializer(lambda task: {"name": task.name, "options": asdict(task)})
]


class SplitRule(Note):
    """How each device splits its own rows."""

    task: TaskField
    seed: int
    method: str
    validation: float
    holdout: float = 0.0
    gap: int = 0
    train_rows: int = 0
    lasting: float = 0.0
    roles: tuple[int, ...] = ()
    """Under the method `client`, each device's part."""
    blocks: dict[int, tuple[int, ...]] = Field(default_factory=dict)
    """The part of each block, for the devices whose rows are split into blocks."""
    periods: Periods | None = None
    """Where devices share what happens, these take the place of each one's own cut."""
    preset: bool = False
    """Whether the rows came with their parts."""


class Plan(Note):
    rule: SplitRule
    blueprint: Blueprint
