"""Scores the final model on the test rows, and sums a run up."""

import io
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from ..clients import Outcome
from ..clients.scoring import confusion
from ..datasets.audit import Audit, audit
from ..datasets.known import KNOWN_TABLES
from ..models.model import Model
from ..seeds import generator
from ..settings.config import FORMAT
from ..settings.resolved import Settings
from ..strategies import epsilon_spent
from ..tasks import metrics
from ..tasks.alarms import count_alarms
from . import remarks
from .answers import Answers
from .participation import STATUSES
from .setup import Setup
from .state import ServerState
from .verdict import Tested, judge

_MOST_RANKED_CLIENTS = 2000
_DAY = 86_400


def _class_rows(setup: Setup, y: Any) -> dict[str, int]:
    labels = setup.blueprint.labels
    return dict(zip(labels, np.bincount(y[~np.isnan(y)].astype(np.intp), None, len(labels)).tolist(), strict=True))


def describe_data(setup: Setup) -> dict[str, Any]:
    """Return the part of a summary that needs no training."""
    data, division, task, history = setup.data, setup.division, setup.task, setup.blueprint.history
    held_out = sum(len(split.holdout) for split in division.folds or [setup.split])
    notice = "This is SYNTHETIC data. " + KNOWN_TABLES[str(data.task)].real_data if data.synthetic else None
    described: dict[str, Any] = {
        "format": FORMAT,
        "synthetic": data.synthetic,
        "synthetic_notice": notice,
        "task": data.task,
        "target": data.target.name if data.target else None,
        "kind": setup.settings.config.kind,
        "headline": task.headline,
        "rows": {
            "total": len(data.y), "train": len(setup.split.train), "global_test": len(setup.split.global_test),
            "holdout": held_out,
        },
        "split": division.name,
        "split_explanation": division.explanation,
        "features": list(data.features),
        "left_out": data.left_out,
        "notes": data.notes + [data.time_note] * bool(division.in_order and data.time_note),
        "inputs": setup.blueprint.widths[0],
        "window": history.window if history else 0,
        "own_scale": setup.plan.scales is not None,
        "client_names": [client.name for client in setup.clients],
        "client_rows": [len(client.train) for client in setup.clients],
    }  # fmt: skip
    if data.target:
        keys, entries = zip(*(task.describe(data.y[client.train]) for client in setup.clients), strict=True)
        described[keys[0]] = list(entries)
        described |= {"classes": _class_rows(setup, data.y)} if task.classes else {}
    return described | ({"anomaly": setup.blueprint.labels[1]} if task.raises_alarms else {})


def audit_of(setup: Setup) -> Audit:
    division = setup.division
    return audit(setup.data, division.streams, division.folds or [setup.split], division.in_order)


def describe_rounds(settings: Settings, state: ServerState, rounds: pd.DataFrame) -> dict[str, Any]:
    """Return the part of a summary that the server knows by itself."""
    tallies, privacy = state.tallies, settings.method.privacy
    totals = ("steps", "bytes", "bytes_down", "bytes_up", "seconds", "simulated_seconds")
    spent = None
    if privacy.dp_clip and settings.config.began_in_format > 1:
        epsilon = epsilon_spent(privacy.dp_noise, state.rounds, privacy.delta, settings.method.fraction)
        spent = {
            "epsilon": epsilon if np.isfinite(epsilon) else None, "delta": privacy.delta,
            "noise_multiplier": privacy.dp_noise, "sampling_chance": settings.method.fraction, "rounds": state.rounds,
        }  # fmt: skip
    final = rounds.iloc[state.final_round - 1]
    return {
        "global_test": {
            name: None if pd.isna(final[name]) else float(final[name])
            for name in (*settings.task.quick_metrics, "loss")
        },
        "rounds": state.rounds,
        "final_round": state.final_round,
        "unchanged_rounds": state.unchanged_rounds,
        **{name: rounds[name].sum().item() if name in rounds else None for name in totals},
        "privacy": spent,
        "attendance": {status: tallies["attendance"][:, index].tolist() for index, status in enumerate(STATUSES)},
        "held_back": (tallies["held_back"] / np.maximum(tallies["attendance"][:, 0], 1)).round(4).tolist(),
        "rebalancing": {
            outcome.name.lower(): {"clients": int(np.count_nonzero(tally)), "client_rounds": int(tally.sum())}
            for outcome, tally in zip(Outcome, tallies["rebalancing"].T, strict=True)
        },
    }


