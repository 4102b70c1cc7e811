"""The one way by which a device answers a question before round 1, in a simulation and in a deployment."""

from typing import Any, cast

from ..datasets.wild import FEWEST_ROWS
from .log import Log
from .probe import Sums
from .questions import Answer, Question


def reply_to(log: Log, question: Question[Answer]) -> Answer:
    """Return the answer that may leave the device. A question that is not for `Sums` blurs its own statistics."""
    if question.answered_by is not Sums or not log.is_a_devices:
        return question.answer(log)
    asked: Any = question
    sums = asked.answer(log.blurred(question.rule))
    if asked.rows_in(sums) < FEWEST_ROWS:
        sums = Sums(arrays=[0 * array for array in sums.arrays])
    return cast(Answer, sums)
