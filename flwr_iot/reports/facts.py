"""What a summary says of the data, the audit, privacy, cost and settings."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from ..settings.config import DATA_FRAME, PATHS, Config
from .scores import Summary, client_word
from .tables import TextTable, counted, data_size, duration, listed, number

_MOST_NAMED_COLUMNS = 24


def data_name(config: Config, summary: Summary) -> str:
    if summary.get("synthetic"):
        return f"the synthetic {summary.get('task') or config.task} table"
    named = isinstance(config.data, str) and config.data != DATA_FRAME and PurePath(config.data).name
    return named or "a table"


def method_name(config: Config) -> str:
    return f"{config.detector} detector" if config.detector else config.strategy + ", autoencoder" * config.autoencoder


def _rows_line(summary: Summary) -> str:
    rows = summary.get("rows") or {}
    if None in map(rows.get, ("total", "train", "global_test", "holdout")):
        return ""
    total, train, validation, held_out = rows["total"], rows["train"], rows["global_test"], rows["holdout"]
    line, rest = f"Rows: {total:,}, of which {train:,} are for training", total - train - validation
    if held_out > rest or (held_out and summary.get("split") == "client"):
        line += f" the final model and {validation:,} are its validation set."
        return f"{line} {_unused(rest, summary)}{held_out:,} are held out in turn."
    line += f", {validation:,} are for validation and {held_out:,} are held out."
    return f"{line} {_unused(rest - held_out, summary)}".strip()


def _unused(rows: int, summary: Summary) -> str:
    """Account for the rows that are in no part. Only a table of classes tells how many of them have a target."""
    if rows <= 0:
        return ""
    labelled = sum((summary.get("classes") or {}).values())
    may_lack_target = summary.get("target") and labelled < summary["rows"]["total"]
    return f"That leaves {rows:,} in the gaps between the parts{', or with no target' * bool(may_lack_target)}. "


def _target_line(summary: Summary) -> str:
    if not summary.get("target"):
        return "Target: none, so the model can only learn what is normal." * ("target" in summary)
    line, classes = (
        f"Target: {', '.join(filter(None, (summary['target'], summary.get('kind'))))}.",
        summary.get("classes"),
    )
    if classes and "anomaly" in summary:
        share = classes.get(summary["anomaly"], 0) / max(1, sum(classes.values()))
        return f"{line} The anomaly is {summary['anomaly']!r}, {share:.1%} of the rows."
    return f"{line} {counted(len(classes), 'class', 'classes')}." if classes else line


def data_lines(summary: Summary) -> list[str]:
    """Say what was read, and what became of every column."""
    lines, left_out = [_rows_line(summary), _target_line(summary)], summary.get("left_out") or {}
    if features := summary.get("features"):
        inputs = f" ({counted(summary['inputs'], 'input')})" if summary.get("inputs") else ""
        lines.append(f"Features: {listed(features, _MOST_NAMED_COLUMNS)}{inputs}.")
    reasons = [
        f"{listed([name for name, why in left_out.items() if why == reason], _MOST_NAMED_COLUMNS)} ({reason})"
        for reason in dict.fromkeys(left_out.values())
    ]
    lines.append(f"Left out: {'; '.join(reasons)}." * bool(reasons))
    return list(filter(None, [*lines, *(summary.get("notes") or ())]))


def audit_line(summary: Summary) -> str:
    audit = summary["audit"]
    if audit.get("findings"):
        return ""
    if not summary.get("target"):
        return "With no labels, the audit can only look for repeated rows. It found too few to matter."
    return "The audit passed: it found no leak."


def audit_table(summary: Summary) -> TextTable:
    audit = summary["audit"]
    neighbours, quick = audit.get("neighbours") or {}, audit.get("quick_scores") or {}
    shares = {
        "Test rows that are copies of a training row": audit.get("seen_share"),
        "Rows that have a copy with another label": audit.get("conflicting_share"),
        "Score of copying a neighbour, with this split": neighbours.get("split"),
        "Score of copying a neighbour, with a random split": neighbours.get("random"),
        "Score of copying other devices at the same moment": neighbours.get("devices"),
    }
    rows = [[check, f"{share:.1%}"] for check, share in shares.items() if share is not None]
    if summary.get("target"):
        columns = {"predict the target by themselves": "giveaways"}
        columns |= {"look like a second label": "second_labels"} if "anomaly" in summary else {}
        rows += [
            [f"Columns that {what}", listed(list(audit.get(key) or ()), _MOST_NAMED_COLUMNS) or "none"]
            for what, key in columns.items()
        ]
    splits = {"random": "random split", "grouped": "equal rows kept together"}
    name = "ROC AUC" if "classes" in summary else "R²"
    rows += [[f"Quick model's {name}, {splits[split]}", number(score)] for split, score in quick.items()]
    note = "A neighbour is the training row nearest in time. Copying its target scores 0% by chance, and 100% at best."
    return TextTable("audit", "Leak audit", ["Check", "Result"], rows, note=note * bool(neighbours))


def _server_rows_line(summary: Summary) -> str:
    if (rows := summary.get("server_rows")) is None:
        return ""
    return f"The method needed {f'{rows:,}' if rows else 'none'} of the {client_word(summary)}s' rows on the server."


def privacy_lines(summary: Summary) -> list[str]:
    return list(filter(None, [_server_rows_line(summary), *_budget_lines(summary)]))


def _budget_lines(summary: Summary) -> list[str]:
    spent, word = summary.get("privacy"), client_word(summary)
    if not spent:
        return [f"The run had no privacy budget, so a {word}'s updates may reveal its data. To set one, use --epsilon."]
    if spent.get("epsilon") is None:
        return ["The updates were clipped, but the model has no finite ε, and so no privacy guarantee."]
    line = (
        f"The global model has ε = {spent['epsilon']:.3g} at δ = {spent['delta']:g}, for each {word}'s training rows."
    )
    if noise := spent.get("noise_multiplier"):
        line += f" The noise multiplier was {noise:.3g}."
    return [line, f"That budget does not cover personal models, or what this page shows about single {word}s."]


def cost_table(summary: Summary) -> TextTable:
    updates = sum((summary.get("attendance") or {}).get("took part", ()))
    up = summary.get("bytes_up")
    figures = (
        ("Rounds", summary.get("rounds"), "{:,}".format),
        ("Optimiser steps", summary.get("steps") or None, "{:,}".format),
        ("Real time in the rounds", summary.get("seconds"), duration),
        ("Simulated time", summary.get("simulated_seconds") or None, duration),
        ("Simulated energy", summary.get("joules") or None, lambda joules: f"{number(joules)} J"),
        ("Sent in both directions", summary.get("bytes"), data_size),
        ("Sent to the clients", summary.get("bytes_down"), data_size),
        ("Sent to the server", up, data_size),
        ("Sent to the server, for each update used", up / updates if up and updates else None, data_size),
    )
    rows = [[label, written(value)] for label, value, written in figures if value is not None]
    return TextTable("cost", "Cost", ["Measure", "Amount"], rows, note="These cover the federated rounds only.")


def settings_table(settings: Mapping[str, Any]) -> TextTable:
    # A page is for showing to others, who have no use for the folders above a file.
    rows = [[name, PurePath(value).name if name in PATHS else str(value)] for name, value in settings.items()]
    return TextTable("settings", "Settings", ["Setting", "Value"], rows, 2)
