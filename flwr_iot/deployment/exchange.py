"""What the server and the nodes tell each other before round 1, as JSON."""

from typing import Any, Self

from flwr.app import ConfigRecord, RecordDict
from pydantic import BaseModel

from ..datasets import Target
from ..datasets.statistics import Numbers, Statistics
from ..model import Blueprint


class Note(BaseModel):
    def record(self) -> RecordDict:
        return RecordDict({type(self).__name__: ConfigRecord({"json": self.model_dump_json()})})

    @classmethod
    def read(cls, record: RecordDict) -> Self:
        return cls.model_validate_json(str(record.config_records[cls.__name__]["json"]))


class Question(Note):
    """Which columns to read."""

    numeric: dict[str, bool]
    target: Target
    normal_only: bool
    decimal: str | None


class Description(Note):
    """A node's answer: statistics of its rows."""

    name: str
    rows: int
    features: Statistics
    y: Numbers


class Plan(Note):
    """The settings and the encoding that every node trains with."""

    question: Question
    settings: dict[str, Any]
    blueprint: Blueprint
    client: int
