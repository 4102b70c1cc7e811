"""Sums up a run's plan, its clients and its rounds."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..clients import Outcome
from ..datasets.known import KNOWN_TABLES
from ..device.log import Log
from ..server.participation import STATUSES
from ..server.setup import Planned, Setup
from ..server.state import ServerState
from ..settings.config import FORMAT
from ..strategies import epsilon_spent
from ..tasks.metrics import LABELS, Metrics, signed
from . import remarks
from .summary_keys import ClientsSummary, PlanSummary, RoundsSummary, ScoresSummary, Summary, VerdictSummary


def describe_plan(planned: Planned) -> PlanSummary:
    head, division, blueprint = planned.head, planned.division, planned.plan.blueprint
    summary = PlanSummary(
        format=FORMAT,
        synthetic=head.synthetic,
        synthetic_notice="This is SYNTHETIC data. " + KNOWN_TABLES[str(head.task)].real_data
        if head.synthetic
        else None,
        task=head.task,
        target=head.target.name if head.target else None,
        kind=planned.settings.config.kind,
        headline=planned.settings.task.headline,
        split=division.name,
        split_explanation=division.explanation,
        features=[column.name for column in head.schema.columns],
        left_out=head.left_out,
        notes=head.notes + [head.time_note] * bool(division.in_order and head.time_note),
        inputs=blueprint.widths[0],
        window=blueprint.history.window if blueprint.history else 0,
        seasons=["time of day", "weekday"] * blueprint.calendar + ["usual readings"] * blueprint.daily_scale,
        own_scale=blueprint.fleet_scale is not None,
    )
    if planned.settings.task.raises_alarms:
        summary["anomaly"] = blueprint.labels[1]
    return summary


def with_targets(summary: ClientsSummary, planned: Planned, targets: list[Any], everywhere: Any) -> ClientsSummary:
    """Add each client's `targets`, as `Task.describe` gives them, and the same of all rows `everywhere`."""
    if planned.head.target and planned.settings.task.classes:
        summary["client_classes"] = targets
        summary["classes"] = dict(zip(planned.plan.blueprint.labels, np.asarray(everywhere).tolist(), strict=True))
    elif planned.head.target:
        summary["client_targets"] = targets
    return summary


def _census(log: Log, setup_rules: list[Any]) -> tuple[Any, int]:
    task = setup_rules[0].task
    return task.describe(log.data.y)[1] if task.classes else 0, sum(
        len(log.split(rule).holdout) for rule in setup_rules
    )


def describe_clients(setup: Setup) -> ClientsSummary:
    sizes, rules = setup.fleet.sizes.values(), setup.division.folds or [setup.plan.rule]
    classes, held_out = zip(*setup.logs.visit(_census, rules).values(), strict=True)
    devices = [] if setup.head.owners is None else setup.head.owners.categories
    summary = ClientsSummary(
        rows={
            "total": sum(each.rows for each in setup.described.values()), "train": sum(size.train for size in sizes),
            "global_test": sum(size.validation for size in sizes), "holdout": sum(held_out),
        },
        server_rows=setup.server_rows, client_names=setup.names, client_rows=[size.train for size in sizes],
        clients_without_rows=len(sizes) - len(setup.federation.active), rows_shared=setup.rows_shared,
        wild_statistics={str(devices[device]): column for device, column in setup.wild.items()},
    )  # fmt: skip
    return with_targets(summary, setup, [size.targets for size in sizes], np.sum(classes, axis=0))


def _privacy(planned: Planned, rounds_done: int) -> dict[str, Any] | None:
    settings = planned.settings
    if not (privacy := settings.method.privacy).dp_clip:
        return None
    # A run that stops on what it sees is covered for the rounds that it might have taken.
    rounds = settings.schedule.rounds if settings.schedule.patience else rounds_done
    epsilon = epsilon_spent(privacy.dp_noise, rounds, privacy.delta, settings.method.fraction)
    spent = {
        "epsilon": epsilon if np.isfinite(epsilon) else None, "delta": privacy.delta,
        "noise_multiplier": privacy.dp_noise, "sampling_chance": settings.method.fraction, "rounds": rounds,
    }  # fmt: skip
    return planned.earlier.added_to(spent) if planned.earlier else spent


def describe_rounds(planned: Planned, state: ServerState, rounds: pd.DataFrame, accounted: bool) -> RoundsSummary:
    """`accounted` says that every round was drawn as the privacy accountant assumes."""
    tallies, final = state.tallies, rounds.iloc[state.final_round - 1]

    def total(name: str) -> Any:
        return rounds[name].sum().item() if name in rounds else None

    return RoundsSummary(
        global_test={
            name: None if pd.isna(final[name]) else float(final[name])
            for name in (*planned.settings.task.quick_metrics, "loss")
        },
        rounds=state.rounds, final_round=state.final_round, unchanged_rounds=state.unchanged_rounds,
        steps=total("steps"), bytes=total("bytes"), bytes_down=total("bytes_down"), bytes_up=total("bytes_up"),
        seconds=total("seconds"), simulated_seconds=total("simulated_seconds"), joules=total("joules"),
        personal_validation=state.personal_metrics or None,
        privacy=_privacy(planned, state.rounds) if accounted else None,
        attendance={status: tallies["attendance"][:, index].tolist() for index, status in enumerate(STATUSES)},
        held_back=(tallies["held_back"] / np.maximum(tallies["attendance"][:, 0], 1)).round(4).tolist(),
        rebalancing={
            outcome.name.lower(): {"clients": int(np.count_nonzero(tally)), "client_rounds": int(tally.sum())}
            for outcome, tally in zip(Outcome, tallies["rebalancing"].T, strict=True)
        },
        faulty_clients={fault: sorted(clients) for fault, clients in planned.federation.faults.afflicted.items()},
    )  # fmt: skip


class OldAndNew(NamedTuple):
    """The scores of the model that `--start-from` began with and of this run's, on the same rows."""

    metric: str
    old: Metrics
    new: Metrics
    rows: str = "the newest rows"

    def summary(self, folder: Path) -> dict[str, Any]:
        name, old, new = self.metric, self.old.get(self.metric), self.new.get(self.metric)
        if old is None or new is None:
            better, text = None, f"This model cannot be compared with that of {folder.name} on {self.rows}."
        else:
            better = bool(signed(name, new) > signed(name, old))
            text = (
                f"On {self.rows}, this model {'beats' if better else 'does not beat'} that of {folder.name}: "
                f"{LABELS[name]} is {new:.4g} against {old:.4g}."
            )
        return {"run": str(folder), "old": self.old, "new": self.new, "better": better, "text": text}


def summed_up(
    planned: Planned,
    parts: tuple[PlanSummary, ClientsSummary, RoundsSummary, ScoresSummary, VerdictSummary],
    audit: dict[str, Any] | None,
    rounds: pd.DataFrame,
    both: OldAndNew | None = None,
) -> Summary:
    plan, clients, trained, scores, verdict = parts
    summary: Summary = {
        **plan, **clients, **trained, **scores, **verdict, "audit": audit, "findings": [], "events": [],
        "started_from": None,
    }  # fmt: skip
    found = remarks.findings(planned.settings, summary, rounds, planned.division.ordered)
    summary["findings"] = [*found, *(audit["findings"] if audit else ())]
    summary["events"] = remarks.events(planned.settings, summary)
    if planned.earlier and both:
        summary["started_from"] = against = both.summary(planned.earlier.folder)
        summary["findings"].insert(0, against["text"])
        summary["notes"] += planned.earlier.caveats(bool(summary["comparison"]))
    return summary
