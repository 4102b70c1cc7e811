"""The notes that need a library that reads tables, which a node loads for few of its messages."""

from pydantic import BaseModel

from ..algorithms.catalogue import Method
from ..datasets.dataset import Reading, Schema
from ..device.forecasting import Cycles, Mixing
from ..device.plan import Plan
from ..device.probe import Losses, Moments
from ..device.questions import CountBlocks, Describe, MeansInTime, Survey
from ..settings.resolved import LocalWork, Schedule

QUESTIONS = (Survey, MeansInTime, CountBlocks, Describe, Moments, Losses, Cycles, Mixing)


class HowToRead(BaseModel):
    """It asks for the outline of a device's table."""

    reading: Reading


class Addressee(BaseModel):
    """It comes with each of the `QUESTIONS`."""

    table: Schema
    client: int


class DevicePlan(BaseModel):
    """What every device trains by."""

    plan: Plan
    local: LocalWork
    method: Method
    schedule: Schedule
    clients: int
    expected_steps: int