@dataclass
class Assessment:
    """The final model, and how each arm answered on the rows that decide the result."""

    setup: Setup
    model: Model
    arms: dict[str, Answers]
    deployed: dict[str, Any] = field(default_factory=dict)
    """The summary's keys that a deployment fills otherwise, since its clients' rows are not in `setup`."""

    @property
    def answers(self) -> Answers:
        return self.arms["federated"]

    def holdout_file(self) -> bytes:
        answers, task, order = self.answers, self.setup.task, np.argsort(self.answers.rows)
        actual, numbers = pa.array(answers.y, from_pandas=True), self.setup.division.row_numbers
        columns = {
            "row": answers.rows if numbers is None else numbers[answers.rows], "unseen": answers.unseen,
            "actual": actual.cast(pa.int64()) if task.classes else actual, "predicted": answers.predicted,
            **({"score": answers.scores} if task.raises_alarms else {}), "client": answers.client,
        }  # fmt: skip
        file = io.BytesIO()
        pyarrow.csv.write_csv(pa.table(columns).take(order), file)
        return file.getvalue()

    def summary(self, state: ServerState, rounds: pd.DataFrame, explanation: str) -> dict[str, Any]:
        setup, task, answers = self.setup, self.setup.task, self.answers
        data, faults, per_client = setup.data, setup.federation.faults, self._per_client()
        new_devices = bool(setup.division.folds) or not any(len(setup.clients[c].train) for c in set(answers.client))
        summary = describe_data(setup) | describe_rounds(setup.settings, state, rounds)
        summary |= {
            "split_explanation": explanation,
            "holdout": answers.measure(task),
            "unseen": answers.measure(task, answers.unseen) | {"rows": int(answers.unseen.sum())},
            "baseline": task.measure(answers.y, answers.trivial, 0 * answers.scores) | {"name": task.trivial_name},
            "selected_on": not summary["rows"]["holdout"],
            "comparison": {arm: each.measure(task) for arm, each in self.arms.items()} if len(self.arms) > 1 else None,
            "per_client": per_client,
            "client_scores": [client["holdout"][task.headline] for client in per_client],
            "personal_models": list(self.model.personal),
            "threshold": self.model.threshold if task.raises_alarms else None,
            "alarms": self._alarms() if task.raises_alarms else None,
            "rows_shared": setup.rows_shared,
            "clients_without_rows": len(setup.clients) - len(setup.federation.active),
            "faulty_clients": {fault: sorted(clients) for fault, clients in faults.afflicted.items()},
            "audit": asdict(audit_of(setup)),
        }
        device, tested = setup.division.streams.device[answers.rows], Tested(setup.division.in_order, new_devices)
        rng = generator(setup.settings.seed, "verdict")
        summary |= judge(task, self.arms, device, summary["client_names"], tested, rng)
        if task.classes and data.target:
            summary["unseen"]["classes"] = _class_rows(setup, answers.y[answers.unseen])
            summary |= self._by_class()
        summary |= self.deployed
        findings = remarks.findings(setup.settings, summary, rounds)
        return summary | {
            "findings": [*findings, *summary["audit"]["findings"]],
            "events": remarks.events(setup.settings, summary),
        }

    def _by_class(self) -> dict[str, Any]:
        answers, labels, known = self.answers, self.setup.blueprint.labels, ~np.isnan(self.answers.y)
        counts = confusion(answers.y[known], answers.predicted[known], len(labels))
        by_class = metrics.per_class(counts.diagonal(), counts.sum(axis=1), counts.sum(axis=0))
        return {
            "confusion": counts.tolist(),
            "per_class": {
                label: {name: float(each[index]) for name, each in by_class.items()}
                | {"rows": int(counts[index].sum())}
                for index, label in enumerate(labels)
            },
        }

    def _per_client(self) -> list[dict[str, Any]]:
        task, clients, owner = self.setup.task, self.setup.clients, self.answers.client
        order, ranked = np.argsort(owner, kind="stable"), len(clients) <= _MOST_RANKED_CLIENTS
        places = np.split(order, np.cumsum(np.bincount(owner, None, len(clients)))[:-1])
        blank = dict.fromkeys(task.all_metrics)
        return [
            {"name": client.name, "rows": len(own)}
            | {
                "holdout" if arm == "federated" else arm: blank | answers.measure(task, own, ranked)
                for arm, answers in self.arms.items()
            }
            for client, own in zip(clients, places, strict=True)
        ]

    def _alarms(self) -> dict[str, Any]:
        setup, answers = self.setup, self.answers
        counts = count_alarms(answers.y, answers.predicted == 1, answers.breaks)
        timed = setup.data.dated and setup.division.in_order
        step = setup.plan.streams.usual_step(setup.data.moments, answers.rows) if timed else 0.0
        days, false_alarms, delay = len(answers.rows) * step / _DAY, counts["false_alarms"], counts["median_delay_rows"]
        return counts | {
            "debounce": list(self.model.debounce),
            "device_days": days or None,
            "false_alarms_per_device_day": false_alarms / days if days and false_alarms is not None else None,
            "median_delay_seconds": delay * step if step and delay is not None else None,
        }
