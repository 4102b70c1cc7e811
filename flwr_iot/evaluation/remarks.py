"""Says what a run's scores are worth, and what happened in it that a reader would miss."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ..clients import Outcome
from ..datasets.streams import changes, run_starts
from ..settings.profiles import ASSUMED_PROFILES
from ..settings.resolved import Settings
from ..tasks.metrics import signed
from .summary_keys import Summary
from .verdict import LEAST_SEPARATION

_HIGH_IDLE_ACCURACY = 0.9
_RISEN_LOSS = 1.2
_BIASED = 0.05
_LONG_STREAK, _TINY_SHARE = 10, 0.5
_MUCH_HELD_BACK, _NAMED = 0.7, 5


def findings(settings: Settings, summary: Summary, rounds: pd.DataFrame, ordered: str) -> list[str]:
    """`ordered` is a split that keeps rows together, and that the table bears."""
    return [*_about_the_scores(settings, summary, ordered), *_about_the_rounds(settings, summary, rounds)]


def _about_the_scores(settings: Settings, summary: Summary, ordered: str) -> Iterator[str]:
    final, unseen, name = summary["holdout"], summary["unseen"], settings.task.headline
    if summary["selected_on"]:
        yield "There is no hold-out: the model was selected on the rows that score it, so the score is optimistic."
    if final.get("roc_auc") and unseen.get("roc_auc") is not None and final["roc_auc"] - unseen["roc_auc"] > 0.1:
        yield (
            f"The score on unseen rows is far lower: ROC AUC {unseen['roc_auc']:.2f} on the {unseen['rows']:,} rows "
            f"that copy no training row, against {final['roc_auc']:.2f} on all. Chance is 0.50."
        )
    trivial = summary["baseline"][name]
    false_alarm_rate = (summary["alarms"] or {}).get("false_alarm_rate")
    separates = false_alarm_rate is not None and (final["recall"] or 0) - false_alarm_rate > LEAST_SEPARATION
    if final[name] is not None and trivial and signed(name, final[name]) <= signed(name, trivial):
        if separates:
            yield "So many test rows are anomalous that always alarming has the higher F1. Judge by the ROC AUC."
        else:
            yield f"The model is no better than the trivial baseline, {summary['baseline']['name']}."
    yield from filter(None, [summary.get("better_from_the_past")])
    if (share := summary.get("forecast", {}).get("share_of_total")) and abs(share - 1) > _BIASED:
        advice = " They aim at the median. For totals, train with --loss mse." * (settings.task.error == "mae")
        yield f"The forecasts add up to {share:.0%} of what was measured.{advice}"
    if summary["window"] and summary["split"] in ("random", "grouped"):
        yield f"With a random split, test rows leak into the training rows' history. Use --split {ordered}."


def _about_the_rounds(settings: Settings, summary: Summary, rounds: pd.DataFrame) -> Iterator[str]:
    schedule, loss = settings.schedule, rounds["loss"].to_numpy(float)
    lowest = int(np.argmin(np.nan_to_num(loss, nan=np.inf)))
    if len(loss) - lowest > 5 and np.nanmin(loss[-3:]) > _RISEN_LOSS * loss[lowest]:
        ending = f"The run kept round {summary['final_round']}'s model" if schedule.keep_best else "Try --keep-best"
        yield (
            f"The loss on the validation set rose from {loss[lowest]:.3g} in round {lowest + 1} to {loss[-1]:.3g}, so "
            f"the later rounds overfitted. {ending}."
        )
    if (winners := rounds["winner"].dropna().to_numpy(int)).size:
        streaks = np.arange(len(winners)) - run_starts(changes(winners)) + 1
        winner, rows = winners[streaks.argmax()], summary["client_rows"]
        if streaks.max() >= _LONG_STREAK and rows[winner] < _TINY_SHARE * np.mean(rows):
            yield (
                f"Client {summary['client_names'][winner]}, with {rows[winner]:,} of the {sum(rows):,} training rows, "
                f"won {streaks.max()} rounds in a row. So few rows hardly change the model, so training stalled."
            )
    if settings.task.raises_alarms and schedule.select_by == "accuracy" and (schedule.keep_best or winners.size):
        idle = 1 - summary["classes"][summary["anomaly"]] / sum(summary["classes"].values())
        rewarded = int(((rounds["accuracy"] <= idle) | (rounds["recall"] == 0)).sum())
        if rewarded or idle >= _HIGH_IDLE_ACCURACY:
            yield (
                f"Accuracy rewards a model that finds no anomaly: it scores {idle:.1%} here, which the chosen model "
                f"did not beat in {rewarded} of {len(rounds)} rounds. Try --select-by f1."
            )


def events(settings: Settings, summary: Summary) -> list[str]:
    return [*_what_was_chosen(settings, summary), *_what_befell(settings, summary)]


def _what_was_chosen(settings: Settings, summary: Summary) -> Iterator[str]:
    if summary["window"]:
        yield f"With each row, the model sees the last {summary['window']:,} rows of that device's history."
    if summary["seasons"]:
        yield f"The model also uses the {', the '.join(summary['seasons'][:-1])} and the {summary['seasons'][-1]}."
    if summary["own_scale"]:
        yield "Each device's readings are scaled by its own training rows. For a new device, use predict --calibrate."
    if settings.method.personal not in ("none", "scale"):
        own, clients = len(summary["personal_models"]), len(summary["client_names"]) - summary["clients_without_rows"]
        yield f"{own:,} of {clients:,} clients keep a model of their own. All other devices use the global model."
    if summary["alarms"] and (rule := summary["alarms"]["debounce"])[1] > 1:
        yield f"An alarm needs {rule[0]} of the last {rule[1]} rows above the threshold."
    if spent := summary["privacy"]:
        epsilon = "no finite ε" if spent["epsilon"] is None else f"ε = {spent['epsilon']:.3g}"
        yield f"Privacy: {epsilon} at δ = {spent['delta']:g} for each client's training rows."
    if summary["rounds"] < settings.schedule.rounds:
        yield f"Stopped after round {summary['rounds']}: {settings.schedule.patience} rounds brought no better model."
    if summary["final_round"] < summary["rounds"] and settings.schedule.keep_best:
        yield f"The global model is from round {summary['final_round']}, which did best on the validation set."


def _what_befell(settings: Settings, summary: Summary) -> Iterator[str]:
    rates = settings.faults
    if idle := summary["clients_without_rows"]:
        yield f"{idle:,} of the clients had no rows to train on, and took no part."
    if wild := summary["wild_statistics"]:
        named = ", ".join(f"{name} ({column})" for name, column in list(wild.items())[:_NAMED])
        yield f"These devices' readings lie very far from the others', and were not used to fit the encoding: {named}."
    for outcome in list(Outcome)[1:]:
        if clients := summary["rebalancing"][outcome.name.lower()]["clients"]:
            yield f"--rebalance {settings.local.rebalance}: {clients} of the clients {outcome.description}."
    attendance = {status: sum(counts) for status, counts in summary["attendance"].items()}
    if missed := [f"{count:,} {status}" for status, count in list(attendance.items())[1:] if count]:
        yield f"Not all {sum(attendance.values()):,} updates were used: {', '.join(missed)}. clients.csv lists them."
    held = np.array(summary["held_back"])
    if most := [client for client in np.argsort(-held, kind="stable") if held[client] >= _MUCH_HELD_BACK]:
        named = ", ".join(f"{summary['client_names'][client]} ({held[client]:.0%})" for client in most[:_NAMED])
        more = f" and {len(most) - _NAMED:,} more" if len(most) > _NAMED else ""
        yield f"Bounding held back most of the updates of {named}{more}: they were large, or claimed many rows."
    if summary["unchanged_rounds"]:
        yield f"{summary['unchanged_rounds']} rounds had too few updates, and left the model unchanged."
    if rates.round_timeout or rates.slow_devices or rates.slow_links or rates.profiles:
        energy = f" and {summary['joules']:,.1f} J" if rates.profiles else ""
        yield f"On the simulated devices, the run took {summary['simulated_seconds']:,.1f} s{energy}."
    if rates.profiles == ASSUMED_PROFILES:
        yield "The devices' speeds, links, power and hours online are assumed, and were not measured."
    if summary["rows_shared"]:
        yield f"Clients shared {summary['rows_shared']:,} of their raw rows with one another."
