"""The kinds of problem: their targets, losses, scores, thresholds and metrics."""

from .classify import Classify
from .detect import Detect
from .forecast import Forecast
from .reconstruct import Distance, Reconstruct
from .regress import Regress
from .task import Task, Units

__all__ = ["TASKS", "Task", "Units", "task_name"]

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Detect, Classify, Regress, Forecast, Reconstruct, Distance)
}


def task_name(kind: str, autoencoder: bool, unsupervised: bool, horizon: int = 0) -> str:
    if horizon:
        return Forecast.name
    if autoencoder or unsupervised:
        return Reconstruct.name if autoencoder else Distance.name
    return {"binary": Detect, "multiclass": Classify, "regression": Regress}[kind].name
