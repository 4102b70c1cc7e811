"""Scores the final model on the hold-out, and says what the scores are worth."""

import io
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from . import metrics
from .attendance import STATUSES
from .clients import Outcome
from .clients.scoring import confusion
from .config import FORMAT
from .datasets import TASKS, Dataset
from .datasets.audit import audit, seen_in_training
from .faults import Faults
from .job import Job
from .model import Model
from .progress import Progress

HOLDOUT_FILE = "holdout.csv"
_HIGH_IDLE_ACCURACY = 0.9


def synthetic_notice(data: Dataset) -> str | None:
    if not data.synthetic:
        return None
    return f"This is SYNTHETIC data, a stand-in with the real table's columns. {TASKS[str(data.task)].real_data}"


def class_rows(data: Dataset, y: NDArray[Any]) -> dict[str, int]:
    classes = data.target.classes
    return dict(zip(classes, np.bincount(y, minlength=len(classes)).tolist(), strict=True))


def describe_data(job: Job) -> dict[str, Any]:
    """Return the part of a summary that needs no training."""
    data, rows, classes = job.data, job.split, job.data.target.classes
    described: dict[str, Any] = {
        "format": FORMAT,
        "synthetic": data.synthetic,
        "synthetic_notice": synthetic_notice(data),
        "task": data.task,
        "target": data.target.name,
        "kind": data.target.kind,
        "rows": {"total": len(data.y), **{name: len(indices) for name, indices in vars(rows).items()}},
        "features": list(data.features),
        "left_out": data.left_out,
        "notes": data.notes,
        "inputs": job.blueprint.encoder.width,
        "client_names": job.client_names,
        "client_rows": list(map(len, job.parts)),
    }
    if classes:
        described["classes"] = class_rows(data, data.y)
        described["client_classes"] = [np.bincount(data.y[part], minlength=len(classes)).tolist() for part in job.parts]
    else:
        ordered = [np.sort(data.y[part]) for part in job.parts]
        described["client_targets"] = [y[[0, len(y) // 2, -1]].tolist() if len(y) else [None] * 3 for y in ordered]
    if data.target.kind == "binary":
        described["anomaly"] = classes[1]
    return described


@dataclass
class Assessment:
    """The final model's scores on the rows that decide its result."""

    job: Job
    model: Model

    def __post_init__(self) -> None:
        self.rows = self.job.final_rows
        self.y, self.scores = self.job.data.y[self.rows], self.model.scores(self.job.values[self.rows])
        self.unseen = ~seen_in_training(self.job.data, self.job.split.train, self.rows)
        self.kind = self.job.data.target.kind
        self.predicted = metrics.decide(self.kind, self.scores, self.model.threshold)

    def holdout_file(self) -> bytes:
        kept = self.job.data.kept
        columns = {
            "row": self.rows if kept is None else kept[self.rows],
            "unseen": self.unseen,
            "actual": self.y,
            "predicted": self.predicted,
        }
        file = io.BytesIO()
        pyarrow.csv.write_csv(pa.table(columns | ({"score": self.scores} if self.kind == "binary" else {})), file)
        return file.getvalue()

    def summary(self, progress: Progress, rounds: pd.DataFrame) -> dict[str, Any]:
        job, kind, threshold = self.job, self.kind, self.model.threshold
        data, unseen = job.data, self.unseen
        baseline, baseline_scores = metrics.trivial(kind, len(data.target.classes), data.y[job.split.train], self.y)
        summary: dict[str, Any] = describe_data(job) | {
            "holdout": metrics.measure(kind, self.y, self.scores, threshold),
            "unseen": metrics.measure(kind, self.y[unseen], self.scores[unseen], threshold)
            | {"rows": int(unseen.sum())},
            "baseline": baseline_scores | {"name": baseline},
            "selected_on": not len(job.split.holdout),
            "threshold": threshold if kind == "binary" else None,
            "rounds": progress.rounds,
            "final_round": progress.final_round,
            "unchanged_rounds": progress.unchanged_rounds,
            **{name: rounds[name].sum().item() for name in ("steps", "bytes", "seconds", "simulated_seconds")},
            "rows_shared": job.exchanged[1],
            "clients_without_rows": sum(not len(rows) for rows in job.exchanged[0]),
            "attendance": {status: progress.attendance[:, index].tolist() for index, status in enumerate(STATUSES)},
            "rebalancing": {
                outcome.name.lower(): {"clients": int(np.count_nonzero(tally)), "client_rounds": int(tally.sum())}
                for outcome, tally in zip(Outcome, progress.rebalancing.T, strict=True)
            },
            "faulty_clients": {fault: sorted(clients) for fault, clients in Faults(job.config).afflicted.items()},
            "client_scores": self._client_scores(),
            "audit": asdict(audit(data, job.split)),
        }
        if classes := data.target.classes:
            counts = confusion(self.y, self.predicted, len(classes))
            summary["unseen"]["classes"] = class_rows(data, self.y[unseen])
            summary["confusion"] = counts.tolist()
            by_class = metrics.per_class(counts)
            summary["per_class"] = {
                label: {name: float(each[index]) for name, each in by_class.items()}
                | {"rows": int(counts[index].sum())}
                for index, label in enumerate(classes)
            }
        return summary | {
            "findings": [*self._findings(summary, rounds), *summary["audit"]["findings"]],
            "events": self._events(summary),
        }

    def _client_scores(self) -> list[float | None]:
        """Score the final model on each client's own rows."""
        job, name = self.job, metrics.headline(self.kind)
        scores = self.model.scores(job.values[np.concatenate(job.parts)])
        each = zip(job.parts, np.split(scores, np.cumsum(list(map(len, job.parts)))[:-1]), strict=True)
        return [
            metrics.measure(self.kind, job.data.y[rows], own, self.model.threshold, wanted=())[name]
            for rows, own in each
        ]

    def _findings(self, summary: dict[str, Any], rounds: pd.DataFrame) -> list[str]:
        config, findings = self.job.config, []
        final, unseen, name = summary["holdout"], summary["unseen"], metrics.headline(self.kind)
        if summary["selected_on"]:
            findings.append("There is no hold-out: the score was selected on these same rows, so it is optimistic.")
        if final.get("roc_auc") and unseen.get("roc_auc") is not None and final["roc_auc"] - unseen["roc_auc"] > 0.1:
            findings.append(
                f"The score on unseen rows is far lower: ROC AUC {unseen['roc_auc']:.2f} on the {unseen['rows']:,} "
                "rows that "
                f"stand in no training row, against {final['roc_auc']:.2f} on all. Chance is 0.50."
            )
        sign = -1 if name in metrics.LOWER_IS_BETTER else 1
        if final[name] is not None and sign * final[name] <= sign * summary["baseline"][name]:
            findings.append(f"The model is no better than the trivial baseline, {summary['baseline']['name']}.")
        if self.kind == "binary":
            test = self.job.data.y[self.job.split.global_test]
            if not test.any() or not self.y.any():
                findings.append(
                    f"The {'hold-out' if test.any() else 'global test set'} holds no anomaly, so its scores say little."
                )
            elif config.select_by == "accuracy" and (config.strategy == "best-local" or config.keep_best):
                idle = 1 - test.mean()
                rewarded = int(((rounds["accuracy"] <= idle) | (rounds["recall"] == 0)).sum())
                if rewarded or idle >= _HIGH_IDLE_ACCURACY:
                    findings.append(
                        f"Accuracy rewards a model that finds no anomaly: it scores {idle:.1%} here, which the "
                        "chosen model "
                        f"did not beat in {rewarded} of {len(rounds)} rounds. Try --select-by f1."
                    )
        return findings

    def _events(self, summary: dict[str, Any]) -> list[str]:
        config, events = self.job.config, []
        if summary["clients_without_rows"]:
            events.append(
                f"{summary['clients_without_rows']} of the clients had no rows to train on, and sat the run out."
            )
        for outcome in list(Outcome)[1:]:
            if clients := summary["rebalancing"][outcome.name.lower()]["clients"]:
                events.append(f"--rebalance {config.rebalance}: {clients} of the clients {outcome.description}.")
        asked = sum(map(sum, summary["attendance"].values()))
        if missed := [
            f"{status}: {sum(counts):,}" for status, counts in list(summary["attendance"].items())[1:] if any(counts)
        ]:
            events.append(f"Of {asked:,} updates asked for, {', '.join(missed)}. clients.csv says whose.")
        if summary["unchanged_rounds"]:
            events.append(f"{summary['unchanged_rounds']} rounds had too few updates, and left the model as it was.")
        if config.round_timeout or config.slow_devices or config.slow_links:
            events.append(f"On the simulated devices, the run took {summary['simulated_seconds']:,.1f} s.")
        if config.exchange:
            events.append(f"Clients gave up {summary['rows_shared']:,} of their rows to one another.")
        if summary["rounds"] < (config.rounds or 0):
            events.append(f"Stopped after round {summary['rounds']}: {config.patience} rounds brought no better model.")
        if summary["final_round"] < summary["rounds"] and config.keep_best:
            events.append(f"The model is that of round {summary['final_round']}, the best on the global test set.")
        return events
